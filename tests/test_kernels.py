"""Each Triton kernel against plain torch: on the GPU where there is one, and else through Triton's interpreter."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from architectures import random_items, small_config, tiny
from transformers import CONFIG_MAPPING
from transformers.activations import ACT2FN

from lesion.engines.hf.fast import cpu
from lesion.engines.hf.fast.copying import WideCopies
from lesion.engines.hf.fast.fusion import Fusion
from lesion.engines.hf.fast.probing import experts_forms, gated_curve, norm_form
from lesion.engines.hf.fast.rotary import Rotary
from lesion.engines.kernels.forms import Activation, ExpertsForm, NormForm
from lesion.routing.sites import find_routers

pytest.importorskip("triton")
from lesion.engines.kernels import activation, attention, convolution, experts, loss, norm, ranking

DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 1e-2) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape).to(DEVICE, DTYPE)


def assert_near(ours, exact):
    assert ours.shape == exact.shape
    assert (ours.double() - exact.double()).norm() / exact.double().norm() < TOLERANCE


def of(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def experts_module(kind, name, hidden, width, count, **settings):
    sizes = dict(hidden_size=hidden, intermediate_size=width, moe_intermediate_size=width)
    config = small_config(CONFIG_MAPPING[kind], count, **settings)
    config.update(sizes)
    module = of(kind.removesuffix("_text"), name)(config).requires_grad_(False)
    for weight in module.parameters():
        weight.data = random(*weight.shape) / 2
    return module


@pytest.mark.parametrize("forward", [experts.experts_forward, cpu.experts_forward])
@pytest.mark.parametrize(
    ("kind", "name", "settings", "tokens", "count", "hidden", "width"),
    [
        ("qwen3_moe", "Qwen3MoeExperts", {}, 5, 6, 40, 24),
        ("qwen3_moe", "Qwen3MoeExperts", {}, 200, 3, 136, 72),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu"}, 70, 4, 64, 520),
        ("gpt_oss", "GptOssExperts", {}, 150, 3, 264, 136),
        ("gpt_oss", "GptOssExperts", {}, 5, 6, 40, 24),
        ("gemma4_text", "Gemma4TextExperts", {}, 70, 3, 40, 24),
        ("nemotron_h", "NemotronHExperts", {}, 70, 3, 40, 264),
        ("aria_text", "AriaExperts", {}, 70, 3, 40, 136),
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 2.0}, 70, 3, 40, 24),
    ],
)
def test_experts_match_the_models_own_loop(forward, kind, name, settings, tokens, count, hidden, width):
    module = experts_module(kind, name, hidden, width, count, **settings)
    states, gates = random(tokens, hidden), random(tokens, 2)
    # Expert 0 stays idle, and number `count` is the dummy that some routers pass.
    indices = torch.randint(1, count + 1, (tokens, 2), device=DEVICE)
    ours = forward(module, *experts_forms([module]), states, indices, gates)
    module.config._experts_implementation = "eager"
    assert_near(ours, module.double()(states.double(), indices % count, (gates * (indices < count)).double()))


def test_a_limit_on_the_curve_is_told_from_a_limit_on_the_gate():
    module = experts_module("qwen3_moe", "Qwen3MoeExperts", 40, 24, 3)
    module.most = 1.5
    module._apply_gate = lambda x: F.silu(x.chunk(2, -1)[0]).clamp(max=1.5) * x.chunk(2, -1)[1].clamp(-1.5, 1.5)
    assert experts_forms([module]) == [ExpertsForm(Activation(limit=1.5, limits_curve=True))]
    states, indices = random(9, 40), torch.ones(9, 1, dtype=torch.long, device=DEVICE)
    ours = experts.experts_forward(module, *experts_forms([module]), states, indices, indices.to(DTYPE))
    assert_near(ours, module._apply_gate(states @ module.gate_up_proj[1].T) @ module.down_proj[1].T)


@pytest.mark.parametrize("name", ["tanh", "mish", "gelu_10"])
def test_experts_of_another_form_are_left_alone(name):
    module = experts_module("qwen3_moe", "Qwen3MoeExperts", 40, 24, 3)
    module.act_fn = ACT2FN[name]
    assert "unknown form" in experts_forms([module])


@pytest.mark.parametrize(("name", "curve"), [("silu", "silu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("gelu_10", None)])
@torch.no_grad()
def test_a_shared_expert_matches_the_models_own(name, curve):
    module = of("qwen3_moe", "Qwen3MoeMLP")(small_config(CONFIG_MAPPING["qwen3_moe"], hidden_act=name))
    assert gated_curve(module) == curve
    if curve:
        gates, values = 3 * random(2, 70, 40)
        exact = module.act_fn(gates.double()) * values
        assert_near(activation.gated(curve, gates, values), exact)


@pytest.mark.parametrize(("hopper", "typical_keys"), [(False, 10), (True, 10), (True, 2000)])
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size", "window", "has_sinks", "cap"),
    [
        (2, 2, 16, 16, 999, False, None),
        (3, 1, 24, 16, 7, True, None),
        (4, 2, 64, 64, 150, True, 2.0),
        (2, 1, 128, 128, 999, False, None),
        (1, 1, 192, 128, 999, False, 2.0),
        (1, 1, 512, 512, 150, False, None),
    ],
)
def test_attention_matches_each_text_alone(
    heads, key_heads, size, value_size, window, has_sinks, cap, hopper, typical_keys, monkeypatch
):
    if hopper and DEVICE == "cuda" and not attention.is_hopper_class(torch.device(DEVICE)):
        pytest.skip("these tiles do not fit this GPU")
    monkeypatch.setattr(attention, "is_hopper_class", lambda _: hopper)
    lengths, scale, sinks = [3, 1, 290, 20], 2 / size**0.5, 3 * random(heads) if has_sinks else None
    query, key = random(314, heads, size).transpose(0, 1), random(key_heads, 314, size)
    value = random(314, key_heads, 2 * value_size)[..., value_size:].transpose(0, 1)
    first = torch.tensor([0, 3, 4, 294]).repeat_interleave(torch.tensor(lengths))
    places = torch.arange(314)
    earliest = torch.maximum(first, places - window + 1)
    visible = (first == first[:, None]) & (places <= places[:, None]) & (places[:, None] - places < window)
    keys, values = (each.double().repeat_interleave(heads // key_heads, 0) for each in (key, value))
    scores = query.double() @ keys.mT * scale
    weights = (cap * (scores / cap).tanh() if cap else scores).exp() * visible.to(DEVICE)
    totals = weights.sum(2, keepdim=True) + (sinks.double().exp()[:, None, None] if has_sinks else 0)
    exact = weights / totals @ values
    ours = attention.packed_attention(query, key, value, earliest.int().to(DEVICE), typical_keys, scale, sinks, cap)
    assert_near(ours.transpose(0, 1), exact)
    text = [each[None, :, 4:294].cpu() for each in (query, key, value)]
    ours = cpu.attend(*text, earliest[4:294] - 4, scale, sinks.cpu() if has_sinks else None, cap)
    assert_near(ours[0], exact[:, 4:294].cpu())


@pytest.mark.parametrize("normalize", [norm.normalize, NormForm.__call__])
@pytest.mark.parametrize(
    ("model", "name", "settings", "inputs"),
    [
        ("qwen3_moe", "Qwen3MoeRMSNorm", {}, 1),
        ("cohere2_moe", "Cohere2MoeLayerNorm", {}, 1),
        ("qwen3_next", "Qwen3NextRMSNorm", {}, 1),
        ("gemma4", "Gemma4RMSNorm", {"with_scale": False}, 1),
        ("qwen3_next", "Qwen3NextRMSNormGated", {}, 2),
        ("kimi_linear", "KimiLinearRMSNormGated", {}, 2),
        ("granitemoehybrid", "GraniteMoeHybridRMSNormGated", {"group_size": 40}, 2),
    ],
)
@torch.no_grad()
def test_norms_match_the_models_own(model, name, settings, inputs, normalize):
    module, (states, *gate) = of(model, name)(40, **settings), random(inputs, 3, 50, 40) + 1
    for weight in module.parameters():
        weight.data = random(40)
    assert_near(normalize(norm_form(module), states, getattr(module, "weight", None), *gate), module(states, *gate))


def test_a_norm_of_another_form_is_left_alone():
    assert norm_form(torch.nn.LayerNorm(8)) is None
    assert norm_form(of("granitemoehybrid", "GraniteMoeHybridRMSNormGated")(8, group_size=4)) is None


@pytest.mark.parametrize("name", ["granitemoe", "cohere2_moe", "gemma4_text", "llama4_text"])
@torch.no_grad()
def test_a_model_with_the_kernels_swapped_in_gives_its_own_logits(name, monkeypatch):
    model = tiny(name, num_hidden_layers=2).to(DEVICE, DTYPE)
    ids, launched, launch = torch.tensor(random_items(9), device=DEVICE), set(), experts.launch
    fusion, expected = Fusion(model, find_routers(model), torch.device("cuda")), model(ids).logits
    for module in (experts, norm, ranking):
        monkeypatch.setattr(module, "launch", lambda k, *a, **c: (launched.add(k.fn.__name__), launch(k, *a, **c)))
    with fusion.applied(packed=True):
        assert (model(ids).logits - expected).abs().median() < TOLERANCE * expected.abs().max()
    assert {"_up", "_norm", "_top_k"} <= launched


@pytest.mark.parametrize(
    ("model", "name", "count", "head_axis", "size", "angles", "options"),
    [
        ("qwen3_moe", "apply_rotary_pos_emb", 2, 1, 24, 24, {}),
        ("cohere2_moe", "apply_rotary_pos_emb", 2, 1, 16, 16, {}),
        ("gpt_oss", "apply_rotary_pos_emb", 2, 1, 16, 8, {}),
        ("qwen3_5_moe", "apply_rotary_pos_emb", 2, 1, 32, 8, {}),
        ("gemma4", "apply_rotary_pos_emb", 1, 2, 16, 16, {"unsqueeze_dim": 2}),
        ("glm4_moe_lite", "apply_rotary_pos_emb_interleave", 2, 1, 16, 16, {}),
        ("deepseek_v2", "apply_rotary_emb", 2, 1, 16, 8, {}),
        ("llama4", "apply_rotary_emb", 2, 2, 16, 8, {}),
    ],
)
def test_rotary_matches_the_models_own(model, name, count, head_axis, size, angles, options):
    original = of(model, name)
    ours, states = Rotary(original), [random(1, 19, 3, 2 * size)[..., size:].movedim(2, head_axis)] * count
    for _ in range(2):  # the tables of one batch must not serve the next
        given = list(random(2, 1, 19, angles))
        given = [torch.complex(*(each.float() for each in given))] if name == "apply_rotary_emb" else given
        assert_near(ours(*states, *given, **options)[-1], original(*states, *given, **options)[-1])
    assert len(ours._recent) == 2


@pytest.mark.parametrize("cut", [8, 5])
def test_wide_copies_move_the_same_bits(cut):
    source = random(1, 9, 3, 24).transpose(1, 2)
    source[0, 0, 0] = torch.nan
    parts, target = (source[..., cut:], source[:, :1, :, :8].expand(-1, 3, -1, -1)), torch.zeros_like(source)
    with WideCopies():
        joined = torch.cat(parts, dim=-1)
        target[..., :-cut].copy_(parts[0])
    torch.testing.assert_close(joined, torch.cat(parts, dim=-1), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(target, F.pad(parts[0], (0, cut)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("silu", [False, True])
def test_the_convolution_matches_each_text_alone(silu):
    lengths, states, weight, bias = [2, 30, 1, 7], random(40, 600)[:, :264], random(264, 4), random(264)
    first = torch.tensor([0, 2, 32, 33]).repeat_interleave(torch.tensor(lengths)).int().to(DEVICE)
    exact = torch.cat(
        [F.conv1d(F.pad(text.T, (3, 0)), weight[:, None], bias, groups=264).T for text in states.split(lengths)]
    )
    assert_near(convolution.packed_convolution(states, weight, bias, first, silu), F.silu(exact) if silu else exact)


@pytest.mark.parametrize(("activation", "dilation", "tokens"), [(None, 1, 30), ("silu", 3, 30), ("gelu", 1, 2)])
def test_the_convolution_for_processors_matches_a_plain_loop(activation, dilation, tokens):
    states, weight, bias = torch.randn(3, tokens, 10), torch.randn(10, 4), torch.randn(10)
    exact = bias.expand_as(states).clone()
    for place in range(tokens):
        for back in range(min(4, place // dilation + 1)):
            exact[:, place] += weight[:, 3 - back] * states[:, place - back * dilation]
    ours = cpu.causal_convolution(states.mT, weight, bias, activation, dilation).mT
    assert_near(ours, ACT2FN[activation](exact) if activation else exact)


@pytest.mark.parametrize(("shape", "k"), [((70, 60), 4), ((9, 3, 5), 5), ((40, 256), 8)])
def test_top_k_is_a_stable_sort_even_with_ties_and_infinities(shape, k):
    scores = (2 * random(*shape)).round() + 0.5
    scores[0], scores[1, ..., 2], scores[2, ..., 1:], scores[3, ..., 3] = -torch.inf, torch.inf, -torch.inf, torch.nan
    assert torch.equal(ranking.top_indices(scores, k), scores.sort(stable=True, descending=True).indices[..., :k])


@pytest.mark.parametrize("cap", [None, 3.0])
def test_logsumexp_scales_and_caps(cap):
    logits = (20 * random(5, 1400))[:, :1301]
    scaled = logits.double() / 6
    assert_near(loss.logsumexp(logits, 1 / 6, cap), (cap * (scaled / cap).tanh() if cap else scaled).logsumexp(1))
