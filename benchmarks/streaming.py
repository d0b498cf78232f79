"""Layer streaming under a memory cap, against the resident model and accelerate's offloading.

python benchmarks/streaming.py FOLDER    # writes a checkpoint of 57 GB there: four layers of Command A+'s shape
"""

import gc
import sys
from pathlib import Path

import torch
import transformers
from peer import peer_nll, timed
from shapes import random_items, random_masks, random_model

from lesion.core.batching import batches
from lesion.core.conditions import Condition
from lesion.core.requests import Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.streaming import StreamedModel
from lesion.engines.protocol import Job

CAP, TOKENS, CONDITIONS = 28 * 10**9, 250_000, 14


def release():
    gc.collect()
    torch.cuda.empty_cache()


def rate(engine, items, conditions):
    groups = batches([len(item) for item in items], engine.setup.batch_tokens, padded=False)
    layout = engine.runner.routers.layout
    masks = [Condition(str(index), layout.resolve(each)) for index, each in enumerate(random_masks(layout, conditions))]
    jobs = [Job([Span(tuple(items[index])) for index in group], masks) for group in groups]
    seconds, scores = timed(lambda: list(engine.score(jobs, lambda _: None)))
    return sum(map(len, items)) * conditions / seconds, sum(each[0].sum() for each in scores) / sum(each.shape[1] for each in scores)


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
    opening, engine = timed(lambda: TransformersEngine(StreamedModel(Checkpoint(str(folder)), torch.device("cuda", 0)), items, float("inf"), memory=CAP))
    streamed, nll = rate(engine, items, CONDITIONS)
    print(f"streamed: {streamed:,.0f} tok/s, {streamed / resident:.0%} of resident; mean NLL {nll:.4f}; opening {opening:.0f} s")
    print(f"  peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of {CAP / 1e9:.0f}; batches of {engine.setup.batch_tokens}", flush=True)
    engine.close()
    del engine
    release()
    torch._C._host_emptyCache()

    # One layer is all that fits beside the activations, so every layer is offloaded.
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0) | {"model.layers": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=places, experts_implementation="grouped_mm")
    for budget in (4096, 8192, 16384, 32768):
        rows = sorted(items, key=len)[len(items) // 2 :][: 2 * (budget // 300)]
        try:
            offloaded = sum(map(len, rows)) / timed(lambda r=rows, b=budget: peer_nll(model, r, b))[0]
        except torch.OutOfMemoryError:
            break
        print(f"accelerate, batches of {budget}: {offloaded:,.0f} tok/s; streaming is {streamed / offloaded:.1f}x", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
