"""The machine that a process runs on, its place among the ranks, and the configuration that it computes with."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import psutil
import torch

import endoshot
from endoshot.engine.backbones.base import Backbone
from endoshot.engine.device.driver import gpu_problem
from endoshot.engine.settings import AUTO
from endoshot.kernels.processor import instruction_set, processor_name
from endoshot.loaders.common.cgroups import core_quota, memory_left
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import Note, log
from endoshot.loaders.common.plain_torch import plain_torch
from endoshot.loaders.pretrained import library_versions

PACKAGES = (
    *("torch", "torchvision", "triton", "numpy", "scikit-learn", "pillow", "av", "sentence-transformers"),
    *("nvidia-dali-cuda120", "nvidia-dali-cuda130", "transformers", "timm", "open_clip_torch"),
)
MEMORY_SHARE = 0.85  # of what is free; the rest is for libraries' workspaces and for fragmentation


@dataclass(frozen=True)
class Compute:
    """How lanes compute. Nothing here is `auto` any more."""

    device: torch.device
    backend: str
    precision: str
    threads: int
    tiles: dict[str, int] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def for_lanes(self, backbone: Backbone) -> "Compute":
        """The precision is the backbone's. Behind a frozen one, a lane has only heads, which are fp32."""
        return replace(self, precision="fp32") if backbone.frozen else self


class Rank(NamedTuple):
    """This process among those that torchrun or srun started."""

    number: int = 0
    world: int = 1
    local_number: int = 0
    local_world: int = 1


def find_rank() -> Rank:
    if _under_torchrun():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return Rank(
            *(int(os.environ.get(name, default)) for name, default in zip(names, Rank(), strict=True))
        )
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return Rank()
    number, world, local_number, node = (
        int(os.environ.get(f"SLURM_{name}", 0)) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # as 2(x3),1
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    tasks = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))]
    return Rank(number, world, local_number, tasks[node] if node < len(tasks) else 1)


def _under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def find_device(name: str, note: Note = log.warning) -> torch.device:
    """Resolve `auto`, `cpu` or `cuda` to this rank's device. `note` hears why `auto` passes over a GPU."""
    # Read when CUDA starts. With the default of 8, further streams would queue behind one another.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        instruction_set()
    except ValueError as error:
        raise InputError(str(error)) from None
    if name == "cpu":
        return torch.device("cpu")
    problem = gpu_problem(find_rank().local_number)
    if problem or not torch.cuda.is_available():
        if name != AUTO:
            raise InputError(f"--device cuda: {problem or 'torch finds no CUDA device on this machine'}")
        if problem:
            note(f"Running on the CPU, as the GPU is unusable: {problem}.")
        return torch.device("cpu")
    device = torch.device("cuda", find_rank().local_number % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def takes_bf16(device: torch.device) -> bool:
    """A processor without instructions for it emulates them."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def takes_int8(device: torch.device, backend: str) -> bool:
    return device.type == "cpu" and backend != "reference"


def find_precision(name: str, device: torch.device, backend: str) -> str:
    """bf16 where tensor cores take it, except for the reference. For CPUs, see `auto.choose_precision`."""
    if name == AUTO:
        return "bf16" if device.type == "cuda" and takes_bf16(device) and backend != "reference" else "fp32"
    if name == "int8" and not takes_int8(device, backend):
        raise InputError("--precision int8 needs --device cpu, and another --backend than reference")
    if name == "bf16" and not takes_bf16(device):
        raise InputError(
            "--precision bf16 needs a GPU of compute capability 8.0 or later; use --precision fp32"
        )
    return name


def usable_cores() -> int:
    """This rank's share of the physical cores, within its affinity, control groups, Slurm and OMP_NUM_THREADS."""
    allowed = len(os.sched_getaffinity(0))
    granted, for_task = (
        float(os.environ.get(f"SLURM_CPUS_{name}") or "inf") for name in ("ON_NODE", "PER_TASK")
    )
    shared = min(psutil.cpu_count(logical=False) or allowed, core_quota(), granted)
    own = min(allowed, for_task)
    ranks = find_rank().local_world
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    least = 2 if _under_torchrun() else 1  # torchrun sets it to 1 unasked
    most = int(asked) if asked.isdecimal() and int(asked) >= least else allowed
    # srun binds each task to its own cores, where torchrun's ranks all have the same.
    return max(1, int(min(most, shared / ranks, own / ranks if _under_torchrun() else own)))


def free_memory(device: torch.device) -> int:
    """Bytes that this rank may still fill."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * MEMORY_SHARE)
    available = min(psutil.virtual_memory().available, memory_left())
    return int(available * MEMORY_SHARE / find_rank().local_world)


def used_memory(device: torch.device) -> int:
    """Bytes that all processes hold on a GPU, their contexts included; 0 for a CPU."""
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return total - free


@contextmanager
def computing(threads: int) -> Iterator[None]:
    """Set torch's global switches for a run, and put them back."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.benchmark
    torch.set_num_threads(threads)
    cudnn.benchmark = True
    try:
        with plain_torch(), _full_fp32():
            yield
    finally:
        torch.set_num_threads(before[0])
        cudnn.benchmark = before[1]


@contextmanager
def _full_fp32() -> Iterator[None]:
    """No product of fp32 is taken in TF32 or bf16, whatever the calling program has allowed.

    torch has an old and a new set of switches for that. It refuses to read the old ones while the two disagree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    switches += [mkldnn, mkldnn.conv, mkldnn.rnn, mkldnn.matmul]
    before = {switch: switch.fp32_precision for switch in switches}
    for switch in switches:
        switch.fp32_precision = "none"
    products = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = before[cudnn.conv] == "tf32"
        for switch, precision in before.items():
            switch.fp32_precision = precision


def hardware(device: torch.device) -> dict[str, Any]:
    found = {
        "processor": processor_name() or platform.machine(),
        "instructions": instruction_set(),
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {"gpu": card.name, "gpu_memory_gib": round(card.total_memory / 2**30, 1)}
    return found


def versions() -> dict[str, str]:
    found = library_versions(*PACKAGES)
    return {"endoshot": endoshot.__version__, "python": platform.python_version(), **found}


def circumstances(compute: Compute, decoder: str, lanes: int) -> dict[str, Any]:
    """The fields of a run's record that say where, when and how it is computed."""
    used = {"device": compute.device.type, "backend": compute.backend, "precision": compute.precision}
    return {
        "directory": os.getcwd(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "path": used | {"decoder": decoder, "threads": compute.threads, "concurrency": lanes},
        "hardware": hardware(compute.device),
        "versions": versions(),
    }
