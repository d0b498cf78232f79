from typing import Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 2
PASS = Field(alias="pass")
"""The key is a keyword in Python."""


class Record(BaseModel):
    """A document, or a part of one. Its fields are the keys of its JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Document(Record):
    """A whole file."""

    format_version: int = FORMAT_VERSION


class Sealed(Document):
    """A file that cannot be computed again from the others, and so carries a hash of its own contents."""

    hash: str = ""
