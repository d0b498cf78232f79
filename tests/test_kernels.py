"""Each Triton kernel against plain torch: on the GPU where there is one, and else through Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from architectures import random_items, tiny
from transformers.models.cohere2_moe import modeling_cohere2_moe as cohere
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen
from transformers.models.qwen3_next import modeling_qwen3_next as qwen_next

from lesion.engines.hf.fast import cpu
from lesion.engines.hf.fast.fusion import Fusion, norm_form, rotary_form
from lesion.routing.sites import find_routers

pytest.importorskip("triton")
from lesion.engines.kernels import attention, experts, loss, norm, rotary

DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 1e-2) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape).to(DEVICE, DTYPE)


def assert_near(ours, exact):
    assert ours.shape == exact.shape
    assert (ours.double() - exact.double()).norm() / exact.double().norm() < TOLERANCE


@pytest.mark.parametrize("forward", [experts.experts_forward, cpu.experts_forward])
@pytest.mark.parametrize(("tokens", "count", "hidden", "width"), [(5, 6, 40, 24), (200, 3, 136, 72), (70, 4, 64, 520)])
def test_experts_match_a_loop_over_slots(forward, tokens, count, hidden, width):
    module = SimpleNamespace(gate_up_proj=random(count, 2 * width, hidden) / 8, down_proj=random(count, hidden, width))
    states, gates = random(tokens, hidden), random(tokens, 2)
    # Expert 0 stays idle, and number `count` is the dummy that some routers pass.
    indices = torch.randint(1, count + 1, (tokens, 2), device=DEVICE)
    expected = torch.zeros(tokens, hidden, dtype=torch.float64, device=DEVICE)
    for token, slot in (indices < count).nonzero().tolist():
        expert = indices[token, slot]
        gate, up = (module.gate_up_proj[expert].double() @ states[token].double()).chunk(2)
        expected[token] += gates[token, slot] * (module.down_proj[expert].double() @ (F.silu(gate) * up))
    assert_near(forward(module, states, indices, gates), expected)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size"), [(2, 2, 16, 16), (3, 1, 24, 16), (4, 1, 128, 128)]
)
@pytest.mark.parametrize("window", [None, 7, 150])
def test_attention_matches_each_text_alone(heads, key_heads, size, value_size, window):
    lengths = [3, 1, 190, 20]
    query, key, value = random(heads, 214, size), random(key_heads, 214, size), random(key_heads, 214, value_size)
    first = torch.tensor([0, 3, 4, 194], dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    expected = []
    for q, k, v in zip(*(each.double().split(lengths, 1) for each in (query, key, value)), strict=True):
        visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=DEVICE).tril().triu(1 - (window or 999))
        expected.append(F.scaled_dot_product_attention(q, k, v, visible, scale=0.3, enable_gqa=True).transpose(0, 1))
    assert_near(attention.packed_attention(query, key, value, first, window, 0.3), torch.cat(expected))


@pytest.mark.parametrize("kind", [qwen.Qwen3MoeRMSNorm, cohere.Cohere2MoeLayerNorm, qwen_next.Qwen3NextRMSNorm])
@pytest.mark.parametrize("forward", [norm.norm_forward, cpu.norm_forward])
@torch.no_grad()
def test_norms_match_the_models_own(kind, forward):
    module = kind(40)
    module.weight = torch.nn.Parameter(random(40), requires_grad=False)
    states = random(3, 50, 40) + 1
    assert_near(forward(module, *norm_form(module), states), module(states))


@pytest.mark.parametrize("name", ["granitemoe", "cohere2_moe"])
@torch.no_grad()
def test_a_model_with_the_kernels_swapped_in_gives_its_own_logits(name):
    model, ids = tiny(name).to(DEVICE, DTYPE), torch.tensor(random_items(9), device=DEVICE)
    fusion, expected = Fusion(model, find_routers(model), torch.device("cuda")), model(ids).logits
    assert {experts.experts_forward, norm.norm_forward} <= {swapped.func for *_, swapped in fusion.patches}
    with fusion.applied():
        assert (model(ids).logits - expected).abs().median() < TOLERANCE * expected.abs().max()


def test_a_norm_of_another_form_is_left_alone():
    assert norm_form(torch.nn.LayerNorm(8)) is None
    assert norm_form(qwen_next.Qwen3NextRMSNormGated(8)) is None


@pytest.mark.parametrize("original", [qwen.apply_rotary_pos_emb, cohere.apply_rotary_pos_emb])
@pytest.mark.parametrize("size", [16, 24])
def test_rotary_matches_the_models_own(original, size):
    states, cos, sin = random(2, 19, 3, size).transpose(1, 2), random(2, 19, size), random(2, 19, size)
    assert_near(rotary.rotate(states, cos, sin, rotary_form(original, size)), original(states, states, cos, sin)[0])


@pytest.mark.parametrize("cap", [None, 3.0])
def test_logsumexp_scales_and_caps(cap):
    logits = (20 * random(5, 1400))[:, :1301]
    scaled = logits.double() / 6
    assert_near(loss.logsumexp(logits, 1 / 6, cap), (cap * (scaled / cap).tanh() if cap else scaled).logsumexp(1))
