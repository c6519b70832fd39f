"""One block's shared memory, which warps have touched it since the last barrier, and what is in flight on it."""

import numpy as np

from emulator.faults import BadAddress, MissingBarrier, MissingWait
from emulator.ptx import SHARED_START

CHUNK = 16  # bytes: the widest access, and the unit in which a wgmma reads
WARPGROUP = 4  # warps


class Groups:
    """Asynchronous operations. They are committed in groups, and waited for from the oldest group on."""

    def __init__(self):
        self.committed = 0  # also the number of the group that is open
        self.finished = 0
        self._operations = []

    def add(self, operation):
        self._operations.append((self.committed, operation))

    def commit(self):
        self.committed += 1

    def wait(self, remaining):
        """Remove and return the operations of all but the `remaining` latest committed groups."""
        self.finished = max(self.finished, self.committed - remaining)
        done = [operation for group, operation in self._operations if group < self.finished]
        del self._operations[: len(done)]
        return done


class Touches:
    """Which bytes each of some warps or warpgroups has touched. Memory is cut into rows of `width` bytes."""

    def __init__(self, members, size):
        self._touched = np.zeros((members, size), bool)
        self._empty = True

    def add(self, rows, width, members):
        self._rows(width)[members, rows] = True
        self._empty = False

    def by_anyone(self, rows, width):
        return not self._empty and self._rows(width).take(rows, 1).any()

    def by_others(self, rows, width, members):
        """`[rows, width]`: whether anyone has touched the byte besides the member that now touches its row."""
        if self._empty:
            return np.False_
        touched = self._rows(width).take(rows, 1)
        touched[members, np.arange(len(rows))] = False
        return touched.any(0)

    def clear(self):
        if not self._empty:
            self._touched[:] = False
            self._empty = True

    def _rows(self, width):
        return self._touched.reshape(len(self._touched), -1, width)


class SharedMemory:
    """An access is one instruction: `width` bytes at each of `addresses`, by a thread of each of `warps`."""

    def __init__(self, size, warps):
        self._end = SHARED_START + size
        padded = -(-self._end // CHUNK) * CHUNK
        self._data = np.full(padded, 0xFF, np.uint8)  # NaN until it is written
        self._reads, self._writes = Touches(warps, padded), Touches(warps, padded)
        self.copies, self.products = Groups(), Groups()
        self._arriving = np.zeros(padded, bool)  # the target of a cp.async in flight
        self._unfenced = np.zeros(padded, bool)  # stored, but not yet visible to a wgmma
        self._products_in_flight = np.zeros(padded // CHUNK, np.int32)
        self._finished_product_reads = Touches(-(-warps // WARPGROUP), padded)

    def barrier(self):
        """Orders what has finished. What is in flight stays so."""
        for touches in (self._reads, self._writes, self._finished_product_reads):
            touches.clear()

    def fence(self):
        self._unfenced[:] = False

    def read(self, addresses, width, warps):
        rows = self._rows(addresses, width)
        if self._arriving.reshape(-1, width)[rows].any():
            raise MissingWait("reads the target of a cp.async that has not been waited for")
        if self._writes.by_others(rows, width, warps).any():
            raise MissingBarrier("reads shared memory that another warp wrote, with no barrier between")
        self._reads.add(rows, width, warps)
        return self._data.reshape(-1, width)[rows]

    def write(self, addresses, data, warps):
        rows = self._writable_rows(addresses, data, warps)
        self._store(rows, data, warps)
        self._unfenced.reshape(-1, data.shape[1])[rows] = True

    def start_copy(self, addresses, data, warps):
        """A cp.async may land at any time up to its wait."""
        rows = self._writable_rows(addresses, data, warps)
        self._arriving.reshape(-1, data.shape[1])[rows] = True
        self.copies.add((rows, data, warps))

    def wait_for_copies(self, remaining):
        """A warp waits for its own copies only, so other warps need a barrier after this."""
        for rows, data, warps in self.copies.wait(remaining):
            self._store(rows, data, warps)
            for flags in (self._arriving, self._unfenced):
                flags.reshape(-1, data.shape[1])[rows] = False

    def start_product(self, chunks, warpgroup):
        """`[chunks, CHUNK]` bytes, which a wgmma may read at any time up to its wait."""
        self._rows(chunks * CHUNK, CHUNK)
        if self._arriving.reshape(-1, CHUNK)[chunks].any():
            raise MissingWait("a wgmma reads the target of a cp.async that has not been waited for")
        if self._writes.by_anyone(chunks, CHUNK):
            raise MissingBarrier("a wgmma reads shared memory that was written since the last barrier")
        if self._unfenced.reshape(-1, CHUNK)[chunks].any():
            raise MissingBarrier("a wgmma reads what was stored, with no fence.proxy.async between")
        self._products_in_flight[chunks] += 1
        self.products.add((chunks, warpgroup))
        return self._data.reshape(-1, CHUNK)[chunks]

    def wait_for_products(self, remaining):
        for chunks, warpgroup in self.products.wait(remaining):
            self._products_in_flight[chunks] -= 1
            self._finished_product_reads.add(chunks, CHUNK, warpgroup)

    def _rows(self, addresses, width):
        if (addresses % width).any():
            raise BadAddress(f"a shared access of {width} bytes is misaligned")
        if addresses.min() < SHARED_START or addresses.max() + width > self._end:
            raise BadAddress("an access lies outside the block's shared memory")
        return addresses // width

    def _writable_rows(self, addresses, data, warps):
        width = data.shape[1]
        rows = self._rows(addresses, width)
        if self._products_in_flight[addresses // CHUNK].any():
            raise MissingWait("overwrites the operand of a wgmma that has not been waited for")
        if self._arriving.reshape(-1, width)[rows].any():
            raise MissingWait("overwrites the target of a cp.async that has not been waited for")
        if self._reads.by_others(rows, width, warps).any():
            raise MissingBarrier("overwrites shared memory that another warp read, with no barrier between")
        if self._finished_product_reads.by_others(rows, width, warps // WARPGROUP).any():
            raise MissingBarrier(
                "overwrites the operand of another warpgroup's wgmma, with no barrier between"
            )
        return rows

    def _store(self, rows, data, warps):
        """Warps that hold copies of a value may all store it, so only different values are a race."""
        width = data.shape[1]
        cells = self._data.reshape(-1, width)
        changed = cells[rows] != data
        if (changed & self._writes.by_others(rows, width, warps)).any():
            raise MissingBarrier("overwrites shared memory that another warp wrote, with no barrier between")
        cells[rows] = data
        self._writes.add(rows, width, warps)
        lost = cells[rows] != data
        if lost.any() and (lost & self._writes.by_others(rows, width, warps)).any():
            raise MissingBarrier("two warps store different values to one place in shared memory")
