import json

import numpy as np
import pytest
import torch
import transformers
from architectures import ACTIVE, EXPERTS, random_items, small_config, tiny
from hypothesis import given
from hypothesis import strategies as st

import lesion
from lesion.routing import selection
from lesion.routing.oracles import run_checks
from lesion.routing.sites import find_routers

IDS = torch.tensor(random_items(10, 10))
GROUPED = tiny("deepseek_v3")


@pytest.fixture
def model():
    return tiny("qwen3_moe", norm_topk_prob=True).requires_grad_(False)


@given(st.sets(st.integers(0, EXPERTS - 1)), st.sampled_from([lesion.mask, lesion.inject]))
def test_any_set_is_obeyed_or_refused(experts, operator):
    groups = np.bincount([expert // 4 for expert in experts], minlength=3)
    possible = groups.max() <= 2 if operator is lesion.mask else len(experts) <= ACTIVE
    if not possible:
        with pytest.raises(lesion.LesionError), operator(GROUPED, experts):
            pass
        return
    with torch.no_grad(), operator(GROUPED, experts), lesion.record(GROUPED) as routing:
        GROUPED(IDS)
    assert (routing.counts[:, sorted(experts)] == (0 if operator is lesion.mask else IDS.numel())).all()


def test_a_large_bias_on_a_masked_expert_never_wins():
    model = tiny("deepseek_v3")
    for site in find_routers(model).sites:
        site.router.e_score_correction_bias.fill_(-5)[3] = 5
    with lesion.mask(model, [3]), lesion.record(model) as routing:
        model(IDS)
    assert not routing.counts[:, 3].any()


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (list(range(11)), "leaves 1 of 12"),
        ([12], "no expert 12"),
        ([-1], "no expert -1"),
        ({0: [1]}, "Layer 0 is dense"),
        ({1: [1.5]}, "whole numbers"),
        (3, "Expected a list"),
    ],
)
def test_bad_masks_are_named(experts, message):
    with pytest.raises(lesion.LesionError, match=message), lesion.mask(GROUPED, experts):
        pass


def test_a_dense_model_is_refused():
    dense = transformers.AutoModelForCausalLM.from_config(small_config(transformers.LlamaConfig))
    with pytest.raises(lesion.LesionError, match="dense model"):
        lesion.nll(dense, [[1, 2]], [{}])


def test_hash_layers_are_left_out():
    model = tiny("deepseek_v4", mlp_layer_types=["hash_moe", "moe", "moe", "moe"])
    assert all(run_checks(model, IDS).values())
    with pytest.raises(lesion.LesionError, match="hash table"), lesion.mask(model, {0: [1]}):
        pass


def test_padding_is_not_counted_and_a_real_end_token_is(model):
    short, long = random_items(3, 60)
    long[20] = 2
    with lesion.record(model) as alone:
        model(torch.tensor([short]))
        model(torch.tensor([long]))
    with lesion.record(model) as together:
        model(torch.tensor([short + [2] * 57, long]), torch.tensor([[1] * 3 + [0] * 57, [1] * 60]))
    assert (together.counts == alone.counts).all()
    assert (together.counts.sum(1) == 63 * ACTIVE).all()
    np.testing.assert_allclose(together.mass, alone.mass, atol=1e-4)
    np.testing.assert_allclose(together.mass.sum(1), 63, atol=1e-4)


def test_every_step_of_generation_is_recorded_under_true_layer_numbers():
    with lesion.record(GROUPED) as routing:
        GROUPED.generate(IDS[:1], max_new_tokens=5, min_new_tokens=5)
    assert routing.layers == [1, 2, 3]
    assert (routing.counts.sum(1) == (10 + 4) * ACTIVE).all()


def test_a_row_that_has_ended_is_not_counted(model):
    first = model.generate(IDS, max_new_tokens=1, do_sample=False)[0, -1].item()
    model.generation_config.eos_token_id = first
    with lesion.record(model) as routing:
        assert model.generate(IDS, max_new_tokens=4, do_sample=False).shape[1] == 14
    assert (routing.counts.sum(1) == (10 + 13) * ACTIVE).all()


def test_a_block_that_bypasses_its_router_stops_the_run(model):
    model.model.layers[2].mlp.forward = torch.zeros_like
    with pytest.raises(lesion.RunError, match="Layer 2 bypasses"):
        lesion.nll(model, random_items(5), [[1]])
    with pytest.raises(lesion.RunError, match="Layer 2 bypasses"), lesion.mask(model, [1]):
        model(IDS)


def test_a_leak_stops_the_run(monkeypatch):
    monkeypatch.setattr(selection.Selection, "_key", lambda _, scores: scores)
    with pytest.raises(lesion.RunError, match="leaked"):
        lesion.nll(GROUPED, random_items(30), [[0, 1, 4, 5, 8, 9]])
    assert not all(run_checks(GROUPED, IDS).values())


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was_found(model, failure):
    def state():
        return [
            (dict(vars(m)).keys(), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]

    def fail(*_):
        raise failure

    model.train()
    before, clean = state(), model(IDS).logits
    lesion.nll(model, random_items(5), [[1]])
    with (
        pytest.raises(failure),
        lesion.mask(model, [1]),
        model.model.layers[1].mlp.gate.register_forward_pre_hook(fail),
    ):
        model(IDS)
    assert state() == before
    assert torch.equal(model(IDS).logits, clean)


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "cohere2_moe", "mixtral", "minimax_m2", "gpt_oss"])
def test_forcing_k_experts_equals_masking_all_others(name):
    model = tiny(name, **{"norm_topk_prob": True} if name == "qwen3_moe" else {})
    with lesion.inject(model, [3, 7]):
        forced = model(IDS).logits
    with lesion.mask(model, set(range(EXPERTS)) - {3, 7}):
        torch.testing.assert_close(model(IDS).logits, forced)


def test_favouring_grows_from_nothing_to_forcing(model):
    chosen = []
    for strength in (0, 1, 100):
        with lesion.inject(model, [3], strength=strength), lesion.record(model) as routing:
            logits = model(IDS).logits
        chosen.append(routing.counts[:, 3].sum())
        assert strength or torch.equal(logits, model(IDS).logits)
    assert chosen[0] < chosen[1] < chosen[2] == 4 * IDS.numel()


def test_nested_masks_add_up(model):
    with lesion.mask(model, [1]), lesion.mask(model, [2]):
        nested = model(IDS).logits
    with lesion.mask(model, [1, 2]):
        assert torch.equal(model(IDS).logits, nested)


def test_a_family_file_of_another_model_is_refused(model, tmp_path):
    (tmp_path / "ar.json").write_text(json.dumps({"experts": {"0": [1]}, "experts_per_layer": 32}))
    with pytest.raises(lesion.LesionError, match="32 experts a layer"), lesion.mask(model, tmp_path / "ar.json"):
        pass
