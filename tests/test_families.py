"""From an atlas to families and random sets."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesion.analysis import rules
from lesion.analysis.separation import separation
from lesion.core.experts import Layout, pairs
from lesion.families import nulls
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector, stability
from lesion.tools.families import find_families

EACH = {axis: [axis] for axis in "abcd"}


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
    atlas, selector = random_atlas(seed, layout), Selector(method, scope, 5, [0], critical={2: [7]})
    family = selector.choose(atlas, EACH)["a"]
    like = nulls.Template(atlas, selector, seed, "a", ["a"], family)
    same_size, same_load = nulls.size_matched(like, 0), nulls.load_matched(like, 0)
    assert 2 * len(pairs(same_size) & pairs(family)) < len(pairs(family))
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
    assert Selector().choose(atlas, EACH)["a"][1] == sorted(best)
    flat = Atlas(atlas.axes, atlas.layout, atlas.labels, {"mass": np.ones((24, 2, 16))})
    assert Selector().choose(flat, EACH)["c"] == {0: [0, 1], 1: [0, 1]}


@given(st.integers(0, 99), st.sampled_from(["layer", "tied"]))
def test_load_matched_sets_carry_the_familys_load(seed, scope):
    atlas, selector = random_atlas(seed, Layout(tuple(range(6)), 64, 4)), Selector(scope=scope)
    family = selector.choose(atlas, EACH)["a"]
    drawn = nulls.load_matched(nulls.Template(atlas, selector, seed, "a", ["a"], family), 0)
    mass = atlas.measures["mass"][atlas.labels == 0].sum(0)
    carried, wanted = (sum(mass[layer, expert] for layer, expert in pairs(each)) for each in (drawn, family))
    assert carried == pytest.approx(wanted, rel=0.1)


@given(st.integers(2, 1000), st.integers(8, 500), st.booleans(), st.integers(1, 600))
def test_the_null_costs_at_most_ten_passes(draws, items, accuracy, items_a_draw):
    folds = nulls.SIZE_MATCHED.folds(draws, items, accuracy, items_a_draw)
    assert items // folds >= min(items, items_a_draw) or folds == min(items, -(-draws // 10))
    assert 1 <= folds <= min(draws, items) and (draws / folds <= 10 or folds == items)
    assert folds == 1 or draws > 10


def test_stability_tells_a_real_preference_from_noise():
    atlas = random_atlas(0, Layout((0, 1), 32, 2))
    atlas.measures["mass"][atlas.labels == 0, :, :4] += 20
    found = stability(atlas, Selector(), EACH, 0)
    assert found["a"] == 1 and found["c"] < 0.3


def test_a_groups_family_is_what_all_its_axes_prefer():
    atlas = random_atlas(0, Layout((0,), 16, 2))
    atlas.measures["mass"][atlas.labels < 2, :, 3:5] += 5
    atlas.measures["mass"][atlas.labels == 0, :, 7:9] += 5
    atlas.measures["mass"][atlas.labels == 1, :, 7:9] = 0
    assert Selector().choose(atlas, {"ab": ["a", "b"], "a": ["a"]}) == {"ab": {0: [3, 4]}, "a": {0: [7, 8]}}


def test_the_structural_control_stands_out_from_shuffled_labels():
    atlas = random_atlas(0, Layout((0,), 32, 2))
    atlas.measures["mass"][atlas.labels < 2, :, :16] += 3
    atlas.measures["mass"][atlas.labels >= 2, :, 16:] += 3
    found = separation(atlas, {"one": ["a", "b"], "two": ["c", "d"]}, 0)
    assert found.gap_ci[0] > found.shuffled_gap_range[1] > found.shuffled_gap_range[0]


def test_the_papers_atlas_gives_its_families_and_separation(shared):
    published = json.loads((shared / "paper" / "prereg_map.json").read_text())
    found = find_families(shared / "paper" / "atlas_mass.json", "lift", "tied", 16, [77, 84, 89, 115])
    assert {axis: family[31] for axis, family in found.families.items()} == published["families"]
    assert found.shared_core == [66, 102] and found.near_dead == []
    assert found.jaccard == pytest.approx(published["top64_jaccard"], abs=6e-4)
    assert found.correlation == pytest.approx(published["inter_axis_correlation"], abs=6e-4)
    assert {axis: each.mean_lift for axis, each in found.profiles.items()} == pytest.approx(
        published["family_mean_lift"], abs=6e-4
    )
    assert round(found.separation.gap, 2) == 0.09
    covered = json.loads((shared / "paper" / "atlas_summary.json").read_text())["per_category_cov_mass"]
    assert list(found.coverage["ar"].values()) == pytest.approx(list(covered["ar"].values()))


@pytest.mark.parametrize(("table", "admitted"), [("consolidation", {"ar", "es", "math"}), ("bf16", {"ar", "math"})])
def test_the_point_rule_on_the_papers_tables(shared, table, admitted):
    rows = json.loads((shared / "paper" / f"{table}_verdict.json").read_text())["verdict"]
    assert admitted == {
        axis
        for axis, row in rows.items()
        if rules.over(row["on_target"], row["null_mean_plus_2sigma"])
        and rules.selective(row["on_target"], row["worst_off_target"] or 0, 1 / 3)
    }
