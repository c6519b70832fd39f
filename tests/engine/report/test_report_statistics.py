import itertools

import numpy as np
import pytest
import torch

from endoshot.engine.metrics import GroundTruth, evaluate_all
from endoshot.engine.report.chance import Verdict, every_chance
from endoshot.engine.report.statistics import Estimate, estimate, holm

pytestmark = pytest.mark.filterwarnings("error")

GROUPS = ("seen", "seen", "seen", "s1", "s1", "s2", "s2")
SEEN, S2 = 0, 2
AUROC, ACCURACY, MACRO_F1 = 0, 1, 3


def metrics(scores, truth, groups):
    operands = torch.tensor(scores, dtype=torch.float32), torch.tensor(truth, dtype=torch.uint8)
    return evaluate_all(*operands, groups)


def find_chance(truth, groups):
    return every_chance(GroundTruth(truth, groups))


def uneven_truth(frames):
    return np.random.default_rng(3).random((frames, 7)) < [0.7, 0.4, 0.05, 0.3, 0.1, 0.4, 0.04]


def test_replicates_alone_give_a_spread_and_no_interval():
    assert estimate(np.array([1.0, 2.0, np.nan, 3.0])) == Estimate(3, 2, 1)
    assert estimate(np.array([])) == estimate(np.array([np.nan])) == Estimate()
    assert estimate(np.array([0.6])) == Estimate(1, 0.6)
    assert estimate(np.array([0.3, 0.1 + 0.2])).std == 0  # the spread is rounding alone


def test_holm_of_known_values():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([]) == []


def test_chance_is_the_mean_over_every_ranking():
    truth = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0]], bool)
    groups = ("seen", "seen", "seen", "s2")
    every = np.array(list(itertools.product(itertools.permutations(range(4)), repeat=len(truth))))
    expected, chance = metrics(every, truth, groups).mean(0), find_chance(truth, groups)
    np.testing.assert_allclose(chance.level[:3, 1:4], expected[:3, 1:4], atol=1e-9)


@pytest.mark.parametrize("frames", [40, 600])
def test_chance_and_its_range_agree_with_simulation(frames):
    truth, draws = uneven_truth(frames), 1500
    simulated = metrics(np.random.default_rng(7).random((draws, *truth.shape)), truth, GROUPS)
    chance = find_chance(truth, GROUPS)
    simulated, level, null_range = simulated[:, :4, :4], chance.level[:4, :4], chance.null_range[:4, :4]
    error = np.abs(simulated.mean(0) - level)
    assert (error[:3] < 4 * simulated.std(0)[:3] / draws**0.5).all()
    assert (error[3] < 1 / frames).all()
    inside = (np.abs(simulated - level) <= null_range).mean(0)
    assert ((inside > 0.9) & (inside < 0.99)).all()


def test_fixed_ranking_is_what_constant_scores_achieve():
    truth = uneven_truth(200)
    expected = metrics(np.tile(truth.sum(0), (1, len(truth), 1)), truth, GROUPS)[0]
    np.testing.assert_allclose(find_chance(truth, GROUPS).prior_baseline[:, 1:3], expected[:, 1:3])


def test_chance_is_undefined_where_the_metric_is():
    truth = uneven_truth(60)
    truth[:, 3:5], truth[:, 5:] = False, True
    scores = np.random.default_rng(0).random((1, *truth.shape))
    chance = find_chance(truth, GROUPS)
    np.testing.assert_array_equal(np.isnan(chance.level), np.isnan(metrics(scores, truth, GROUPS)[0]))
    assert {chance.verdict(Estimate(), S2, m) for m in (ACCURACY, MACRO_F1)} == {Verdict.FORCED}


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
        (600, [0.70, 0.71, 0.72], ACCURACY, Verdict.PRIOR_BASELINE),
        (600, [0.95, 0.96, 0.97], ACCURACY, Verdict.ABOVE),
    ],
)
def test_verdicts(frames, values, metric, verdict):
    chance = find_chance(uneven_truth(frames), GROUPS)
    assert chance.verdict(estimate(np.array(values)), SEEN, metric) == verdict
