import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from endoshot.bench.traffic import format_traffic, traffic_model
from endoshot.engine.settings import Settings
from endoshot.kernels.dense.cases import tensors
from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout


@pytest.fixture(scope="module")
def rows():
    return traffic_model(Settings())


def test_a_step_keeps_to_its_budgets(rows):
    assert sum(row.launches for row in rows.values()) <= 546
    assert sum(row.bytes for row in rows.values()) <= 3537e6


def test_the_model_agrees_with_a_count_by_hand(rows):
    pixels = 16 * (6 * 56**2 + 12 * 28**2 + 24 * 14**2 + 16 * 7**2)
    assert rows["conv3x3"].launches == 58
    # The stem's, the max pool's, the transitions', the bottlenecks'; the layers' in blocks 1, 2 and at a block's end.
    assert rows["merge_moments"].launches == 1 + 1 + 3 + 58 + 6 + 12 + 2
    assert all(row.launches for row in rows.values())
    assert rows["conv3x3"].operations == 2 * pixels * 9 * 128 * 32
    assert rows["conv3x3_backward"].operations == 2 * rows["conv3x3"].operations
    assert rows["conv3x3"].bytes == pytest.approx(2 * (pixels * (128 + 32) + 58 * 9 * 128 * 32), rel=0.03)


def test_the_table_has_a_total_and_says_that_it_is_a_model(rows):
    text = format_traffic(rows, 16)
    assert f"| **Total** | {sum(row.launches for row in rows.values())} |" in text
    assert "not a measurement" in text


def test_the_backbone_needs_under_a_gib_even_if_no_temporary_is_reused():
    """Meta tensors hold no values, so this also shows that nothing in a step waits for the host."""
    allocated = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, call, types, args=(), kwargs=None):
            result = call(*args, **(kwargs or {}))
            if not call.is_view and not call._schema.is_mutable:
                allocated.extend(tensor.nbytes for tensor in tensors(result))
            return result

    layers = (6, 12, 24, 16)
    layout, running = map(Layout, backbone_shapes(layers))
    with Allocations(), recorded():
        images = torch.empty(16, 224, 224, 3, dtype=torch.bfloat16, device="meta")
        buffers = (part.zeros("meta") for part in (layout, layout, running))
        schedule = Schedule(TritonPrimitives(), layers, images, *buffers)
        schedule.forward(training=True)
        schedule.backward()
    assert 2**28 < sum(allocated) < 2**30
