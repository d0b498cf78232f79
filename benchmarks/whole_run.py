"""A whole `lesion.run` at the paper's size against stock transformers on the same token passes, loading left out.

python benchmarks/whole_run.py qwen3
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from peer import best_peer, timed
from shapes import random_items, random_model
from workload import write_study

import lesion
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import opening
from lesion.items.stored import load_cases
from lesion.store.folder import RunFolder


def measure(model):
    lesion.nll(model, random_items("mixed", 40_000, 250), [[0]])  # fills the kernel cache
    # The weights are in memory already: neither side pays for the disk, nor is their room counted twice.
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.multiple(Checkpoint, load=lambda *_: model, identity=lambda *_: "random weights"),
        patch.object(opening, "free_memory", lambda _: 2**50),
    ):
        folder = Path(scratch)
        model.config.save_pretrained(folder / "model")
        study = write_study(folder, dtype="bfloat16")
        seconds, audit = timed(lambda: lesion.run(study, folder / "run", progress=False))
        passes = int((audit.scores["tokens"] + 1).sum())
        cases = load_cases(RunFolder(audit.path))
    items = [list(case.spans[0].tokens) for (name, _), each in cases.items() if name != "atlas" for case in each]
    peer, settings = best_peer(model, items[::2], [16384, 32768], ["grouped_mm"])
    print(f"whole run: {passes:,} token passes in {seconds:.1f} s, with atlas, screen, statistics and report")
    print(
        f"peer: {passes / peer:.1f} s for the ablations alone, at {peer:,.0f} tok/s {settings}: "
        f"{passes / peer / seconds:.2f}x"
    )


if __name__ == "__main__":
    measure(random_model(sys.argv[1]))
