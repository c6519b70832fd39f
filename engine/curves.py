"""A replicate's curves for TensorBoard, which is an optional dependency."""

import time
from importlib.util import find_spec
from pathlib import Path

from endoshot.engine.method import LOSSES
from endoshot.engine.runs import Epoch
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import whole_file


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")


def write_curves(folder: Path, history: list[Epoch]) -> None:
    """One small event file per epoch, so that an epoch that is trained again replaces its point."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    for epoch in history:
        path = folder / f"events.out.tfevents.{epoch.epoch:05d}"
        if epoch is history[-1] or not path.exists():
            values = {f"loss/{name}": getattr(epoch, name) for name in LOSSES}
            values["validation/macro_f1"] = epoch.val_macro_f1
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=v) for tag, v in values.items()])
            event = Event(wall_time=time.time(), step=epoch.epoch, summary=summary)
            with whole_file(path) as partial, partial.open("wb") as file:
                RecordWriter(file).write(event.SerializeToString())
