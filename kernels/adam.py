"""Adam over flat buffers, with everything that changes from step to step read from a table on the device.

    g = gradient + weight_decay * parameter
    first += (1 - beta1) * (g - first)
    second = beta2 * second + (1 - beta2) * g * g
    parameter -= lr / (1 - beta1^t) * first / (sqrt(second) / sqrt(1 - beta2^t) + eps)

OneCycle moves beta1 as well as the rate. As Python numbers, both would be frozen into a CUDA graph.
"""

import torch
from torch import Tensor

from endoshot import _native

BETA2 = 0.999
EPSILON = 1e-8
ELEMENTS_PER_TILE = 1024  # two 16-byte loads a thread from each buffer


def one_cycle_schedule(steps: int, peak: float, weight_decay: float) -> Tensor:
    """The float32 table [steps, 4] that makes `adam_step` follow torch's Adam under a default OneCycleLR.

    The row of step t = 1, 2, ... is (lr / (1 - beta1^t), 1 - beta1, 1 / sqrt(1 - beta2^t), weight_decay).
    """
    if steps < 1:
        raise ValueError(f"a schedule needs at least one step, not {steps}")
    done = torch.arange(steps, dtype=torch.float64)
    turn = 0.3 * steps - 1
    rising = done <= turn
    progress = torch.where(rising, done / turn, (done - turn) / (steps - 1 - turn))
    remaining = (1 + torch.cos(torch.pi * progress)) / 2

    def cycle(start: float, middle: float, end: float) -> Tensor:
        return torch.where(rising, middle + (start - middle) * remaining, end + (middle - end) * remaining)

    rate = cycle(peak / 25, peak, peak / 25 / 1e4)
    beta1 = cycle(0.95, 0.85, 0.95)
    step_size = rate / (1 - beta1 ** (done + 1))
    correction = (1 - BETA2 ** (done + 1)).rsqrt()
    return torch.stack([step_size, 1 - beta1, correction, torch.full_like(done, weight_decay)], 1).float()


@torch.no_grad()
def adam_step_reference(
    parameters: Tensor, gradients: Tensor, first: Tensor, second: Tensor, schedule: Tensor, step: Tensor
) -> None:
    """`adam_step` in plain torch."""
    row = schedule.gather(-2, step[..., None].expand(*step.shape, 4))
    step_size, blend, correction, decay = row.unbind(-1)
    gradients = gradients + decay * parameters
    first += blend * (gradients - first)
    second.copy_(BETA2 * second + (1 - BETA2) * gradients * gradients)
    parameters -= step_size * first / (second.sqrt() * correction + EPSILON)


def adam_step_triton(
    parameters: Tensor, gradients: Tensor, first: Tensor, second: Tensor, schedule: Tensor, step: Tensor
) -> None:
    """`adam_step` through the Triton kernel."""
    import triton

    from endoshot.kernels.gpu.adam import adam_kernel

    *axis, size = parameters.shape
    buffers, steps = (parameters, gradients, first, second), schedule.shape[-2]
    shapes = [tensor.shape for tensor in (*buffers, schedule, step)]
    if len(axis) > 1 or shapes != [*[parameters.shape] * 4, (*axis, steps, 4), (*axis, 1)]:
        raise ValueError(
            "Adam takes four buffers [P], a schedule [steps, 4] and a step [1], or [R, ...] of each"
        )
    if any(tensor.dtype != torch.float32 or not tensor.is_contiguous() for tensor in (*buffers, schedule)):
        raise TypeError("Adam takes contiguous float32 buffers and schedule")
    grid = (triton.cdiv(size, ELEMENTS_PER_TILE), *axis)
    adam_kernel[grid](*buffers, schedule, step.contiguous(), size, steps, BETA2, EPSILON, ELEMENTS_PER_TILE)


def adam_step_native(
    parameters: Tensor, gradients: Tensor, first: Tensor, second: Tensor, schedule: Tensor, step: Tensor
) -> None:
    """`adam_step` through the C++ kernel, on torch's number of threads."""
    if parameters.dim() == 2:
        if len(parameters) > 1 and not all(buffer.stride(0) for buffer in (parameters, first, second)):
            raise TypeError("Adam writes each replicate's row, so no buffer may be expanded")
        for row in zip(parameters, gradients, first, second, schedule, step, strict=True):
            adam_step_native(*row)
        return
    p, g, m, v = (buffer.detach().numpy() for buffer in (parameters, gradients, first, second))
    _native.adam(p, g, m, v, schedule.numpy(), int(step), BETA2, EPSILON, torch.get_num_threads())


def adam_step(
    parameters: Tensor, gradients: Tensor, first: Tensor, second: Tensor, schedule: Tensor, step: Tensor
) -> None:
    """Update flat float32 `parameters` and their moments in place, by row `step` (int64 [1]) of `schedule`.

    All six may have a first axis of replicates. The caller advances `step`. A step outside the schedule raises
    IndexError on a CPU. On a GPU, where raising would mean waiting for the device, it turns the parameters into NaN.
    """
    update = adam_step_triton if parameters.is_cuda else adam_step_native
    update(parameters, gradients, first, second, schedule, step)
