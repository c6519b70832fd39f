"""What the emulator raises."""


class Fault(Exception):
    """The kernel cannot be shown to be sound."""


class Unsupported(Fault):
    """PTX that the emulator does not know. Nothing is ever skipped."""


class BadAddress(Fault):
    """An access that is out of bounds or misaligned."""


class MissingBarrier(Fault):
    """Two warps of a block touch one byte, at least one writes it, and nothing orders them."""


class MissingWait(Fault):
    """Memory or a register is used while a `cp.async` or a `wgmma` may still be at work on it."""


class BlockRace(Fault):
    """Two blocks of a launch touch one byte, and at least one writes it."""
