"""Makes Triton launch into the emulator. Import it only where `process` has loaded the stub libcuda.

The grid, the block's size, its shared memory and the parameters are taken as Triton's C launcher hands them to the
driver. Only the PTX and the tensors' extents, which a driver is never told, come from Python.
"""

import ctypes
import re
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.compiler import CompiledKernel

from emulator.block import Launch, Program


class LaunchConfiguration(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared_bytes", ctypes.c_uint))


LaunchCallback = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfiguration), ctypes.POINTER(ctypes.c_void_p))


class StubDriver(CudaDriver):
    """The architecture serves as the device's number, since Triton keeps its builds by device."""

    def __init__(self, architecture):
        super().__init__()
        self.get_current_device = lambda: architecture
        self.get_device_capability = lambda device: divmod(device, 10)
        self.get_current_stream = lambda device: 0


@contextmanager
def emulating(architecture, without=None):
    """Run every Triton launch on the emulator, and count them by kernel. `without` matches PTX to leave out."""
    triton.runtime.driver.set_active(StubDriver(architecture))
    launched, real_launcher = Counter(), CompiledKernel.run.fget

    def launcher(kernel):
        def run(*arguments):
            program = _program(kernel.asm["ptx"], without)
            with _receiving(program.kernel.parameters) as launches:
                launch_on_driver(*arguments)
            for launch in launches:  # none for an empty grid
                program.run(launch, list(_tensors(arguments)))
                launched[kernel.name] += 1

        launch_on_driver = real_launcher(kernel)  # this loads the kernel
        return run

    with mock.patch.object(CompiledKernel, "run", property(launcher)):
        yield launched


@cache
def _program(ptx, without):
    return Program(re.sub(without, "", ptx) if without else ptx)


@contextmanager
def _receiving(parameters):
    """Collect the launches that reach the stub. They run afterwards, as an exception cannot pass through C."""
    launches = []

    @LaunchCallback
    def receive(configuration, pointers):
        configuration = configuration.contents
        arguments = [
            int.from_bytes(ctypes.string_at(pointers[position], parameter.bits // 8), "little")
            for position, parameter in enumerate(parameters)
        ]
        grid, threads = tuple(configuration.grid), configuration.block[0]
        launches.append(Launch(grid, threads, configuration.shared_bytes, arguments))

    on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    on_launch.value = ctypes.cast(receive, ctypes.c_void_p).value
    yield launches


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors(argument)
