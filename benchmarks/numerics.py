"""How close bf16 scores are to fp32, and what the loss of one long item adds to memory.

python benchmarks/numerics.py [SHAPE ...]
"""

import sys

import numpy as np
import torch
from peer import peer_nll
from shapes import random_items, random_model

import lesion
from lesion.engines.hf import engine
from lesion.engines.hf.fast.recurrent import Recurrent
from lesion.engines.hf.head import LogitTransform, token_nll

SMALLER = {
    "granite": {},
    "qwen3": dict(num_hidden_layers=6),
    "gpt-oss": dict(num_hidden_layers=2),
    "qwen3.5": dict(num_hidden_layers=4, num_experts=64, vocab_size=16384),
    "gemma4": dict(num_hidden_layers=6, num_experts=32, vocab_size=16384),
    "glm4.7": dict(num_hidden_layers=4, vocab_size=16384),
}
"""So that fp32 fits."""


def accuracy(shape, **overrides):
    model = random_model(shape, **overrides)
    items = random_items("mixed", 12_000, model.config.vocab_size)
    ours, again = lesion.nll(model, items, [{}, []])
    with Recurrent(model, model.device).applied(packed=False):  # or its library spends minutes choosing tilings
        theirs = peer_nll(model, items, 4096)
        model.float().set_experts_implementation("eager")
        exact = peer_nll(model, items, 4096)
    errors = [np.abs(each - exact).mean() for each in (ours, theirs)]
    print(
        f"{shape}: mean error against fp32 {errors[0]:.1e} (peer {errors[1]:.1e}); "
        f"empty mask {np.abs(again - ours).max()}"
    )


@torch.no_grad()
def loss_memory(tokens=8000, vocabulary=262_144, size=4096):
    head = torch.nn.Linear(size, vocabulary, bias=False, device="cuda", dtype=torch.bfloat16)
    hidden, targets = head.weight.new_empty(tokens, size).normal_(), torch.randint(vocabulary, (tokens,), device="cuda")
    for fused in (True, False):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        token_nll(head, LogitTransform(1.0, None, vocabulary), hidden, targets, fused, sliced=True)
        added = (torch.cuda.max_memory_allocated() - before) / 1e6
        print(
            f"loss of {tokens} tokens, {fused=}: {added:.0f} MB; "
            f"all logits in fp32 take {tokens * vocabulary * 4 / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    engine.WORTH_COMPILING = 0
    for name in sys.argv[1:] or SMALLER:
        accuracy(name, **SMALLER[name])
        torch.cuda.empty_cache()
    if not sys.argv[1:]:
        loss_memory()
