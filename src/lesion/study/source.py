"""Where the text of an axis comes from."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lesion.core.errors import LesionError
from lesion.core.languages import flores_code
from lesion.study.section import FEWEST_ITEMS, Section


class Source(Section):
    path: str | None = None
    hub: str | None = None
    config: str | None = None
    split: str = "test"
    revision: str | None = None
    scan: Annotated[int, Field(ge=FEWEST_ITEMS, le=10**7)] = 20_000
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    answer: str | None = None
    id: str | None = None
    group: str | Literal[False] | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` or `hub`")
        return self

    @property
    def label(self) -> str:
        return self.path or " ".join(filter(None, [self.hub, self.config, self.split]))

    def for_axis(self, axis: str) -> "Source":
        filled = {}
        for key in ("path", "hub", "config", "text"):
            if pattern := getattr(self, key):
                if "{flores}" in pattern and not flores_code(axis):
                    raise LesionError(f"{axis!r} has no FLORES code that lesion knows. Name the axis like swh_Latn.")
                filled[key] = pattern.replace("{axis}", axis).replace("{flores}", flores_code(axis) or "")
        return self.model_copy(update=filled)
