"""lesion.nll on a GPU, with masks and leak counting on, against stock and compiled transformers and the ceiling.

python benchmarks/scoring.py                        # every case; needs 80 GB and a core for each shape
python benchmarks/scoring.py command --cases mixed   # the largest runs alone

Each shape has a process. All first compile, side by side, on a model of a few layers; then each in turn has the GPU to
itself, and is timed at full depth.
"""

import argparse
import gc
import multiprocessing
import traceback
from contextlib import suppress

import torch
from peer import compile_layers, peer_nll, peer_rate, timed
from shapes import SHAPES, random_items, random_masks, random_model

import lesion
from lesion.engines.hf import engine
from lesion.engines.hf.memory import footprint
from lesion.routing.sites import find_routers

CASES = {
    "mixed": ("mixed", 110_000, 4, [8192, 16384]),
    "short": ("short", 48_000, 2, [16384]),
    "long": ("long", 48_000, 2, [16384]),
    "10k": ("mixed", 10_000, 10, [4096, 8192]),
    "2k": ("mixed", 2_000, 10, [2048, 8192]),
}
"""Lengths, tokens, masks, and the batch sizes that the peer tries."""
FEW_LAYERS = {"gemma4": 6, "qwen3.5": 4, "lfm2": 4, "command": 4}
"""One of each kind. Others need 2."""


def work(model, case):
    lengths, tokens, masks, budgets = CASES[case]
    items = random_items(lengths, tokens, model.config.vocab_size)
    return items, random_masks(find_routers(model).layout, masks), budgets


def release():
    gc.collect()
    torch.cuda.empty_cache()


def sustained_rate(seconds=1.5):
    """Operations a second in large bf16 products, once the clock has settled under the load."""
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    count = int(seconds * 300)
    for _ in range(2):
        elapsed = timed(lambda: [(left @ right)[0, 0].clone() for _ in range(count)][-1].item())[0]
    return count * 2 * 8192**3 / elapsed


def warm_up(name, options, team):
    """Returns the seconds that lesion's first call took beyond its second, and that the peer took to compile."""
    model = random_model(name, num_hidden_layers=FEW_LAYERS.get(name, 2), vocab_size=16384, pad_token_id=None)
    items, masks, _ = work(model, "10k")
    first, second = (timed(lambda: lesion.nll(model, items, masks[:1]))[0] for _ in range(2))
    few = random_items("mixed", 8192, model.config.vocab_size)[:8]
    peer_nll(model, few, 8192)
    compile_layers(model)
    release()
    compiling = timed(lambda: peer_nll(model, few, 8192))[0]
    peer_nll(model, few[:1], 8192)  # a batch of one row is compiled apart
    release()
    with team.some:
        for case in options.cases:
            items, masks, budgets = work(model, case)
            lesion.nll(model, items, masks[:1])
            release()
            for budget in budgets:
                with suppress(torch.OutOfMemoryError):
                    peer_nll(model, items, budget)  # attention plans each new batch shape once
            release()
    return first - second, compiling


def measure(name, options, matrix_rate):
    model = random_model(name)
    ceiling = matrix_rate / (2 * footprint(model, find_routers(model)).active_parameters)
    cases = {case: work(model, case) for case in options.cases}
    items, masks, _ = work(model, "2k")
    lesion.nll(model, items, masks[:1])  # the self-test
    ours = {
        case: sum(map(len, items)) * len(masks) / timed(lambda i=items, m=masks: lesion.nll(model, i, m))[0]
        for case, (items, masks, _) in cases.items()
    }
    release()
    peers = []
    for compiled in (False, True):
        if compiled:
            compile_layers(model)
        peer_nll(model, cases[options.cases[0]][0][:2], 16384)
        peers.append(
            {case: max(peer_rate(model, items, each) for each in sizes) for case, (items, _, sizes) in cases.items()}
        )
    for case, rate in ours.items():
        stock, compiled = (each[case] for each in peers)
        print(
            f"{name:9} {case:5} stock {stock:7,.0f} compiled {compiled:7,.0f} lesion {rate:7,.0f} tok/s "
            f"{rate / max(stock, compiled):.2f}x {rate / ceiling:.0%} of ceiling",
            flush=True,
        )


def run_shape(name, options, team):
    engine.WORTH_COMPILING = 0  # a study is one long job, however small its batches
    torch.cuda.set_per_process_memory_fraction(max(0.3, 1 / len(options.shapes)))
    try:
        first, compiling = warm_up(name, options, team)
        print(f"{name:9} first call +{first:.1f} s; the peer compiles in {compiling:.0f} s", flush=True)
    except Exception:  # the others go on
        traceback.print_exc()
    release()
    torch.cuda.set_per_process_memory_fraction(1.0)
    team.warm.wait()
    with team.alone:
        try:
            if not team.matrix_rate.value:
                team.matrix_rate.value = sustained_rate()
                print(f"{torch.cuda.get_device_name()}: {team.matrix_rate.value / 1e12:.0f} TFLOP/s", flush=True)
            measure(name, options, team.matrix_rate.value)
        except Exception:
            traceback.print_exc()
        release()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=[name for name in SHAPES if name != "command"], help=" ".join(SHAPES)
    )
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    team = argparse.Namespace(
        some=spawn.Semaphore(2),
        warm=spawn.Barrier(len(options.shapes)),
        alone=spawn.Lock(),
        matrix_rate=spawn.Value("d"),
    )
    processes = [spawn.Process(target=run_shape, args=(name, options, team)) for name in options.shapes]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
