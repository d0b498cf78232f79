import json

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from lesion.analysis import rules
from lesion.analysis.effects import AxisScores
from lesion.analysis.intervals import Bootstrap, Interval
from lesion.analysis.judge import Judge
from lesion.analysis.separation import separation
from lesion.core.experts import Layout, pairs
from lesion.core.progress import Progress
from lesion.families import nulls
from lesion.families import selector as families
from lesion.families.atlas import Atlas
from lesion.study.schema import Rules
from lesion.tools.calibration import coverage, planted_rates
from lesion.tools.families import find_families

SAMPLES = st.lists(st.floats(-50, 50).map(lambda value: round(value, 3)), min_size=8, max_size=40)
NULLS = [f"random:{draw}" for draw in range(10)]


def interval(values, groups=None, accuracy=False):
    bootstrap = Bootstrap(groups or [f"{index:04}" for index in range(len(values))], 2000, np.random.default_rng(0))
    return bootstrap.intervals(np.array([values], float), accuracy)[0]


@given(SAMPLES, st.floats(0.5, 20), st.floats(-5, 5))
def test_an_interval_holds_its_mean_and_follows_the_unit(values, scale, shift):
    plain = interval(values)
    assert plain.low <= plain.mean <= plain.high
    np.testing.assert_allclose(interval(np.array(values) * scale + shift), np.array(plain) * scale + shift, atol=1e-4)


@given(SAMPLES)
def test_copies_of_an_item_in_one_group_add_no_certainty(values):
    groups = [f"{index:04}" for index in range(len(values))]
    np.testing.assert_allclose(interval(values * 3, groups * 3), interval(values), atol=1e-4)


@given(st.lists(st.sampled_from([-1, 0, 0, 0, 1]), min_size=8, max_size=80) | st.just([0] * 60) | st.just([1] * 60))
def test_an_accuracy_interval_is_never_empty(changes):
    found = interval(changes, accuracy=True)
    assert -1 <= found.low <= found.mean <= found.high <= 1 and found.high - found.low > 0.01


def test_intervals_agree_with_scipy_on_normal_scores():
    values = np.random.default_rng(1).normal(1, 1, 400)
    np.testing.assert_allclose(
        interval(values)[1:], scipy.stats.bootstrap([values], np.mean, random_state=0).confidence_interval, atol=0.012
    )


def test_intervals_cover_the_truth():
    assert min(each["rate"] for each in coverage(1000).values()) >= 0.92


def test_the_detector_finds_what_is_planted_and_nothing_else():
    rates = {label: each["rate"] for label, each in planted_rates(range(3), Progress()).items()}
    for label in (
        "modular: clean module, strength 3",
        "critical expert found",
        "verdicts unchanged by the critical expert",
    ):
        assert rates[label] == 1
    for label in ("entangled module", "model with no modules", "family from shuffled labels"):
        assert rates[f"modular: {label}"] == 0


@pytest.mark.parametrize(
    ("on", "off", "expected"),
    [
        ((3, 2.7, 3.3), [(0.5, 0.2, 0.8)], "modular"),
        ((3, 2.7, 3.3), [(0.5, 0.4, 0.6), (0.1, -0.8, 1.0)], "boundary"),
        ((0.5, 0.2, 1.0), [(0, 0, 0)], "within_null"),
        ((3, 2.7, 3.3), [(1.5, 1.2, 1.8)], "entangled"),
        ((3, 2.7, 3.3), [(1.1, 0.9, 1.3)], "inconclusive"),
        ((3, 2.7, 3.3), [(-2, -2.2, -1.8)], "modular"),
    ],
)
def test_outcomes(on, off, expected):
    assert rules.outcome(Interval(*on), 1.0, [Interval(*each) for each in off], 1 / 3) == expected


def test_items_to_settle_follows_the_square_root_law():
    # The lower bound must rise from 0.6 to the band at 0.8: half the width, so four times the items.
    assert rules.items_to_settle(Interval(1, 0.6, 1.4), 0.8, [Interval(0, 0, 0)], 1 / 3, 50) == pytest.approx(
        200, rel=0.06
    )


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("modular:a:nll modular:b:nll uninformative:c:choice", ("robust", [])),
        ("modular:a:nll modular:a:nll", ("modular", [])),
        ("modular:a:nll inconclusive:b:nll", ("modular", [])),
        ("modular:a:nll entangled:b:nll", ("fragile", ["corpus"])),
        ("modular:a:nll within_null:a:math", ("fragile", ["metric"])),
        ("modular:a:nll entangled:b:math", ("fragile", ["corpus or metric"])),
        ("boundary:a:nll", ("fragile", ["rule"])),
        ("entangled:a:nll inconclusive:b:nll", ("not_modular", [])),
        ("uninformative:a:choice", ("inconclusive", [])),
    ],
)
def test_verdicts(passes, expected):
    results = {
        each + str(at): dict(zip(("outcome", "corpus", "metric"), each.split(":"), strict=True))
        for at, each in enumerate(passes.split())
    }
    for result in results.values():
        result.update(point_rule=result["outcome"] in ("modular", "boundary"), by_unit={}, by_threshold={})
    assert rules.verdict(results) == expected


def axis_scores(baseline, effect, tokens=10.0, accuracy=False, noise=0.01):
    random, size = np.random.default_rng(0), np.arange(50.0, 90)
    scores = {"baseline": baseline + np.zeros(40), "family": baseline + effect + random.normal(0, noise, 40)}
    scores |= {name: baseline + random.normal(0, noise, 40) for name in NULLS}
    ids = list(map(str, range(40)))
    return AxisScores(scores, ids, ids, size * tokens / 50, size, np.zeros(40, bool), accuracy, 0.25, 500, (0,))


def judged(own, other, noise=0.0):
    return Judge({"own": own, "other": other}, ["family"], Rules().model_dump(), 2, noise)("family", "own", NULLS)


def test_a_verdict_that_rests_on_the_tokenizer_is_shown():
    result = judged(axis_scores(2, 1.0), axis_scores(2, 0.3, tokens=30))
    assert result["outcome"] == "modular" and not result["within_noise"]
    assert result["by_unit"] == {"byte": "entangled", "passage": "entangled"}
    assert result["by_threshold"] == {"1/4": "entangled", "1/2": "modular"}
    assert judged(axis_scores(2, 1.0), axis_scores(2, 0.3), noise=0.5)["within_noise"]


def test_an_axis_at_floor_or_unmoved_is_uninformative():
    moved = axis_scores(0.9, -0.5, accuracy=True)
    assert "chance" in judged(axis_scores(0.3, -0.2, accuracy=True), moved)["uninformative_because"]
    assert judged(moved, axis_scores(0.9, 0, accuracy=True, noise=0))["outcome"] == "uninformative"
    assert judged(moved, moved)["on_target"] == pytest.approx(0.5, abs=0.01)


def random_atlas(seed, layout):
    mass = np.random.default_rng(seed).gamma(2, size=(24, len(layout.layers), layout.experts))
    return Atlas(list("abcd"), layout, np.arange(24) % 4, {"mass": mass, "counts": mass.round(), "saliency": mass**2})


@given(
    st.integers(0, 99),
    st.sampled_from(["contrast", "lift", "risk_difference", "reap"]),
    st.sampled_from(["layer", "tied"]),
)
def test_families_and_draws_are_maskable_and_spare_critical_experts(seed, method, scope):
    layout = Layout((1, 2, 5), 16, 2, groups=4, active_groups=2)
    atlas, selector = random_atlas(seed, layout), families.Selector(method, scope, 5, [0], critical={2: [7]})
    family = families.choose_families(atlas, selector)["a"]
    same_size, same_load = (
        nulls.size_matched(layout, family, selector, seed, 0),
        nulls.load_matched(atlas, "a", family, selector, seed, 0),
    )
    assert all(len(each[layer]) == 5 for each in (family, same_size) for layer in layout.layers)
    assert not pairs(family) & pairs(same_load) and 0 not in family[1]
    for each in (family, same_size, same_load):
        assert not any(layout.mask_fault(members) for members in each.values()) and (2, 7) not in pairs(each)
        assert scope == "layer" or each[1] == each[2] == each[5]


def test_contrast_matches_a_plain_loop_and_ties_go_to_the_lower_number():
    atlas = random_atlas(0, Layout((0, 1), 16, 2))
    share = [atlas.measures["mass"][atlas.labels == axis].sum(0)[1] for axis in range(4)]
    share = [row / row.sum() for row in share]
    best = sorted(range(16), key=lambda expert: max(row[expert] for row in share[1:]) - share[0][expert])[:2]
    assert families.choose_families(atlas, families.Selector())["a"][1] == sorted(best)
    flat = Atlas(atlas.axes, atlas.layout, atlas.labels, {"mass": np.ones((24, 2, 16))})
    assert families.choose_families(flat, families.Selector())["c"] == {0: [0, 1], 1: [0, 1]}


def test_the_structural_control_stands_out_from_shuffled_labels():
    atlas = random_atlas(0, Layout((0,), 32, 2))
    atlas.measures["mass"][atlas.labels < 2, :, :16] += 3
    atlas.measures["mass"][atlas.labels >= 2, :, 16:] += 3
    found = separation(atlas, {"one": ["a", "b"], "two": ["c", "d"]}, 0)
    assert found["gap_ci"][0] > found["shuffled_gap_range"][1] > found["shuffled_gap_range"][0]


def test_the_papers_atlas_gives_its_families_and_separation(shared):
    published = json.loads((shared / "paper" / "prereg_map.json").read_text())
    found = find_families(shared / "paper" / "atlas_mass.json", "lift", "tied", 16, [77, 84, 89, 115])
    assert {axis: family[31] for axis, family in found["families"].items()} == published["families"]
    assert found["shared_core"] == [66, 102] and found["near_dead"] == []
    assert found["jaccard"] == pytest.approx(published["top64_jaccard"], abs=6e-4)
    assert found["correlation"] == pytest.approx(published["inter_axis_correlation"], abs=6e-4)
    assert {axis: each["mean_lift"] for axis, each in found["profiles"].items()} == pytest.approx(
        published["family_mean_lift"], abs=6e-4
    )
    assert round(found["separation"]["gap"], 2) == 0.09
    covered = json.loads((shared / "paper" / "atlas_summary.json").read_text())["per_category_cov_mass"]
    assert list(found["coverage"]["ar"].values()) == pytest.approx(list(covered["ar"].values()))


@pytest.mark.parametrize(("table", "admitted"), [("consolidation", {"ar", "es", "math"}), ("bf16", {"ar", "math"})])
def test_the_point_rule_on_the_papers_tables(shared, table, admitted):
    rows = json.loads((shared / "paper" / f"{table}_verdict.json").read_text())["verdict"]
    assert admitted == {
        axis
        for axis, row in rows.items()
        if rules.passes(row["on_target"], row["null_mean_plus_2sigma"], row["worst_off_target"] or 0)
    }
