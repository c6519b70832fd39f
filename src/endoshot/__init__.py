"""Generalized zero-shot, multi-label recognition of surgical instruments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from endoshot.engine.check import check as check
    from endoshot.engine.inference.export import export as export
    from endoshot.engine.inference.model import Model as Model
    from endoshot.engine.inference.model import evaluate as evaluate
    from endoshot.engine.inference.model import load as load
    from endoshot.engine.inference.model import predict as predict
    from endoshot.engine.inference.score import score as score
    from endoshot.engine.report.publish import write_report as write_report
    from endoshot.engine.run.folder import open_run as open_run
    from endoshot.engine.run.status import status as status
    from endoshot.engine.settings import Options as Options
    from endoshot.engine.settings import Settings as Settings
    from endoshot.engine.train.demos import control as control
    from endoshot.engine.train.demos import demo as demo
    from endoshot.engine.train.study import study as study
    from endoshot.engine.train.study import train as train
    from endoshot.engine.variants import paper_variants as paper_variants
    from endoshot.engine.variants import read_variants as read_variants
    from endoshot.loaders.cache.listing import list_stores as list_stores
    from endoshot.loaders.cache.listing import prune_stores as prune_stores
    from endoshot.loaders.common.errors import InputError as InputError
    from endoshot.loaders.importers import import_dataset as import_dataset

# Imported on first use, so that `endoshot --help` does not wait for torch.
_MODULES = {
    "engine.check": ("check",),
    "engine.inference.export": ("export",),
    "engine.inference.model": ("Model", "evaluate", "load", "predict"),
    "engine.report.publish": ("write_report",),
    "engine.run.folder": ("open_run",),
    "engine.inference.score": ("score",),
    "engine.settings": ("Options", "Settings"),
    "engine.train.demos": ("control", "demo"),
    "engine.run.status": ("status",),
    "engine.train.study": ("study", "train"),
    "engine.variants": ("paper_variants", "read_variants"),
    "loaders.common.errors": ("InputError",),
    "loaders.importers": ("import_dataset",),
    "loaders.cache.listing": ("list_stores", "prune_stores"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'endoshot' has no attribute {name!r}")
    return getattr(import_module(f"endoshot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
