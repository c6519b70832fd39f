import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endoshot import _native
from endoshot.kernels.auroc import auroc_reference
from endoshot.kernels.average_precision import average_precision_reference
from endoshot.kernels.rank_areas import rank

pytestmark = pytest.mark.filterwarnings("error")


def case(seed, frames, levels, parts):
    random = np.random.default_rng(seed)
    scores = (random.normal(size=(frames, 3)) * levels).round().astype(np.float32)  # with both zeros
    return scores, random.random((frames, 3)) < [0.05, 0.5, 0.95], random.permutation(frames) % parts


def reference(scores, truth, parts, kept=True):
    found = np.full((2, parts.max() + 1, 3), np.nan)
    for part in np.unique(parts[kept]):
        own = [torch.from_numpy(one[(parts == part) & kept]) for one in (scores, truth)]
        found[0, part] = auroc_reference(own[0][None], own[1])[0].numpy()
        found[1, part] = average_precision_reference(own[0][None], own[1], None)[0, 0].numpy()
    return found


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([0, 1, 1000]), st.integers(1, 3))
def test_it_equals_scikit_learn_with_ties_moved_scores_and_blocks_left_out(seed, frames, levels, count):
    scores, truth, parts = case(seed, frames, levels, count)
    np.testing.assert_allclose(rank(scores).areas(truth, parts), reference(scores, truth, parts), atol=1e-12)
    rows = np.random.default_rng(seed).permutation(frames).astype(np.int32)
    moved, blocks = rank(scores[rows])._replace(rows=rows), np.arange(frames) % 2
    np.testing.assert_array_equal(moved.areas(truth, parts), rank(scores).areas(truth, parts))
    for block, found in enumerate(moved.left_out_areas(truth, parts, blocks).swapaxes(0, 1)):
        np.testing.assert_allclose(found, reference(scores, truth, parts, blocks != block), atol=1e-12)


def test_neighbouring_floats_and_scores_that_are_not_finite():
    scores, truth, parts = case(0, 50, 3, 2)
    scores = np.sign(scores) + scores * np.float32(2**-23)
    want = reference(scores, truth, parts)
    scores[7, 1], want[..., 1] = np.nan, np.nan
    np.testing.assert_allclose(rank(scores).areas(truth, parts), want, atol=1e-12)


def test_numbers_that_lie_outside_are_refused():
    scores, truth, parts = case(0, 5, 3, 2)
    ranking, numbers = rank(scores), parts.astype(np.int32)
    for wrong in (ranking._replace(rows=ranking.rows + 1), ranking._replace(keys=ranking.keys + 1)):
        with pytest.raises(ValueError, match=r"below N|names no frame"):
            wrong.areas(truth, parts)
    with pytest.raises(ValueError, match="below B"):
        _native.left_out_areas(ranking.keys, truth.view(np.uint8), numbers, numbers, np.empty((2, 1, 2, 3)))
