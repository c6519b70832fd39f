import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import normalize

from endoshot.kernels.gather import DEVIATION, MEAN, gather, gather_reference, gather_triton


@pytest.fixture(scope="module", params=["native", "triton"])
def kernel(request, triton_device):
    """An implementation and the device that it runs on."""
    return (gather_triton, triton_device) if request.param == "triton" else (gather, torch.device("cpu"))


def draw(stored, height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (stored, height, width, 3), dtype=torch.uint8, generator=generator)


def batch(function, device, frames, rows, dtype=torch.float32):
    """Gather by a plan with spaced rows into a poisoned output, and see that nothing around it changes."""
    plan = torch.full((len(rows), 9), -1, device=device)[:, 1:7].copy_(torch.tensor(rows))
    out = torch.full((len(rows) + 2, *frames.shape[1:]), torch.inf, dtype=dtype, device=device)
    function(frames.to(device), plan, out[1:-1])
    assert out[[0, -1]].isinf().all()
    return out[1:-1].cpu()


def assert_follows_reference(kernel, frames, rows):
    # A source position rounds by a share of the frame's size, and in noise neighbours differ by up to 4.5.
    tolerance = 1e-6 * (2 + max(frames.shape[1:3]))
    expected = batch(gather_reference, "cpu", frames, rows)
    torch.testing.assert_close(batch(*kernel, frames, rows), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 13), (41, 47)])
def test_a_full_box_gives_the_pixels_exactly(kernel, height, width):
    frames = draw(3, height, width)
    rows = [[2, 0, 0, height, width, 0], [0, 0, 0, height, width, 1], [2, 0, 0, height, width, 1]]
    pixels = torch.stack([frames[2], frames[0].flip(1), frames[2].flip(1)])
    expected = normalize(pixels.permute(0, 3, 1, 2) / 255, MEAN, DEVIATION).permute(0, 2, 3, 1)
    assert torch.equal(batch(*kernel, frames, rows), expected)
    assert torch.equal(batch(gather_reference, "cpu", frames, rows), expected)


@given(height=st.integers(1, 20), width=st.integers(1, 20), data=st.data())
def test_any_box_follows_the_reference(kernel, height, width, data):
    rows = []
    for _ in range(2):
        top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
        size = data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left))
        rows.append([data.draw(st.integers(0, 2)), top, left, *size, data.draw(st.integers(0, 1))])
    assert_follows_reference(kernel, draw(3, height, width), rows)


def test_boxes_at_the_edges(kernel):
    rows = [[1, 23, 30, 1, 1, 0], [1, 0, 5, 24, 26, 1], [0, 9, 0, 15, 31, 0], [1, 3, 4, 17, 19, 1]]
    assert_follows_reference(kernel, draw(2, 24, 31), rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(kernel, dtype):
    if dtype == torch.bfloat16 and kernel == (gather_triton, torch.device("cpu")):
        pytest.skip("Triton's interpreter has no bf16")
    frames, rows = draw(2, 9, 11), [[1, 0, 0, 9, 11, 1], [0, 2, 1, 5, 7, 0]]
    assert torch.equal(batch(*kernel, frames, rows, dtype), batch(*kernel, frames, rows).to(dtype))


def test_reaches_past_two_to_the_32_values(kernel, tmp_path):
    frames = draw(1, 16, 16)
    last = 2**32 // frames.numel() + 1
    if kernel[1].type == "cuda":
        store = torch.zeros(last + 1, 16, 16, 3, dtype=torch.uint8, device="cuda")
    else:
        store = torch.from_numpy(np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(last + 1, 16, 16, 3)))
    store[last] = store[last // 2 + 1] = frames[0]
    for box in ([0, 0, 16, 16, 0], [3, 2, 9, 11, 1]):
        far = batch(*kernel, store, [[last, *box], [last // 2 + 1, *box]])
        assert torch.equal(far, batch(*kernel, frames, [[0, *box]] * 2))


@pytest.mark.parametrize(
    ("item", "value"),
    [(0, -1), (0, 2), (1, -1), (1, 5), (2, -1), (2, 7), (3, 0), (3, 2**40), (4, 0), (4, 11)],
)
def test_a_row_outside_the_store_is_not_silent(item, value, triton_device):
    frames, rows = draw(2, 8, 10), [[0, 0, 0, 4, 4, 0], [0, 0, 0, 4, 4, 0]]
    rows[1][item] = value
    with pytest.raises(IndexError, match="outside"):
        batch(gather, "cpu", frames, rows)
    good, bad = batch(gather_triton, triton_device, frames, rows)
    assert good.isfinite().all()
    assert bad.isnan().all()


def test_refuses_an_output_it_cannot_fill(kernel):
    function, device = kernel
    frames, plan = draw(2, 8, 8).to(device), torch.tensor([[0, 0, 0, 8, 8, 0]], device=device)
    with pytest.raises(ValueError, match="output"):
        function(frames, plan, torch.empty(2, 8, 8, 3, device=device))
    with pytest.raises(TypeError):
        function(frames, plan, torch.empty(1, 3, 8, 8, device=device).permute(0, 2, 3, 1))
    with pytest.raises(TypeError):
        gather(frames, plan, torch.empty_like(frames[:1]))


@pytest.mark.gpu
def test_a_graph_replays_with_a_new_plan():
    frames = draw(5, 224, 224).cuda()
    plan = torch.tensor([[0, 0, 0, 224, 224, 0]] * 2, device="cuda")
    out = torch.empty(2, 224, 224, 3, device="cuda")
    gather(frames, plan, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gather(frames, plan, out)
    rows = [[4, 0, 0, 224, 224, 1], [2, 30, 11, 150, 201, 0]]
    plan.copy_(torch.tensor(rows))
    graph.replay()
    torch.testing.assert_close(
        out.cpu(), batch(gather_reference, "cpu", frames.cpu(), rows), rtol=0, atol=3e-4
    )
