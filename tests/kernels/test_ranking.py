import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from worked_example import EXAMPLE_SCORES, EXAMPLE_TRUTH

from endoshot import _native
from endoshot.kernels import ranking
from endoshot.kernels.ranking import (
    ranking_loss,
    ranking_loss_native,
    ranking_loss_reference,
    ranking_loss_triton,
)


@pytest.fixture(scope="module", params=["native", "triton"])
def kernel(request, triton_device):
    """An implementation and the device that it runs on."""
    return (ranking_loss_triton, triton_device) if request.param == "triton" else (ranking_loss_native, "cpu")


def loss_and_gradient(function, device, scores, truth, margin):
    scores = scores.to(device).detach().requires_grad_()
    loss = function(scores, truth.to(device), torch.tensor(margin, dtype=scores.dtype, device=device))
    (gradient,) = torch.autograd.grad(loss * -2.5, scores)
    return loss.detach().cpu(), gradient.cpu()


def assert_follows_reference(kernel, *problem):
    expected = loss_and_gradient(ranking_loss_reference, "cpu", *problem)
    torch.testing.assert_close(loss_and_gradient(*kernel, *problem), expected, rtol=1e-5, atol=1e-6)


def draw(frames, classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.rand(frames, classes, generator=generator) * 2 - 1
    return scores, (torch.rand(frames, classes, generator=generator) < 0.4).byte()


@pytest.mark.parametrize(("classes", "expected"), [(2, 0.14), (6, 0.96)])
def test_worked_example(kernel, classes, expected):
    scores, truth = torch.tensor(EXAMPLE_SCORES)[:, :classes], torch.tensor(EXAMPLE_TRUTH).byte()[:, :classes]
    exact, _ = loss_and_gradient(ranking_loss_reference, "cpu", scores.double(), truth, 0.3)
    assert exact.dtype == torch.float64
    assert exact.item() == pytest.approx(expected)
    assert loss_and_gradient(*kernel, scores, truth, 0.3)[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(("frames", "classes"), [(1, 1), (1, 2), (16, 5), (33, 8), (3, 67), (1, 1024)])
def test_follows_the_reference(kernel, frames, classes):
    assert_follows_reference(kernel, *draw(frames, classes), 0.3)


@given(frames=st.integers(1, 4), classes=st.integers(1, 20), seed=st.integers(0, 999))
def test_ties_and_pairs_exactly_at_the_margin(kernel, frames, classes, seed):
    scores, truth = draw(frames, classes, seed)
    assert_follows_reference(kernel, (scores * 4).round() / 4, truth, 0.25)


@pytest.mark.parametrize("truth", [[0, 0], [1, 1], [1, 0]], ids=["none present", "all present", "kink"])
def test_no_loss_and_no_gradient(kernel, truth):
    loss, gradient = loss_and_gradient(
        *kernel, torch.tensor([[0.5, 0.25]]), torch.tensor([truth]).byte(), 0.25
    )
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("column", [0, 1], ids=["present", "absent"])
def test_nan_reaches_the_loss(kernel, column):
    scores, truth = torch.tensor([[0.9, 0.1, 0.2]]), torch.tensor([[1, 0, 0]]).byte()
    scores[0, column] = torch.nan
    assert loss_and_gradient(*kernel, scores, truth, 0.3)[0].isnan()
    assert loss_and_gradient(ranking_loss_reference, "cpu", scores, truth, 0.3)[0].isnan()


def test_every_output_is_written(kernel, monkeypatch):
    allocate = ranking._allocate
    monkeypatch.setattr(ranking, "_allocate", lambda *inputs: [x.fill_(torch.nan) for x in allocate(*inputs)])
    scores, truth = draw(4, 5)
    truth[0], truth[1] = 0, 1
    assert_follows_reference(kernel, scores, truth, 0.3)


def test_compiles_into_one_graph(triton_device):
    problem = *draw(4, 5), 0.3
    compiled = torch.compile(ranking_loss, fullgraph=True, backend="aot_eager")
    assert_follows_reference((compiled, triton_device), *problem)


@pytest.mark.parametrize("function", [ranking_loss_native, ranking_loss_triton])
def test_needs_no_values_to_trace(function):
    with FakeTensorMode():
        scores = torch.empty(16, 5, requires_grad=True)
        loss = function(scores, torch.empty(16, 5, dtype=torch.uint8), torch.empty(()))
        loss.backward()
    assert (loss.shape, loss.dtype, scores.grad.shape) == ((), torch.float32, scores.shape)


def test_refuses_wrong_shapes_and_types():
    scores, truth = draw(4, 5)
    with pytest.raises(ValueError, match="truth"):
        ranking_loss(scores, truth[:3], torch.tensor(0.3))
    with pytest.raises(TypeError, match="float32"):
        ranking_loss(scores.double(), truth, torch.tensor(0.3))
    with pytest.raises(ValueError, match="losses"):
        _native.ranking(scores.numpy(), truth.numpy(), 0.3, torch.empty(3).numpy(), torch.empty(4, 5).numpy())


@pytest.mark.gpu
def test_a_graph_replays_with_new_scores_and_margin():
    scores, truth = (tensor.cuda() for tensor in draw(16, 5))
    margin = torch.tensor(0.3, device="cuda")

    def step():
        leaf = scores.detach().requires_grad_()
        loss = ranking_loss(leaf, truth, margin)
        return loss.detach(), torch.autograd.grad(loss * -2.5, leaf)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    scores.copy_(draw(16, 5, seed=1)[0])
    margin.fill_(0.7)
    graph.replay()
    expected = loss_and_gradient(ranking_loss_reference, "cpu", scores, truth, 0.7)
    torch.testing.assert_close(results, expected, check_device=False)
