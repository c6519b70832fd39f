"""Matrix instructions on 16-bit floats.

One register of a warp holds an 8 x 8 tile: lane `4 * row + column // 2` has two neighbours of a row. An fp32 tile
takes two registers, one for the even columns and one for the odd. A larger matrix is a list of tiles that runs
down the rows first.
"""

from functools import cache

import numpy as np

from emulator.faults import Unsupported
from emulator.instruction_set import implements
from emulator.registers import EVERY_THREAD, WARP, to_floats
from emulator.shared_memory import CHUNK, WARPGROUP

SWIZZLE_BYTES = (0, 128, 64, 32)  # by a descriptor's top two bits
WGMMA_ROWS, WGMMA_DEPTH = 64, 16


def _read_tiles(registers, operands):
    """`[warps, tiles, 8, 8]` bits."""
    pairs = np.array([registers.read(operand, "b32") for operand in operands])
    return pairs.view(np.uint16).reshape(len(operands), -1, 8, 8).swapaxes(0, 1)


def _write_tiles(registers, targets, tiles):
    pairs = np.ascontiguousarray(tiles.swapaxes(0, 1)).view(np.uint32).reshape(len(targets), -1)
    for target, values in zip(targets, pairs, strict=True):
        registers.write(target, values)


def _read_matrix(registers, operands, rows, type_name):
    """`[warps, rows, columns]` floats."""
    tiles = to_floats(_read_tiles(registers, operands), type_name)
    warps = len(tiles)
    return np.einsum("wCRrc->wRrCc", tiles.reshape(warps, -1, rows // 8, 8, 8)).reshape(warps, rows, -1)


def _as_accumulators(product):
    """From `[warps, 16, columns]` to `[registers, threads]`."""
    warps = len(product)
    split = product.reshape(warps, 2, 8, -1, 4, 2)  # tile row, row, tile column, pair, even or odd
    return np.einsum("wRrCpe->CRewrp", split).reshape(-1, warps * WARP)


def _operand_type(instruction):
    accumulator, a, b, *_ = instruction.types
    if accumulator != "f32" or a != b or a not in ("bf16", "f16"):
        raise Unsupported("a product other than of 16-bit floats into fp32")
    return a


def _row_suppliers(block, tiles):
    """The threads that give addresses: the first eight of a warp for the rows of the first tile, and so on."""
    active = np.zeros(block.registers.threads, bool)
    active[block.registers.active] = True
    by_warp = active.reshape(-1, WARP)
    if (by_warp != by_warp[:, :1]).any():
        raise Unsupported("a matrix transfer by a part of a warp")
    return active & (block.lanes < 8 * tiles), by_warp[:, 0]


@implements("ldmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared")
def load_matrix(block, instruction):
    targets, source = instruction.operands
    threads, warps = _row_suppliers(block, len(targets))
    rows = block.shared.read(block.registers.address(source)[threads], CHUNK, block.warps[threads])
    tiles = np.zeros((len(warps), len(targets), 8, 8), np.uint16)
    tiles[warps] = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
    _write_tiles(
        block.registers, targets, tiles.swapaxes(2, 3) if "trans" in instruction.modifiers else tiles
    )


@implements("stmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared")
def store_matrix(block, instruction):
    target, sources = instruction.operands
    threads, warps = _row_suppliers(block, len(sources))
    tiles = _read_tiles(block.registers, sources)[warps]
    rows = np.ascontiguousarray(tiles.swapaxes(2, 3) if "trans" in instruction.modifiers else tiles)
    addresses = block.registers.address(target)[threads]
    block.shared.write(addresses, rows.view(np.uint8).reshape(-1, CHUNK), block.warps[threads])


@implements("mma", modifiers="sync aligned m16n8k16 m16n8k8 row col")
def warp_product(block, instruction):
    """`d = a @ b.T + c` in each warp, for a of 16 rows and b of 8."""
    (d, a, b, c), type_name, registers = instruction.operands, _operand_type(instruction), block.registers
    a, b = _read_matrix(registers, a, 16, type_name), _read_matrix(registers, b, 8, type_name)
    sums = _as_accumulators(a @ b.swapaxes(1, 2)) + [registers.read(operand, "f32") for operand in c]
    for target, values in zip(d, sums, strict=True):
        registers.write(target, values)


@implements("wgmma", modifiers=r"mma_async fence commit_group wait_group sync aligned m64n\d+k16")
def warpgroup_instruction(block, instruction):
    """`wgmma.fence` has nothing to do: it orders registers, which are always up to date here."""
    registers, products = block.registers, block.shared.products
    if registers.active is not EVERY_THREAD:
        raise Unsupported("a wgmma in some of the threads")
    if "mma_async" in instruction.modifiers:
        _start_product(block, _operand_type(instruction), *instruction.operands)
    elif "commit_group" in instruction.modifiers:
        products.commit()
    elif "wait_group" in instruction.modifiers:
        block.shared.wait_for_products(instruction.operands[0])
        registers.awaited = {
            name: group for name, group in registers.awaited.items() if group >= products.finished
        }


def _start_product(block, type_name, d, a, b, accumulates, sign_a, sign_b, *transposed):
    """`d = a @ b.T`, plus d if it `accumulates`, in each warpgroup. Each warp has 16 of the 64 rows."""
    registers, columns = block.registers, 2 * len(d)
    if isinstance(a, list):
        a = _read_matrix(registers, a, 16, type_name).reshape(-1, WGMMA_ROWS, WGMMA_DEPTH)
    else:
        a = _shared_matrices(block, a, WGMMA_ROWS, transposed[0], type_name)
    b = _shared_matrices(block, b, columns, transposed[-1], type_name)
    product = _as_accumulators((sign_a * sign_b * a @ b.swapaxes(1, 2)).reshape(-1, 16, columns))
    # Products into the same accumulators may follow one another without a wait.
    before = np.array([registers.peek(register) for register in d]).view(np.float32)
    sums = product + np.where(registers.read(accumulates, "pred"), before, 0)
    for register, values in zip(d, sums, strict=True):
        registers.write(register, values)
        registers.awaited[register.name] = block.shared.products.committed


def _shared_matrices(block, descriptor, rows, transposed, type_name):
    """`[warpgroups, rows, WGMMA_DEPTH]` floats, from where each warpgroup's descriptor points."""
    matrices = []
    for warpgroup, copies in enumerate(block.registers.read(descriptor, "b64").reshape(-1, WARPGROUP * WARP)):
        if (copies != copies[0]).any():
            raise Unsupported("a descriptor that differs within a warpgroup")
        data = block.shared.start_product(_chunks(int(copies[0]), rows, transposed), warpgroup)
        values = to_floats(data, type_name)
        matrices.append(
            values.reshape(WGMMA_DEPTH, rows).T if transposed else values.reshape(rows, WGMMA_DEPTH)
        )
    return np.array(matrices)


@cache
def _chunks(descriptor, rows, transposed):
    """Where a matrix lies, in chunks of eight values that run along the depth or, if `transposed`, down the rows.

    Chunks form lines of `swizzle` bytes, and eight lines form an atom. `stride` leads from an atom to the one that
    holds the next eight lines, and `leading` to the one where the same lines go on.
    """
    start, leading, stride = (((descriptor >> bit) & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    swizzle = SWIZZLE_BYTES[descriptor >> 62]
    if (descriptor >> 49) & 7:
        raise Unsupported("a descriptor with a base offset")
    if transposed and not swizzle:
        leading, stride = stride, leading
    lines, values = (WGMMA_DEPTH, rows) if transposed else (rows, WGMMA_DEPTH)
    line, byte = np.arange(lines)[:, None], np.arange(0, 2 * values, CHUNK)
    pitch = swizzle or CHUNK
    addresses = start + line // 8 * stride + line % 8 * pitch + byte // pitch * leading + byte % pitch
    # Swizzling permutes the chunks of a line by the address bits above 128 bytes.
    return ((addresses // CHUNK) ^ (addresses // 128 % (pitch // CHUNK))).ravel()
