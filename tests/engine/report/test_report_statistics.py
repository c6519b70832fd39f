import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from endoshot.engine.metrics import evaluate
from endoshot.engine.report.chance import Verdict, find_chance
from endoshot.engine.report.statistics import (
    Estimate,
    estimate,
    holm,
    paired_difference,
    unpaired_difference,
)

pytestmark = pytest.mark.filterwarnings("error")

A = np.array([0.61, 0.55, 0.70, 0.58, 0.66, 0.52])
B = np.array([0.68, 0.57, 0.79, 0.56, 0.75, 0.63])
GROUPS = ("seen", "seen", "seen", "s1", "s1", "s2", "s2")
SEEN, S2 = 0, 2
AUROC, ACCURACY, MACRO_F1 = 0, 1, 3


def metrics(scores, truth, groups):
    return evaluate(torch.tensor(scores, dtype=torch.float32), torch.tensor(truth, dtype=torch.uint8), groups)


def uneven_truth(frames):
    return np.random.default_rng(3).random((frames, 7)) < [0.7, 0.4, 0.05, 0.3, 0.1, 0.4, 0.04]


def test_estimate_of_known_values():
    found = estimate(np.array([1.0, 2.0, np.nan, 3.0]))
    assert (found.n, found.mean, found.deviation) == (3, 2, 1)
    assert (found.low, found.high) == pytest.approx((2 - 2.484138, 2 + 2.484138))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (paired_difference(A, B), stats.ttest_rel(B, A)),
        (unpaired_difference(A, B[:4]), stats.ttest_ind(B[:4], A, equal_var=False)),
    ],
)
def test_differences_agree_with_scipy(found, expected):
    assert found.p == pytest.approx(expected.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_degenerate_samples_have_no_test():
    assert estimate(np.array([])) == estimate(np.array([np.nan])) == Estimate()
    assert estimate(A[:1]) == Estimate(1, A[0])
    assert paired_difference(A, A) == Estimate(6, 0, 0, 0, 0)
    assert paired_difference(A, A + 0.1).p is None  # the spread is rounding alone
    assert paired_difference(A[:1], B[:1]).p is None
    assert unpaired_difference(A[:1], B).p is None
    assert unpaired_difference(np.ones(3), np.zeros(3)) == Estimate(3, -1, None, -1, -1)
    assert unpaired_difference(np.ones(3), B).p == pytest.approx(stats.ttest_1samp(B, 1).pvalue)


def test_holm_of_known_values():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([]) == []


def test_chance_is_the_mean_over_every_ranking():
    truth = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0]], bool)
    groups = ("seen", "seen", "seen", "s2")
    every = np.array(list(itertools.product(itertools.permutations(range(4)), repeat=len(truth))))
    expected, chance = metrics(every, truth, groups).mean(0), find_chance(truth, groups)
    np.testing.assert_allclose(chance.level[:3, 1:], expected[:3, 1:], atol=1e-9)


@pytest.mark.parametrize("frames", [40, 600])
def test_chance_and_its_range_agree_with_simulation(frames):
    truth, draws = uneven_truth(frames), 1500
    simulated = metrics(np.random.default_rng(7).random((draws, *truth.shape)), truth, GROUPS)
    chance = find_chance(truth, GROUPS)
    error = np.abs(simulated.mean(0) - chance.level)
    assert (error[:3] < 4 * simulated.std(0)[:3] / draws**0.5).all()
    assert (error[3] < 1 / frames).all()
    inside = (np.abs(simulated - chance.level) <= chance.luck).mean(0)
    assert ((inside > 0.9) & (inside < 0.99)).all()


def test_fixed_ranking_is_what_constant_scores_achieve():
    truth = uneven_truth(200)
    expected = metrics(np.tile(truth.sum(0), (1, len(truth), 1)), truth, GROUPS)[0]
    np.testing.assert_allclose(find_chance(truth, GROUPS).blind[:, 1:3], expected[:, 1:3])


def test_chance_is_undefined_where_the_metric_is():
    truth = uneven_truth(60)
    truth[:, 3:5], truth[:, 5:] = False, True
    scores = np.random.default_rng(0).random((1, *truth.shape))
    chance = find_chance(truth, GROUPS)
    np.testing.assert_array_equal(np.isnan(chance.level), np.isnan(metrics(scores, truth, GROUPS)[0]))
    assert {chance.verdict(estimate(np.ones(3)), S2, m) for m in (ACCURACY, MACRO_F1)} == {Verdict.FORCED}


@pytest.mark.parametrize(
    ("frames", "values", "metric", "verdict"),
    [
        (600, [0.70, 0.71, 0.72], AUROC, Verdict.ABOVE),
        (600, [0.30, 0.31, 0.32], AUROC, Verdict.BELOW),
        (600, [0.50, 0.70, 0.90], AUROC, Verdict.UNCLEAR),
        (600, [0.57, 0.57, 0.57], AUROC, Verdict.ABOVE),
        (40, [0.57, 0.57, 0.57], AUROC, Verdict.UNCLEAR),
        (600, [0.51], AUROC, Verdict.UNCLEAR),
        (600, [0.90], AUROC, Verdict.UNTESTED),
        (600, [0.70, 0.71, 0.72], ACCURACY, Verdict.BLIND),
        (600, [0.95, 0.96, 0.97], ACCURACY, Verdict.ABOVE),
    ],
)
def test_verdicts(frames, values, metric, verdict):
    chance = find_chance(uneven_truth(frames), GROUPS)
    assert chance.verdict(estimate(np.array(values)), SEEN, metric) == verdict
