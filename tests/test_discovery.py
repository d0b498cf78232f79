"""The search, against models and probes whose answer is known."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from architectures import random_items, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import pearsonr

import lesion
from lesion.core.attribution import Attribution
from lesion.core.errors import LesionError
from lesion.core.experts import Layout, from_pairs, pairs
from lesion.core.progress import Progress
from lesion.discovery.budget import Workload
from lesion.discovery.causal import check_members
from lesion.discovery.discover import discover
from lesion.discovery.first_token import first_token_use
from lesion.discovery.probe import EngineProbe
from lesion.discovery.space import Space
from lesion.engines.hf.engine import TransformersEngine
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector, shuffled
from lesion.planted.model import AXES, CONSTANT, LOGITS, OPEN, REGULARITY, VOCABULARY, WORDS, Plan, build
from lesion.report import discovery as report
from lesion.report.drawing import rendered

TEXTS, LENGTH = 12, 16


def planted_space(plan, seed):
    model, answer = build(plan, seed)
    random = np.random.default_rng(seed)
    shape = (len(AXES) * TEXTS, LENGTH)
    steps = np.where(random.random(shape) < REGULARITY, 1, random.integers(WORDS, size=shape))
    labels = np.repeat(np.arange(len(AXES)), TEXTS)
    words = (steps.cumsum(1) + random.integers(WORDS, size=(len(labels), 1))) % WORDS
    tokens = (words + WORDS * labels[:, None]).tolist()
    engine = TransformersEngine(model, tokens[:2], 0)
    atlas = Atlas(AXES, engine.runner.routers.layout, labels, vars(engine.observe(tokens, lambda _: None)))
    return EngineProbe(engine, tokens), Space(atlas, [LENGTH] * len(tokens), {"all": AXES}, answer.critical), answer


@cache
def discovered():
    probe, space, answer = planted_space(Plan(critical=True, decoy=True), seed=0)
    return probe, space, answer, discover(probe, space, {}, proposing=True)


def assert_holds_the_module(family, module):
    """Every other expert adds noise, and one may happen to help an axis. If it is a member, it must really do so."""
    probe, space, *_ = discovered()
    members = pairs(family.experts)
    assert pairs(module) <= members and len(members) <= 6
    for extra in members - pairs(module):
        sets = [family.experts, from_pairs(members - {extra})]
        assert max(np.subtract(*probe.nll(sets, space.texts_of(axis))).mean() for axis in family.axes) > 0.02


class Additive:
    """A stand-in for a model, in which each expert adds its own amount to an axis's NLL. Routing says nothing."""

    def __init__(self, layout, effects, gradients, lengths, noise=0.0):
        self.layout, self.gradients, self.lengths, self.calls, self.spent = layout, gradients, lengths, [], 0
        self.labels = np.arange(len(lengths)) % len(effects)
        self.by_text = effects[self.labels] + np.random.default_rng(0).normal(0, noise, effects[self.labels].shape)
        axes = [f"axis{number}" for number in range(len(effects))]
        self.atlas = Atlas(axes, layout, self.labels, {"mass": np.ones(self.by_text.shape)})

    def space(self, **limits):
        return Space(self.atlas, self.lengths, {"all": self.atlas.axes}, **limits)

    def nll(self, sets, texts):
        self.calls.append((sets, texts))
        self.spent += len(sets) * sum(self.lengths[text] for text in texts)
        return np.array([self.by_text[texts][:, self.atlas.members(each)].sum(1) for each in sets])

    def slopes(self, under, texts):
        assert self.gradients
        self.spent += 3 * sum(self.lengths[text] for text in texts)
        return self.by_text[texts] * np.where(self.atlas.members(under), -1, 1)


def test_discovery_finds_the_planted_modules_and_their_group_untold():
    _, _, answer, found = discovered()
    expected = {"alpha": "alpha", "beta": "beta", "gamma+delta": "gamma"}
    assert found.families.keys() == expected.keys()
    for name, axis in expected.items():
        assert_holds_the_module(found.families[name], answer.modules[axis])
    assert {each.name: each.outcome for each in found.attempts}["gamma"] != "promising"
    assert all(family.second_seed.jaccard > 0.5 for family in found.families.values())


def test_parts_and_the_curve_are_real_ablations():
    probe, space, _, found = discovered()
    family, texts = found.families["beta"], space.texts_of("beta")
    ranked = [(member.layer, member.expert) for member in family.members]
    sets = [{}, family.experts, *(from_pairs(set(ranked) - {each}) for each in ranked), from_pairs(ranked[:2])]
    baseline, whole, *restored, first_two = probe.nll(sets, texts).mean(1)
    parts = [member.part for member in family.members]
    assert parts == sorted(parts, reverse=True) and parts == pytest.approx(whole - np.array(restored), abs=0.1)
    curve = {point.size: point.on_target for point in family.curve}
    assert [curve[2], curve[len(ranked)]] == pytest.approx([first_two - baseline, whole - baseline], abs=0.25)


def test_the_search_needs_no_gradients():
    probe, space, answer, _ = discovered()
    found = discover(replace(probe, gradients=False), space, {"alpha": ["alpha"]}, proposing=False, budget=60_000)
    assert_holds_the_module(found.families["alpha"], answer.modules["alpha"])


def test_nothing_is_found_with_shuffled_labels_or_without_modules():
    probe, space, _, _ = discovered()
    assert not discover(probe, replace(space, atlas=shuffled(space.atlas, 0)), {}, True, budget=90_000).families
    nothing = discover(*planted_space(Plan({}, {}), seed=1)[:2], {}, proposing=True)
    assert not nothing.families and report.figure(nothing) is None
    said = " ".join(report.sentences(nothing))
    assert "Nothing was found" in said and f"{nothing.sets_ablated:,} sets" in said and "4 single axes" in said


@pytest.mark.parametrize("gradients", [True, False])
def test_members_that_routing_hides_are_found_and_shared_experts_left_out(gradients):
    effects = np.zeros((3, 6, 16))
    module = {3: [1], 5: [2, 9], 6: [15], 8: [7]}
    for layer, experts in module.items():
        effects[0, layer - 3, experts] = 0.3
    effects[:, [0, 4], 5] = 0.8
    probe = Additive(Layout(tuple(range(3, 9)), 16, 2), effects, gradients, [20] * 90, noise=0.02)
    assert discover(probe, probe.space(), {"own": ["axis0"]}, proposing=False).families["own"].experts == module


def test_noise_on_the_fitting_texts_makes_no_family():
    probe = Additive(Layout(tuple(range(8)), 32, 4), np.zeros((2, 8, 32)), True, [20] * 40, noise=0.15)
    assert not discover(probe, probe.space(), {}, proposing=True).families


@settings(max_examples=12)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.integers(1, 12), st.sampled_from([1, 1.3, 3]))
def test_any_search_keeps_to_its_limits_and_its_price_and_repeats_itself(seed, gradients, proposing, most, plenty):
    random, layout = np.random.default_rng(seed), Layout((1, 2, 4), 8, 2, groups=2, active_groups=1)
    effects = random.exponential(0.4, (3, 3, 8)) * (random.random((3, 3, 8)) < 0.4)
    lengths = random.integers(5, 150, 3 * random.integers(1, 9)).tolist()
    probes = [Additive(layout, effects, gradients, lengths, noise=0.05) for _ in range(2)]
    space = probes[0].space(critical={1: [0]}, exclude=[7], layers=[1, 4], max_experts=most, seed=seed)
    targets = {"pair": ["axis0", "axis2"]}
    workload = Workload({f"axis{at}": lengths[at::3] for at in range(3)}, space.domains, targets, proposing, gradients)
    with pytest.raises(LesionError, match="Give at least") as refusal:
        workload.price(1)
    budget = int(plenty * int(str(refusal.value).split("at least ")[1].split(", ")[0].replace(",", "")))
    first, second = (discover(probe, space, targets, proposing, budget) for probe in probes)
    assert first == second and probes[0].calls == probes[1].calls
    assert first.token_passes == probes[0].spent <= budget
    assert proposing or list(first.families) == ["pair"]
    for attempt in first.attempts:
        assert 1 <= len(pairs(attempt.experts)) <= most
    for layer, experts in (item for sets, _ in probes[0].calls for each in sets for item in each.items()):
        assert layer != 2 and 7 not in experts and (layer != 1 or 0 not in experts) and not layout.mask_fault(experts)


@pytest.mark.parametrize(("name", "operator"), [("qwen3_moe", "mask"), ("deepseek_v3", "mask"), ("olmoe", "zero")])
def test_slopes_under_a_mask_follow_real_toggles(name, operator):
    model, items, under = tiny(name), random_items(20, 9), {(1, 2), (3, 0), (3, 5)}
    for key, weight in model.state_dict().items():
        weight.mul_(0.05 if "experts.down_proj" in key else 1)
    probe = EngineProbe(TransformersEngine(model, items, 0), items, operator)
    sets = [from_pairs(under), *(from_pairs(under ^ {(3, expert)}) for expert in range(12))]
    standing, *toggled = lesion.nll(model, items, sets, operator=operator)
    real, slopes = toggled - standing, probe.slopes(from_pairs(under), range(len(items)))[:, -1].T
    assert pearsonr(slopes.ravel(), real.ravel()).statistic > 0.9
    assert slopes[[0, 5]] == pytest.approx(real[[0, 5]], abs=0.3 * np.abs(real).max())


def test_an_outsize_first_token_does_not_mislead_the_estimate():
    """One expert takes the first token alone, and lifts a wrong word's logit from -27 to 3. Masking it helps."""
    model, _ = build(Plan({}, {}), seed=0)
    block, unknown, flag, wrong = model.model.layers[3].mlp, VOCABULARY, -2, LOGITS.stop - 1
    embedding = model.get_input_embeddings().weight.data
    embedding[unknown, flag], embedding[unknown, wrong] = 1, -27
    block.gate.weight.data[0, flag], block.gate.weight.data[0, CONSTANT] = 50, -0.2
    block.experts.gate_up_proj.data[0, VOCABULARY, flag], block.experts.down_proj.data[0] = 1 / OPEN, 0
    block.experts.down_proj.data[0, wrong, 0] = 32
    items = [[unknown, *range(first, first + 6)] for first in range(4)]
    engine = TransformersEngine(model, items, 0)
    estimated = engine.attribute(items, Attribution(), lambda _: None)[:, 3, 0].mean()
    baseline, masked = lesion.nll(model, items, [{}, {3: [0]}]).mean(1)
    assert masked < baseline and estimated < 0.05

    atlas = Atlas(["all"], engine.runner.routers.layout, np.zeros(4, int), vars(engine.observe(items, lambda _: None)))
    (use,) = first_token_use(engine, atlas, items, {3: [0]})
    assert use.only_first_token and use.first_token > 0.99 and use.later_tokens < 0.01
    assert "serves only the first token" in report.first_token_sentence(use)


def test_an_expert_that_every_token_needs_is_not_called_a_first_token_expert():
    probe, space, answer, _ = discovered()
    (use,) = first_token_use(probe.engine, space.atlas, probe.tokens, answer.critical)
    assert not use.only_first_token and use.later_tokens > 0.9


def test_a_member_that_ablation_refutes_is_replaced():
    effects = np.zeros((2, 2, 8))
    effects[0, :, 3], effects[1, :, 4] = 0.5, 0.5
    probe = Additive(Layout((0, 1), 8, 2), effects, False, [10] * 12)
    estimate = probe.by_text.copy()
    estimate[probe.labels == 0, 1, 6] = 3.9
    atlas = replace(probe.atlas, measures=probe.atlas.measures | {"effect": estimate})

    def choose(atlas):
        return Selector("causal", size=1).choose(atlas, {"axis0": ["axis0"]})

    corrected, check = check_members(probe, atlas, probe.lengths, choose, Progress())
    assert choose(atlas)["axis0"] == {0: [3], 1: [6]} and choose(corrected)["axis0"] == {0: [3], 1: [3]}
    assert check.ablated == 3 and check.replaced == {"axis0": {1: [6]}}
    assert [each.measured["axis0"] for each in check.corrections] == [0]
    assert "layer 1, expert 6" in report.member_check_sentence(check)


def test_the_report_gives_every_attempt_and_member():
    *_, found = discovered()
    tables = report.tables(found)
    assert [row["target"] for row in tables["search_attempts"]] == [each.name for each in found.attempts]
    assert [row["rank"] for row in tables["search_members"] if row["family"] == "alpha"][:4] == [1, 2, 3, 4]
    assert any("experts) costs gamma and delta" in each for each in report.sentences(found))
    assert b"second seed" in rendered(report.figure(found), "svg")
