"""lesion.nll on a CPU, with masks on, against stock transformers: every architecture at a middling size.

python benchmarks/processor.py [ARCHITECTURE ...] [--dtype float32]
python benchmarks/processor.py --model ibm-granite/granite-3.1-1b-a400m-instruct

One thread, and CPU time, so that other work on the machine matters little.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peer import peer_nll
from shapes import random_items, random_masks

import lesion
from lesion.routing.sites import find_routers

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import architectures

MIDDLING = {32: 512, 16: 64, architectures.VOCABULARY: 8192, 6: 128}
"""In place of the tests' hidden size, head size, vocabulary and window."""
EXPERT_WIDTH = 384


def middling(name, dtype):
    sizes = {
        pattern: EXPERT_WIDTH if "intermediate" in pattern else MIDDLING.get(size, size)
        for pattern, size in architectures.SIZES.items()
    }
    special = architectures.SPECIAL | {
        "granitemoehybrid": architectures.HYBRID | {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 64},
        "dots3_note_text": {"head_dim": 128, "per_layer_config": {2: {"head_dim": 128}, 3: {"head_dim": 128}}},
        "qwen4_exp_text": architectures.SPECIAL["qwen4_exp_text"] | {"indexer_head_dim": 64},
        "nemotron_h": architectures.SPECIAL["nemotron_h"] | {"mamba_num_heads": 16, "mamba_head_dim": 64},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(architectures, "SIZES", sizes)
        patch.setattr(architectures, "SPECIAL", special)
        config = architectures.small_config(transformers.CONFIG_MAPPING[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and ("expert" in key or "router" in key or "gate" in key):
            weight.normal_(0, 0.02)  # some begin at zero
    model.get_input_embeddings().weight.normal_(0, 1)  # or all tokens would take the same experts
    return model


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def compare(name, model, tokens):
    items = random_items("mixed", tokens, model.config.get_text_config().vocab_size)
    masks = random_masks(find_routers(model).layout, 2)
    peer = {}
    for implementation, budget in (("eager", 1024), ("eager", 512), ("grouped_mm", 1024)):
        try:
            model.set_experts_implementation(implementation)
        except ValueError:  # it has only the one
            continue
        if not peer:
            peer_nll(model, items, budget)  # oneDNN compiles a kernel for each shape
        peer[implementation, budget] = seconds(lambda b=budget: peer_nll(model, items, b))
    best = min(peer, key=peer.get)
    model.set_experts_implementation(best[0])
    lesion.nll(model, items, masks[:1])
    works = (lambda: peer_nll(model, items, best[1]), lambda: lesion.nll(model, items, masks))
    peer_seconds, ours = np.min([[seconds(work) for work in works] for _ in range(3)], 0) / [1, len(masks)]
    count = sum(map(len, items))
    print(
        f"{name:24} stock {count / peer_seconds:6,.0f} lesion {count / ours:6,.0f} tok/s {peer_seconds / ours:.2f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model", help="a real checkpoint")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=2800)
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if options.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        compare(options.model, model, options.tokens)
        return
    # A model for images and text is timed by its text model.
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for name in options.names or [name for name in architectures.candidates() if name in causal and name != "doge"]:
        if not transformers.CONFIG_MAPPING[name].sub_configs.keys() & {"text_config"}:
            try:
                compare(name, middling(name, dtype), options.tokens)
            except Exception as error:  # the others go on
                print(f"{name:24} not timed: {error!r:.150}", flush=True)


if __name__ == "__main__":
    main()
