import json
import math

import pytest
import torch

from endoshot import InputError
from endoshot.engine.backbones import DENSENETS, find_backbone
from endoshot.engine.backbones.densenet import DenseNet
from endoshot.engine.model.heads import MLP
from endoshot.engine.run.checkpoints import RELEASED_LAYOUTS, layout_digest, read_checkpoint, write_checkpoint
from endoshot.engine.run.replicate import Epoch, ReplicateFolder
from endoshot.engine.run.tensor_files import write_tensors

STATE, HISTORY = {"parameters": torch.arange(4.0)}, [Epoch(1, 0.5, 0.25, 0.125, 0.75, 2.0)]
SMALL = find_backbone("densenet21")


class Reordered(DenseNet):
    def shapes(self):
        parameters, statistics = super().shapes()
        return dict(reversed(parameters.items())), statistics


def test_the_released_checkpoints_have_todays_layouts():
    """If this fails, released checkpoints need a migration: do not change the digests."""
    assert tuple(layout_digest(find_backbone(name), MLP, 1) for name in DENSENETS) == RELEASED_LAYOUTS


@pytest.mark.parametrize("released", [False, True])
def test_a_checkpoint_opens_only_in_its_own_layout(tmp_path, released):
    path = tmp_path / "checkpoint.safetensors"
    if released:
        write_tensors(path, STATE, {"format": "1", "job": "v/00", "history": json.dumps(HISTORY)})
    else:
        write_checkpoint(path, "v/00", layout_digest(SMALL, MLP, 1), STATE, HISTORY)
    state, history = read_checkpoint(path, "v/00", layout_digest(SMALL, MLP, 1), STATE)
    assert (state["parameters"].tolist(), history) == ([0, 1, 2, 3], HISTORY)
    with pytest.raises(InputError, match="another order"):
        read_checkpoint(path, "v/00", layout_digest(Reordered(SMALL.name, SMALL.layers), MLP, 1), STATE)


def test_a_history_is_read_by_the_names_of_its_columns(tmp_path):
    (tmp_path / "history.csv").write_text("epoch,alignment,ranking,val_macro_f1,seconds\n1,0.25,0,,2\n")
    [epoch] = ReplicateFolder(tmp_path).history()
    assert (epoch.epoch, epoch.ranking, epoch.alignment, epoch.seconds) == (1, 0, 0.25, 2)
    assert math.isnan(epoch.consistency) and math.isnan(epoch.val_macro_f1)
