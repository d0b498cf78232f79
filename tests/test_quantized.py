"""Quantized checkpoints against the plain weights that they stand for."""

import json
import shutil

import pytest
import torch
import transformers
from architectures import random_items, save_tiny, small_config
from quantizers import FORMATS, NVFP4, edit_json, quantize, quantize_gpt_oss, rewrite, tensors_in
from studies import TOML, scores_of, text_study
from test_cli import invoke

import lesion
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.streaming.reader import LayerReader
from lesion.engines.protocol import Options
from lesion.engines.sizing import size_up


def unquantized_twin(folder, plain):
    twin = shutil.copytree(folder, folder.parent / "twin")
    rewrite(twin, plain)
    config = json.loads((twin / "config.json").read_text())
    (twin / "config.json").write_text(json.dumps({key: config[key] for key in config if key != "quantization_config"}))
    return twin


def assert_loads_as(folder, plain):
    """Whole and streamed, against stock transformers on the unquantized twin."""
    checkpoint = Checkpoint(str(folder), dtype="float32")
    stock = type(checkpoint.outline).from_pretrained(unquantized_twin(folder, plain), dtype=torch.float32)
    model, ids = checkpoint.load("cpu"), torch.tensor(random_items(9))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=1e-7, rtol=1e-6)
    torch.testing.assert_close(model(input_ids=ids).logits, stock(input_ids=ids).logits)
    layer = LayerReader(checkpoint, pinned=False).read(1)
    torch.testing.assert_close(layer, {name: stock.state_dict()[name] for name in layer}, atol=1e-7, rtol=1e-6)
    assert len(layer) == len(checkpoint.routers.layers[1].state_dict())
    return checkpoint


@pytest.fixture
def folder(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "model", experts=4, num_hidden_layers=2)
    return tmp_path / "model"


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_unpacks_to_its_weights(name, folder):
    assert_loads_as(folder, quantize(folder, name))


def test_modelopt_with_its_settings_in_a_file_of_their_own(folder):
    plain = quantize(folder, "modelopt fp8")
    scales = {f"model.layers.0.self_attn.{part}_proj.{part}_scale": torch.ones(()) for part in "kv"}
    rewrite(folder, tensors_in(folder) | scales, quantization_config=None)
    with pytest.raises(lesion.LesionError, match="as F8_E4M3, with no scales that lesion knows"):
        Checkpoint(str(folder)).load("cpu")
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert assert_loads_as(folder, plain).quantization_on("transformers") == "modelopt FP8 (activations not quantized)"


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "unheard_of"},
        {"quant_method": "awq", "bits": 4},
        {"bits": 4, "group_size": 64},
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
        FORMATS["int4"][1] | {"transform_config": {"config_groups": {"r4": {"apply": [{"location": "input"}]}}}},
    ],
)
def test_what_cannot_be_unpacked_is_refused_before_any_weight_is_fetched(settings, folder):
    edit_json(folder / "config.json", quantization_config=settings)
    for file in list(folder.glob("model*")):
        file.unlink()
    with pytest.raises(lesion.LesionError, match="cannot unpack.*vllm"):
        lesion.run(text_study(folder.parent), folder.parent / "out", progress=False)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("block fp8", "weight_scale_inv", None, "no scales that lesion knows"),
        ("block fp8", "weight_scale_inv", torch.ones(4, 4), "no scales that lesion knows"),
        ("modelopt nvfp4", "weight_scale_2", None, "no scales that lesion knows"),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(32), "no use for, such as .*pre_quant_scale"),
        ("int4", "weight_g_idx", torch.zeros(32, dtype=torch.int32), "no use for, such as .*weight_g_idx"),
        ("w4a4", "weight_global_scale", None, "no use for, such as .*experts.2.up_proj"),
    ],
)
def test_one_expert_with_a_scale_missing_or_unknown_is_refused(name, part, change, message, folder):
    quantize(folder, name)
    tensors = tensors_in(folder) | {f"model.layers.1.mlp.experts.2.up_proj.{part}": change}
    rewrite(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    with pytest.raises(lesion.LesionError, match=message):
        Checkpoint(str(folder)).load("cpu")


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_no_kernel_is_fetched_where_there_is_a_gpu(name, tmp_path, monkeypatch):
    folder, asked = tmp_path / "model", []
    save_tiny(name, folder, experts=4, num_hidden_layers=2, intermediate_size=32)
    plain = quantize_gpt_oss(folder) if name == "gpt_oss" else quantize(folder, "block fp8")
    edit_json(folder / "config.json", attn_implementation="kernels-community/flash-attn3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *given, **_: asked.append(given))
    checkpoint = Checkpoint(str(folder))
    model = checkpoint.load("cpu")
    monkeypatch.undo()
    assert lesion.nll(model, random_items(6), [[1]]).shape == (1, 1) and not asked
    assert size_up("transformers", checkpoint, Options()).weights_bytes == sum(w.nbytes for w in model.parameters())
    edit_json(folder / "config.json", attn_implementation=None)
    assert_loads_as(folder, plain)


def test_command_a_plus_in_w4a4_with_its_vision_tower_and_biases_of_zero(tmp_path):
    folder = tmp_path / "model"
    save_tiny("cohere2_vision", folder, experts=4)
    plain = quantize(folder, "w4a4")
    biases = {
        key.removesuffix("weight") + "bias": torch.zeros(len(weight))
        for key, weight in plain.items()
        if "language_model" in key and key.endswith(("layernorm.weight", "gate.weight", "_proj.weight"))
    }
    rewrite(folder, tensors_in(folder) | biases)
    assert assert_loads_as(folder, plain).inventory.set_aside["biases of zero"] == len(biases) > 0


def test_qwen3_5_in_fp8_with_its_vision_tower_and_draft_layer(tmp_path):
    folder = tmp_path / "model"
    config = small_config(transformers.Qwen3_5MoeConfig, experts=4)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tensors = tensors_in(folder) | {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(8, 8)}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        place, _, fused = key.rpartition(".")
        parts = ["down_proj"] if fused == "down_proj" else ["gate_proj", "up_proj"]
        for expert, weight in enumerate(tensors.pop(key)):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                tensors[f"{place}.{expert}.{part}.weight"] = rows.clone()
    rewrite(folder, tensors)
    set_aside = assert_loads_as(folder, quantize(folder, "block fp8")).inventory.set_aside
    assert set(set_aside) == {"multi-token prediction", "image or audio input"}


def test_deepseek_v4_with_four_bit_experts_under_its_own_names(tmp_path):
    save_tiny("deepseek_v4", tmp_path / "model", experts=4)
    assert_loads_as(tmp_path / "model", quantize(tmp_path / "model", "fp4 under fp8"))


def test_a_quantized_run_gives_the_scores_of_its_twin_and_says_what_it_was(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "model")
    unquantized_twin(tmp_path / "model", quantize(tmp_path / "model", "w4a4"))
    toml = 'dtype = "float32"' + TOML
    quantized = lesion.run(text_study(tmp_path, toml), tmp_path / "a", progress=False)
    twin = lesion.run(text_study(tmp_path, toml.replace('"model"', '"twin"')), tmp_path / "b", progress=False)
    assert (scores_of(quantized) - scores_of(twin)).abs().max() < 1e-5
    assert "W4A4 (activations not quantized)" in (quantized.path / "report.html").read_text()


def test_a_w4a4_checkpoint_is_sized_as_each_engine_holds_it(tmp_path):
    layers, experts, side = 32, 128, 4096
    config = transformers.Cohere2MoeConfig(
        num_hidden_layers=layers, num_experts=experts, hidden_size=side, intermediate_size=side, dtype="bfloat16"
    )
    config.quantization_config = FORMATS["w4a4"][1] | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"]}
    config.save_pretrained(tmp_path)
    checkpoint, routed = Checkpoint(str(tmp_path)), layers * experts * 3 * side * side
    unpacked = size_up("transformers", checkpoint, Options())
    packed = size_up("vllm", checkpoint, Options(tensor_parallel=8))
    bytes_each = (4 + 8 / NVFP4["group_size"]) / 8
    assert unpacked.weights_bytes > 2 * routed and unpacked.streamed
    assert packed.weights_bytes == unpacked.weights_bytes - routed * (2 - bytes_each)
    assert packed.fits and not packed.streamed and 0 < packed.memory_bytes - packed.weights_bytes / 8 < 2e9
    study = text_study(tmp_path, 'engine = "vllm"' + TOML.replace('"model"', '"."'))
    shown = invoke("run", study, "--dry-run", "--tensor-parallel", "8")
    assert f"{packed.weights_bytes / 1e9:.1f} GB of weights" in shown and "cannot run" not in shown

    index = {"metadata": {"total_size": 131 * 10**9}, "weight_map": {}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert size_up("vllm", checkpoint, Options(tensor_parallel=8)).weights_bytes == 131 * 10**9
