"""Tiny random-weight builds of every MoE language model in the installed transformers."""

import copy
import dataclasses
import importlib.util
import re
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto import configuration_auto, modeling_auto

EXPERTS, ACTIVE, VOCABULARY = 12, 2, 260

# Anything whose source mentions experts is a candidate, so a new release's architectures arrive unasked.
MENTIONS_EXPERTS = re.compile(r"num_experts|n_routed_experts|num_local_experts")
NOT_CAUSAL_MOE = {"bamba", "moshi", "granite_docling", "diffusion_gemma", "qwen3_omni_moe_thinker"}
WRAPPED = {"cohere2_vision": "cohere2_moe"}

SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_|text_|moe_|projector_|adapter_)?hidden_size|d_model|embed_dim": 32,
    r"(\w+_)?intermediate_size(_mlp)?|expert_ffn_hidden_size": 16,
    r"ffn_hidden_size": 32,
    r"sliding_window(_size)?": 6,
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
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "cohere2_moe": {"num_shared_experts": 2, "expert_selection_fn": "sigmoid"},
    "deepseek_v4": {"mlp_layer_types": ["moe"] * 4},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note_text": {"head_dim": 32, "per_layer_config": {2: {"head_dim": 32}, 3: {"head_dim": 32}}},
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
    "step3p5": {"num_sliding_attention_heads": 4},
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


def small_config(config_class, experts=EXPERTS, **overrides):
    settings = {}
    default = config_class()
    for field in dataclasses.fields(config_class):
        value = vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[field.name] = small_config(type(value), experts)
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, field.name):
                settings[field.name] = experts if size == EXPERTS else size
    return config_class(**{**settings, **copy.deepcopy(SPECIAL.get(config_class.model_type, {})), **overrides})


def tiny(name, seed=0, experts=EXPERTS, **overrides):
    if name in WRAPPED:
        overrides["text_config"] = small_config(transformers.CONFIG_MAPPING[WRAPPED[name]], experts)
    config = small_config(transformers.CONFIG_MAPPING[name], experts, **overrides)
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
            if (
                re.search(r"e_score_correction_bias|expert_bias|balancing_biases", key)
                or tensor.is_floating_point()
                and tensor.ndim > 1
                and re.search(r"expert|router|gate|mlp", key)
            ):
                tensor.normal_(0, 0.2)
    return model


def without_experts(name, model, removed):
    """A smaller model in which these experts do not exist. Every layer must lose as many."""
    count = len(next(iter(removed.values())))
    smaller = tiny(name, experts=EXPERTS - count)
    whole = model.state_dict()
    for key, target in smaller.state_dict().items():
        source = whole[key]
        if source.shape != target.shape:
            gone = removed[int(re.search(r"\.(\d+)\.", key)[1])]
            dim = next(dim for dim in range(source.ndim) if source.shape[dim] != target.shape[dim])
            rows_each = (source.shape[dim] - target.shape[dim]) // count
            source = source.index_select(
                dim, torch.tensor([r for r in range(source.shape[dim]) if r // rows_each not in gone])
            )
        target.copy_(source)
    for path, module in model.named_modules():
        if type(module).__name__ == "JetMoeAttention":  # its experts are no MLP experts, and all stay
            smaller.set_submodule(path, module)
    return smaller


def plain_nll(model, tokens, start=1):
    """Stock transformers on one item."""
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits[0].double()
    return torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[0, start:]).item()


def random_items(*lengths, seed=0):
    stream = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY - 4, (length,), generator=stream).tolist() for length in lengths]


def byte_tokenizer(template=None):
    """A token for each byte, after three special ones. `template` is such as "<s> $A"."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if template:
        core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def save_tiny(name, folder, **overrides):
    model = tiny(name, **overrides)
    model.save_pretrained(folder, max_shard_size="100KB")
    byte_tokenizer().save_pretrained(folder)
    return model
