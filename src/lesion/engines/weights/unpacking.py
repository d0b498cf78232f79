"""Present a quantized weight and its scales as the one plain tensor that they stand for.

transformers' own route fetches kernels from the Hub, drops the global scales and zero points of experts, and
misplaces blocks where a side is no multiple of the block. Unpacking as the tensors are read also lets them stream.

R rows and C columns of a weight; scales are a grid with one entry for each block of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from lesion.engines.weights.quantization import Quantization
from lesion.engines.weights.stored import Stored

FP8 = ("F8_E4M3", "F8_E5M2")
Block = tuple[int, int]
Tensors = dict[str, Stored]


@dataclass(frozen=True)
class Packed:
    shape: torch.Size
    read: Callable[[], Tensor]

    def read_into(self, target: Tensor) -> None:
        target.copy_(self.read().reshape(-1))

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


Source = Stored | Packed


@dataclass(frozen=True)
class Recipe:
    """weight = (decode(codes) - zero) * scale * times / over. All but `decode` and `columns` are tensors' keys."""

    codes: str
    decode: Callable[[Tensor], Tensor]
    columns: int
    scale: str
    zero: str | None = None
    times: str | None = None
    over: str | None = None
    shape: str | None = None

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.codes, self.scale, self.zero, self.times, self.over, self.shape) if key]


def unpacked(tensors: Tensors, quantization: Quantization | None) -> dict[str, Source]:
    """Tensors that fit no known layout are left as they are, for the inventory to refuse."""
    sources: dict[str, Source] = dict(tensors)
    for name, packed, used in _find(tensors, quantization) if quantization else ():
        for key in used:
            del sources[key]
        sources[name] = packed
    return sources


def _find(tensors: Tensors, quantization: Quantization) -> Iterator[tuple[str, Packed, list[str]]]:
    for key, stored in tensors.items():
        if quantization.method == "mxfp4":
            name = key.removesuffix("_blocks")
            if name != key and len(stored.shape) == 4 and (scales := tensors.get(f"{name}_scales")):
                experts, rows, groups, width = stored.shape
                shape = torch.Size([experts, 2 * groups * width, rows])
                yield name, Packed(shape, partial(_mxfp4, stored, scales)), [key, f"{name}_scales"]
        elif len(stored.shape) >= 2 and (recipe := RECIPES[quantization.method](key, tensors)):
            shape = torch.Size([*stored.shape[:-1], recipe.columns])
            if block := _block(shape, _grid(tensors[recipe.scale].shape, shape), quantization.blocks):
                packed = Packed(shape, partial(_unpack, recipe, tensors, shape, block))
                yield key.removesuffix("_packed"), packed, recipe.keys


def _mxfp4(blocks: Stored, scales: Stored) -> Tensor:
    return convert_moe_packed_tensors(blocks.read(), scales.read(), dtype=torch.bfloat16)  # which holds them exactly


def _block_fp8(key: str, tensors: Tensors) -> Recipe | None:
    stored, module = tensors[key], key.removesuffix(".weight")
    scale = _first(tensors, f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
    if scale and stored.kind in FP8:
        return Recipe(key, Tensor.float, stored.shape[-1], scale)
    if scale and stored.kind == "I8":  # DeepSeek-V4's experts
        return Recipe(key, _fp4, 2 * stored.shape[-1], scale)
    return None


def _modelopt(key: str, tensors: Tensors) -> Recipe | None:
    stored, scale, overall = tensors[key], _first(tensors, f"{key}_scale"), _first(tensors, f"{key}_scale_2")
    if scale and stored.kind in FP8:
        return Recipe(key, Tensor.float, stored.shape[-1], scale)
    if scale and overall and stored.kind == "U8" and tensors[scale].kind in FP8:
        return Recipe(key, _fp4, 2 * stored.shape[-1], scale, times=overall)
    return _block_fp8(key, tensors) if stored.kind in FP8 else None


def _compressed_tensors(key: str, tensors: Tensors) -> Recipe | None:
    stored, name = tensors[key], key.removesuffix("_packed")
    scale, zero, overall, shape = (
        _first(tensors, f"{name}_{part}") for part in ("scale", "zero_point", "global_scale", "shape")
    )
    if not scale:
        return None
    if name == key and stored.kind in (*FP8, "I8"):
        return Recipe(key, Tensor.float, stored.shape[-1], scale, zero, shape=shape)
    if name != key and stored.kind == "U8" and (overall or tensors[scale].kind == "U8"):
        return Recipe(key, _fp4, 2 * stored.shape[-1], scale, over=overall, shape=shape)
    if name != key and stored.kind == "I32" and shape:
        columns = int(tensors[shape].read()[-1])
        bits = next((bits for bits in (4, 8) if ceil(columns * bits / 32) == stored.shape[-1]), None)
        return Recipe(key, partial(_integers, bits), columns, scale, zero, shape=shape) if bits else None
    return None


RECIPES = {"fp8": _block_fp8, "mxfp8": _block_fp8, "modelopt": _modelopt, "compressed-tensors": _compressed_tensors}


def _first(tensors: Tensors, *keys: str) -> str | None:
    return next((key for key in keys if key in tensors), None)


def _nibbles(packed: Tensor) -> Tensor:
    """Two values to a byte, the low one first."""
    raw = packed.contiguous().view(torch.uint8)
    return torch.stack([raw & 15, raw >> 4], -1).flatten(-2)


def _fp4(packed: Tensor) -> Tensor:
    pairs = torch.tensor(FP4_VALUES)[_nibbles(torch.arange(256, dtype=torch.uint8)[:, None]).long()]  # [256, 2]
    # One look-up of eight bytes for each pair is several times faster than one for each value.
    found = pairs.view(torch.int64).flatten().index_select(0, packed.view(torch.uint8).flatten().int())
    return found.view(torch.float32).view(*packed.shape[:-1], -1)


def _integers(bits: int, packed: Tensor) -> Tensor:
    unsigned = _nibbles(packed) if bits == 4 else packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return unsigned.float() - 2 ** (bits - 1)


def _grid(scales: torch.Size, weight: torch.Size) -> tuple[int, ...]:
    """The scales' shape, with as many dimensions as the weight's."""
    if len(scales) == 4 and len(weight) == 2:  # ModelOpt's [row blocks, 1, column blocks, 1]
        return scales[0], scales[2]
    return (*scales, *[1] * (len(weight) - len(scales)))


def _block(weight: torch.Size, grid: tuple[int, ...], declared: list[Block]) -> Block | None:
    """Blocks at an edge may be cut short, so their size cannot be read off the grid alone."""
    (rows, columns), (down, across) = weight[-2:], grid[-2:]
    if len(grid) != len(weight) or any(ours not in (1, whole) for ours, whole in zip(grid, weight[:-2], strict=False)):
        return None
    for height, width in declared:
        if (ceil(rows / height), ceil(columns / width)) == (down, across):
            return height, width
    return (rows // down, columns // across) if down in (1, rows) and columns % across == 0 else None


def _unpack(recipe: Recipe, tensors: Tensors, shape: torch.Size, block: Block) -> Tensor:
    def for_each_row(grid: Tensor) -> Tensor:
        return grid.repeat_interleave(block[0], -2)[..., : shape[-2], :, None]  # [R, column blocks, 1]

    scale = tensors[recipe.scale].read()
    if scale.dtype == torch.uint8:  # a bare exponent
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float().reshape(_grid(scale.shape, shape))
    if recipe.times:
        scale = scale * tensors[recipe.times].read().float().reshape(())
    if recipe.over:
        scale = scale / tensors[recipe.over].read().float().reshape(())
    values = recipe.decode(tensors[recipe.codes].read())[..., : shape[-1]]
    if short := -shape[-1] % block[1]:
        values = F.pad(values, (0, short))
    values = values.unflatten(-1, (-1, block[1]))  # [R, column blocks, block width]
    if recipe.zero:
        zero = tensors[recipe.zero].read()
        if zero.dtype == torch.int32:  # packed as the codes are, but down the rows
            zero = recipe.decode(zero.mT).mT[..., : scale.shape[-2], :]
        values -= for_each_row(zero.float().reshape(scale.shape))
    values *= for_each_row(scale)
    return values.flatten(-2)[..., : shape[-1]]
