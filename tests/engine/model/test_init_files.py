import argparse
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchvision.models import DenseNet

from endoshot import InputError
from endoshot.engine.backbones import find_backbone
from endoshot.engine.backbones.pretrained import Finetuned
from endoshot.engine.model.init_files import read_backbone
from endoshot.loaders.pretrained.model import describe

NETWORK = DenseNet(block_config=(2, 2, 2, 2))
STATE = NETWORK.state_dict()
DOUBLED = {name: 2 * tensor for name, tensor in STATE.items()}


def under(prefix, state=STATE, old=""):
    return {prefix + name.removeprefix(old): tensor for name, tensor in state.items()}


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "content",
    [
        {
            "state_dict": {
                re.sub(r"(layer\d+\.\w+)(\d)", r"\1.\2", k): v
                for k, v in under("module.densenet121.").items()
            }
        },
        {
            "model_state_dict": under("vision_backbone."),
            "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        },
        {"net": {"model": under("_orig_mod.encoder.0.", old="features.")}, "epoch": 3},
        NETWORK.features.state_dict(),
        [STATE, {"epoch": 1}],
        {"nets": [STATE], "losses": [0.5, 0.25]},
        {
            "model": STATE,
            "args": argparse.Namespace(out=Path("a")),
            "auc": np.float64(0.8),
            "aucs": np.ones(3),
        },
        {"state_dict": STATE, "ema": DOUBLED},
        under("a.") | under("b."),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_the_backbone_is_found_however_it_was_wrapped(tmp_path, content, zipped, reads_old_format):
    torch.save(content, path := tmp_path / "a.pth.tar", _use_new_zipfile_serialization=zipped)
    if not zipped and not reads_old_format:
        with pytest.raises(InputError, match=r"it has the format of PyTorch before 1\.6.*save it anew"):
            read_backbone(path, find_backbone("densenet21"))
        torch.save(torch.load(path, "cpu", weights_only=False), path)
    expected = {name: t for name, t in STATE.items() if name.startswith("features") and "batches" not in name}
    torch.testing.assert_close(read_backbone(path, find_backbone("densenet21")), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (NETWORK, r"pickled torchvision.*DenseNet.*state_dict\(\)"),
        ({"model": STATE, "hook": Touches()}, "it holds a pickled"),
        (
            {"teacher": DOUBLED, "student": STATE},
            "several networks that fit, under teacher.features., student",
        ),
        (dict(NETWORK.named_parameters()), "statistics were not saved"),
        (STATE | {"features.conv0.weight": torch.ones(64, 1, 7, 7)}, "takes grey images"),
        ({"conv1.weight": torch.ones(1)}, r"none of its 1 tensors \(conv1.weight\)"),
        ({"epoch": 3}, "no tensors"),
    ],
)
def test_the_real_obstacle_is_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "a.pth")
    with pytest.raises(InputError, match=cause):
        read_backbone(Path("a.pth"), find_backbone("densenet21"))
    assert not Path("unpickled").exists()


def test_lightning_s_settings_are_no_obstacle(tmp_path, monkeypatch):
    name = "lightning.fabric.utilities.data"
    settings = type("AttributeDict", (dict,), {"__module__": name})
    for module in (name, "lightning"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(AttributeDict=settings))
    torch.save(
        {"state_dict": under("model."), "hyper_parameters": settings(lr=0.1, seed=1)}, tmp_path / "a.ckpt"
    )
    assert torch.equal(
        read_backbone(tmp_path / "a.ckpt", find_backbone("densenet21"))["features.conv0.weight"],
        STATE["features.conv0.weight"],
    )


def test_a_file_that_is_cut_short_or_no_checkpoint(tmp_path):
    torch.save(STATE, path := tmp_path / "a.pth")
    for content, cause in (
        (path.read_bytes()[:100_000], "cut short"),
        (b"<html>Not found", "another format"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            read_backbone(path, find_backbone("densenet21"))


def test_a_deeper_network_of_the_family_is_refused(models, tmp_path):
    network = Finetuned("resnet18", describe(str(models.resnet18), None))
    state = load_file(models.resnet18 / "model.safetensors")
    torch.save(state | {"fc.1.weight": torch.ones(2)}, tmp_path / "a.pth")
    read = read_backbone(tmp_path / "a.pth", network)
    assert torch.equal(read["features.conv1.weight"], state["conv1.weight"])
    torch.save(state | {"layer1.2.conv1.weight": state["layer1.0.conv1.weight"]}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"has \S*layer1.2.conv1.weight, so it is deeper"):
        read_backbone(tmp_path / "a.pth", network)
    for extra in ("layer1.0.se.fc1.weight", "layer2.1.ls1.gamma", "layer1.0.conv1.lora_A"):
        torch.save(state | {"layer1.0.attn_mask": torch.ones(2), extra: torch.ones(2)}, tmp_path / "a.pth")
        with pytest.raises(InputError, match=rf"has \S*{extra}, which a resnet18 would drop"):
            read_backbone(tmp_path / "a.pth", network)
