"""Stock transformers at its best: sdpa, length-sorted padded batches, and no mask to pay for."""

import time

import numpy as np
import torch
import torch.nn.functional as F


def timed(work):
    """Seconds and result. Every piece of work here ends by copying its result to the host."""
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


@torch.inference_mode()
def peer_nll(model, items, budget):
    order = sorted(range(len(items)), key=lambda index: -len(items[index]))
    results, start = [], 0
    while start < len(order):
        width = len(items[order[start]])
        rows = [items[index] for index in order[start : start + max(1, budget // width)]]
        labels = torch.from_numpy(np.array([row + [-100] * (width - len(row)) for row in rows])).to(model.device)
        # Right padding needs no attention mask, which keeps sdpa on its fastest kernel.
        logits = model(input_ids=labels.clamp(min=0), use_cache=False).logits
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        pieces = zip(logits.flatten(0, 1).split(4096), targets.flatten().split(4096), strict=True)
        losses = torch.cat([F.cross_entropy(piece.float(), wanted, reduction="none") for piece, wanted in pieces])
        results.append(losses.view_as(targets).sum(1) / (targets >= 0).sum(1))
        start += len(rows)
        del logits, pieces
    return torch.cat(results).cpu().numpy()[np.argsort(order)]


def best_peer(model, items, budgets, implementations):
    """Tokens a second, and the settings that gave them. Leaves the model on the best experts implementation."""
    rates = {}
    for implementation in implementations:
        model.set_experts_implementation(implementation)
        for budget in budgets:
            try:
                if model.device.type == "cuda":
                    peer_nll(model, items, budget)  # attention plans each new batch shape once
                rates[implementation, budget] = (
                    sum(map(len, items)) / timed(lambda b=budget: peer_nll(model, items, b))[0]
                )
            except torch.OutOfMemoryError:
                break
    best = max(rates, key=rates.get)
    model.set_experts_implementation(best[0])
    return rates[best], best
