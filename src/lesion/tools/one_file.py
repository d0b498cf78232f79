"""The items of one file, for commands that have no study."""

from lesion.study.items import Pool, read_pool
from lesion.study.schema import Study
from lesion.study.source import Source


def read_one(path: str, column: str | None = None) -> Pool:
    return read_pool(Study.model_construct(), Source(path=path, text=column))
