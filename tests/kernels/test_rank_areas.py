import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from endoshot.kernels import rank_areas as module
from endoshot.kernels.auroc import auroc_reference
from endoshot.kernels.average_precision import average_precision_reference
from endoshot.kernels.rank_areas import rank_areas

pytestmark = pytest.mark.filterwarnings("error")


def case(seed, frames, levels, parts):
    random = np.random.default_rng(seed)
    scores = (random.normal(size=(2, frames, 3)) * levels).round().astype(np.float32)  # with both zeros
    return scores, random.random((frames, 3)) < [0.05, 0.5, 0.95], random.permutation(frames) % parts


def reference(*arrays):
    scores, truth, parts = map(torch.from_numpy, arrays)
    auroc = [auroc_reference(scores[:, parts == p], truth[parts == p]) for p in parts.unique()]
    return np.stack([torch.stack(auroc, 1), average_precision_reference(scores, truth, parts)])


@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([0, 1, 1000]), st.integers(1, 3))
def test_it_equals_scikit_learn_with_ties_and_absent_classes(seed, frames, levels, parts):
    operands = case(seed, frames, levels, parts)
    np.testing.assert_allclose(rank_areas(*operands), reference(*operands), atol=1e-12)


def test_chunks_neighbouring_floats_and_scores_that_are_not_finite(monkeypatch):
    monkeypatch.setattr(module, "KEYS_PER_CHUNK", 200)
    scores, truth, parts = case(0, 50, 3, 2)
    scores = np.sign(scores) + scores * np.float32(2**-23)
    want = reference(scores, truth, parts)
    scores[1, 7, 1], want[:, 1, :, 1] = np.nan, np.nan
    np.testing.assert_allclose(rank_areas(scores, truth, parts), want, atol=1e-12)
