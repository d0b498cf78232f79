"""Tiny random-weight builds of every MoE language model in the installed transformers."""

import copy
import dataclasses
import importlib.util
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

EXPERTS, ACTIVE, VOCABULARY = 12, 2, 260

# Anything whose source mentions experts is a candidate, so a new release's architectures arrive unasked.
MENTIONS_EXPERTS = re.compile(r"num_experts|n_routed_experts|num_local_experts")
NOT_CAUSAL_MOE = {"bamba", "moshi", "granite_docling", "diffusion_gemma", "qwen3_omni_moe_thinker"}
WRAPPED = {"cohere2_vision": "cohere2_moe"}

SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_|text_|moe_|projector_|adapter_)?hidden_size|d_model|embed_dim": 32,
    r"(\w+_)?intermediate_size(_mlp)?|(expert_)?ffn_hidden_size": 16,
    r"num_hidden_layers|n_layers|num_layers": 4,
    r"depth": 1,
    r"(swa_)?num_attention_heads|n_heads|num_heads": 4,
    r"(swa_)?num_key_value_heads|kv_n_heads": 4,
    r"(swa_|global_|v_|swa_v_)?head_dim|kv_channels|qk_(rope|nope)_head_dim|(kv|q|o)_lora_rank": 16,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": ACTIVE,
    r"n_group|num_expert_group": 3,
    r"topk_group": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"linear_(key_|value_)?head_dim|index_head_dim": 16,
    r"linear_num_(key_|value_)?heads|index_n_heads": 4,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
}

HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
INDEXER = dict(indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=64, indexer_compress_ratio=2)
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4], "partial_rotary_factor": 1.0}
SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": ACTIVE},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note_text": {"per_layer_config": {}},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [16, 16],
        "head_dim": 16,
        "hidden_size": 64,
        "rope_parameters": MROPE,
    },
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 8},
    "glm4v_moe_text": {"head_dim": 16, "rope_parameters": MROPE},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": {**HYBRID, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "hy_v4_vl_text": {"rope_parameters": MROPE},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "muse_spark": {"out_hidden_size": 128},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8)},
    "dots3_note_vision_encoder": {
        "mlp_layer_types": ["dense"] * 4,
        "pyramid_num_routed": [0] * 4,
        "adapter_in_dim": 32,
        "adapter_out_dim": 32,
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1, "num_hidden_layers": 10},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2, "num_layers": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"]},
    "qwen4_exp_text": {**INDEXER, "hc_lowrank": 8},
    "step3p5": {"sliding_window": 64, "num_sliding_attention_heads": 4},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}


def candidates():
    names = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    models = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    found = set(WRAPPED)
    for name in names - NOT_CAUSAL_MOE:
        module = configuration_auto.model_type_to_module_name(name)
        source = models / module / f"modeling_{module}.py"
        if source.exists() and MENTIONS_EXPERTS.search(source.read_text()):
            found.add(name)
    return sorted(found)


def small_config(config_class, **overrides):
    settings = {}
    default = config_class()
    for field in dataclasses.fields(config_class):
        value = vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[field.name] = small_config(type(value))
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, field.name):
                settings[field.name] = size
    return config_class(**{**settings, **copy.deepcopy(SPECIAL.get(config_class.model_type, {})), **overrides})


def tiny(name, seed=0, **overrides):
    if name in WRAPPED:
        overrides["text_config"] = small_config(transformers.CONFIG_MAPPING[WRAPPED[name]])
    config = small_config(transformers.CONFIG_MAPPING[name], **overrides)
    causal = name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = sum(p.numel() for p in auto.from_config(copy.deepcopy(config)).parameters())
    assert size < 3e7, f"{name} is not tiny ({size:,} parameters): add its sizes to SPECIAL"
    torch.manual_seed(seed)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            # Selection biases start at zero and some routers too, which would hide the leaks that matter.
            if re.search(r"e_score_correction_bias|expert_bias|balancing_biases", key) or tensor.is_floating_point() and tensor.ndim > 1 and re.search(r"expert|router|gate|mlp", key):
                tensor.normal_(0, 0.2)
    return model
