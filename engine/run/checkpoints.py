"""A replicate's checkpoint: flat buffers, with a record of what lies where in them."""

import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch

from endoshot.engine.backbones.base import Backbone, Tensors
from endoshot.engine.model.heads import Head
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.run.folder import FORMAT
from endoshot.engine.run.replicate import Epoch, epoch_from
from endoshot.engine.run.tensor_files import read_tensors, write_tensors
from endoshot.loaders.common.errors import InputError

# Format 1 recorded neither. Its checkpoints have these columns, and the layout of one of its four backbones.
RELEASED_COLUMNS = '["epoch", "ranking", "alignment", "consistency", "val_macro_f1", "seconds"]'
RELEASED_LAYOUTS = ("8ddaf82080b161a7", "1b0e1101b9281b68", "7c717d36d68a7eb0", "ae3a4832067c55a8")
BEGUN = "begun_epoch"  # only in a checkpoint from within an epoch


class Begun(NamedTuple):
    """How far the epoch after the history has come."""

    steps: int = 0
    seconds: float = 0.0
    loss_sums: tuple[float, ...] = ()

    @staticmethod
    def of(state: Tensors | None) -> "Begun":
        if state is None or BEGUN not in state:
            return Begun()
        steps, seconds, *sums = state[BEGUN].tolist()
        return Begun(int(steps), seconds, tuple(sums))

    def tensors(self) -> Tensors:
        """To join a checkpoint's state."""
        values = [self.steps, self.seconds, *self.loss_sums]
        return {BEGUN: torch.tensor(values, dtype=torch.float64)} if self.steps else {}


@functools.cache
def layout_digest(backbone: Backbone, head: Head, width: int) -> str:
    """Of each tensor's name, place, shape and order in memory. The buffers' sizes show the class vectors' width."""
    places = [
        [name, view.storage_offset(), view.shape, view.stride()]
        for layout in flat_layouts(backbone, width, head)
        for name, view in layout.views(layout.zeros()).items()
    ]
    return hashlib.sha256(json.dumps(places).encode()).hexdigest()[:16]


def write_checkpoint(path: Path, job: str, layout: str, state: Tensors, history: list[Epoch]) -> None:
    notes = {"format": str(FORMAT), "job": job, "layout": layout}
    write_tensors(path, state, notes | {"columns": json.dumps(Epoch._fields), "history": json.dumps(history)})


def read_checkpoint(path: Path, job: str, layout: str, like: Tensors) -> tuple[Tensors, list[Epoch]]:
    """The state and the history. Raises InputError unless they are this job's and fit the buffers `like`."""
    state, notes = read_tensors(path)
    if notes.get("job") != job or _shapes(state) != _shapes(like):
        raise InputError(f"{path} belongs to another replicate")
    if layout not in ([notes["layout"]] if "layout" in notes else RELEASED_LAYOUTS):
        raise InputError(f"{path} holds its weights in another order than this version of endoshot")
    columns = json.loads(notes.get("columns", RELEASED_COLUMNS))
    return state, [epoch_from(dict(zip(columns, row, strict=True))) for row in json.loads(notes["history"])]


def kept_work(path: Path) -> tuple[int, int]:
    """The epochs, and the steps of the next, that a checkpoint holds; none if it is missing or damaged."""
    try:
        state, notes = read_tensors(path)
    except (FileNotFoundError, InputError):
        return 0, 0
    return len(json.loads(notes["history"])), Begun.of(state).steps


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if name != BEGUN}
