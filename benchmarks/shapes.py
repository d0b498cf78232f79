"""Random-weight models of real shapes, and items of realistic lengths."""

import numpy as np
import torch
import transformers


def _shape(layers, hidden, experts, heads, key_heads, vocabulary, **more):
    return dict(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_experts_per_tok=8,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=32768,
        **experts,
        **more,
    )


SHAPES = {
    "granite": (
        "granitemoe",
        _shape(
            24,
            1024,
            {"num_local_experts": 32},
            16,
            8,
            49155,
            intermediate_size=512,
            tie_word_embeddings=True,
            attention_multiplier=1 / 64,
            embedding_multiplier=12.0,
            residual_multiplier=0.22,
            logits_scaling=6.0,
        ),
    ),
    "qwen3": (
        "qwen3_moe",
        _shape(
            48, 2048, {"num_experts": 128}, 32, 4, 151936, moe_intermediate_size=768, head_dim=128, norm_topk_prob=True
        ),
    ),
    "command": (
        "cohere2_moe",
        _shape(
            4,
            4096,
            {"num_experts": 128},
            128,
            8,
            262144,
            intermediate_size=4096,
            head_dim=128,
            num_shared_experts=4,
            expert_selection_fn="sigmoid",
            sliding_window=4096,
        ),
    ),
    "olmoe": ("olmoe", _shape(16, 2048, {"num_experts": 64}, 16, 16, 50304, intermediate_size=1024)),
}
LENGTHS = {"mixed": (220, 0.7, 16, 1024), "short": (30, 0.3, 8, 64), "long": (4000, 0.1, 3000, 5000)}
"""Median, spread of the logarithm, least and most."""


def random_model(shape, device="cuda", dtype=torch.bfloat16, **overrides):
    kind, settings = SHAPES[shape]
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(kind, **settings | overrides)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    if shape != "granite":
        # Tiny embeddings let attention's mean swamp every token, and all of them would take the same few experts.
        model.get_input_embeddings().weight.mul_(50)
    return model


def random_items(lengths, tokens, vocabulary, seed=0):
    median, spread, least, most = LENGTHS[lengths]
    random = np.random.default_rng(seed)
    sizes = np.clip(random.lognormal(np.log(median), spread, 1 + 2 * tokens // median), least, most).astype(int)
    return [
        random.integers(3, vocabulary, size).tolist() for size in sizes[: 1 + np.searchsorted(sizes.cumsum(), tokens)]
    ]


def random_masks(layout, count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {layer: random.permutation(layout.experts)[: layout.experts // 8].tolist() for layer in layout.layers}
        for _ in range(count)
    ]
