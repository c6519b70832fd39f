"""Instructions that move data between threads and memories, and those that order such moves."""

import numpy as np

from emulator.faults import Unsupported
from emulator.instruction_set import implements
from emulator.registers import DTYPES, WARP

CACHE_HINTS = "ca cg cs nc wb wt L1::evict_(first|last|normal) L2::(64|128|256)B"  # they change no result
REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def _memory(block, instruction):
    if "shared" in instruction.modifiers:
        return block.shared
    if "global" in instruction.modifiers:
        return block.memory
    raise Unsupported("a generic address")


def _require_whole_warps(block, members):
    if (block.registers.read(members, "s32")[block.registers.active] != -1).any():
        raise Unsupported("a mask of less than a whole warp")


@implements("ld", modifiers=f"param global shared v2 v4 {CACHE_HINTS}")
def load(block, instruction):
    (targets, source), [type_name], registers = instruction.operands, instruction.types, block.registers
    if "param" in instruction.modifiers:
        if source.offset:
            raise Unsupported("a part of a parameter")
        registers.write(targets, registers.read(source.base, type_name))
        return
    targets, active = _as_list(targets), registers.active
    values = np.zeros((registers.threads, len(targets)), DTYPES[type_name])
    addresses = registers.address(source)[active]
    data = _memory(block, instruction).read(addresses, values[0].nbytes, block.warps[active])
    values[active] = data.view(values.dtype)
    registers.write_vector(targets, values)


@implements("st", modifiers=f"global shared v2 v4 {CACHE_HINTS}")
def store(block, instruction):
    (target, sources), [type_name], registers = instruction.operands, instruction.types, block.registers
    data, active = registers.read_vector(_as_list(sources), type_name).view(np.uint8), registers.active
    _memory(block, instruction).write(registers.address(target)[active], data[active], block.warps[active])


@implements("atom", "red", modifiers=f"global gpu relaxed {' '.join(REDUCTIONS)}")
def update_atomically(block, instruction):
    """Only relaxed atomics, which order nothing else."""
    (*target, address, source), [type_name] = instruction.operands, instruction.types
    if "global" not in instruction.modifiers or type_name[0] not in "bus" or "f" in type_name:
        raise Unsupported("an atomic other than on an integer in global memory")
    registers, active = block.registers, block.registers.active
    [operation] = (REDUCTIONS[name] for name in instruction.modifiers if name in REDUCTIONS)
    values = registers.read(source, type_name).copy()
    values[active] = block.memory.update(registers.address(address)[active], operation, values[active])
    if target:
        registers.write(target[0], values)


@implements("cp", modifiers=f"async shared global commit_group wait_group wait_all {CACHE_HINTS}")
def copy_asynchronously(block, instruction):
    if "commit_group" in instruction.modifiers:
        block.shared.copies.commit()
    elif "wait_group" in instruction.modifiers:
        block.shared.wait_for_copies(instruction.operands[0])
    elif "wait_all" in instruction.modifiers:
        block.shared.copies.commit()
        block.shared.wait_for_copies(0)
    else:
        _start_copy(block, *instruction.operands)


def _start_copy(block, target, source, width, source_width=None):
    """A thread whose `source_width` is zero reads nothing and writes zeros."""
    registers, active = block.registers, block.registers.active
    widths = registers.read(width if source_width is None else source_width, "u32")[active]
    reads, warps = widths == width, block.warps[active]
    if widths[~reads].any():
        raise Unsupported("a copy that is partly filled with zeros")
    data = np.zeros((len(warps), width), np.uint8)
    if reads.any():
        data[reads] = block.memory.read(registers.address(source)[active][reads], width, warps[reads])
    block.shared.start_copy(registers.address(target)[active], data, warps)


@implements("bar", "barrier", modifiers="sync aligned cta warp")
def barrier(block, instruction):
    """`Block` has gathered the threads by now. Those of a warp are always in step."""
    if "warp" in instruction.modifiers:
        return
    if len(instruction.operands) > 1 or instruction.guard:
        raise Unsupported("a barrier for some of the threads")
    block.shared.barrier()
    block.memory.barrier()


@implements("fence", modifiers="proxy async shared")
def fence(block, instruction):
    block.shared.fence()


@implements("shfl", modifiers="sync bfly idx up down")
def shuffle(block, instruction):
    """A thread whose source lane is out of range keeps its own value."""
    targets, source, lane_operand, limits, members = instruction.operands
    _require_whole_warps(block, members)
    registers, lanes, mode = block.registers, block.lanes, instruction.modifiers[-1]
    given, limits = registers.read(lane_operand, "s32") % WARP, registers.read(limits, "s32")
    segment = (limits >> 8) % WARP
    first = lanes & segment
    limit = first | (limits % WARP & ~segment)
    wanted = {
        "bfly": lanes ^ given,
        "idx": first | (given & ~segment),
        "up": lanes - given,
        "down": lanes + given,
    }
    in_range = wanted[mode] >= limit if mode == "up" else wanted[mode] <= limit
    values = registers.read(source, "b32")[block.warps * WARP + np.where(in_range, wanted[mode], lanes)]
    for target, result in zip(_as_list(targets), (values, in_range), strict=False):
        registers.write(target, result)


@implements("redux", modifiers=f"sync {' '.join(REDUCTIONS)}")
def reduce_warp(block, instruction):
    (target, source, members), [type_name] = instruction.operands, instruction.types
    _require_whole_warps(block, members)
    values = block.registers.read(source, type_name).reshape(-1, WARP)
    totals = REDUCTIONS[instruction.modifiers[-1]].reduce(values, 1, values.dtype)
    block.registers.write(target, totals.repeat(WARP))
