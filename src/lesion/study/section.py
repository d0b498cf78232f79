"""What every table of the study file shares."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lesion.core.errors import suggest

EVERY = "*"
ATLAS = "atlas"
FEWEST_ITEMS, MOST_ITEMS, MOST_AXES = 8, 100_000, 256


def _for_every_axis(given: Any) -> Any:
    return given if isinstance(given, dict) else {EVERY: given}


Value = TypeVar("Value")
PerAxis = Annotated[dict[str, Value], BeforeValidator(_for_every_axis)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
Whole = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Count = Annotated[int, Field(strict=True, ge=FEWEST_ITEMS, le=MOST_ITEMS)]
Tokens = Annotated[int, Field(strict=True, ge=2, le=2**20)]
Draws = Annotated[int, Field(strict=True, ge=2, le=1000)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given
