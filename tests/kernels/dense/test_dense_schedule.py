import pytest
import torch
from torchvision.models import DenseNet

from endoshot.kernels.compare import relative_error
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("layers", "batch", "size"),
    [((2, 2, 2, 2), 3, 75), ((2, 4, 2, 1), 5, 32), ((2, 2), 1, 45), ((6, 12, 24, 16), 2, 64)],
)
def test_schedule_matches_torchvision_in_float64(layers, batch, size, training):
    torch.manual_seed(0)
    stock = DenseNet(block_config=layers).double().train(training)
    layout, running_layout = map(Layout, backbone_shapes(layers))
    parameters, statistics = layout.zeros(dtype=torch.float64), running_layout.zeros(dtype=torch.float64)
    state = stock.state_dict()
    for name, view in (layout.views(parameters) | running_layout.views(statistics)).items():
        if view.dim() == 1:
            state[name].add_(torch.rand_like(view) - 0.5)
        view.copy_(state[name])
    gradients = torch.full_like(parameters, torch.nan)
    images = torch.randn(batch, size, size, 3, dtype=torch.float64)
    schedule = Schedule(ReferencePrimitives(), layers, images, parameters, gradients, statistics)

    want = stock.features(images.permute(0, 3, 1, 2)).relu().mean((2, 3))
    want.backward(schedule.feature_gradient.normal_())
    assert relative_error(schedule.forward(training), want.detach()) < 1e-10
    schedule.backward()

    stock_parameters = dict(stock.features.named_parameters(prefix="features"))
    assert list(stock_parameters) == list(layout.shapes)
    for name, got in layout.views(gradients).items():
        assert relative_error(got, stock_parameters[name].grad) < 1e-10, name
    for name, got in running_layout.views(statistics).items():
        assert relative_error(got, state[name]) < 1e-10, name
