"""Scores: a Parquet file for each finished piece of work, with a row for each pass, condition, axis and item."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa

from lesion.core.errors import LesionError
from lesion.records.run import ScoresRecord
from lesion.store.documents import read_record, write_record
from lesion.store.files import REDO, DamagedFileError, EditedFileError
from lesion.store.tables import plan_of, read_table, write_table

Cell = tuple[str, str, str, str]
"""Pass, condition, axis and item."""
KEY = ["pass", "condition", "axis", "item"]
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in (*KEY, "group", "operator")),
        ("score", pa.float64()),
        *((name, pa.int32()) for name in ("tokens", "bytes")),
        *((name, pa.bool_()) for name in ("cut", "unparsed", "cut_off", "timed_out")),
        ("output", pa.string()),
        ("token_nll", pa.list_(pa.float32())),
    ]
)
LIGHT = [name for name in SCHEMA.names if name not in ("output", "token_nll")]


def cells_of(table: pa.Table) -> list[Cell]:
    return list(zip(*(table[name].to_pylist() for name in KEY), strict=True))


@dataclass(frozen=True)
class Scores:
    path: Path

    @property
    def _record(self) -> Path:
        return self.path / "_engine.json"  # Parquet readers skip names that begin with an underscore

    def record(self) -> ScoresRecord | None:
        """The path and batch size that these scores were made with."""
        return read_record(self._record, ScoresRecord) if self._record.exists() else None

    def begin(self, record: ScoresRecord) -> None:
        if self.files():
            raise LesionError(
                f"{self._record} is missing, so these scores cannot be continued. Delete {self.path} to redo them."
            )
        write_record(self._record, record)

    def set_aside(self) -> Path:
        """Make room for new scores, and lose none of the old."""
        places = (self.path.with_name(f"{self.path.name}.superseded-{number}") for number in count(1))
        return self.path.rename(next(place for place in places if not place.exists()))

    def files(self) -> list[Path]:
        return sorted(self.path.glob("[!._]*.parquet"))

    def finished(self, plan: str) -> dict[str, pa.Table]:
        """Each file's cells, by name. One that is damaged, edited or made for another plan is put out of the way."""
        found = {}
        for path in self.files():
            try:
                table = read_table(path)
            except (DamagedFileError, EditedFileError):
                table = None
            if table is not None and plan_of(table) == plan:
                found[path.stem] = table.select(KEY)
            else:
                path.replace(path.with_name(f"_unusable.{path.name}"))
        return found

    def add(self, name: str, plan: str, rows: pa.Table) -> None:
        write_table(self.path / f"{name}.parquet", rows, plan)

    def frame(self, columns: list[str] = LIGHT, plan: str | None = None, with_tokens: bool = False) -> pd.DataFrame:
        """With `with_tokens`, only the rows that kept each token's NLL."""
        tables = [SCHEMA.empty_table().select(columns)]
        for path in self.files():
            tables.append(read_table(path, columns))
            if plan and plan_of(tables[-1]) != plan:
                raise LesionError(f"{path} was scored under another registration. {REDO}")
        table = pa.concat_tables(tables)
        return (table.filter(table["token_nll"].is_valid()) if with_tokens else table).to_pandas()
