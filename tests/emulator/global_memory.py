"""The memory of one launch's tensors, and which block has touched each byte of it."""

import ctypes
from bisect import bisect_right

import numpy as np
from numpy.lib.stride_tricks import as_strided

from emulator.faults import BadAddress, BlockRace, MissingBarrier

WIDEST_ACCESS = 16  # bytes
NOBODY, SEVERAL = 0, -1  # blocks are counted from 1
MOST_WARPS = 32
CONFLICTS = {
    "read": ("write", "atomic update"),
    "write": ("read", "write", "atomic update"),
    "atomic update": ("read", "write"),
}


class Region:
    """The bytes from the first to the last of some tensors that overlap. The data is the tensors' own."""

    def __init__(self, tensors):
        self.start = min(map(_start, tensors)) // WIDEST_ACCESS * WIDEST_ACCESS
        self.size = -((self.start - max(map(_end, tensors))) // WIDEST_ACCESS) * WIDEST_ACCESS
        self.data = np.frombuffer((ctypes.c_uint8 * self.size).from_address(self.start), np.uint8)
        # A slice of channels has gaps between its rows. They belong to other tensors, and are out of bounds.
        self.covered = np.zeros(self.size, bool)
        for tensor in tensors:
            strides = [stride * tensor.itemsize for stride in tensor.stride()]
            first = self.covered[_start(tensor) - self.start :]
            as_strided(first, (*tensor.shape, tensor.itemsize), (*strides, 1))[...] = True
        self.blocks = {}  # for each kind of access so far, the block that made it to each byte
        self.last_write = np.zeros(self.size, np.int32)  # interval * MOST_WARPS + warp


class GlobalMemory:
    """An access is one instruction: `width` bytes at each of `addresses`, by a thread of each of `warps`."""

    def __init__(self, tensors):
        groups = []
        for tensor in sorted((tensor for tensor in tensors if tensor.numel()), key=_start):
            if groups and _start(tensor) < max(map(_end, groups[-1])):
                groups[-1].append(tensor)
            else:
                groups.append([tensor])
        self._regions = [Region(group) for group in groups]
        self._starts = [_start(group[0]) for group in groups]
        self._block = NOBODY
        self._interval = 0  # counts the stretches between barriers, over all blocks

    def next_block(self):
        self._block += 1
        self.barrier()

    def barrier(self):
        self._interval += 1

    def read(self, addresses, width, warps):
        region, rows = self._access("read", addresses, width)
        if "write" in region.blocks:
            interval, writer = np.divmod(region.last_write.reshape(-1, width)[rows], MOST_WARPS)
            if ((interval == self._interval) & (writer != warps[:, None])).any():
                raise MissingBarrier("reads global memory that another warp wrote, with no barrier between")
        return region.data.reshape(-1, width)[rows]

    def write(self, addresses, data, warps):
        width = data.shape[1]
        region, rows = self._access("write", addresses, width)
        region.last_write.reshape(-1, width)[rows] = self._interval * MOST_WARPS + warps[:, None]
        region.data.reshape(-1, width)[rows] = data

    def update(self, addresses, operation, values):
        """Apply `operation` atomically for one thread after another, and return what each found."""
        region, rows = self._access("atomic update", addresses, values.itemsize)
        cells, found = region.data.view(values.dtype), np.empty_like(values)
        for thread, row in enumerate(rows):
            found[thread] = cells[row]
            cells[row] = operation(cells[row], values[thread])
        return found

    def _access(self, kind, addresses, width):
        """Check and note an access. Return its region, and its rows when that is cut into rows of `width` bytes."""
        region, rows = self._locate(kind, addresses, width)
        for earlier in CONFLICTS[kind]:
            if (
                earlier in region.blocks
                and self._is_other(region.blocks[earlier].reshape(-1, width)[rows]).any()
            ):
                raise BlockRace(f"this {kind} meets another block's {earlier}")
        if kind not in region.blocks:
            region.blocks[kind] = np.zeros(region.size, np.int32)
        blocks = region.blocks[kind].reshape(-1, width)
        blocks[rows] = np.where(self._is_other(blocks[rows]), SEVERAL, self._block)
        return region, rows

    def _is_other(self, blocks):
        return (blocks != NOBODY) & (blocks != self._block)

    def _locate(self, kind, addresses, width):
        """All threads must stay in one region, so that an overrun into the next tensor is not excused."""
        if (addresses % width).any():
            raise BadAddress(f"a global {kind} of {width} bytes is misaligned")
        lowest = int(addresses.min())
        if index := bisect_right(self._starts, lowest):
            region = self._regions[index - 1]
            rows = (addresses - region.start) // width
            if rows.max() < region.size // width and region.covered.reshape(-1, width)[rows].all():
                return region, rows
        raise BadAddress(f"a global {kind} lies outside the launch's tensors")


def _start(tensor):
    return tensor.data_ptr()


def _end(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
