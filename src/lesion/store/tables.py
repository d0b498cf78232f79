"""Parquet files, each column sealed as it is written."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lesion.records.base import FORMAT_VERSION
from lesion.records.migration import is_sealed
from lesion.store.files import DamagedFileError, EditedFileError, atomic, require_version


def _contents(column: pa.Array) -> bytes:
    """The values alone, since Arrow's buffers differ with the version and with how a file was read."""
    if pa.types.is_list(column.type):
        return _contents(column.value_lengths().fill_null(-1)) + _contents(column.flatten())
    if pa.types.is_string(column.type) or column.null_count:
        return json.dumps(column.to_pylist()).encode()
    return column.to_numpy(zero_copy_only=False).tobytes()


def _seals(table: pa.Table, plan: str) -> dict[str, str]:
    return {
        name: hashlib.sha256(plan.encode() + _contents(table[name].combine_chunks())).hexdigest()[:32]
        for name in table.column_names
    }


def plan_of(table: pa.Table) -> str:
    return table.schema.metadata.get(b"plan", b"").decode()


def write_table(path: Path, table: pa.Table, plan: str = "") -> None:
    """`plan` is the hash of whatever decided the rows."""
    notes = {"format_version": str(FORMAT_VERSION), "plan": plan, "seals": json.dumps(_seals(table, plan))}
    with atomic(path) as stream:
        pq.write_table(table.replace_schema_metadata(notes), stream, compression="zstd", write_page_checksum=True)


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(columns)
        notes = table.schema.metadata or {}
        version, seals = int(notes.get(b"format_version", 0)), json.loads(notes.get(b"seals", b"{}"))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DamagedFileError(path, error) from error
    if not version:
        raise EditedFileError(path, "it has lost its seal")
    if is_sealed(require_version(path, version)):
        found = _seals(table, plan_of(table))
        if changed := [name for name in columns or seals | found if found.get(name) != seals.get(name)]:
            raise EditedFileError(path, f"its `{changed[0]}` column no longer matches its seal")
    return table
