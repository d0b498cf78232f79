import json

import pytest
import torch
from architectures import save_tiny
from safetensors.torch import load_file, save_file
from studies import TOML, scores_of, text_study
from test_run import run

import lesion
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Options
from lesion.tools.check import check_model

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(weight):
    scale = weight.abs().max().float() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale_inv": scale.view(1, 1)}


def nvfp4(weight):
    """Groups of 16 four-bit floats with an FP8 scale each, two to a byte."""
    groups, overall = weight.float().unflatten(1, (-1, 16)), 448 * 6 / weight.abs().max().float()
    scales = (groups.abs().amax(-1) / 6 * overall).to(torch.float8_e4m3fn)
    scaled = (groups * overall / scales.float()[..., None]).flatten(1)
    codes = ((scaled.abs()[..., None] - FP4_VALUES).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    return {
        "weight_packed": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_global_scale": overall.view(1),
    }


FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
FORMATS = {
    "fp8": (
        fp8,
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]},
        "fp8",
    ),
    "nvfp4": (
        nvfp4,
        {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP4}},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
        },
        "compressed-tensors nvfp4-pack-quantized W4A16",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_is_audited_beside_its_parent(name, tmp_path):
    if name == "nvfp4":
        pytest.importorskip("compressed_tensors")
    quantize, settings, label = FORMATS[name]
    folder = tmp_path / "model"
    save_tiny("qwen3_moe", folder)
    study = text_study(tmp_path, 'dtype = "bfloat16"' + TOML)
    parent = run(study, tmp_path / "parent")

    tensors = {}
    for file in list(folder.glob("model*")):
        for key, weight in load_file(file).items() if file.suffix == ".safetensors" else ():
            parts = quantize(weight) if key.endswith("_proj.weight") else {"weight": weight.clone()}
            tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    quantized = run(study, tmp_path / "quantized")
    gaps = (scores_of(quantized) - scores_of(parent)).xs("baseline", level="condition").abs()
    assert 0 < gaps.mean() < 0.03
    assert label in (quantized.path / "report.html").read_text()
    comparison = lesion.compare(parent, quantized)
    assert comparison["differences"]["quantization"] == [None, label] and comparison["same_items"]
    assert check_model(Checkpoint(str(folder)), Options())["exact"]
