"""Tensors in safetensors files, each read only when it is asked for."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    file: str
    start: int
    shape: torch.Size
    kind: str
    """The file's name for its dtype."""

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=DTYPES[self.kind])
        self.read_into(tensor.view(-1))
        return tensor

    def read_into(self, target: Tensor) -> None:
        """Straight from the file into a flat tensor, such as a part of a stack in pinned memory."""
        if target.dtype != DTYPES[self.kind]:
            target.copy_(self.read().view(-1))
            return
        with open(self.file, "rb") as file:
            file.seek(self.start)
            if file.readinto(target.view(torch.uint8).numpy().data) != target.nbytes:
                raise OSError(f"{self.file} is cut off")

    def __getitem__(self, index: Any) -> Tensor:
        """As a safetensors slice, which is what transformers' loader takes."""
        return self.read()[index]


def list_tensors(file: str) -> dict[str, Stored]:
    with safe_open(file, "pt"), open(file, "rb") as stream:  # the first checks the file; the header gives offsets
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_size))
    header.pop("__metadata__", None)
    return {
        key: Stored(file, 8 + header_size + entry["data_offsets"][0], torch.Size(entry["shape"]), entry["dtype"])
        for key, entry in header.items()
    }
