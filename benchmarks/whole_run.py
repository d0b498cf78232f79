"""A default `lesion.run` with a cold cache, against the time that the peer needs for the paper's protocol.

python benchmarks/whole_run.py qwen3 gpt-oss qwen3.5
python benchmarks/whole_run.py qwen3 --tiny   # on a processor, to try the script

The paper scores the baseline, each family and ten random sets on all items. The peer is the faster of stock and
compiled transformers, timed on half of the items with no mask. Loading and compiling count on neither side.
"""

import argparse
import gc
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from interfaces import TINY
from peer import compile_layers, library_kernels, peer_rate, timed
from shapes import SHAPES, random_items, random_model
from transformers import PreTrainedTokenizerFast
from workload import write_study

import lesion
import lesion.audit.run
import lesion.report.page  # imports count on neither side
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import engine, opening
from lesion.items.stored import load_cases
from lesion.store.folder import RunFolder
from lesion.store.scores import Scores
from lesion.study.schema import Controls

PAPERS_DRAWS = 10
PEER_BATCHES = (8192, 16384)


@contextmanager
def in_memory(model, folder):
    """The weights are in memory already: neither side pays for the disk, nor is their room counted twice."""
    # For some model types, AutoTokenizer would put its own rules in place of the made-up words'.
    words = PreTrainedTokenizerFast.from_pretrained(folder / "model")
    with (
        patch.multiple(Checkpoint, load=lambda *_: model, identity=lambda *_: "random weights", tokenizer=words),
        patch.object(opening, "free_memory", lambda _: 2**50),
        patch.dict(os.environ, LESION_CACHE=str(folder / "cache"), LESION_CACHE_SIZE="2GB"),
    ):
        yield


def run_twice(model, folder, scale):
    """Seconds with a cold cache and with a warm one, the study, and its test items' tokens by axis."""
    model.config.save_pretrained(folder / "model")
    study = write_study(folder, scale=scale, dtype="bfloat16").model_copy(update={"controls": Controls()})
    with in_memory(model, folder):
        cold, first = timed(lambda: lesion.run(study, folder / "cold", progress=False))
        torch.cuda.empty_cache()
        warm, second = timed(lambda: lesion.run(study, folder / "warm", progress=False))
    same = first.scores.drop(columns="token_nll").equals(second.scores.drop(columns="token_nll"))
    stores = [first.path / "scores", *first.path.glob("controls/*/")]
    passes = sum(int(Scores(path).frame()["tokens"].sum()) for path in stores)
    print(f"  lesion: {passes:,} token passes in {cold:.1f} s, with atlas, screen, both nulls, statistics and report")
    print(f"  again, from the cache: {warm:.1f} s, with {'the same' if same else 'OTHER'} scores", flush=True)
    cases = load_cases(RunFolder(first.path))
    tests = {axis: each for (name, axis), each in cases.items() if name in study.passes}
    return cold, study, {axis: [list(case.spans[0].tokens) for case in each] for axis, each in tests.items()}


def measure(model, scale, peers):
    lesion.nll(model, random_items("mixed", int(40_000 * scale), 250), [[0]])  # the self-test, and the kernels
    with tempfile.TemporaryDirectory() as scratch:
        seconds, study, items = run_twice(model, Path(scratch), scale)
    gc.collect()
    torch.cuda.empty_cache()
    sample, rates = [item for each in items.values() for item in each][::2], {}
    for name in peers:
        if name == "compiled":
            compile_layers(model)
        with library_kernels(model):  # twice, since attention plans each new batch shape once
            rates[name] = max(peer_rate(model, sample, budget) for budget in PEER_BATCHES * 2)
        print(f"  {name}: {rates[name]:,.0f} tok/s", flush=True)
    protocols = {
        "the paper's protocol": lambda axis: len(study.targets),
        "with each family only on its own domain": lambda axis: len(study.targets.keys() & study.domain_of(axis)),
    }
    for name, families_on in protocols.items():
        passes = sum(
            (1 + families_on(axis) + PAPERS_DRAWS) * sum(len(item) - 1 for item in each) for axis, each in items.items()
        )
        needed = passes / max(rates.values())
        print(f"  {name}: {passes:,} token passes, {needed:.1f} s; lesion takes {seconds / needed:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--peers", nargs="+", default=["stock", "compiled"], choices=["stock", "compiled"])
    options = parser.parse_args()
    engine.WORTH_COMPILING = 0  # so that the short first call takes the run's path
    for shape in options.shapes:
        print(shape, flush=True)
        if options.tiny:
            measure(random_model(shape, "cpu", **TINY), 0.1, options.peers)
        else:
            measure(random_model(shape), 1, options.peers)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
