from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A document, or a part of one. Its fields are the keys of its JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)
