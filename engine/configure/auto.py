"""What `auto` means for the back end and the precision, in training, scoring, the doctor and the benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from endoshot.engine.backbones.base import Backbone, FusedBackbone
from endoshot.engine.configure.build import release_memory
from endoshot.engine.device.child import cause
from endoshot.engine.device.machine import find_precision, hardware
from endoshot.engine.device.tuning_cache import remembered
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.verify.kernels import ROUNDING
from endoshot.kernels.processor import has_bf16_instructions
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import Note, log
from endoshot.loaders.pretrained import NPY

T = TypeVar("T")
GPU_BACKENDS = ("fused", "compiled", "reference")  # in order of preference
# Some processors take as long for a bf16 product as for two in fp32. They stay well under this lead.
BF16_LEAD = 1.15


def candidate_backends(
    name: str, device: torch.device, backbones: Sequence[Backbone], first: str | None = None
) -> list[str]:
    """The back ends to try in turn. `auto` gives those of all these backbones from `first` on, and a CPU only one."""
    shared = [backend for backend in GPU_BACKENDS if all(backend in one.backends for one in backbones)]
    if name == AUTO:
        shared = shared[shared.index(first) if first in shared else 0 :]
        return shared if tries_several(device) else shared[:1]
    for backbone in backbones:
        if name not in backbone.backends:
            raise InputError(f"--backend {name}: {backbone.name} runs on {', '.join(backbone.backends)}")
    return [name]


def tries_several(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_precision(name: str, device: torch.device, backend: str, backbone: Backbone) -> str:
    """As `find_precision`, but `auto` also takes bf16 on a processor where it is faster, and logs why.

    A frozen backbone takes bf16 wherever the processor has it.
    """
    precision = find_precision(name, device, backend)
    if name == "int8" and not backbone.frozen:
        raise InputError(f"--precision int8 is for a frozen backbone, and {backbone.name} is trained")
    if name == AUTO and _is_npy(backbone):
        return "fp32"
    if device.type != "cpu":
        return precision
    if not has_bf16_instructions():
        if precision == "bf16":
            log.warning(
                "This processor has no AVX-512 bf16 instructions, so bf16 is emulated and slower than fp32"
            )
        return precision
    if name != AUTO or backend == "reference":
        return precision
    if isinstance(backbone, FusedBackbone):
        return _faster_precision(device, backbone)
    return "bf16" if backbone.frozen else precision


def _is_npy(backbone: Backbone) -> bool:
    return backbone.pretrained is not None and backbone.pretrained.library == NPY


def _faster_precision(device: torch.device, backbone: FusedBackbone) -> str:
    """Found out once per machine, by checking and timing the backbone's own kernels."""

    def measure() -> dict[str, Any]:
        errors, lead = backbone.try_bf16()
        faulty = [kernel for kernel, error in errors.items() if not error <= ROUNDING["bf16"]]
        return {"faulty": faulty, "lead": lead, "provisional": bool(faulty)}

    machine = hardware(device)
    question = [machine["processor"], machine["instructions"], type(backbone).__name__]
    found = remembered("precision", device, question, measure)
    if found["faulty"]:
        log.warning(
            f"Taking fp32: in bf16, {found['faulty'][0]} disagrees with its reference on this processor"
        )
        return "fp32"
    precision = "bf16" if found["lead"] >= BF16_LEAD else "fp32"
    log.info(f"Taking {precision}: on this processor a layer is {found['lead']:.2f} times as fast in bf16")
    return precision


def precision_for_stores(options: Options, device: torch.device, backbones: Sequence[Backbone]) -> str:
    """A frozen model's features are computed before any lane, so with one the run's precision is settled now."""
    if options.precision != "int8" and not any(backbone.frozen for backbone in backbones):
        return options.precision
    # A backbone that trains decides; or else a frozen model; or else a file.
    leading = min(backbones, key=lambda one: (one.frozen, _is_npy(one)))
    if options.precision == "int8" and _is_npy(leading):
        raise InputError("--precision int8 is for a frozen backbone, and a .npy file holds finished features")
    return choose_precision(options.precision, device, options.backend, leading)


def first_valid(backends: Sequence[str], attempt: Callable[[str], T], no_room: InputError, note: Note) -> T:
    """What `attempt` gives for the first back end that it does not fail on. A failure is never remembered."""
    faults = []
    for backend in backends:
        try:
            return attempt(backend)
        except InputError:
            raise
        except Exception as error:  # a compiler can fail in any way; the next candidate may do without it
            if not isinstance(error, torch.OutOfMemoryError):
                faults.append(cause(error))
            if len(backends) > 1:
                note(f"Not using the {backend} back end: {cause(error)}.")
        release_memory()
    if not faults:
        raise no_room
    if len(backends) > 1:
        raise FaultyPathError("no back end runs on this GPU; try --device cpu")
    raise FaultyPathError(
        f"the {backends[0]} back end does not work on this GPU: {faults[0]}. "
        "In a new run, --backend auto takes the first that does."
    )
