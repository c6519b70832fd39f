"""Compile Triton launches for a GPU that is not there, and read what they would need from it.

    with compiling(80) as kernels:
        gather_triton(frames, plan, out)    # the real launcher, on CPU or meta tensors; nothing runs
    kernels[0].registers, kernels[0].spilled_bytes, kernels[0].shared_bytes, kernels[0].ptx

Triton chooses its interpreter when a kernel is defined, so tests reach `compiling` through `run_compiler`.
"""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

ARCHITECTURES = (80, 86, 90)
OLDEST = 75  # which has no bf16, and so trains in fp32
BLACKWELL = (100, 120)  # the B200, which sums products in a memory of their own, and the RTX 50s
# The most that one block may ask for.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@dataclasses.dataclass(frozen=True)
class Compiled:
    name: str
    architecture: int
    settings: str  # the constants and options that tell this build from the kernel's others
    warps: int
    registers: int
    spilled_bytes: int  # a thread's stack and local memory
    shared_bytes: int
    ptx: str = dataclasses.field(repr=False)
    listing: str = dataclasses.field(repr=False)  # of the machine code, if it uses wgmma


def compile_launch(kernel, architecture, *args, **kwargs):
    """Compile what `kernel[grid](*args, **kwargs)` would launch."""
    from machine_code import compile_for, disassemble, inspect_binary

    built = compile_for(architecture, kernel, *args, **kwargs)
    report = inspect_binary(built, "cuobjdump", "-res-usage")
    usage = {key: int(value) for key, value in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", report)}
    settings = [f"{kernel.arg_names[path[0]]}={value}" for path, value in built.src.constants.items()]
    return Compiled(
        name=kernel.__name__,
        architecture=architecture,
        settings=" ".join([*settings, f"num_stages={built.metadata.num_stages}"]),
        warps=built.metadata.num_warps,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=built.metadata.shared,
        ptx=built.asm["ptx"],
        listing=disassemble(built) if "wgmma" in built.asm["ptx"] else "",
    )


@contextlib.contextmanager
def compiling(*architectures):
    """Yield every Triton launch into a compilation for each architecture, and yield the list of results."""
    from triton.runtime.jit import JITFunction

    kernels = []

    def run(kernel, *args, grid, warmup, **kwargs):
        kernels.extend(compile_launch(kernel, number, *args, **kwargs) for number in architectures)

    with mock.patch.object(JITFunction, "run", run):
        yield kernels


def without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def run_compiler(launches, *architectures):
    """What `launches`, a top-level function of a file in tests/, compiles in a fresh process."""
    with tempfile.NamedTemporaryFile(suffix=".json") as results:
        arguments = [launches.__code__.co_filename, launches.__name__, results.name, *map(str, architectures)]
        subprocess.run([sys.executable, __file__, *arguments], env=without_interpreter(), check=True)
        return [Compiled(**fields) for fields in json.loads(Path(results.name).read_text())]


if __name__ == "__main__":
    import runpy

    file, function, results, *architectures = sys.argv[1:]
    with compiling(*map(int, architectures)) as kernels:
        runpy.run_path(file)[function]()
    Path(results).write_text(json.dumps([dataclasses.asdict(kernel) for kernel in kernels]))
