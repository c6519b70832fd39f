"""The error for a machine on which a fast path is wrong. Bad input is `loaders.errors.InputError`."""


class FaultyPathError(RuntimeError):
    """A fast path disagrees with its reference here. The message names the option that avoids it."""
