"""What `lesion check` found."""

from lesion.records.base import Record


class Reading(Record):
    """Mean NLLs per token of one model-written English passage."""

    chance: float
    """ln(vocabulary)."""
    start: str
    """What lesion puts before plain text, such as `<bos>`."""
    with_start: float | None
    """After `start`, or else after the tokenizer's BOS, if it has one."""
    without_start: float
    in_chat: float | None
    """As the assistant's reply, if the model has a chat template."""
    reads_plain_text: bool
    reads_in_chat: bool


class ModelCheck(Record):
    model: str
    architecture: str
    dtype: str
    quantization: str | None
    routing: str
    layers: list[int]
    experts: int
    active: int
    groups: int
    active_groups: int
    hash_layers: list[int]
    layers_checked: list[int]
    checks: dict[str, bool]
    exact: bool
    tensors_used: int
    tensors_set_aside: dict[str, int]
    """By reason."""
    reading: Reading | None
    """None without a tokenizer, as are the next two."""
    prompt: str | None
    """A question as the model gets it, special tokens included."""
    end_tokens: list[str] | None
    path: str
    notes: list[str]
