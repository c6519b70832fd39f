"""The one measure of how far a result lies from its reference."""

import math
from collections.abc import Mapping

from torch import Tensor


def relative_error(got: Tensor, want: Tensor) -> float:
    """The L2 norm of the difference over that of `want`, in float64, for tensors of any dtype.

    It is never NaN, which `max` would skip: a NaN or an infinity in either tensor makes it infinite. A `want`
    of zero gives the absolute error.
    """
    got, want = got.detach().double(), want.detach().double()
    error = float((got - want).norm()) / (float(want.norm()) or 1.0)
    return error if math.isfinite(error) else math.inf


def tensor_errors(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> dict[str, float]:
    """The error of each tensor of `want` by itself. In one norm over all, a small one could be wholly wrong."""
    return {name: relative_error(got[name], tensor) for name, tensor in want.items()}
