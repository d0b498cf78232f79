"""The `[atlas]` and `[passes]` tables."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from lesion.study.section import EVERY, Count, Name, PerAxis, Section, Tokens
from lesion.study.source import Source


def _sources(given: Any) -> Any:
    is_table = isinstance(given, dict) and not {"path", "hub"} & set(given)
    table = given if is_table else {EVERY: given}
    return {axis: {"path": os.fspath(each)} if isinstance(each, str | Path) else each for axis, each in table.items()}


class Corpus(Section):
    data: Annotated[dict[Name, Source], BeforeValidator(_sources), Field(min_length=1)]
    axes: list[Name] | None = None
    items: PerAxis[Count] = {}
    max_tokens: PerAxis[Tokens] = {}
    chat: PerAxis[bool] = {}
    chat_options: dict[str, JsonValue] = {}
    """Variables for the chat template, the same for every axis."""

    @model_validator(mode="after")
    def _options_need_chat(self) -> Self:
        if self.chat_options and EVERY in self.chat and not any(self.chat.values()):
            raise ValueError("`chat_options` does nothing with `chat = false`. Remove one of them")
        return self

    def source(self, axis: str) -> Source:
        return self.data.get(axis, self.data.get(EVERY, Source(path=""))).for_axis(axis)

    def setting(self, key: str, axis: str, default: Any = None) -> Any:
        table = getattr(self, key)
        return table.get(axis, table.get(EVERY, default))


class Pass(Corpus):
    metric: PerAxis[str] = {}
    shots: PerAxis[Annotated[int, Field(ge=0, le=64)]] = {}
    generate: PerAxis[bool] = {}
    max_new_tokens: PerAxis[Annotated[int, Field(ge=1, le=2**17)]] = {}
    temperature: PerAxis[Annotated[float, Field(ge=0, le=10)]] = {}
    stop: PerAxis[list[Annotated[str, Field(min_length=1)]]] = {}
