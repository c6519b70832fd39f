"""A replicate's curves for TensorBoard, which is an optional dependency."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from endoshot.engine.run.replicate import Epoch
from endoshot.engine.settings import LOSSES
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")


def write_curves(folder: Path, history: list[Epoch]) -> None:
    """One small event file per epoch, so that an epoch that is trained again replaces its point."""
    from torch.utils.tensorboard import SummaryWriter

    for epoch in history:
        path = folder / f"events.out.tfevents.{epoch.epoch:05d}"
        if epoch is history[-1] or not path.exists():
            with TemporaryDirectory() as scratch, whole_file(path) as partial:
                with SummaryWriter(scratch) as writer:
                    for name in LOSSES:
                        writer.add_scalar(f"loss/{name}", getattr(epoch, name), epoch.epoch)
                    writer.add_scalar("validation/macro_f1", epoch.val_macro_f1, epoch.epoch)
                [written] = Path(scratch).iterdir()
                shutil.copyfile(written, partial)
