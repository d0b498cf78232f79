"""Intervals, and the band of random sets."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from lesion.analysis.band import band_interval, narrowing, paper_band, rank_p, tail_band
from lesion.analysis.intervals import Bootstrap
from lesion.tools.calibration.rules import coverage

SAMPLES = st.lists(st.floats(-50, 50).map(lambda value: round(value, 3)), min_size=8, max_size=40)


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
    assert min(each.rate for each in coverage(1000).values()) >= 0.93


def test_equal_groups_give_students_interval_at_least():
    values = np.random.default_rng(2).normal(1, 1, (12, 5))
    found = interval(values.ravel(), [f"{index // 5:02}" for index in range(60)])
    low, high = scipy.stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert found.low <= low + 1e-9 and high - 1e-9 <= found.high and found.high - found.low < 1.2 * (high - low)


@pytest.mark.parametrize("draws", [10, 40, 120])
@pytest.mark.parametrize("sigma", [0.4, 0.55])
@pytest.mark.parametrize("level", [0.025, 0.025 / 6])
def test_the_band_holds_for_skewed_draws(draws, sigma, level):
    effects = np.random.default_rng(0).lognormal(0, sigma, (4000, draws))
    passing = scipy.stats.lognorm(sigma).sf(tail_band(effects, level)).mean()
    assert level / 2 < passing < 1.2 * level
    assert draws > 10 or scipy.stats.lognorm(sigma).sf(paper_band(effects)).mean() > 0.06


@pytest.mark.parametrize("item_noise", [0.0, 0.2, 0.4, 2.0])
def test_a_band_from_folds_holds_for_sets_on_all_items_and_wastes_less(item_noise):
    random, in_fold = np.random.default_rng(0), np.arange(160)[:, None] % 40 == np.arange(120) % 40
    plain, narrowed = [], []
    for _ in range(200):
        differences = random.lognormal(0, 0.4, (400, 1)) + random.normal(0, item_noise, (400, 120))
        draws, new = np.where(in_fold, differences[:160], np.nan), differences[160:].mean(1)
        assert narrowing(differences) == 1
        plain.append((new > tail_band(np.nanmean(draws, 1))).mean())
        narrowed.append((new > tail_band(np.nanmean(draws, 1), narrowed=narrowing(draws))).mean())
    assert np.mean(plain) <= np.mean(narrowed) < 0.03
    assert item_noise != 0.4 or np.mean(narrowed) > 0.022 > np.mean(plain)


def test_whatever_the_tail_the_band_errs_at_most_twice_as_often():
    effects = np.random.default_rng(0).standard_cauchy((4000, 40))
    assert scipy.stats.cauchy.sf(tail_band(effects)).mean() < 0.05


@given(SAMPLES, st.floats(0.5, 20), st.floats(-5, 5))
def test_the_band_follows_the_unit_and_rises_with_the_correction(values, scale, shift):
    effects = np.array(values)
    assert tail_band(effects * scale + shift) == pytest.approx(tail_band(effects) * scale + shift, abs=1e-6)
    assert np.median(effects) <= tail_band(effects) + 1e-9 <= tail_band(effects, 0.001) + 2e-9


def test_the_rank_p_of_a_random_set_is_uniform():
    effects = np.random.default_rng(0).lognormal(0, 1, (4000, 40))
    found = np.array([rank_p(row[1:], row[0]) for row in effects])
    assert found.min() == 0.025
    assert [(found <= level).mean() for level in (0.025, 0.5)] == pytest.approx([0.025, 0.5], rel=0.15)


def test_the_bands_interval_mostly_covers_the_true_quantile():
    truth = scipy.stats.lognorm(0.4).ppf(0.975)
    bounds = [band_interval(row, "tail") for row in np.random.default_rng(0).lognormal(0, 0.4, (200, 120))]
    assert np.mean([low <= truth <= high for low, high in bounds]) > 0.85
