"""Each command and call at the paper's size and at ten times that, with a tiny model so that lesion's own costs show.

python benchmarks/interfaces.py [SCALE ...]

Times are processor seconds on one thread, with a cold cache.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from shapes import random_model
from workload import write_study

import lesion
from lesion.audit.conclusion import conclude
from lesion.engines.protocol import Options
from lesion.store.folder import RunFolder
from lesion.tools.dry_run import estimate
from lesion.tools.families import find_families

TINY = {"num_hidden_layers": 2, "hidden_size": 8, "moe_intermediate_size": 8, "head_dim": 8, "vocab_size": 256}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 16, "num_experts_per_tok": 2}


def measure(folder, scale):
    random_model("qwen3", "cpu", **TINY).float().save_pretrained(folder / "model")
    study, out = write_study(folder, passes=6 if scale else 1, scale=scale or 0.1, lengths="short"), folder / "run"
    where = {"family": "ar", "draws": 2, "progress": False}
    calls = {
        "run --dry-run": lambda: estimate(study, Options()),
        "run --until atlas": lambda: lesion.run(study, out, until="atlas", progress=False),
        "run --until register": lambda: lesion.run(study, out, until="register", progress=False),
        "run": lambda: lesion.run(study, out, progress=False),
        "run again": lambda: lesion.run(study, out, progress=False),
        "statistics": lambda: conclude(RunFolder(out)),
        "report": lambda: lesion.load(out).report(),
        "export": lambda: lesion.load(out).export(folder / "paper"),
        "tables": lambda: lesion.load(out).tables,
        "verify": lambda: lesion.load(out).verify(),
        "families": lambda: find_families(out, "lift"),
        "compare": lambda: lesion.compare(out, out),
        "dose": lambda: lesion.load(out).dose(sizes=[1, 2], **where),
        "scan": lambda: lesion.load(out).scan(**where),
        "inject": lambda: lesion.load(out).inject(**where),
    }
    for name, call in calls.items():
        began = time.process_time()
        call()
        print(f"scale {scale}: {name} {time.process_time() - began:.2f} s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"scale {scale}: report {(out / 'report.html').stat().st_size / 1e6:.2f} MB; peak memory {peak:.1f} GB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in map(int, sys.argv[1:] or [0, 1, 10]):  # 0 is a small study
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LESION_CACHE"] = os.path.join(scratch, "cache")
            measure(Path(scratch), size)
