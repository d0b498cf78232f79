"""`expert`, `try`, `keep` and `prune` on a small input and on ten times that, with thin random models.

python benchmarks/commands.py

Times are processor seconds on one thread, after imports, with a cold cache.
"""

import os
import tempfile
import time
from pathlib import Path

import torch
from interfaces import TINY
from shapes import random_model
from typer.testing import CliRunner
from workload import write_study

import lesion
from lesion.cli import app

THIN = TINY | {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 32}


def measure(folder, scale):
    """Ten times the items for the first three commands, and ten times the layers for `prune`."""
    model, deep, run = folder / "model", folder / "deep", folder / "run"
    random_model("qwen3", "cpu", **THIN).float().save_pretrained(model)
    study = write_study(folder, scale=scale / 2, lengths="short")
    atlas = {"data": "{axis}.jsonl", "items": 20 * scale}
    study = lesion.Study(**study.model_dump(exclude_unset=True) | {"atlas": atlas}).within(folder)
    lesion.run(study, run, until="register", progress=False)
    random_model("qwen3", "cpu", **THIN | {"num_hidden_layers": 4 * scale}).save_pretrained(deep)
    for file in model.glob("tokenizer*"):
        (deep / file.name).write_bytes(file.read_bytes())
    commands = {
        "expert": [run, "1.3"],
        "try": [model, "--mask", "1.3", "--data", folder / "en.jsonl", "--items", 60 * scale],
        "keep": [run, "--for", "zh", "--keep", 16],
        "prune": [deep, "--drop", "0-15", "--out", folder / "pruned"],
    }
    for name, arguments in commands.items():
        began = time.process_time()
        CliRunner().invoke(app, [name, *map(str, arguments)], catch_exceptions=False)
        yield f"{name} {time.process_time() - began:.1f} s"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for label, size in (("with imports", 1), ("small", 1), ("ten times", 10)):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LESION_CACHE"] = os.path.join(scratch, "cache")
            print(f"{label}:", ", ".join(measure(Path(scratch), size)), flush=True)
