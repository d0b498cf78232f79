"""A default discovery study of six languages, on random weights: the search, which there finds nothing to test.

python benchmarks/discovering.py qwen3 [--layers 48] [--budget N]
"""

import argparse
import tempfile
from pathlib import Path

from peer import timed
from shapes import SHAPES, random_model
from whole_run import in_memory
from workload import LANGUAGES, write_study

import lesion


def measure(model, folder, budget):
    model.config.save_pretrained(folder / "model")
    write_study(folder, scale=1.5)
    study = lesion.Study(
        model="model",
        dtype="bfloat16",
        hypotheses="discover",
        domains={"language": LANGUAGES},
        atlas={"data": "{axis}.jsonl"},
        families={"budget": budget},
        passes={"test": {"data": "{axis}.jsonl"}},
    )
    with in_memory(model, folder):
        seconds, audit = timed(lambda: lesion.run(study.within(folder), folder / "run"))
    found = audit.verdict["discovery"]
    print(
        f"{found['token_passes']:,} token passes of a budget of {found['budget']:,}, gradients {found['gradients']}, "
        f"{len(found['attempts'])} targets, {len(found['families'])} registered: {seconds:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--budget", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(random_model(options.shape, num_hidden_layers=options.layers), Path(scratch), options.budget)
