"""lesion.nll on a GPU, with masks and leak counting on, against stock and compiled transformers and the ceiling.

python benchmarks/scoring.py                        # every case; needs 80 GB and a core for each shape
python benchmarks/scoring.py command --cases mixed   # the largest runs alone

Each shape has a process. All first compile, side by side, on a model of a few layers; then each in turn has the GPU to
itself, and is timed at full depth.
"""

import argparse
import gc
import multiprocessing
import time
import traceback
from contextlib import suppress

import torch
from peer import compile_layers, library_kernels, peer_nll, peer_rate, timed
from shapes import SHAPES, random_items, random_masks, random_model

import lesion
from lesion.engines.hf import engine
from lesion.engines.hf.memory import footprint
from lesion.routing.sites import find_routers

CASES = {
    "mixed": ("mixed", 110_000, 4, [16384, 8192]),
    "short": ("short", 32_000, 2, [20480]),
    "long": ("long", 30_000, 2, [18432]),
    "few": ("mixed", 5_000, 10, [4096]),
}
"""Lengths, tokens, masks, and the peer's batch sizes. Stock, the slower peer, tries only the first."""
FEW_LAYERS = {"qwen3.5": 4, "lfm2": 4, "command": 4, "gemma4": 12}
"""One of each kind. Others need 2."""


def work(model, case):
    lengths, tokens, masks, budgets = CASES[case]
    items = random_items(lengths, tokens, model.config.vocab_size)
    return items, random_masks(find_routers(model).layout, masks), budgets


def release():
    gc.collect()
    torch.cuda.empty_cache()


def sustained_rate(seconds=1):
    """Operations a second in large bf16 products, once the clock has settled under the load."""
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    count = int(seconds * 600)
    for _ in range(2):
        elapsed = timed(lambda: [(left @ right)[0, 0].clone() for _ in range(count)][-1].item())[0]
    rate = count * 2 * 8192**3 / elapsed
    print(f"{torch.cuda.get_device_name()}: {rate / 1e12:.0f} TFLOP/s", flush=True)
    return rate


def warm_up(name, options):
    """Returns the seconds that lesion's first call took beyond its second."""
    model = random_model(name, num_hidden_layers=FEW_LAYERS.get(name, 2), vocab_size=16384, pad_token_id=None)
    items, masks, _ = work(model, "few")
    first, second = (timed(lambda: lesion.nll(model, items, masks[:1]))[0] for _ in range(2))
    lesion.nll(model, work(model, "long")[0][:1], masks[:1])
    if name not in options.stock_only:
        compile_layers(model)
    with library_kernels(model):
        for rows in (8, 1):  # a batch of one row is compiled apart
            peer_nll(model, items[:rows], 8192)
        for case in options.cases if model.config._attn_implementation == "sdpa" else ():
            items, _, budgets = work(model, case)
            for budget in budgets:
                with suppress(torch.OutOfMemoryError):
                    peer_nll(model, items, budget)  # attention plans each new batch shape once
            release()
    return first - second


def measure(name, options, matrix_rate):
    model = random_model(name)
    ceiling = matrix_rate / (2 * footprint(model, find_routers(model)).active_parameters)
    cases = {case: work(model, case) for case in options.cases}
    few, masks, _ = work(model, "few")
    lesion.nll(model, few, masks[:1])  # the self-test
    ours = {
        case: sum(map(len, items)) * len(masks) / timed(lambda i=items, m=masks: lesion.nll(model, i, m))[0]
        for case, (items, masks, _) in cases.items()
    }
    print(
        f"{name:9} ceiling {ceiling:,.0f};",
        *(f"{case} {rate / ceiling:.1%}" for case, rate in ours.items()),
        flush=True,
    )
    release()
    with library_kernels(model):
        peer_nll(model, few[:2], 8192)
        stock = {case: peer_rate(model, items, sizes[0]) for case, (items, _, sizes) in cases.items()}
        compiled = dict.fromkeys(cases, 0)
        if name not in options.stock_only:
            compile_layers(model)
            peer_nll(model, few[:2], 8192)
            compiled = {
                case: max(peer_rate(model, items, size) for size in sizes) for case, (items, _, sizes) in cases.items()
            }
    for case, rate in ours.items():
        print(
            f"{name:9} {case:5} stock {stock[case]:7,.0f} compiled {compiled[case]:7,.0f} lesion {rate:7,.0f} tok/s "
            f"{rate / max(stock[case], compiled[case]):.2f}x",
            flush=True,
        )


def run_shape(name, options, connection):
    engine.WORTH_COMPILING = 0  # a study is one long job, however small its batches
    torch.cuda.set_per_process_memory_fraction(max(0.2, 1 / len(options.shapes)))
    try:
        print(f"{name:9} first call +{warm_up(name, options):.1f} s", flush=True)
    except torch.OutOfMemoryError:  # the others took the room; what is missing compiles in its turn
        traceback.print_exc()
    release()
    torch.cuda.set_per_process_memory_fraction(1.0)
    connection.send("warm")
    matrix_rate = connection.recv() or sustained_rate()
    measure(name, options, matrix_rate)
    release()
    connection.send(matrix_rate)


def answer(process, connection, seconds):
    """What a shape's process sends next. One that fails or takes too long is ended, and the others go on."""
    with suppress(EOFError):
        if connection.poll(max(0, seconds)):
            return connection.recv()
    print(f"{process.name} gave no answer", flush=True)
    process.kill()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=[name for name in SHAPES if name != "command"], help=" ".join(SHAPES)
    )
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--stock-only", nargs="*", default=[], help="shapes whose peer is not compiled")
    parser.add_argument("--patience", type=float, nargs=2, default=[600, 300], help="seconds to warm up, and a turn")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    deadline, shapes = time.monotonic() + options.patience[0], []
    for name in options.shapes:
        ours, theirs = spawn.Pipe()
        shapes.append((spawn.Process(target=run_shape, args=(name, options, theirs), name=name, daemon=True), ours))
        shapes[-1][0].start()
        theirs.close()
    matrix_rate = None
    for process, connection in [shape for shape in shapes if answer(*shape, deadline - time.monotonic())]:
        connection.send(matrix_rate)
        matrix_rate = answer(process, connection, options.patience[1]) or matrix_rate


if __name__ == "__main__":
    main()
