"""Checkpoints as people bring them."""

import re
from contextlib import closing

import pytest
import torch
import transformers
from architectures import plain_nll, random_items, save_tiny
from huggingface_hub import utils as hub
from quantizers import edit_json, rewrite, tensors_in
from safetensors.torch import save_file
from studies import text_study

import lesion
from lesion.core.conditions import BASELINE
from lesion.core.requests import Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import open_transformers
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.opening import choose_device, place, require_room
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job, Options

ITEMS = random_items(9, 4)


@pytest.fixture
def folder(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "model")
    return tmp_path / "model"


def test_end_tokens_are_those_that_transformers_stops_at(folder):
    edit_json(folder / "config.json", eos_token_id=9)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 5])
    assert Checkpoint(str(folder)).end_tokens == [2, 5, 7]
    (folder / "generation_config.json").unlink()
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == 9
    assert Checkpoint(str(folder)).end_tokens == [2, 9]


@pytest.mark.parametrize("name", ["{}/gone", "./gone", "../gone", "~/gone", "models/old/gone"])
def test_a_folder_that_has_moved_is_not_taken_for_a_private_model(name, tmp_path):
    with pytest.raises(lesion.LesionError, match="no such folder.*`model` in the study, or with --model.$"):
        Checkpoint(name.format(tmp_path))


def test_loading_is_silent_and_a_run_leaves_transformers_settings_as_found(folder, capfd):
    def settings():
        logging = transformers.logging
        return logging.get_verbosity(), logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()

    before, _ = settings(), capfd.readouterr()
    Checkpoint(str(folder)).load("cpu")
    assert capfd.readouterr().err == ""
    lesion.run(text_study(folder.parent), folder.parent / "out", until="atlas", progress=False)
    assert settings() == before


def resident(folder):
    return Checkpoint(str(folder)).load("cpu")


def streamed(folder):
    model = StreamedModel(Checkpoint(str(folder)), torch.device("cpu"))
    try:
        for layer in range(len(model.routers.layers)):
            with model.hold(layer):
                pass
    finally:
        model.close()


EXPERT = "model.layers.3.mlp.experts.{}.up_proj.weight"


@pytest.mark.parametrize("opened", [resident, streamed])
@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"model.layers.1.self_attn.q_proj.weight_scale": torch.ones(1)}, {}, "1 tensors .* no use for"),
        ({"model.layers.1.self_attn.q_proj.bias": torch.ones(64)}, {}, "no use for, such as .*q_proj.bias"),
        ({"model.layers.1.self_attn.q_proj.lora_A.weight": torch.ones(2, 32)}, {}, "no use for, such as .*lora_A"),
        ({}, {"num_hidden_layers": 3}, "no use for, such as model.layers.3"),
        ({}, {"num_hidden_layers": 5}, "lacks 11 weights, such as model.layers.4"),
        ({"model.layers.3.self_attn.q_proj.weight": None}, {}, "lacks 1 weights"),
        ({"lm_head.weight": None, "output.weight": torch.ones(260, 32)}, {}, "names that transformers does not know"),
        ({"lm_head.weight": None}, {}, "lacks 1 weights, such as lm_head"),
        ({EXPERT.format(5): None}, {}, "layers.3.mlp.experts.gate_up_proj in another size"),
        ({EXPERT.format(12): torch.ones(16, 32)}, {}, "layers.3.mlp.experts.gate_up_proj in another size"),
        ({}, {"vocab_size": 300}, "in another size than its config.json"),
        ({EXPERT.format(5): torch.ones(16, 32, dtype=torch.int8)}, {}, "as I8, with no scales"),
        ({EXPERT.format(5): torch.full((16, 32), torch.nan)}, {}, "layers.3.mlp.experts.gate_up_proj .* holds NaN"),
        ({EXPERT.format(5): torch.full((16, 32), 1e6)}, {"dtype": "float16"}, "too large for float16"),
    ],
)
def test_no_tensor_is_dropped_made_up_or_damaged_in_silence(changes, config, message, opened, folder):
    tensors = tensors_in(folder) | changes
    rewrite(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None}, **config)
    with pytest.raises(lesion.LesionError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("name", "extra", "config"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe", "model.layers.4.mlp.experts.0.up_proj.weight", {"num_nextn_predict_layers": 1}),
        ("qwen3_5_moe", "mtp.layers.0.mlp.gate.weight", {}),
        ("qwen3_5_moe", "model.visual.blocks.0.attn.qkv.weight", {}),
        ("qwen3_moe", "model.layers.0.self_attn.rotary_emb.inv_freq", {}),
        ("qwen3_moe", "model.layers.0.self_attn.k_scale", {}),
    ],
)
def test_tensors_that_scoring_never_needs_are_accounted_for(name, extra, config, tmp_path):
    model = save_tiny(name, tmp_path)
    rewrite(tmp_path, tensors_in(tmp_path) | {extra: torch.ones(16, 32)}, **config)
    assert Checkpoint(str(tmp_path)).inventory.set_aside.total() == 1
    assert plain_nll(resident(tmp_path), ITEMS[0]) == plain_nll(model, ITEMS[0])
    streamed(tmp_path)


@pytest.mark.parametrize("setting", ["output_router_logits", "output_hidden_states", "output_attentions"])
@pytest.mark.parametrize("streams", [False, True])
def test_what_config_json_asks_to_return_changes_no_score(setting, streams, folder):
    expected = plain_nll(resident(folder), ITEMS[0])
    edit_json(folder / "config.json", **{setting: True})
    checkpoint = Checkpoint(str(folder))
    model = StreamedModel(checkpoint, torch.device("cpu")) if streams else checkpoint.load("cpu")
    with closing(TransformersEngine(model, ITEMS, 0)) as engine:
        scores = next(engine.score([Job([Span(tuple(ITEMS[0]))], [BASELINE])], lambda _: None))
    assert scores.mean() == pytest.approx(expected, abs=1e-5)


def test_the_weights_that_config_json_names_are_the_ones_checked(folder):
    tensors = tensors_in(folder)
    rewrite(folder, tensors, transformers_weights="other.safetensors")
    save_file(tensors | {"stray.weight": torch.ones(1)}, folder / "other.safetensors")
    with pytest.raises(lesion.LesionError, match="stray.weight"):
        resident(folder)


def test_a_folder_with_an_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(lesion.LesionError, match="PEFT adapter.*merge_and_unload"):
        Checkpoint(str(folder))


def test_a_gpu_that_torch_cannot_use_gives_way_to_the_cpu(folder, monkeypatch):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", too_old)
    engine = open_transformers(Checkpoint(str(folder)), Options(), 0, ITEMS)
    assert "on cpu" in engine.setup.path and re.match("Running on the CPU.*driver.*too old", engine.setup.notes[0])
    with pytest.raises(lesion.LesionError, match="too old.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize("wanted", [None, "mps"])
def test_apples_gpu_gives_way_to_the_cpu(wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device, word = choose_device(wanted)
    assert device.type == "cpu" and "MPS" in word


def test_too_little_memory_is_told_how_much_would_do(folder):
    def require(memory):
        options = Options.of(memory, device="cpu")
        require_room(checkpoint, place(checkpoint, options), options)

    checkpoint = Checkpoint(str(folder))
    with pytest.raises(lesion.LesionError) as refusal:
        require("1MB")
    enough = int(re.search(r"Raise it to (\d+)MB", str(refusal.value))[1])
    require(f"{enough}MB")
    with pytest.raises(lesion.LesionError, match=f"needs {enough} MB, and --memory allows {enough - 1} MB"):
        require(f"{enough - 1}MB")
