"""A block's registers, and the types that instructions read them as."""

from functools import cache

import numpy as np

from emulator.faults import MissingWait
from emulator.ptx import Register, bits_of

WARP = 32
EVERY_THREAD = slice(None)
UNWRITTEN = 0x7FF8_7FC0_7FC0_7FC0  # NaN in every floating-point type, and far from any address

STORAGE = {1: np.dtype(bool)} | {bits: np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)}
HALVES = ("f16", "f16x2", "bf16", "bf16x2")  # these are read as bits, for `to_floats` to decode
DTYPES = {
    **{f"{kind}{bits}": STORAGE[bits] for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{name: STORAGE[bits_of(name)] for name in (*HALVES, "f32x2", "pred")},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
FLOATS = (*HALVES, "f32", "f32x2", "f64")


def to_floats(values, type_name):
    """Decode to plain floats. A packed pair becomes two neighbours along the last axis, the low one first."""
    if type_name == "f32x2":
        return np.ascontiguousarray(values).view(np.float32)
    if type_name not in HALVES:
        return values
    halves = np.ascontiguousarray(values).view(np.uint16)
    if type_name.startswith("bf16"):
        return (halves.astype(np.uint32) << 16).view(np.float32)
    return halves.view(np.float16).astype(np.float32)


def from_floats(values, type_name):
    """The inverse of `to_floats`, rounding to the nearest and ties to even."""
    if type_name == "f32x2":
        return values.astype(np.float32).view(np.uint64)
    if type_name not in HALVES:
        return values.astype(DTYPES[type_name], copy=False)
    if type_name.startswith("f16"):
        return values.astype(np.float16).view(DTYPES[type_name])
    bits = values.astype(np.float32).view(np.uint32)
    odd = (bits >> 16) & 1
    rounded = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + odd) >> 16)
    return rounded.astype(np.uint16).view(DTYPES[type_name])


@cache
def constant(number, type_name, threads):
    """The low bits of `number` in every thread."""
    bits = bits_of(type_name)
    return np.full(threads, number % 2**bits, STORAGE[bits]).view(DTYPES[type_name])


class Registers:
    """Each register is an array of bits with one entry a thread. Arrays are replaced, never changed in place."""

    def __init__(self, threads):
        self.threads = threads
        self.active = EVERY_THREAD  # or a mask of the threads that the current instruction applies to
        self.awaited = {}  # the registers that a wgmma in flight will write, each with the number of its group
        self._values = {}

    def read(self, operand, type_name):
        if not isinstance(operand, Register):
            return constant(operand, type_name, self.threads)
        if operand.name in self.awaited:
            raise MissingWait(f"reads {operand.name}, the result of a wgmma that has not been waited for")
        values, dtype = self.peek(operand), DTYPES[type_name]
        if operand.negated:
            return ~values
        return values.view(dtype) if values.itemsize == dtype.itemsize else _resize(values, dtype)

    def peek(self, register):
        """A register's bits, even if it is awaited."""
        values = self._values.get(register.name)
        if values is None:
            return constant(UNWRITTEN, "pred" if register.bits == 1 else f"b{register.bits}", self.threads)
        return values

    def write(self, register, values):
        """Set the register in the active threads. A narrower signed value is extended with its sign."""
        storage = STORAGE[register.bits]
        values = values.view(storage) if values.itemsize == storage.itemsize else values.astype(storage)
        if self.active is not EVERY_THREAD:
            values = np.where(self.active, values, self.peek(register))
        self._values[register.name] = values
        self.awaited.pop(register.name, None)

    def read_vector(self, operands, type_name):
        """`[threads, len(operands)]`."""
        return np.array([self.read(operand, type_name) for operand in operands]).T.copy()

    def write_vector(self, registers, values):
        for register, column in zip(registers, values.T.copy(), strict=True):
            self.write(register, column)

    def address(self, operand):
        """The int64 addresses of all threads."""
        wide = isinstance(operand.base, Register) and operand.base.bits == 64
        return self.read(operand.base, "s64" if wide else "s32").astype(np.int64) + operand.offset


def _resize(bits, dtype):
    return bits.astype(STORAGE[8 * dtype.itemsize]).view(dtype)
