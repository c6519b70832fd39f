import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import multilabel_confusion_matrix
from worked_example import EXAMPLE_SCORES, EXAMPLE_TRUTH

from endoshot import _native
from endoshot.kernels import topk
from endoshot.kernels.topk import topk_counts, topk_counts_native, topk_counts_reference, topk_counts_triton


@pytest.fixture(scope="module", params=["native", "triton"])
def count(request, triton_device):
    """An implementation that takes and returns CPU tensors."""

    def through_triton(*problem):
        counts = topk_counts_triton(*(tensor.to(triton_device) for tensor in problem))
        return topk.TopK(*(tensor.cpu() for tensor in counts))

    return through_triton if request.param == "triton" else topk_counts_native


def draw(replicates, frames, classes, seed=0, share=0.3):
    """Scores full of ties, and four groups: everything, nothing, and two that overlap."""
    generator = torch.Generator().manual_seed(seed)
    scores = (torch.randn(replicates, frames, classes, generator=generator) * 3).round() / 3
    truth = torch.rand(frames, classes, generator=generator) < share
    members = torch.rand(4, classes, generator=generator) < torch.tensor([[1], [0], [0.5], [0.7]])
    return scores, truth.byte(), members.byte()


def assert_follows_reference(count, *problem):
    torch.testing.assert_close(count(*problem), topk_counts_reference(*problem), rtol=0, atol=0)


def test_worked_example(count):
    truth = torch.tensor(EXAMPLE_TRUTH).byte()
    members = torch.eye(3).repeat_interleave(2, 1).byte()
    problem = torch.tensor([EXAMPLE_SCORES]), truth, members
    hits, strict_hits, picked, correct = (tensor[0] for tensor in count(*problem))
    k = members.float() @ truth.float().T
    f1 = 2 * correct / (picked + truth.sum(0) * members)
    assert (hits / k).nanmean(1).tolist() == pytest.approx([1 / 2, 2 / 3, 1])
    assert (strict_hits / k).nanmean(1).tolist() == pytest.approx([1, 2 / 3, 1 / 3])
    assert f1.nanmean(1).tolist() == pytest.approx([1 / 2, 2 / 3, 1])
    assert_follows_reference(count, *problem)


def test_agrees_with_scikit_learn(count):
    scores, truth, members = draw(1, 200, 9)
    counts = count(scores, truth, members)
    for group in (0, 2, 3):
        columns = members[group].bool()
        labels = truth[:, columns].numpy()
        picks = np.zeros_like(labels)
        for frame, row in enumerate(scores[0][:, columns].tolist()):
            picks[frame, sorted(range(len(row)), key=lambda c: -row[c])[: labels[frame].sum()]] = 1
        per_class = multilabel_confusion_matrix(labels, picks)
        per_frame = multilabel_confusion_matrix(labels, picks, samplewise=True)
        assert counts.correct[0, group, columns].tolist() == per_class[:, 1, 1].tolist()
        assert counts.picked[0, group, columns].tolist() == per_class[:, :, 1].sum(1).tolist()
        assert counts.hits[0, group].tolist() == per_frame[:, 1, 1].tolist()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 0, 3), (3, 300, 7), (2, 65, 16), (2, 9, 129), (1, 2, 1024)])
def test_follows_the_reference(count, shape):
    assert_follows_reference(count, *draw(*shape, share=min(0.5, 6 / shape[2])))


@given(
    frames=st.integers(1, 6),
    classes=st.integers(1, 7),
    share=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 999),
)
def test_zeros_infinities_nans_and_full_or_empty_rows(count, frames, classes, share, seed):
    _, truth, members = draw(1, frames, classes, seed, share)
    values = torch.tensor([0.0, -0.0, 1e-45, -1e-45, torch.inf, -torch.inf, torch.nan, -torch.nan, -1.0])
    choice = torch.randint(len(values), (1, frames, classes), generator=torch.Generator().manual_seed(seed))
    assert_follows_reference(count, values[choice], truth, members)


@pytest.mark.parametrize("row", [[-0.0, 0.0], [0.0, -0.0], [0.5, 0.5]])
def test_a_tie_goes_to_the_earlier_class(count, row):
    counts = count(torch.tensor([[row]]), torch.tensor([[0, 1]]).byte(), torch.ones(1, 2).byte())
    assert counts.picked.tolist() == [[[1, 0]]]


def test_takes_views(count):
    scores, truth, members = draw(2, 10, 8)
    assert_follows_reference(count, scores[:, ::2, :5], truth[::2, :5], members[:, :5])


def test_every_output_is_written(count, monkeypatch):
    allocate = topk._allocate

    def poisoned(*problem):
        counts = allocate(*problem)
        return counts._replace(hits=counts.hits.fill_(-9), strict_hits=counts.strict_hits.fill_(-9))

    monkeypatch.setattr(topk, "_allocate", poisoned)
    assert_follows_reference(count, *draw(2, 131, 5))


def test_refuses_wrong_shapes_and_types():
    scores, truth, members = draw(2, 4, 5)
    with pytest.raises(ValueError, match="members"):
        topk_counts(scores, truth, members[:, :4])
    with pytest.raises(TypeError, match="uint8"):
        topk_counts(scores, truth.float(), members)
    too_few = topk_counts(scores[:1], truth, members)
    with pytest.raises(ValueError, match="hits"):
        _native.topk(*(tensor.numpy() for tensor in (scores, truth, members, *too_few)))


@pytest.mark.gpu
@pytest.mark.parametrize(("frames", "classes"), [(2_000_000, 7), (70_000, 1024)])
def test_many_frames(frames, classes):
    assert_follows_reference(topk_counts, *(x.cuda() for x in draw(1, frames, classes, share=2 / classes)))


@pytest.mark.gpu
def test_a_graph_replays_with_new_scores():
    scores, truth, members = (tensor.cuda() for tensor in draw(3, 500, 7))
    topk_counts(scores, truth, members)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counts = topk_counts(scores, truth, members)
    for seed in (1, 2):
        scores.copy_(draw(3, 500, 7, seed)[0])
        graph.replay()
        torch.testing.assert_close(counts, topk_counts_reference(scores, truth, members))
