import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from endoshot import InputError
from endoshot.engine import metrics
from endoshot.engine.inference.score import in_order
from endoshot.engine.metrics import reference

SCORES = [
    [0.9, 0.1, 0.7, 0.2, 0.3, 0.4],
    [0.5, 0.5, 0.1, 0.6, 0.2, 0.2],
    [0.2, 0.8, 0.4, 0.3, 0.1, 0.0],
    [0.6, 0.7, 0.3, 0.5, 0.4, 0.1],
    [0.3, 0.2, 0.2, 0.1, 0.5, 0.6],
]
TRUTH = [[1, 0, 1, 0, 0, 1], [0, 1, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0], [1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 0]]
EXPECTED = [
    [0.916667, 0.5, 1, 0.5],
    [0.916667, 0.666667, 0.666667, 0.666667],
    [0.625, 1, 0.333333, 1],
    [0.793269, 0.666667, 0.545455, 0.666667],
]


def test_the_reference_ranks_unsigned_scores_as_it_does_floats():
    truth, groups = torch.tensor(TRUTH, dtype=torch.uint8), ["seen", "s1", "s2"] * 2
    unsigned, floats = (reference.evaluate(one[None], truth, groups) for one in (truth, truth.float()))
    np.testing.assert_array_equal(unsigned, floats)


@pytest.mark.parametrize("module", [metrics, reference])
def test_worked_example(module, triton_device):
    scores = torch.tensor([SCORES], device=triton_device)
    truth = torch.tensor(TRUTH, dtype=torch.uint8, device=triton_device)
    got = module.evaluate(scores, truth, ["seen", "seen", "s1", "s1", "s2", "s2"])
    np.testing.assert_allclose(got[0], EXPECTED, atol=1e-6)


@pytest.mark.parametrize("module", [metrics, reference])
def test_a_user_s_arguments_are_read_as_meant_or_refused(module):
    scores, truth = torch.tensor([SCORES]), torch.tensor(TRUTH)
    groups = ["Seen", "seen", "S1-UC", "s1", "S2-UC", "s2"]
    np.testing.assert_allclose(module.evaluate(scores, truth, groups)[0], EXPECTED, atol=1e-6)
    by_video = (module.evaluate_all(scores, truth, groups, np.array([0, 0, 1, 1, 1]) * n + n) for n in (1, 7))
    np.testing.assert_array_equal(*by_video)
    for call in (module.evaluate, module.evaluate_all):
        for message, arguments in [
            ("unknown group 'unseen'", (scores, truth, ["seen"] * 5 + ["unseen"])),
            ("torch tensors", (scores.numpy(), truth, groups)),
            ("replicates, frames", (scores[0], truth, groups)),
            ("a group for each", (scores, truth, groups[1:])),
            ("finite", (scores.log(), truth, groups)),
            ("finite", (scores / scores, truth, groups)),
            ("0 or 1", (scores, 2 * truth - 1, groups)),
            ("0 or 1", (scores, 255 * truth.byte(), groups)),
        ]:
            with pytest.raises(InputError, match=message):
                call(*arguments)


@given(
    st.lists(st.sampled_from(["seen", "s1", "s2"]), min_size=1, max_size=8),
    st.integers(1, 12),
    st.integers(0, 999),
)
def test_metrics_match_scikit_learn_with_ties_and_empty_groups(groups, frames, seed):
    random = torch.Generator().manual_seed(seed)
    scores = torch.randint(4, (2, frames, len(groups)), generator=random) / 4
    truth = (torch.rand(frames, len(groups), generator=random) < 0.4).to(torch.uint8)
    np.testing.assert_allclose(*(m.evaluate(scores, truth, groups) for m in (metrics, reference)), atol=1e-12)
    members = torch.tensor([group != "s2" for group in groups], dtype=torch.uint8)
    np.testing.assert_allclose(*(m.macro_f1(scores[0], truth, members) for m in (metrics, reference)))


def test_a_figure_is_defined_only_if_the_scores_can_change_it():
    random = np.random.default_rng(0)
    for _ in range(200):
        groups, frames = random.choice(["seen", "s2"], random.integers(1, 5)).tolist(), random.integers(1, 6)
        truth = random.random((frames, len(groups))) < 0.6
        worst = [-1.0 * truth * (1 + members) for members in metrics.membership(groups)]
        scores, labels = torch.from_numpy(np.stack([truth, *worst])).float(), torch.from_numpy(truth).byte()
        values = metrics.evaluate_all(scores, labels, groups, np.arange(frames) // 2)
        assert not (values == 1).all(0).any()
        np.testing.assert_array_equal(np.isnan(values).any(0), np.isnan(values).all(0))


@pytest.mark.parametrize("module", [metrics, reference])
def test_a_group_of_one_class_has_no_accuracy_or_f1_and_validation_still_has(module):
    scores, truth = torch.tensor([SCORES]), torch.tensor(TRUTH, dtype=torch.uint8)
    found = module.evaluate(scores, truth, ["seen", "seen", "s1", "s1", "s1", "s2"])[0]
    assert np.argwhere(np.isnan(found)).tolist() == [[2, 1], [2, 3], [3, 1], [3, 3]]
    assert found[2, [0, 2]].tolist() == [0.75, 1]
    assert module.macro_f1(scores[0], truth, torch.eye(6, dtype=torch.uint8)[5]) == 1


def test_harmonic_mean_skips_empty_groups_and_keeps_zero_and_undefined():
    values = np.array([[0.5, 0, 0], [np.nan] * 3, [0.25, 0.7, np.nan]])
    np.testing.assert_allclose(metrics.with_harmonic(values, ["seen", "s2"])[3], [1 / 3, 0, np.nan])


def test_float64_scores_keep_their_order_and_ties():
    values = np.array([[1 - 1e-12, 1 - 2e-12, 1e300], [0.0, -0.0, -1e-300]])
    flat, ordered = values.ravel(), in_order(values).ravel()
    assert np.array_equal(flat[:, None] > flat, ordered[:, None] > ordered)
    assert ordered[[0, 1, 3, 4, 5]] == pytest.approx(
        flat[[0, 1, 3, 4, 5]]
    )  # so that replicates can be averaged
    exact = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    assert np.array_equal(in_order(exact.astype(float)), exact)
