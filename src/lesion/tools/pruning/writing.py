"""Write a checkpoint a shard at a time, into a folder that appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import save_file

from lesion.core.errors import LesionError, RunError, first_line
from lesion.core.sizes import show_bytes
from lesion.engines.checkpoint import WEIGHT_INDEX, Checkpoint
from lesion.engines.protocol import Advance
from lesion.tools.pruning.tensors import Copy

SHARD_BYTES = 10**9
COMPANIONS = [
    *(
        "generation_config.json",
        "hf_quant_config.json",
        "*processor_config.json",
        "chat_template*",
        "additional_chat_templates/*",
    ),
    *("tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*.model", "*.tiktoken", "*.py", "LICEN[CS]E*", "NOTICE*", "USAGE_POLICY*", "USE_POLICY*", "README.md"),
]
"""Named one by one, since any other file may describe the experts as they were."""


def require_new(out: Path) -> None:
    place = out.resolve()
    try:
        taken = place.exists() and (not place.is_dir() or any(place.iterdir()))
    except OSError as error:
        raise LesionError(f"Cannot use {out}: {error.strerror}. Give --out another folder.") from error
    if taken:
        raise LesionError(f"{out} already exists, and lesion prune overwrites nothing. Give --out a new folder.")
    if place == Path.cwd() or os.path.ismount(place):
        raise LesionError(f"{out} is in use as a working folder or a mount. Give --out a new folder inside it.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its name if the block ends well."""
    place = out.resolve()
    hidden = place.with_name(f".{place.name}.draft")
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        with FileLock(hidden / "lock", timeout=0):
            draft = hidden / "model"
            try:
                shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
                draft.mkdir()
                yield draft
                for file in (path for path in draft.rglob("*") if path.is_file()):
                    with file.open("r+b") as stream:
                        os.fsync(stream.fileno())
                draft.replace(place)
            finally:
                shutil.rmtree(hidden, ignore_errors=True)
    except Timeout as error:
        raise LesionError(f"Another process is writing {out}. Wait for it, or give --out another folder.") from error
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write {out}: {getattr(error, 'strerror', None) or first_line(error)}. Nothing was kept: make room "
            "or fix the permissions, and run the same command again."
        ) from error


def require_disk(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise LesionError(
            f"The pruned model needs at least {show_bytes(needed)}, and the disk has {show_bytes(free)} free. Make "
            "room, or give --out a folder elsewhere."
        )


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    source = Path(checkpoint.name)
    if not checkpoint.local:
        with checkpoint.explained():
            source = Path(snapshot_download(checkpoint.name, revision=checkpoint.commit, allow_patterns=COMPANIONS))
    for file in [*source.glob("*"), *source.glob("additional_chat_templates/*")]:
        name = file.relative_to(source)
        if file.is_file() and any(fnmatch(name.as_posix(), pattern) for pattern in COMPANIONS):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)


def write_weights(copies: Sequence[Copy], folder: Path, shard_bytes: int, advance: Advance) -> None:
    """Holds one shard and one tensor in memory."""
    shards: list[list[str]] = []
    total = 0
    for shard in _shards(copies, shard_bytes):
        save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        advance(len(shard))
        shard.clear()
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        write_json(folder / WEIGHT_INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    for number, name in enumerate(names):
        # safetensors makes files that only their owner can read.
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / name))


def _shards(copies: Sequence[Copy], shard_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    held = 0
    for copy in copies:
        tensor = copy.source.read()
        if copy.rows is not None:
            tensor = tensor.index_select(copy.dim, torch.tensor(copy.rows))
        if shard and held + tensor.nbytes > shard_bytes:
            yield shard
            shard, held = {}, 0
        shard[copy.key] = tensor
        held += tensor.nbytes
    yield shard
