"""A pruned checkpoint, loaded by stock transformers, against experts deleted in memory."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from architectures import byte_tokenizer, candidates, random_items, save_tiny, small_config, tiny, without_experts
from hypothesis import given
from hypothesis import strategies as st
from quantizers import FORMATS, quantize, quantize_gpt_oss, rewrite, tensors_in

import lesion
from lesion.core.experts import Layout, from_pairs, pairs
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Options
from lesion.tools.named_experts import named_experts
from lesion.tools.pruning import fitting, tensors, writing
from lesion.tools.pruning.prune import Settings, prune

REFUSED = {"doge": "cannot be masked", "jetmoe": "also sizes", "ernie4_5_vl_moe": "also sizes"}
IDS = torch.tensor(random_items(16, 16))
UNPROVED = Settings(prove=False)


def even(checkpoint):
    layers = checkpoint.routers.layout.layers
    return {layer: [4 * group + (layer + group) % 4 for group in range(3)] for layer in layers}


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    byte_tokenizer().save_pretrained(folder)
    return Checkpoint(str(folder))


def stock(kind, folder, **how):
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **how)
    assert not any(loading.values()), loading
    return model


def assert_equals_mask(kind, source, out, dropped, **tolerance):
    model = kind.from_pretrained(source)
    with torch.no_grad():
        with lesion.mask(model, dropped):
            expected = model(input_ids=IDS).logits
        torch.testing.assert_close(kind.from_pretrained(out)(input_ids=IDS).logits, expected, **tolerance)


@pytest.fixture
def source(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "source")
    return Checkpoint(str(tmp_path / "source"))


@pytest.mark.parametrize("name", [name for name in candidates() if name not in REFUSED])
def test_pruning_equals_deletion(name, tmp_path):
    model = tiny(name)
    checkpoint = saved(model, tmp_path / "source")
    prune(checkpoint, even(checkpoint), tmp_path / "out", UNPROVED)
    if name == "zaya":  # transformers resets one of its biases when it loads
        model = stock(type(model), tmp_path / "source")
    expected, found = without_experts(name, model, even(checkpoint)), type(model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(found(input_ids=IDS[:1, :6]).logits, expected(input_ids=IDS[:1, :6]).logits)


@pytest.mark.parametrize("name", ["qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "glm4_moe_lite", "deepseek_v2"])
def test_experts_stored_in_one_tensor_are_pruned_too(name, tmp_path):
    model = tiny(name)
    checkpoint = saved(model, tmp_path / "source", save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in tensors_in(tmp_path / "source"))
    prune(checkpoint, even(checkpoint), tmp_path / "out", UNPROVED)
    expected = without_experts(name, model, even(checkpoint)).state_dict()
    torch.testing.assert_close(stock(type(model), tmp_path / "out").state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_vision_tower_stays_although_lesion_never_loads_it(fused, tmp_path):
    config = small_config(transformers.Qwen3_5MoeConfig)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    checkpoint = saved(model, tmp_path / "source", save_original_format=not fused)
    prune(checkpoint, even(checkpoint), tmp_path / "out", UNPROVED)
    torch.testing.assert_close(
        stock(type(model), tmp_path / "out").model.visual.state_dict(), model.model.visual.state_dict()
    )
    assert_equals_mask(type(model), tmp_path / "source", tmp_path / "out", even(checkpoint))


def test_a_streamed_model_is_written_in_shards_and_proved(tmp_path, monkeypatch):
    model = tiny("granitemoe", num_hidden_layers=6).to(torch.bfloat16)
    model.generation_config.update(do_sample=True, temperature=0.3)
    checkpoint = saved(model, tmp_path / "source", max_shard_size="40KB")
    (tmp_path / "source" / "README.md").write_text("---\nlicense: apache-2.0\n---\nTwelve experts.")
    (tmp_path / "source" / "params.json").write_text('{"num_experts": 12}')
    (tmp_path / "source" / "chat_template.jinja").write_text("{{ messages }}")
    before = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(Checkpoint, "load", None)
    out = tmp_path / "deep" / "out"
    pruned = prune(checkpoint, even(checkpoint), out, Settings())

    assert pruned.proof.dtype == "float32" and pruned.proof.largest_gap < 1e-5 < pruned.proof.median_effect
    assert len(list(out.glob("*.safetensors"))) > 3 and list(out.parent.iterdir()) == [out]
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.bfloat16}
    assert stock(type(model), out).generation_config.temperature == 0.3
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "{{ messages }}"
    config = json.loads((out / "config.json").read_text())
    assert config == json.loads(before["config.json"]) | {"num_local_experts": 9}
    card = (out / "README.md").read_text()
    assert "license: apache-2.0" in card and "| 0 | 0, 5, 10 |" in card and str(tmp_path) not in card
    assert not (out / "params.json").exists()
    assert before == {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}


def test_draft_layers_with_experts_are_left_out(tmp_path):
    save_tiny("glm4_moe_lite", tmp_path / "source")
    weights = tensors_in(tmp_path / "source")
    draft = {key.replace("layers.3.", "layers.4."): each.clone() for key, each in weights.items() if "layers.3." in key}
    rewrite(tmp_path / "source", weights | draft, num_nextn_predict_layers=1)
    checkpoint = Checkpoint(str(tmp_path / "source"))
    assert prune(checkpoint, even(checkpoint), tmp_path / "out", UNPROVED).draft_layers_dropped
    assert not draft.keys() & tensors_in(tmp_path / "out").keys()
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen3_moe", "block fp8"), ("qwen3_moe", "int4"), ("deepseek_v4", "fp4 under fp8"), ("gpt_oss", "mxfp4")],
)
def test_quantized_experts_keep_their_stored_bits(name, kind, tmp_path):
    source, twin = tmp_path / "source", tmp_path / "twin"
    model = save_tiny(name, source, **({"intermediate_size": 32} if name == "gpt_oss" else {}))
    shutil.copytree(source, twin)
    rewrite(twin, quantize_gpt_oss(source) if kind == "mxfp4" else quantize(source, kind))
    checkpoint = Checkpoint(str(source))
    assert prune(checkpoint, even(checkpoint), tmp_path / "out", Settings()).proof.dtype == "float32"
    assert {each.dtype for each in tensors_in(tmp_path / "out").values()} == {
        each.dtype for each in tensors_in(source).values()
    }
    expected = type(model).from_pretrained(twin).state_dict()
    for layer, gone in even(checkpoint).items():
        for key in [key for key in expected if f"layers.{layer}.mlp." in key and len(expected[key]) == 12]:
            expected[key] = expected[key][[expert for expert in range(12) if expert not in gone]]
    if kind == "mxfp4":
        found = stock(type(model), tmp_path / "out", quantization_config=transformers.Mxfp4Config(dequantize=True))
    else:
        found = Checkpoint(str(tmp_path / "out")).load("cpu")
    torch.testing.assert_close(found.float().state_dict(), expected, atol=1e-7, rtol=1e-6)


def test_command_a_plus_with_its_routers_biases_of_zero(tmp_path):
    save_tiny("cohere2_vision", tmp_path / "source")
    quantize(tmp_path / "source", "w4a4")
    weights = tensors_in(tmp_path / "source")
    biases = {key.replace("weight", "bias"): torch.zeros(12) for key in weights if key.endswith("mlp.gate.weight")}
    rewrite(tmp_path / "source", weights | biases)
    checkpoint = Checkpoint(str(tmp_path / "source"))
    assert prune(checkpoint, even(checkpoint), tmp_path / "out", Settings()).proof.largest_gap < 1e-5
    assert {len(each) for key, each in tensors_in(tmp_path / "out").items() if key in biases} == {9}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "does not know how awq"),
        (FORMATS["block fp8"][1] | {"modules_to_not_convert": ["model.layers.0.mlp.experts.3"]}, "by their number"),
    ],
)
def test_quantization_that_pruning_could_break_is_refused(settings, cause, source, tmp_path):
    rewrite(tmp_path / "source", tensors_in(tmp_path / "source"), quantization_config=settings)
    with pytest.raises(lesion.LesionError, match=cause):
        prune(Checkpoint(source.name), even(source), tmp_path / "out", UNPROVED)


def test_a_wrong_cut_fails_the_proof_and_leaves_nothing(source, tmp_path, monkeypatch):
    copies = tensors.Cutter.copies
    monkeypatch.setattr(tensors.Cutter, "copies", lambda self, each, gone: copies(self, each, gone | {1: [0, 2, 3]}))
    with pytest.raises(lesion.RunError, match="differs from the masked one"):
        prune(source, even(source), tmp_path / "out", Settings())
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space left"), lesion.RunError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_an_interrupted_write_leaves_nothing(fault, raised, source, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(writing, "save_file", fail)
    with pytest.raises(raised):
        prune(source, even(source), tmp_path / "out", UNPROVED)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_nothing_is_overwritten(source, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "source")
    for out in (tmp_path / "source", tmp_path / "link", tmp_path, tmp_path / "source" / "config.json"):
        with pytest.raises(lesion.LesionError, match="overwrites nothing"):
            prune(source, even(source), out, UNPROVED)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        *((name, {}, cause) for name, cause in REFUSED.items()),
        ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] + ["moe"] * 3}, "a table in layers 0"),
    ],
)
def test_what_cannot_be_pruned_is_refused(name, settings, cause, tmp_path):
    checkpoint = saved(tiny(name, **settings), tmp_path / "source")
    with pytest.raises(lesion.LesionError, match=cause):
        prune(checkpoint, even(checkpoint), tmp_path / "out", UNPROVED)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert f"`{name}`" in (Path(__file__).parents[1] / "docs" / "pruning.md").read_text()


def test_an_uneven_family_is_refused_with_offers_that_work(tmp_path):
    model = save_tiny("deepseek_v3", tmp_path / "source")
    checkpoint = Checkpoint(str(tmp_path / "source"))
    family = even(checkpoint) | {1: [0, 1, 4, 8]}
    with pytest.raises(
        lesion.LesionError, match="routing group.*pad drops the whole family and 8 more.*trim drops 9 of the 10"
    ):
        prune(checkpoint, family, tmp_path / "out", UNPROVED)
    padded = prune(checkpoint, family, tmp_path / "pad", Settings("pad", options=Options(device="cpu")))
    trimmed = prune(checkpoint, family, tmp_path / "trim", replace(UNPROVED, fit="trim"))
    assert [len(pairs(each)) for each in (padded.added, padded.spared, trimmed.added, trimmed.spared)] == [8, 0, 0, 1]
    assert_equals_mask(type(model), tmp_path / "source", tmp_path / "trim", trimmed.dropped)


@given(st.sets(st.tuples(st.integers(0, 1), st.integers(0, 11)), min_size=1), st.sampled_from([1, 3]), st.randoms())
def test_a_fitted_family_is_even_and_routable(members, groups, random):
    layout, family = Layout((0, 1), 12, 2, groups, min(groups, 2)), from_pairs(members)
    worth = np.array([random.sample(range(12), 12) for _ in range(2)], float)
    for fit in ("pad", "trim"):
        try:
            count = fitting.count_to_drop(layout, family, fit)
        except lesion.LesionError as error:
            assert f"--fit {fit}" not in str(error)
            continue
        dropped = fitting.fitted(layout, family, count, worth)
        assert pairs(dropped) >= members if fit == "pad" else pairs(dropped) <= members
        assert fitting.count_to_drop(layout, dropped, None) == count
        assert not any(layout.mask_fault(each) for each in dropped.values())


def test_experts_are_named_by_file_pair_or_number(tmp_path):
    layout = Layout((1, 2), 12, 2)
    (tmp_path / "family.json").write_text('{"experts": {"2": [10]}}')
    assert named_experts(str(tmp_path / "family.json"), layout) == named_experts("2.10", layout) == {2: [10]}
    assert named_experts("3, 1", layout) == {1: [1, 3], 2: [1, 3]}
    assert named_experts("0,5-7", layout) == dict.fromkeys((1, 2), [0, 5, 6, 7])
    for wrong, cause in {
        "": "no expert",
        "1.2,3": "as experts",
        "7-5": "as experts",
        "0.1": "dense",
        "absent.json": "the path",
    }.items():
        with pytest.raises(lesion.LesionError, match=cause):
            named_experts(wrong, layout)
