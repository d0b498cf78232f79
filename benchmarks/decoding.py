"""17 conditions x 60 items in mixed batches, against batched `generate` run once for each condition.

python benchmarks/decoding.py granite
"""

import sys
from types import SimpleNamespace

import torch
from peer import timed
from shapes import random_masks, random_model

from lesion.core.batching import batches
from lesion.core.conditions import Condition
from lesion.core.requests import Prompt
from lesion.engines.hf.engine import TransformersEngine

CONDITIONS, ITEMS, PROMPT_TOKENS, NEW_TOKENS = 17, 60, 100, 128
SILENT_TOKENIZER = SimpleNamespace(eos_token_id=None, decode=lambda *_, **__: "")


def measure(model):
    model.generation_config.eos_token_id = None  # every row runs its full length
    ids = torch.randint(3, model.config.vocab_size, (ITEMS, PROMPT_TOKENS), device=model.device)
    engine = TransformersEngine(model, ids.tolist(), float("inf"), SILENT_TOKENIZER)
    layout = engine.runner.routers.layout
    conditions = [
        Condition(str(index), layout.resolve(each)) for index, each in enumerate(random_masks(layout, CONDITIONS))
    ]
    groups = batches([PROMPT_TOKENS + NEW_TOKENS] * ITEMS, engine.setup.decode_tokens // CONDITIONS, padded=True)

    def ours():
        for group in groups:
            engine.generate([Prompt(tuple(ids[index].tolist()), NEW_TOKENS) for index in group], conditions)

    def theirs():
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0
        ).cpu()

    first, warm = timed(ours)[0], timed(ours)[0]
    peer = CONDITIONS * min(timed(theirs)[0] for _ in range(2))  # unmasked, so every condition costs it the same
    print(
        f"decoding in {len(groups)} batches: {warm:.1f} s (first call {first:.1f} s); peer {peer:.1f} s: "
        f"{peer / warm:.1f}x"
    )


if __name__ == "__main__":
    measure(random_model(sys.argv[1]))
