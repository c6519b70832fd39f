"""Progress and notices, which go to standard error."""

import sys
from collections.abc import Callable

Notify = Callable[[str], None]


def notify(message: str) -> None:
    """Print a line, above the progress bar if one is showing."""
    from tqdm import tqdm  # `endoshot --help` imports this module

    tqdm.write(message, file=sys.stderr)
