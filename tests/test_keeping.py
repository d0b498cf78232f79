"""`lesion keep`, and `lesion prune --for`."""

import json
import shutil
from itertools import combinations

import numpy as np
import pytest
import transformers
from architectures import byte_tokenizer, plain_nll, save_tiny
from hypothesis import given
from hypothesis import strategies as st
from studies import text_study
from typer.testing import CliRunner

import lesion
from lesion.cli import app
from lesion.core.experts import Layout, pairs
from lesion.core.removal import as_flags, count_by_group, possible_sizes
from lesion.followups.keep.chooser import Chooser, Texts
from lesion.followups.keep.openings import opening_texts
from lesion.items.stored import load_cases
from lesion.store.folder import RunFolder

TEXTS = Texts.of(dict.fromkeys(range(9), 10), openings=[9, 10, 11])


class Pairs:
    """A made-up model, whose loss is a cost for each dropped expert and for each dropped pair in a layer."""

    gradients = True
    sink = None
    """An expert that only the last opening needs."""

    def __init__(self, layout, seed, lying=False):
        random, shape = np.random.default_rng(seed), (len(layout.layers), layout.experts)
        self.layout, self.lying = layout, lying
        self.alone, self.together = random.random(shape), random.random((*shape, layout.experts)) ** 8 * 3

    def loss(self, flags):
        return (self.alone * flags).sum() + np.einsum("le,lef,lf->", flags, self.together, flags)

    def nll(self, sets, texts):
        assert texts == TEXTS.checking + TEXTS.openings
        losses = np.array([[self.loss(as_flags(self.layout, each))] * len(texts) for each in sets])
        losses[:, -1] += [1000 * (self.sink in pairs(each)) for each in sets]
        return losses

    def slopes(self, under, texts):
        assert not set(texts) & set(TEXTS.checking)
        flags = as_flags(self.layout, under)
        toggles = np.eye(flags.size, dtype=bool).reshape(-1, *flags.shape)
        found = np.array([self.loss(flags ^ each) - self.loss(flags) for each in toggles]).reshape(flags.shape)
        return np.stack([-found if self.lying else found] * len(texts))


@given(st.integers(0, 99), st.sampled_from([1, 3]), st.booleans(), st.data())
def test_a_choice_is_even_keeps_critical_experts_and_is_never_worse_than_its_start(seed, groups, lying, data):
    layout = Layout((1, 2), 12, 2, groups, min(2, groups))
    keep, model = data.draw(st.sampled_from(possible_sizes(layout))), Pairs(layout, seed, lying)
    chooser = Chooser(model, layout, TEXTS, as_flags(layout, {2: [int(model.alone[1].argmin())]}))
    starts = {"right": chooser.ranked(model.alone, keep), "wrong": chooser.ranked(-model.alone, keep)}
    dropped = chooser.choose(starts, 3, lambda _: None).best.dropped
    assert (count_by_group(layout, dropped) == (12 - keep) // groups).all() and not (dropped & chooser.critical).any()
    assert model.loss(dropped) <= min(map(model.loss, starts.values()))


def test_swaps_close_most_of_the_gap_between_a_ranking_and_the_best_choice():
    layout = Layout(tuple(range(12)), 8, 2)
    model = Pairs(layout, 0)
    chooser = Chooser(model, layout, TEXTS, as_flags(layout, {}))
    start = chooser.ranked(model.alone, 4)
    best = sum(
        min(model.loss(as_flags(layout, {layer: each})) for each in combinations(range(8), 4)) for layer in range(12)
    )
    found = model.loss(chooser.choose({"alone": start}, 8, lambda _: None).best.dropped)
    assert found - best < (model.loss(start) - best) / 2


def test_an_expert_that_only_an_unseen_first_token_needs_is_kept():
    layout = Layout(tuple(range(12)), 8, 2)
    model = Pairs(layout, 0)
    model.sink, model.alone[0, 0] = (0, 0), -5  # on the atlas, dropping it helps
    chooser = Chooser(model, layout, TEXTS, as_flags(layout, {}))
    safe = model.alone.copy()
    safe[0, 0] = 9
    starts = {"best on the atlas": chooser.ranked(model.alone, 4), "safe": chooser.ranked(safe, 4)}
    chosen = chooser.choose(starts, 2, lambda _: None)
    assert chosen.start == "safe" and not chosen.best.dropped[0, 0] and chosen.best.rise < chosen.start_rise


def test_openings_begin_with_a_newline_too_and_keep_a_start_token():
    tokenizer = byte_tokenizer("<s> $A")
    texts = opening_texts(tokenizer, [tokenizer.encode("Write this."), tokenizer.encode("Write that.")])
    assert {"<s>\nWrite this.", "<s>\nWrite that."} & set(map(tokenizer.decode, texts))
    assert all(text.count(tokenizer.bos_token_id) == 1 for text in texts)


@pytest.fixture(scope="module")
def pruned(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keep")
    shutil.copytree(finished.path, folder / "run")
    half = RunFolder(finished.path).registered().layout.experts // 2
    asked = ["--for", "alpha", "--keep", str(half), "--items", "12", "--rounds", "2"]
    result = CliRunner().invoke(
        app, ["prune", str(folder / "run"), *asked, "--out", str(folder / "out"), "--json"], catch_exceptions=False
    )
    return folder, json.loads(result.stdout), asked


def test_the_card_gives_what_stock_transformers_measures_on_the_pruned_model(pruned):
    folder, result, _ = pruned
    run = RunFolder(folder / "run")
    whole, smaller = (
        transformers.AutoModelForCausalLM.from_pretrained(each) for each in (result["model"], folder / "out")
    )
    costs, cases, card = result["kept"]["costs"], load_cases(run), (folder / "out" / "README.md").read_text()
    assert {(cost["pass_name"], cost["axis"]) for cost in costs} == {key for key in cases if key[0] != "atlas"}
    for cost in costs[:3]:
        items = [case.spans[0].tokens for case in cases[cost["pass_name"], cost["axis"]][:12]]
        rise = np.mean([plain_nll(smaller, item) - plain_nll(whole, item) for item in items])
        assert cost["effects"]["swaps"]["effect"] == pytest.approx(rise, abs=1e-4)
        assert f"| {cost['effects']['swaps']['effect']:z.3f} [" in card


def test_the_planted_module_and_the_critical_expert_are_kept(pruned, planted):
    kept, answer = pruned[1]["kept"], planted[1]
    remaining = pairs({int(layer): members for layer, members in kept["remaining"].items()})
    assert pairs(answer.modules["alpha"]) | pairs(answer.critical) <= remaining
    assert not pairs(answer.modules["beta"]) & remaining
    for cost in (cost for cost in kept["costs"] if cost["axis"] == "alpha"):
        assert cost["effects"]["swaps"]["ci"][1] < np.mean(cost["random"])
        gap = cost["effects"]["reap"]["effect"] - cost["effects"]["swaps"]["effect"]
        assert cost["over_swaps"]["reap"]["effect"] == pytest.approx(gap)


def test_asking_again_loads_no_model_and_the_run_still_verifies(pruned, monkeypatch):
    folder, result, asked = pruned
    monkeypatch.setattr("lesion.execution.lazy_engine.open_engine", None)
    again = CliRunner().invoke(app, ["keep", str(folder / "run"), *asked, "--json"], catch_exceptions=False)
    assert json.loads(again.stdout) == result["kept"]
    assert "by REAP" in CliRunner().invoke(app, ["keep", str(folder / "run"), *asked]).stdout
    assert not any(lesion.load(folder / "run").verify().values())
    assert "experts a layer for alpha" in (folder / "run" / "report.html").read_text()


def test_a_router_without_gradients_gets_the_best_ranking_and_a_study_need_only_be_registered(tmp_path):
    save_tiny("dbrx", tmp_path / "model")
    audit = lesion.run(text_study(tmp_path), tmp_path / "run", until="register", progress=False)
    choice = audit.keep("en", 6, items=8, draws=1, progress=False)["choice"]
    assert not choice["gradients"] and not choice["rounds"]
    assert {len(members) for members in choice["dropped"]["swaps"].values()} == {6}


def test_a_run_names_its_model_and_its_families(finished, tmp_path):
    command = ["prune", str(finished.path), "--drop", "alpha", "--fit", "pad", "--out", str(tmp_path / "out"), "--json"]
    dropped = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["dropped"]
    assert pairs(finished.families["alpha"]) <= pairs({int(layer): each for layer, each in dropped.items()})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("alpah", 8), "Did you mean 'alpha'"), (("alpha", 1), "Use --keep"), (("alpha", 8, "absent"), "no pass")],
)
def test_mistakes_are_named(arguments, cause, finished):
    with pytest.raises(lesion.LesionError, match=cause):
        finished.keep(*arguments)
