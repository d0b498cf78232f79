"""Layer streaming under a memory cap, against the resident model and accelerate's offloading.

python benchmarks/streaming.py FOLDER    # writes a checkpoint of 57 GB there: four layers of Command A+'s shape
"""

import gc
import sys
from pathlib import Path

import torch
from accelerate import cpu_offload
from peer import peer_nll, timed
from shapes import random_items, random_masks, random_model

from lesion.core.batching import batches
from lesion.core.conditions import Condition
from lesion.core.requests import Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job

CAP, TOKENS, CONDITIONS = 32 * 10**9, 250_000, 14


def release():
    gc.collect()
    torch.cuda.empty_cache()


def rate(engine, items, conditions):
    groups = batches([len(item) for item in items], engine.setup.batch_tokens, padded=False)
    layout = engine.runner.routers.layout
    masks = [Condition(str(index), layout.resolve(each)) for index, each in enumerate(random_masks(layout, conditions))]
    jobs = [Job([Span(tuple(items[index])) for index in group], masks) for group in groups]
    seconds, scores = timed(lambda: list(engine.score(jobs, lambda _: None)))
    return sum(map(len, items)) * conditions / seconds, sum(each[0].sum() for each in scores) / sum(
        each.shape[1] for each in scores
    )


def main(folder):
    model = random_model("command")
    items = random_items("mixed", TOKENS, model.config.vocab_size)
    engine = TransformersEngine(model, items, float("inf"))
    resident, nll = rate(engine, items, 3)
    print(f"resident: {resident:,.0f} tok/s; mean NLL {nll:.4f}", flush=True)
    print(f"saved in {timed(lambda m=model: m.save_pretrained(folder, max_shard_size='5GB'))[0]:.0f} s", flush=True)
    del model, engine
    release()

    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    opening, engine = timed(
        lambda: TransformersEngine(
            StreamedModel(Checkpoint(str(folder)), torch.device("cuda", 0)), items, float("inf"), memory=CAP
        )
    )
    streamed, nll = rate(engine, items, CONDITIONS)
    print(
        f"streamed: {streamed:,.0f} tok/s, {streamed / resident:.0%} of resident; mean NLL {nll:.4f}; "
        f"opening {opening:.0f} s"
    )
    print(
        f"  peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of {CAP / 1e9:.0f}; "
        f"batches of {engine.setup.batch_tokens}",
        flush=True,
    )
    engine.close()
    del engine
    release()
    torch._C._host_emptyCache()

    # No layer fits beside the peer's logits, so each is offloaded. They share one host copy, which costs the same to
    # move.
    model = random_model("command", num_hidden_layers=1)
    host_copy = {name: weight.cpu() for name, weight in model.model.layers[0].state_dict().items()}
    cpu_offload(model.model.layers[0], torch.device("cuda", 0), state_dict=host_copy)
    model.model.layers.extend([model.model.layers[0]] * 3)
    model.config.num_hidden_layers, model.config.layer_types = 4, model.config.layer_types * 4
    model.set_experts_implementation("grouped_mm")
    release()
    peer_nll(model, items[:1], 1024)
    for budget in (16384, 24576, 32768):
        rows = random_items("mixed", 4 * budget, 250)
        rows = [(row * 16)[:256] for row in rows[: budget // 256]]  # one full batch with no padding
        release()
        try:
            offloaded = sum(map(len, rows)) / timed(lambda r=rows, b=budget: peer_nll(model, r, b))[0]
        except torch.OutOfMemoryError:
            break
        print(
            f"accelerate, batches of {budget}: {offloaded:,.0f} tok/s; streaming is {streamed / offloaded:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
