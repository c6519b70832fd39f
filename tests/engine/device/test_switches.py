"""A run computes in full fp32 whatever the calling program has told torch, and leaves that as it was."""

from functools import partial

import pytest
import torch
from torch import backends

from endoshot.engine.device.machine import computing
from endoshot.kernels.compare import relative_error

PRODUCTS = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
CALLERS = {
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "allow_tf32": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "tf32 in products": partial(setattr, backends.cuda.matmul, "fp32_precision", "tf32"),
    "tf32 everywhere": partial(setattr, backends, "fp32_precision", "tf32"),
    "ieee in convolutions": partial(setattr, backends.cudnn.conv, "fp32_precision", "ieee"),
    "bf16 on a CPU": partial(setattr, backends.mkldnn, "fp32_precision", "bf16"),
}


def precisions():
    return [switch.fp32_precision for switch in PRODUCTS]


@pytest.mark.parametrize("caller", CALLERS)
def test_a_callers_precision_does_not_reach_a_run_and_outlasts_it(caller):
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with computing(1):  # which undoes the caller's choice for the other tests
        CALLERS[caller]()
        chosen = precisions()
        with computing(1):
            assert set(precisions()) <= {"none", "ieee"}
            assert relative_error(x @ x, x.double() @ x.double()) < 1e-6
            # The compiler and cuDNN's own context read these.
            assert torch.get_float32_matmul_precision() == "highest"
            assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        assert precisions() == chosen
        if caller in ("high", "medium"):
            assert torch.get_float32_matmul_precision() == caller
