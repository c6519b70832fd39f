import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st

from endoshot.engine.metrics.plain import mean_ap
from endoshot.kernels import average_precision as module
from endoshot.kernels.average_precision import average_precision, average_precision_reference


def case(seed, frames, levels, videos):
    random = torch.Generator().manual_seed(seed)
    scores = (torch.randn(2, frames, 3, generator=random) * levels).round()
    truth = (torch.rand(frames, 3, generator=random) < torch.tensor([0.05, 0.5, 0.95])).to(torch.uint8)
    return scores, truth, torch.randperm(frames, generator=random) % videos if videos else None


@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([0, 1, 1000]), st.integers(0, 5))
def test_it_equals_scikit_learn_with_ties_and_absent_classes(seed, frames, levels, videos):
    operands = case(seed, frames, levels, videos)
    torch.testing.assert_close(
        average_precision(*operands), average_precision_reference(*operands), equal_nan=True
    )


def test_both_references_are_exact_whatever_type_scikit_learn_computes_in(monkeypatch):
    exact = sklearn.metrics.average_precision_score
    monkeypatch.setattr(
        sklearn.metrics, "average_precision_score", lambda y, s: float(s.dtype.type(exact(y, s)))
    )
    scores, truth, _ = case(0, 60, 3, 0)
    want = pytest.approx(average_precision(scores, truth)[0, 0, 1].item(), rel=1e-12)
    assert average_precision_reference(scores, truth)[0, 0, 1].item() == want
    assert mean_ap(scores[0].numpy(), truth.bool().numpy(), np.arange(3) == 1, np.zeros(60)) == want


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_and_scores_that_are_not_finite(device, monkeypatch):
    monkeypatch.setattr(module, "SCORES_PER_CHUNK", 200)
    scores, truth, videos = (tensor.to(device) for tensor in case(0, 50, 3, 4))
    scores[1, 7, 1] = torch.nan
    found = average_precision(scores, truth, videos)
    assert found[1, :, 1].isnan().all()
    torch.testing.assert_close(found, average_precision_reference(scores, truth, videos), equal_nan=True)
