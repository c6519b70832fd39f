"""Where the release's modules and names are now. An old path imports the very same module as the new one."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

ENGINE = "endoshot.engine."
COMMANDS = "check control declared demo doctor export import_ predict report score status study train"
MODULES = {
    "archive": "train.writer",
    "backends.compiler": "backends.torch_compile",
    "buffers": "backends.buffers",
    "capacity": "configure.capacity",
    "choice": "configure.for_training",
    "crew": "configure.build",
    "curves": "run.tensorboard",
    "data": "lanes.device_data",
    "estimate": "train.estimate",
    "export": "inference.export",
    "inputs": "plan.inputs",
    "invocation": "run.command",
    "jobs": "plan.jobs",
    "kernel_checks": "verify.kernels",
    "lane": "lanes.lane",
    "lane_checks": "verify.steps",
    "machine": "device.machine",
    "method": "model.method",
    "metrics_reference": "metrics.reference",
    "pool": "train.pool",
    "prediction": "inference.predict",
    "progress": "train.progress",
    "protocol": "plan.protocol",
    "recording": "train.record",
    "replicate": "train.loop",
    "report.warnings": "report.caveats",
    "results": "run.results",
    "resume": "plan.resume",
    "runs": "run.folder",
    "sampling": "plan.sampling",
    "scoring": "inference.score",
    "showcases": "train.showcases",
    "status": "run.status",
    "streams": "lanes.streams",
    "tensor_files": "run.tensor_files",
    "trained": "inference.load",
    "training": "train.study",
    "trial": "lanes.dry_run",
    "tuned": "device.tuning_cache",
    "weights": "model.weights",
    "backends.fused": "released",
    "backends.stock": "released",
    "commands": "cli",
    "commands.bench": "endoshot.bench.command",
    **{f"commands.{name}": f"cli.{name}" for name in COMMANDS.split()},
}
NAMES = {  # of a moved module, those that are now in another: name -> module
    "choice": {"GPU_BACKENDS": "configure.auto"},
    "jobs": {"Shape": "released"},
    "tuned": {"with_tiles": "configure.tiles"},
    "weights": {"initialize": "released", "model_layouts": "released"},
}


def _module(path: str) -> ModuleType:
    return import_module(path if path.startswith("endoshot.") else ENGINE + path)


class MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        moved = fullname.startswith(ENGINE) and fullname.removeprefix(ENGINE) in MODULES
        return ModuleSpec(fullname, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(ENGINE)
        sys.modules[module.__name__] = new = _module(MODULES[old])
        for name, home in NAMES.get(old, {}).items():
            setattr(new, name, getattr(_module(home), name))
