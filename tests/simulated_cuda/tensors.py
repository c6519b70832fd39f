"""torch on the simulated device: `Calls` sees its Python calls, and `Operations` the ATen operations beneath them."""

from functools import cache

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_cuda.memory import (
    allocate,
    is_on_device,
    launch,
    memory_of,
    on_the_values,
    storage_of,
    tensors_in,
)

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class Calls(TorchFunctionMode):
    """All that names a device, and all that hands a tensor's values to Python."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            wanted = getattr(function.__self__, "__name__", "")
            return PROPERTIES[wanted] if wanted in PROPERTIES and is_on_device(args[0]) else function(*args)
        if args and isinstance(args[0], torch.Tensor):
            if name in ("numpy", "__array__", "tolist"):
                return self.read(function, args, kwargs)
            if name in ("to", "cpu", "cuda"):
                return self.move(args[0], args[1:] if name == "to" else (name,), kwargs)
            if name == "pin_memory":
                return self.pin(args[0])
            if name == "new_tensor" and is_on_device(args[0]):
                kwargs.setdefault("device", DEVICE)
            if name == "as_tensor" and kwargs.get("device") is not None:
                return self.move(args[0], (kwargs["device"], kwargs.get("dtype")), {})
        if name != "_parse_to" and (is_cuda(kwargs.get("device")) or kwargs.get("pin_memory")):
            return self.create(function, args, kwargs)
        # What an operation on device tensors allocates for itself, in its backward pass too, is on the device.
        host = self.card.host
        before, host.allocates_on_device = host.allocates_on_device, any(map(is_on_device, tensors_in(args)))
        try:
            return function(*args, **kwargs)
        finally:
            host.allocates_on_device = before

    def read(self, function, args, kwargs):
        memory = memory_of(args[0])
        if memory and not memory.on_device:
            self.card.use_on_host(memory, writing=False)
        elif memory and function.__name__ == "tolist":
            self.card.enqueue([memory], [])
            self.card.host.stream.synchronize()
        elif memory:
            self.card.fail("a tensor is on the wrong device: NumPy needs it on the host")
        with on_the_values(self.card):
            return function(*args, **kwargs)

    def move(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], torch.Tensor):
            args = (DEVICE if is_on_device(args[0]) else "cpu", args[0].dtype)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        dtype, layout = dtype or tensor.dtype, layout or torch.preserve_format
        if device is None or is_cuda(device) == is_on_device(tensor):
            return tensor.to(dtype, copy=copy, memory_format=layout)
        with on_the_values(self.card):
            moved = torch.empty_like(tensor, dtype=dtype, memory_format=layout)
        if is_cuda(device) or non_blocking:  # such a download goes to pinned memory
            allocate(self.card, moved, is_cuda(device))
        return moved.copy_(tensor, non_blocking=non_blocking)

    def pin(self, tensor):
        if is_on_device(tensor):
            self.card.fail("a tensor is on the wrong device: only the host's can be pinned")
        return tensor if memory_of(tensor) else allocate(self.card, tensor.clone(), on_device=False)

    def create(self, function, args, kwargs):
        on_device = not kwargs.pop("pin_memory", False)
        with on_the_values(self.card):
            made = function(*args, **kwargs | {"device": "cpu"})
            values = made.detach().clone() if self.card.host.capture else None
        if on_device and function.__name__ in FROM_DATA:
            return self.move(made, (DEVICE,), {})
        allocate(self.card, made, on_device)
        if on_device and "empty" not in function.__name__:
            launch(self.card, lambda target: values is None or target.copy_(values), [made], [made])
        return made


class Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        with torch._C.DisableTorchFunction():
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                return operation(*args, **kwargs)
            operands, written = tensors_in(args, kwargs), written_by(operation, args, kwargs)
            if any(map(is_on_device, operands)) or (card.host.allocates_on_device and not operands):
                return self.on_device(operation, args, kwargs, operands, written)
            for tensor in filter(memory_of, operands):
                card.use_on_host(memory_of(tensor), writing=any(tensor is one for one in written))
            return operation(*args, **kwargs)

    def on_device(self, operation, args, kwargs, operands, written):
        card, on_host = self.card, [tensor for tensor in operands if not is_on_device(tensor)]
        if operation is aten.copy_.default and on_host:
            waits = not (memory_of(on_host[0]) and named(operation, args, kwargs).get("non_blocking"))
            card.uploaded += args[0].nbytes if is_on_device(args[0]) else 0
        else:
            waits = needs_values(operation, args, kwargs)
            indices = tensors_in(args[1]) if operation.overloadpacket in INDEXING else []
            for tensor in on_host:  # a single number may stay on the host, and so may an index
                if not among(tensor, indices) and (tensor.dim() or among(tensor, written)):
                    card.fail(f"a tensor is on the wrong device: {operation} got one from the host")
        if waits and (card.host.capture or card.refuses_waits):
            card.wait()
        if card.host.capture:
            return self.capture(operation, args, kwargs, written)
        result = launch(card, lambda args, kwargs: operation(*args, **kwargs), (args, kwargs), written)
        known = [storage_of(tensor) for tensor in operands]
        fresh = [allocate(card, t) for t in tensors_in(result) if not among(storage_of(t), known)]
        card.enqueue([], list(map(memory_of, fresh)))
        if waits:
            card.host.stream.synchronize()
        return result

    def capture(self, operation, args, kwargs, written):
        """Find the results' shapes on meta tensors, and leave the values to the replay."""
        originals, fresh = {}, []

        def to_meta(tensor):
            if not is_on_device(tensor):
                return tensor
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        def from_meta(meta):
            if id(meta) in originals:
                return originals[id(meta)]
            fresh.append(
                allocate(self.card, torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype))
            )
            return fresh[-1]

        def kernel(args, kwargs, results):
            for value, result in zip(tree_leaves(operation(*args, **kwargs)), results, strict=True):
                if result is not None and value.numel():  # a CPU's batch norm saves nothing in evaluation
                    result.copy_(value)

        meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
        if "device" in argument_names(operation)[0]:
            meta_kwargs["device"] = torch.device("meta")
        result = tree_map_only(torch.Tensor, from_meta, operation(*meta_args, **meta_kwargs))
        results = [leaf if among(leaf, fresh) else None for leaf in tree_leaves(result)]
        launch(self.card, kernel, (args, kwargs, results), written + fresh)
        return result


def among(thing, things):
    return any(thing is one for one in things)


@cache
def argument_names(operation):
    """All of them, and those that the schema says are written."""
    arguments = operation._schema.arguments
    written = [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
    return [one.name for one in arguments], written


def named(operation, args, kwargs):
    return dict(zip(argument_names(operation)[0], args, strict=False)) | kwargs


def written_by(operation, args, kwargs):
    given = named(operation, args, kwargs)
    if operation.overloadpacket is aten.native_batch_norm and given["training"]:  # its schema does not say so
        return tensors_in(given["running_mean"], given["running_var"])
    return tensors_in([given.get(name) for name in argument_names(operation)[1]])


def needs_values(operation, args, kwargs):
    """Whether the host has to wait, to learn a number or a shape or to send an index."""
    if operation.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool or not is_on_device(index) for index in tensors_in(args[1]))
    if operation.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)
