"""Random-weight models of real shapes, and items of realistic lengths."""

import copy

import numpy as np
import torch
import transformers

# What is not named is the configuration class's default.
SHAPES = {
    "gpt-oss": ("gpt_oss", dict(num_hidden_layers=24, num_local_experts=32)),
    "qwen3.5": ("qwen3_5_moe_text", dict(num_hidden_layers=20)),
    "qwen1.5": ("qwen2_moe", dict(num_hidden_layers=24)),
    "gemma4": ("gemma4_text", dict(
        num_hidden_layers=18, hidden_size=2816, intermediate_size=2112, num_attention_heads=16, num_key_value_heads=8,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
        hidden_size_per_layer_input=0, sliding_window=1024, final_logit_softcapping=30.0,
    )),
    "glm4.7": ("glm4_moe_lite", dict(num_hidden_layers=24)),
    "deepseek2": ("deepseek_v2", dict(
        num_hidden_layers=27, first_k_dense_replace=1, intermediate_size=10944, hidden_size=2048, vocab_size=102400,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None, n_routed_experts=64, num_experts_per_tok=6,
        moe_intermediate_size=1408, n_group=1, topk_group=1, max_position_embeddings=32768,
    )),
    "qwen3": ("qwen3_moe", dict(num_hidden_layers=24, head_dim=128, norm_topk_prob=True)),
    "granite": ("granitemoe", dict(
        num_hidden_layers=24, hidden_size=1024, num_local_experts=32, num_experts_per_tok=8, intermediate_size=512,
        num_attention_heads=16, num_key_value_heads=8, vocab_size=49155, tie_word_embeddings=True,
        attention_multiplier=1 / 64, embedding_multiplier=12.0, residual_multiplier=0.22, logits_scaling=6.0,
        max_position_embeddings=32768,
    )),
    "command": ("cohere2_moe", dict(
        num_hidden_layers=4, hidden_size=4096, num_experts=128, num_experts_per_tok=8, intermediate_size=4096,
        num_attention_heads=128, num_key_value_heads=8, head_dim=128, vocab_size=262144, num_shared_experts=4,
        expert_selection_fn="sigmoid", sliding_window=4096, max_position_embeddings=32768,
    )),
    # Nothing was tuned on these.
    "ernie4.5": ("ernie4_5_moe", dict(num_hidden_layers=28)),
    "lfm2": ("lfm2_moe", dict(
        num_hidden_layers=24, layer_types=["conv", "conv", "full_attention", "conv"] * 6
    )),
}  # fmt: skip
LENGTHS = {"mixed": (180, 0.8, 16, 1024), "short": (30, 0.3, 8, 64), "long": (4000, 0.1, 3000, 5000)}
"""Median, spread of the logarithm, least and most."""


def random_model(shape, device="cuda", dtype=torch.bfloat16, **overrides):
    kind, settings = copy.deepcopy(SHAPES[shape])
    settings |= overrides
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][: settings["num_hidden_layers"]]
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    if shape not in ("granite", "gemma4"):  # these scale their embeddings themselves
        # Tiny embeddings let attention's mean swamp every token, and all of them would take the same few experts.
        model.get_input_embeddings().weight.mul_(50)
        if config.tie_word_embeddings:  # or each token would give itself a logit in the thousands
            last_norm = [part for name, part in model.model.named_children() if "norm" in name][-1]
            last_norm.weight.div_(500)
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")) and not weight.any():  # some routers begin at zero
            weight.normal_(0, 0.02)
        if shape == "gemma4":  # or its random weights are chaotic in bf16
            weight.mul_(1 / 16 if "q_norm" in name else 0.05 if ".post_" in name else 1)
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
