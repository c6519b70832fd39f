"""Triton kernels compiled for a GPU that need not be there, and their machine code.

Triton chooses its interpreter when a kernel is defined, so none of this works under TRITON_INTERPRET.
"""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

LABEL = re.compile(r"\.L_x_\d+")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    """`target` is the position in the code that a branch goes to."""

    guard: str | None
    opcode: str
    operands: list[str]
    target: int | None = None


def compile_for(architecture: int, kernel: Any, *arguments: Any, **options: Any) -> Any:
    """Compile what `kernel[grid](*arguments, **options)` would launch. The tensors may be on any device.

    Triton's own binder reads the arguments, so alignment, divisibility by 16 and integers equal to 1 are
    specialised as in a real launch. They change the code, its registers and its shared memory.
    """
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    parsed, *specialisation = kernel._pack_args(backend, options, *bound)
    return triton.compile(ASTSource(kernel, *specialisation), target=target, options=parsed.__dict__)


def inspect_binary(compiled: Any, tool: str, option: str) -> str:
    """What `cuobjdump` or `nvdisasm`, as Triton ships them, says of a compiled kernel."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = getattr(triton.knobs.nvidia, tool).path, option, file.name
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def disassemble(compiled: Any) -> str:
    return inspect_binary(compiled, "nvdisasm", "--print-code")


def parse_listing(listing: str) -> list[Instruction]:
    """The instructions up to the last exit. Only padding and rarely called subroutines follow that."""
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if found := INSTRUCTION.match(line):
            code.append(Instruction(found[1], found[2], found[3].split(", ")))
        elif label := LABEL.match(line.strip()):
            labels[label[0]] = len(code)
    for place, instruction in enumerate(code):
        if instruction.opcode.startswith("BRA") and (label := LABEL.search(instruction.operands[-1])):
            code[place] = instruction._replace(target=labels[label[0]])
    return code[: 1 + max(place for place, instruction in enumerate(code) if instruction.opcode == "EXIT")]
