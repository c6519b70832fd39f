"""torchvision's DenseNet over a lane's tensors."""

import torch
from torch import Tensor, nn
from torchvision.models import DenseNet


def stock_backbone(layers: tuple[int, ...], tensors: dict[str, Tensor]) -> nn.Module:
    """The `features` of a DenseNet, whose parameters and statistics share memory with `tensors`."""
    with torch.random.fork_rng(devices=[]):
        module: nn.Module = DenseNet(block_config=layers).features
    own = {name.removeprefix("features."): t for name, t in tensors.items() if name.startswith("features.")}
    module.load_state_dict(module.state_dict() | own, assign=True)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.num_batches_tracked = None  # unused at a fixed momentum
    return module


def stock_features(module: nn.Module, images: Tensor) -> Tensor:
    """fp32 features of `[N, H, W, 3]` images, under autocast if they are bf16."""
    mixed = images.dtype == torch.bfloat16
    with torch.autocast(images.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
        maps: Tensor = module(images.permute(0, 3, 1, 2))
    return maps.relu().float().mean((2, 3))
