"""Stock modules whose tensors live in a lane's flat buffers."""

from collections.abc import Mapping

from torch import Tensor, nn

from endoshot.kernels.layout import Shapes


def stored_tensors(module: nn.Module, prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What it learns; and the other numbers of its state dict, such as running statistics."""
    saved = module.state_dict(prefix=f"{prefix}.").keys()
    named = dict(module.named_parameters(prefix)) | dict(module.named_buffers(prefix))
    others = {n: t for n, t in named.items() if not t.requires_grad and t.is_floating_point() and n in saved}
    return {name: tensor for name, tensor in named.items() if tensor.requires_grad}, others


def stored_shapes(module: nn.Module, prefix: str) -> tuple[Shapes, Shapes]:
    learned, others = (
        {n: tuple(t.shape) for n, t in kind.items()} for kind in stored_tensors(module, prefix)
    )
    return learned, others


def fill_from(module: nn.Module, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """Copy the module's values into `tensors`."""
    for kind in stored_tensors(module, prefix):
        for name, tensor in kind.items():
            tensors[name].copy_(tensor.detach())


def place(module: nn.Module, prefix: str, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Make the module compute with the memory of `tensors`, on their device. Tied weights stay tied."""
    placed: dict[int, Tensor] = {}
    for kind in stored_tensors(module, prefix):
        for name, own in kind.items():
            wraps = isinstance(own, nn.Parameter) and not isinstance(tensors[name], nn.Parameter)
            placed[id(own)] = nn.Parameter(tensors[name], own.requires_grad) if wraps else tensors[name]
    owners = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for name, own in owners:
        parent, _, leaf = name.rpartition(".")
        owner = module.get_submodule(parent)
        # At a fixed momentum, a batch norm does not use its count.
        if leaf == "num_batches_tracked" and getattr(owner, "momentum", None) is not None:
            setattr(owner, leaf, None)
        elif id(own) in placed:
            setattr(owner, leaf, placed[id(own)])
    return module.to(next(iter(placed.values())).device) if placed else module
