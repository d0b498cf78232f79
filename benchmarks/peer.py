"""transformers at its best: its default attention, length-sorted padded batches, and no mask to pay for."""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from lesion.engines.hf.fast.recurrent import Recurrent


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


def peer_rate(model, items, budget):
    """Tokens a second at this batch size, or at the largest half of it that fits."""
    while True:
        graphs = counters["stats"]["unique_graphs"]
        try:
            seconds = timed(lambda b=budget: peer_nll(model, items, b))[0]
        except torch.OutOfMemoryError:
            if budget < 1024:
                raise
            budget //= 2
            continue
        if counters["stats"]["unique_graphs"] == graphs:  # compiling is not counted against the peer
            return sum(map(len, items)) / seconds


def library_kernels(model):
    """The peer gets flash-linear-attention with lesion's tilings. Its own search for them takes minutes."""
    return Recurrent(model, model.device).applied(packed=False)


def compile_layers(model):
    source = sys.modules[type(model).__module__]
    if scan := getattr(source, "torch_chunk_gated_delta_rule", None):  # tracing its library takes many minutes
        source.torch_chunk_gated_delta_rule = torch.compiler.disable(scan)
    for layer in model.get_decoder().layers:
        layer.compile(dynamic=True)
