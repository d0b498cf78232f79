"""Write a checkpoint in each published quantized format, and return the weights that it then stands for.

Codes and scales are drawn at random and multiplied out here, or by compressed-tensors itself.
"""

import json
import math

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def tensors_in(folder):
    return {key: value.clone() for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def rewrite(folder, tensors, **config):
    for file in list(folder.glob("model*")):
        file.unlink()
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def in_blocks(values, scales, height, width):
    result = values.float().clone()
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            result[row * height : (row + 1) * height, column * width : (column + 1) * width] *= scales[row, column]
    return result


def four_bits(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], E2M1[codes.long()]


def block_fp8(weight):
    """Blocks of 12, so that those at the edges are cut short, as in DeepSeek's 576 rows of 128."""
    codes = torch.randn(weight.shape).to(FP8)
    scales = 0.05 + torch.rand([math.ceil(side / 12) for side in weight.shape]) / 5
    return {"weight": codes, "weight_scale_inv": scales}, in_blocks(codes, scales, 12, 12)


def deepseek_fp4(weight):
    (packed, values), powers = four_bits(weight.shape), torch.randint(-6, -3, (len(weight), weight.shape[1] // 16))
    scale = (powers + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": packed.view(torch.int8), "scale": scale}, in_blocks(values, 2.0**powers, 1, 16)


def modelopt_fp8(weight):
    codes, scale = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(FP8), (1 + torch.rand(())) / 1000
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.rand(())}, codes.float() * scale


def modelopt_nvfp4(weight):
    (packed, values), overall = four_bits(weight.shape), (1 + torch.rand(())) / 5000
    scales = (100 + 300 * torch.rand(len(weight), weight.shape[1] // 16)).to(FP8)
    parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.rand(())}
    return parts, in_blocks(values, scales.float() * overall, 1, 16)


def compressed(layout, weights, activations=None):
    def quantize(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme, fake_quantize

        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        height, width = weights.get("block_structure") or (1, weights.get("group_size") or weight.shape[1])
        grid = (math.ceil(len(weight) / height), math.ceil(weight.shape[1] / width))
        parts = {"weight": weight, "weight_scale": (1 + torch.rand(grid)) * weight.std() / 4}
        if weights["strategy"] == "tensor_group":
            parts["weight_global_scale"] = torch.tensor([300.0]) + 100 * torch.rand(1)
            parts["weight_scale"] = (parts["weight_scale"] * parts["weight_global_scale"]).to(FP8).float()
        if not weights.get("symmetric", True):
            parts["weight_zero_point"] = torch.randint(-3, 3, grid, dtype=torch.int8)
        scale, zero, overall = (parts.get(f"weight_{name}") for name in ("scale", "zero_point", "global_scale"))
        meant = fake_quantize(weight, scale, zero, scheme.weights, global_scale=overall)
        parts = BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)
        return parts | ({"input_global_scale": torch.ones(1)} if activations else {}), meant

    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return quantize, settings | {"quantization_status": "compressed", "ignore": ["lm_head", "re:.*mlp.gate$"]}


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
FORMATS = {
    "block fp8": (block_fp8, {"quant_method": "fp8", "weight_block_size": [12, 12], "activation_scheme": "dynamic"}),
    "fp4 under fp8": (deepseek_fp4, {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}),
    "modelopt fp8": (modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "w4a4": compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
    "int4": compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}),
    "int8": compressed("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8 channel": compressed("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "fp8 block": compressed(
        "float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [12, 12]}
    ),
}


def quantize(folder, name):
    """Turns the projections in `folder` into this format. Returns all the tensors, unquantized."""
    make, settings = FORMATS[name]
    torch.manual_seed(0)
    plain, stored = tensors_in(folder), {}
    for key, weight in plain.items():
        if key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")) and "vision" not in key:
            parts, plain[key] = make(weight)
            stored |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[key] = weight
    rewrite(folder, stored, quantization_config=settings)
    return plain


def quantize_gpt_oss(folder):
    """MXFP4: [expert, output, groups of 32 inputs, 16 bytes], and a power of two for each group."""
    torch.manual_seed(0)
    plain, stored = tensors_in(folder), {}
    for key, weight in plain.items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks, values = four_bits((experts, outputs, inputs // 32, 32))
            powers = torch.randint(-6, -3, blocks.shape[:3])
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": (powers + 127).to(torch.uint8)}
            plain[key] = (values * 2.0 ** powers[..., None]).flatten(2).mT
        else:
            stored[key] = weight
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": spared})
    return plain
