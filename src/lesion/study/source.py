"""Where the text of an axis comes from."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lesion.core.errors import LesionError
from lesion.core.languages import flores_code
from lesion.study.section import FEWEST_ITEMS, Section

PATTERNS = ("path", "hub", "config", "split", "sheet", "text", "prompt", "completion", "answer", "context", "messages")
"""The keys in which `{axis}` and `{flores}` are filled in."""


def _as_texts(given: Any) -> list[str]:
    return [str(value) for value in (given if isinstance(given, list) else [given])]


Values = Annotated[list[str], BeforeValidator(_as_texts), Field(min_length=1)]


class Source(Section):
    path: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    quoted: bool | None = None
    hub: str | None = None
    config: str | None = None
    split: str = "test"
    revision: str | None = None
    scan: Annotated[int, Field(ge=FEWEST_ITEMS, le=10**7)] = 20_000
    axis: str | None = None
    where: dict[str, Values] = {}
    script: Literal["Hans", "Hant", "Cyrl", "Latn"] | None = None
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    answer: str | None = None
    context: str | Literal[False] | None = None
    options: Values | None = None
    answers_from: Literal[0, 1] | None = None
    messages: str | None = None
    id: str | None = None
    group: str | Literal[False] | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError(f"{name!r} is no text encoding. Use a name such as cp1252, utf-16 or gb18030.") from None
        return name

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` or `hub`")
        for key in ("encoding", "sheet", "quoted"):
            if self.hub is not None and getattr(self, key) != Source.model_fields[key].default:
                raise ValueError(f"`{key}` is for a `path`, not for `hub`. Remove it.")
        for whole in ("text", "messages"):
            for part in ("text", "prompt", "completion", "context", "options"):
                if whole != part and getattr(self, whole) and getattr(self, part):
                    raise ValueError(
                        f"`{whole}` names a whole item, so `{part}` would go unused. Remove one, "
                        "or name the parts as `prompt` and `completion`."
                    )
        return self

    @property
    def label(self) -> str:
        return self.path or " ".join(filter(None, [self.hub, self.config, self.split]))

    @property
    def named_columns(self) -> list[str]:
        parts = (self.text, self.prompt, self.completion, self.answer, self.context, self.messages, self.id, self.group)
        return [column for column in (*parts, *(self.options or ()), *self.where) if column]

    def for_axis(self, axis: str) -> "Source":
        def fill(pattern: str) -> str:
            if "{flores}" in pattern and not flores_code(axis):
                raise LesionError(f"{axis!r} has no FLORES code that lesion knows. Name the axis like swh_Latn.")
            return pattern.replace("{axis}", axis).replace("{flores}", flores_code(axis) or "")

        filled = {key: fill(pattern) for key in PATTERNS if (pattern := getattr(self, key))}
        where = {column: [fill(value) for value in values] for column, values in self.where.items()}
        if self.axis:
            where.setdefault(self.axis, [axis])
        return self.model_copy(update={**filled, "where": where})
