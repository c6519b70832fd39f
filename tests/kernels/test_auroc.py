import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from worked_example import EXAMPLE_SCORES, EXAMPLE_TRUTH

from endoshot.kernels import auroc as module
from endoshot.kernels.auroc import auroc, auroc_reference
from endoshot.kernels.average_precision import average_precision


def draw(replicates, frames, classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scores = (torch.randn(replicates, frames, classes, generator=generator) * 2).round()  # ties, and -0.0
    return scores, (torch.rand(frames, classes, generator=generator) < 0.4).byte()


def assert_follows_reference(device, scores, truth):
    areas = auroc(scores.to(device), truth.to(device)).cpu()
    torch.testing.assert_close(areas, auroc_reference(scores, truth), rtol=0, atol=1e-12, equal_nan=True)
    return areas


def test_worked_example(triton_device):
    scores, truth = torch.tensor([EXAMPLE_SCORES]), torch.tensor(EXAMPLE_TRUTH).byte()
    areas = assert_follows_reference(triton_device, scores, truth)
    assert areas.view(3, 2).mean(1).tolist() == pytest.approx([11 / 12, 11 / 12, 0.625])


@given(st.integers(1, 3), st.integers(0, 40), st.integers(1, 4), st.integers(0, 999))
def test_follows_scikit_learn(triton_device, replicates, frames, classes, seed):
    assert_follows_reference(triton_device, *draw(replicates, frames, classes, seed))


def test_undefined_areas_are_nan_and_leave_the_others_alone(triton_device):
    scores, truth = draw(2, 30, 5)
    truth[:, 0], truth[:, 1] = 0, 1
    scores[0, 3, 2], scores[1, 4, 3] = torch.nan, torch.inf
    areas = assert_follows_reference(triton_device, scores, truth)
    assert areas.isnan().int().tolist() == [[1, 1, 1, 0, 0], [1, 1, 0, 1, 0]]


@pytest.mark.parametrize("budget", [1, 60, 350])
def test_chunks_change_nothing(triton_device, monkeypatch, budget):
    monkeypatch.setattr(module, "SCORES_PER_CHUNK", budget)
    assert_follows_reference(triton_device, *draw(3, 30, 5))


def test_counts_more_pairs_than_int32_holds(triton_device):
    assert_follows_reference(triton_device, *draw(1, 200_000, 1))


def test_never_reads_a_value_on_the_host():
    with FakeTensorMode():
        areas = auroc(torch.empty(2, 30, 5), torch.empty(30, 5, dtype=torch.uint8))
    assert (areas.shape, areas.dtype) == ((2, 5), torch.float64)


def test_refuses_truth_of_another_shape():
    scores, truth = draw(1, 4, 3)
    with pytest.raises(ValueError, match="truth"):
        auroc(scores, truth.T)
    for area in (auroc, average_precision):
        with pytest.raises(ValueError, match="0 or 1"):
            area(scores, 2 * truth.long() - 1)
