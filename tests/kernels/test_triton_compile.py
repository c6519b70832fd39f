"""The small kernels build for real GPUs. The interpreter accepts much that the compiler does not."""

import re
import subprocess
import sys

import pytest
import torch
from offline_compile import ARCHITECTURES, BLACKWELL, OLDEST, SHARED_BYTES, run_compiler

from endoshot.kernels.adam import adam_step_triton
from endoshot.kernels.gather import gather_triton
from endoshot.kernels.ranking import ranking_loss_triton
from endoshot.kernels.topk import topk_counts_triton


def launch_everything():
    """Each kernel at its smallest, its usual and its largest size."""

    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    for classes in (1, 5, 1024):
        scores = torch.empty(16, classes)  # on meta tensors an operator would skip its kernel
        ranking_loss_triton(scores, scores.byte(), torch.tensor(0.3))
    for frames, classes, groups in ((1, 1, 1), (614, 7, 3), (2_000_000, 1024, 4)):
        truth, members = meta(frames, classes, dtype=torch.uint8), meta(groups, classes, dtype=torch.uint8)
        topk_counts_triton(meta(25, frames, classes), truth, members)
    for size, steps in ((1, 1), (7_700_000, 1950), (2**31 + 16, 1950)):
        adam_step_triton(*[meta(size)] * 4, meta(steps, 4), meta(1, dtype=torch.int64))
    for stored, side, dtype in ((1, 33, torch.float32), (184_498, 224, torch.bfloat16)):
        frames = meta(stored, side, side, 3, dtype=torch.uint8)
        gather_triton(frames, meta(16, 6, dtype=torch.int64), meta(16, side, side, 3, dtype=dtype))


@pytest.fixture(scope="module")
def kernels():
    return run_compiler(launch_everything, OLDEST, *ARCHITECTURES, *BLACKWELL)


@pytest.mark.parametrize("architecture", [OLDEST, *ARCHITECTURES, *BLACKWELL])
@pytest.mark.parametrize("name", ["ranking_kernel", "topk_kernel", "adam_kernel", "gather_kernel"])
def test_compiles_without_spills_or_float_atomics(kernels, name, architecture):
    builds = [kernel for kernel in kernels if (kernel.name, kernel.architecture) == (name, architecture)]
    assert builds
    for kernel in builds:
        assert f".target sm_{architecture}" in kernel.ptx
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= SHARED_BYTES[architecture], kernel
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", kernel.ptx), kernel


def test_adam_moves_sixteen_bytes_at_a_time(kernels):
    for architecture in ARCHITECTURES:
        _, usual, _ = (k for k in kernels if (k.name, k.architecture) == ("adam_kernel", architecture))
        assert "ld.global.v4" in usual.ptx
        assert "st.global.v4" in usual.ptx


def test_the_cpu_paths_import_without_triton():
    imports = "from endoshot.kernels import adam, auroc, gather, ranking, topk"
    program = (
        f"import sys; sys.modules['triton'] = None; {imports}; print('endoshot.kernels.gpu' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
