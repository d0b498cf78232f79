"""Scores: a Parquet file for each finished piece of work, with a row for each pass, condition, axis and item."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lesion.core.errors import LesionError
from lesion.store.files import DamagedFileError, read_document, read_table, write_document, write_table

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


@dataclass(frozen=True)
class Scores:
    path: Path

    @property
    def _engine(self) -> Path:
        return self.path / "_engine.json"  # Parquet readers skip names that begin with an underscore

    def engine(self) -> dict[str, Any] | None:
        """The path and batch size that these scores were made with."""
        return read_document(self._engine)["setup"] if self._engine.exists() else None

    def save_engine(self, setup: dict[str, Any]) -> None:
        if self.files():
            raise LesionError(
                f"{self._engine} is missing, so these scores cannot be continued. Delete {self.path} to redo them."
            )
        write_document(self._engine, {"setup": setup})

    def files(self) -> list[Path]:
        return sorted(self.path.glob("[!._]*.parquet"))

    def has(self, name: str, plan: str) -> bool:
        """Whether this piece is there, whole, and made for this plan. If not, it will be written anew."""
        path = self.path / f"{name}.parquet"
        try:
            return path.exists() and read_table(path, ["score"]).schema.metadata.get(b"plan") == plan.encode()
        except DamagedFileError:
            return False

    def add(self, name: str, plan: str, rows: list[dict[str, Any]]) -> None:
        write_table(self.path / f"{name}.parquet", pa.Table.from_pylist(rows, SCHEMA), plan=plan)

    def frame(self, columns: list[str] = LIGHT, plan: str | None = None, with_tokens: bool = False) -> pd.DataFrame:
        """With `with_tokens`, only the rows that kept each token's NLL."""
        tables = [SCHEMA.empty_table().select(columns)]
        for path in self.files():
            tables.append(read_table(path, columns))
            if plan and tables[-1].schema.metadata.get(b"plan") != plan.encode():
                raise LesionError(f"{path} was scored under another registration. Delete it and run the study again.")
        table = pa.concat_tables(tables)
        return (table.filter(table["token_nll"].is_valid()) if with_tokens else table).to_pandas()
