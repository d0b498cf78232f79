"""Outcomes, verdicts and their sentences, on scores whose truth is known."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import planted_study
from test_run import run

import lesion
from lesion.analysis import verdicts
from lesion.analysis.effects import AxisScores
from lesion.analysis.judge import Judge
from lesion.analysis.rules import OPEN, Evidence
from lesion.core.progress import Progress
from lesion.planted import background, model
from lesion.records.verdict import FamilyResult, PassResult
from lesion.report import wording
from lesion.study.schema import Rules
from lesion.tools.calibration.pipeline import planted_rates
from lesion.tools.calibration.rules import PASSES, SimulatedStudy, rule_rates
from lesion.tools.families import find_families

DRAWS = [f"random:{draw}" for draw in range(40)]


def axis(effect, null=0.0, spread=0.01, noise=0.02, items=80, baseline=2.0, tokens=10.0, seed=0):
    """Scores whose mean effect is exactly `effect`. Every axis has the same random sets, scaled."""
    random, size = np.random.default_rng(seed), np.arange(50.0, 50 + items)
    wobble, sets = random.normal(0, noise, items), np.random.default_rng(99).standard_normal(len(DRAWS))
    scores = {"baseline": np.full(items, baseline), "family": baseline + effect + wobble - wobble.mean()}
    for name, deviation in zip(DRAWS, (sets - sets.mean()) / sets.std(), strict=True):
        scores[name] = baseline + null + spread * deviation + random.normal(0, noise / 10, items)
    ids = list(map(str, range(items)))
    return AxisScores(scores, ids, ids, size * tokens / 50, size, np.zeros(items, bool), False, 10.0, 500, (seed,))


def right(before, after, items=100, chance=0.0):
    """Accuracy, which random sets leave alone."""
    scores = dict.fromkeys(["baseline", *DRAWS], 1.0 * (np.arange(items) < before * items))
    scores["family"] = 1.0 * (np.arange(items) < after * items)
    ids, zeros = list(map(str, range(items))), np.zeros(items)
    return AxisScores(scores, ids, ids, zeros, zeros, zeros > 0, True, chance, 500, (0,))


def judged(own, *others, tests=1, noise=0.0, group=(), **named):
    axes = {"own": own, **{f"other{at}": each for at, each in enumerate(others)}, **named}
    return Judge(axes, ["family"], Rules(), tests, noise)("family", ["own", *group], DRAWS)


def as_pass(judgement, corpus="a", metric="nll", shares=(), available=None):
    rest = dict(operator="mask", baseline=0, ablated=0, baseline_perplexity=None, ablated_perplexity=None, unit="nats")
    about = dict(corpus=corpus, metric=metric, shares_items_with=list(shares), items_available=available)
    return PassResult(**dict(judgement), **about, **rest)


def family(**passes):
    found = verdicts.verdict(passes, verdicts.is_replicated(passes))
    notes = dict(axes=["own"], given=False, size=24, critical_members={}, stability=None)
    return FamilyResult(verdict=found, flips=sorted(verdicts.flips(passes)), passes=passes, **notes)


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        (axis(3), axis(0.5), "modular"),
        (axis(3), axis(-2), "modular"),
        (axis(1.8, 0.8, 0.2), axis(0.9, 0.8, 0.2), "specific"),
        (axis(3, noise=1), axis(0.95, noise=1), "boundary"),
        (axis(0.5, 0.5, 0.2), axis(0), "within_null"),
        (axis(-0.02, -0.07), axis(0), "within_null"),
        (axis(3), axis(1.5), "entangled"),
        (axis(0.40, 0.28, 0.045, noise=0.25), axis(0.83, 0.32, 0.08, noise=0.85), "entangled"),
        (axis(3, noise=1), axis(1.1, noise=1), "inconclusive"),
        (axis(3, baseline=9), axis(0), "uninformative"),
    ],
)
def test_outcomes(own, other, expected):
    assert judged(own, other).outcome == expected


def test_the_excess_rule_counts_the_uncertainty_of_the_draws():
    sure, unsure = (judged(axis(1.5, 0.5), axis(0.8, 0.5, spread)) for spread in (0.01, 0.2))
    assert sure.excess_rule and not unsure.excess_rule
    assert sure.effects["other0"].excess == pytest.approx(unsure.effects["other0"].excess, abs=0.01)


def test_frailty_and_the_deciding_axis_are_named():
    sturdy = judged(axis(3.1, 0.79, 0.2), en=axis(1.0, 0.29, 0.05))
    assert sturdy.point_rule and sturdy.sturdier_axes == ["en"] and "only by frailty" in wording.reason(as_pass(sturdy))
    assert sturdy.effects["en"].null_multiple == pytest.approx(1.0 / 0.29, rel=0.01)
    chinese = judged(axis(1.85, 0.65, 0.2), en=axis(0.44, 0.36), ar=axis(0.68, 0.79, 0.2), ja=axis(2.03, 0.84, 0.2))
    assert chinese.outcome == "entangled" and chinese.deciding_axes == chinese.entangled_with == ["ja"]
    assert "comparison axis" in family(one=as_pass(chinese)).flips
    assert not judged(axis(3, 0.5), axis(0.5, 0.5)).sturdier_axes


def test_an_axis_with_no_room_to_fall_is_not_spared():
    result = judged(right(0.8, 0), code=right(0.08, 0), general=right(0.7, 0.64, chance=0.1))
    assert result.ci_rule and result.outcome == "inconclusive" and result.no_room == ["code"]
    assert "no room to fall, code" in wording.reason(as_pass(result))
    assert judged(right(0.8, 0), right(0.5, 0.42), right(0.7, 0.7, chance=0.1)).outcome == "modular"


def test_an_axis_at_floor_or_unmoved_is_uninformative():
    assert "chance" in judged(right(0.3, 0.1, chance=0.25), right(0.9, 0.4)).uninformative_because
    assert "no condition changes" in judged(right(0.9, 0.4), right(0.9, 0.9)).uninformative_because


def test_the_part_of_an_effect_that_is_unparsed_output_is_given():
    own = right(0.9, 0.3)
    own.failed = {"baseline": np.zeros(100, bool), "family": np.arange(100) >= 50}
    result = judged(own, right(0.9, 0.8))
    assert result.effects["own"].from_failures == pytest.approx(0.4)
    assert "0.40 is answers that were unparsed" in wording.reason(as_pass(result))


def test_a_group_is_as_strong_as_its_weakest_member():
    result = judged(axis(3), axis(0.5), second=axis(1.2), group=["second"])
    assert (result.on_axis, result.outcome) == ("second", "entangled") and result.on_target == pytest.approx(1.2)
    assert judged(axis(3), axis(0.1), second=axis(1.2), group=["second"]).outcome == "modular"
    assert judged(axis(1), axis(0.1), second=axis(1.2, 1.2, 0.3), group=["second"]).outcome == "within_null"


def test_a_verdict_that_rests_on_the_tokenizer_or_on_rounding_is_shown():
    result = judged(axis(1.0), axis(0.3, tokens=30))
    assert result.outcome == "modular" and not result.within_noise
    assert result.by_unit == {"byte": "entangled", "passage": "entangled"}
    assert result.by_threshold == {"1/4": "entangled", "1/2": "modular"}
    assert judged(axis(1.0), axis(0.3), noise=0.5).within_noise


def test_the_correction_costs_a_marginal_family_its_robustness():
    def verdict(tests):
        result = judged(axis(1.05, 0.5, 0.2), axis(0), tests=tests)
        return family(one=as_pass(result), two=as_pass(result, "b"))

    assert verdict(1).verdict == "robust"
    assert verdict(30).verdict == "modular" and "correction" in verdict(30).flips


MODULAR, SPECIFIC = judged(axis(3), axis(0.1)), judged(axis(1.8, 0.8, 0.2), axis(0.9, 0.8, 0.2))
SMALL, ENTANGLED = judged(axis(3, noise=4, items=8), axis(1.1, noise=4, items=8)), judged(axis(3), axis(2))


@pytest.mark.parametrize(
    ("second", "about", "verdict", "flip"),
    [
        (MODULAR, {"corpus": "b"}, "robust", None),
        (SPECIFIC, {"corpus": "b"}, "modular", "rule"),
        (SMALL, {"corpus": "b"}, "modular", None),
        (ENTANGLED, {"corpus": "b"}, "fragile", "corpus"),
        (ENTANGLED, {"metric": "math"}, "fragile", "metric"),
        (ENTANGLED, {"corpus": "b", "metric": "math"}, "fragile", "corpus or metric"),
    ],
)
def test_verdicts_beside_a_modular_pass(second, about, verdict, flip):
    found = family(one=as_pass(MODULAR), two=as_pass(second, **about))
    assert found.verdict == verdict and (flip is None or flip in found.flips)


@pytest.mark.parametrize("null", [0.0, 0.12])
def test_a_second_corpus_that_fails_both_rules_leads_the_sentence(null):
    second = judged(axis(0.65, null, noise=0.35), axis(0.26, null, noise=0.25))
    assert not second.point_rule and not second.ci_rule and second.outcome == "inconclusive"
    found = family(mbpp=as_pass(MODULAR), humaneval=as_pass(second, "b"))
    sentence = wording.headline("own", found)
    assert sentence.startswith(("The passes disagree", "The passes do not agree")) and "is a module" not in sentence
    assert all(word in sentence for word in ("24 experts", "other0", "humaneval", "mbpp"))
    assert found.verdict == ("modular" if null else "fragile")


WORST_FIRST = [["entangled", "within_null"], ["dissent"], ["inconclusive"], ["boundary"], ["specific"], ["modular"]]
VERDICTS = ["not_modular", "inconclusive", "fragile", "specific", "modular", "robust"]


@given(st.lists(st.sampled_from([*sum(WORST_FIRST, []), "uninformative"]), max_size=4), st.booleans(), st.booleans())
def test_a_better_outcome_in_one_pass_never_gives_a_worse_verdict(others, replicated, corrected):
    def rank(outcomes):
        passes = {
            at: SimpleNamespace(
                outcome=each.replace("dissent", "inconclusive"),
                dissents=each == "dissent",
                survives_correction=corrected,
            )
            for at, each in enumerate(outcomes)
        }
        return VERDICTS.index(verdicts.verdict(passes, replicated))

    for worse, better in zip(WORST_FIRST, WORST_FIRST[1:], strict=False):
        assert all(rank([*others, low]) <= rank([*others, high]) for low, high in product(worse, better))


def test_the_items_advised_settle_four_open_cases_in_five():
    random, settled = np.random.default_rng(0), []

    def measure(truth, items):
        error = np.array([0.5, 0.4]) / np.sqrt(items)
        mean = random.normal(truth, error)
        sets = random.normal(0, 0.01, (2, 40))
        return Evidence(mean, mean - 2 * error, mean + 2 * error, sets, np.array([True, False]), np.full(2, np.inf))

    while len(settled) < 200:
        truth = [1.0, random.uniform(0.15, 0.55)]
        first = measure(truth, 80)
        if first.outcome in OPEN and (needed := first.items_to_settle(80)):
            settled.append(measure(truth, needed).outcome not in OPEN)
    assert np.mean(settled) >= 0.8


def test_no_more_items_are_advised_than_the_corpus_has():
    result = judged(axis(3, noise=1), axis(1.15, noise=1))
    assert result.items_to_settle > 164 and "would probably settle it" in wording.reason(as_pass(result))
    assert "corpus is too small" in wording.reason(as_pass(result, available=164))


def test_a_scan_of_a_random_family_seldom_names_a_layer():
    random, named = np.random.default_rng(0), []
    for _ in range(300):
        effects = 0.03 * random.lognormal(0, 0.5, (24, 2, 41))
        steps = (
            Evidence(
                each[:, 0],
                each[:, 0] - 0.005,
                each[:, 0] + 0.005,
                each[:, 1:],
                np.array([True, False]),
                np.ones(2),
                alpha=0.05 / 24,
            )
            for each in effects
        )
        named.append(any(step.over_null for step in steps))
    assert np.mean(named) <= 0.05


def test_error_rates_on_a_background_like_granites():
    rates = {label.partition(": ")[2]: each.rate for label, each in rule_rates(range(8), Progress()).items()}
    assert rates["excess ratio 0.1, each family"] >= 0.8 and rates["excess ratio 0.1, frailty of code"] == 1
    assert rates["excess ratio 0.4, each family"] == rates["a random set, any of a study's six"] == 0


GRANITE = {
    "ar": {"en": 1.27, "ar": 3.10, "zh": 2.39, "es": 2.74, "fr": 2.70, "ja": 3.03},
    "zh": {"en": 0.44, "ar": 0.68, "zh": 1.85, "es": 0.70, "fr": 0.74, "ja": 2.03},
    "es": {"en": 0.56, "ar": 0.33, "zh": 0.28, "es": 1.41, "fr": 1.21, "ja": 0.26},
    "math": {"math": (0.36, 0.40), "code": (0.11, 0.31), "general": (0.39, 0.83)},
    "code": {"math": (0.85, 1.02), "code": (0.86, 2.68), "general": (0.27, 0.46)},
    "general": {"math": (0.35, 0.27), "code": (0.19, 0.28), "general": (0.43, 0.29)},
}
"""The effects of six contrast families of Granite, in two passes where they differ."""


def granite_study(seed):
    families = {
        at: {
            f"contrast:{name}": {axis: np.broadcast_to(row.get(axis, 0), 2)[index] for axis in background.AXES}
            for name, row in GRANITE.items()
        }
        for index, at in enumerate(PASSES)
    }
    return SimulatedStudy(families, np.random.default_rng(seed))


def test_drawing_the_random_sets_again_seldom_changes_a_verdict():
    pairs = [(study.verdicts(), study.verdicts()) for study in map(granite_study, range(10))]
    assert np.mean([first[name] != second[name] for first, second in pairs for name in first]) < 0.05


def test_the_pipeline_finds_what_is_planted_and_nothing_else():
    rates = {label.rpartition(": ")[2]: each.rate for label, each in planted_rates(range(1), Progress()).items()}
    assert rates.pop("clean module") == rates.pop("critical expert found") == 1
    assert rates.pop("verdicts unchanged by the critical expert") == 1 and not any(rates.values())


def test_one_text_measured_twice_is_one_measurement(planted, tmp_path):
    for each in ("alpha", "beta"):
        lines = (planted[0] / "short" / f"{each}.jsonl").read_text().splitlines()
        (tmp_path / f"{each}.jsonl").write_text("\n".join(lines[1:]))
    short = {"data": "short/{axis}.jsonl"}
    passes = {
        "nll": short,
        "problem": short | {"metric": "problem_nll"},
        "copy": {"data": f"{tmp_path}/{{axis}}.jsonl"},
    }
    settings = {"domains": {"toy": ["alpha", "beta"]}, "hypotheses": ["alpha"], "controls": {"load_matched": False}}
    found = run(planted_study(planted[0], passes=passes, **settings), tmp_path / "run").verdict["families"]["alpha"]
    assert {each["outcome"] for each in found["passes"].values()} == {"modular"} and found["verdict"] == "modular"
    assert "one measurement" in (tmp_path / "run" / "report.html").read_text()


def test_a_one_expert_module_is_not_its_own_null(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "MODULE_SIZE", 1)
    monkeypatch.setattr(model, "MODULE_LAYERS", (2,))
    monkeypatch.setattr(model, "EXPERTS", 8)
    monkeypatch.setattr(model, "ACTIVE", 2)
    for seed in range(2):
        folder = tmp_path / str(seed)
        answer = model.write(folder, model.Plan({"alpha": 3.0}, {}), seed)
        settings = {"families": {"layers": [2]}, "controls": {"load_matched": False}, "hypotheses": ["alpha"]}
        audit = run(planted_study(folder, seed=seed, **settings), folder / "run")
        assert audit.families == answer.modules and audit.verdict["families"]["alpha"]["verdict"] == "robust"
        assert audit.registration["families"]["alpha"] not in audit.registration["null_draws"].values()


def test_an_exploratory_family_is_marked_where_it_is_tested_on_its_own_items(planted, finished, tmp_path):
    find_families(finished.path, layers=[1, 2], export=tmp_path / "leads")
    find_families(finished.path, export=tmp_path / "registered")
    older = json.loads((tmp_path / "leads" / "gamma.json").read_text())
    (tmp_path / "older.json").write_text(json.dumps({key: older[key] for key in ("experts", "exploratory")}))
    files = {"alpha": "leads/alpha.json", "beta": "registered/beta.json", "gamma": "older.json"}
    given = {name: str(tmp_path / file) for name, file in files.items()}
    study = planted_study(planted[0], hypotheses=list(given), families={"given": given}, controls={"random_draws": 2})
    families = run(study, tmp_path / "run").verdict["families"]
    assert [families[name]["picked_on"] for name in given] == [{"short": 160, "long": 160}, {}, None]
    page = lesion.load(tmp_path / "run").report().read_text()
    assert "160 items of short" in page and "registered before any test" not in page
