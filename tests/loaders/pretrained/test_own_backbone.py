"""A backbone of the user's own."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import read_csv

import endoshot
from endoshot import InputError, Settings
from endoshot.loaders.media.pillow_decoder import decode_image
from endoshot.loaders.pretrained.model import backbone_probe, describe
from endoshot.loaders.vectors import class_vectors

PAGE = (Path(__file__).parents[3] / "docs" / "pretrained.md").read_text()
EXAMPLE = PAGE.split("## Your own backbone")[1].split("```python\n")[1].split("```")[0].replace("224", "32")
THEIRS = """
import numpy, pathlib, random, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = torch.nn.Linear(3 * 32 * 32, 6), torch.nn.EmbeddingBag(128, 6)
        self.unused = torch.nn.Linear(2, 2)
        self.unused.bias.data = torch.tensor([numpy.random.random(), random.random()])
        self.power = int(pathlib.Path("power.txt").read_text())
    def encode_image(self, images):
        return self.image(images.view(len(images), -1)) ** self.power
    def encode_text(self, tokens):
        return self.text(tokens) ** self.power

def load(path):
    model = Model()
    model.load_state_dict(torch.load(path), strict=False)
    return model

def tokenize(texts):
    return torch.tensor([list(text.encode()) for text in texts])
"""


def save_weights(seed):
    random = torch.Generator().manual_seed(seed)
    shapes = {"image.weight": (6, 3072), "image.bias": (6,), "text.weight": (128, 6)}
    torch.save({name: torch.randn(shape, generator=random) for name, shape in shapes.items()}, "weights.pth")


@pytest.fixture
def write_towers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("their_package.py").write_text(THEIRS)
    Path("power.txt").write_text("1")
    save_weights(0)

    def write(text):
        Path("towers.py").write_text(text)
        for module in ("towers", "their_package"):
            sys.modules.pop(module, None)

    write(EXAMPLE)
    yield write
    write("")


@torch.no_grad()
def stock_scores(tiny, paths):
    towers = sys.modules["towers"].Towers()
    pixels = torch.from_numpy(np.stack([decode_image(path, 32) for path in paths])) / 255
    images = ((pixels - torch.tensor(towers.mean)) / torch.tensor(towers.std)).movedim(3, 1).contiguous()
    texts = torch.cat([towers.encode_text([row["phrase"]]) for row in read_csv(tiny.classes)])
    return F.normalize(towers(images)) @ F.normalize(texts).T


@pytest.mark.usefixtures("no_report")
def test_the_docs_example_trains_and_predicts_until_it_changes(tiny, write_towers):
    def train(out, embedding="phrases"):
        settings = Settings(backbone="towers:Towers", head="none", normalize="raw", embedding=embedding)
        return endoshot.train(tiny.frames, tiny.classes, out, settings, tiny.options(replicates=1))

    paths = sorted((tiny.folder / "images").glob("test*"))
    scores = train("run").scores("phrases-raw", 0)
    np.testing.assert_allclose(scores, stock_scores(tiny, paths), atol=1e-5)
    torch.rand(1)
    np.testing.assert_allclose(endoshot.predict("run", paths).mean, scores, atol=1e-5)

    Path("power.txt").write_text("3")  # which no revision covers, and yet no cache may hide
    np.testing.assert_allclose(train("cubed").scores("phrases-raw", 0), stock_scores(tiny, paths), atol=1e-5)
    for use in (lambda: endoshot.predict("run", paths), lambda: train("run", "labels")):
        with pytest.raises(InputError, match="--backbone towers:Towers gives other numbers than in training"):
            use()
    Path("power.txt").write_text("1")

    for source, seed in ((EXAMPLE.replace("(images)", "(-images)"), 0), (EXAMPLE, 1)):
        write_towers(source)
        save_weights(seed)
        with pytest.raises(InputError, match="code or weights are no longer those"):
            endoshot.predict("run", paths)
        with pytest.raises(InputError, match="--backbone was towers:Towers"):
            train("run")
    write_towers("raise RuntimeError")
    assert endoshot.export("run", "model.safetensors") == ("phrases-raw", 0)


@pytest.mark.usefixtures("no_report")
def test_a_run_does_not_resume_once_its_own_encoder_gives_other_vectors(tiny, write_towers):
    asked = {"backbone": tiny.random_features(6), "head": "ridge", "phrase_encoder": "towers:Towers"}
    tiny.train("run", replicates=1, **asked)
    assert tiny.train("run", **asked).finished("phrases-zscore") == [0, 1]
    write_towers(EXAMPLE.replace("self.model.encode_text", "-self.model.encode_text"))
    with pytest.raises(InputError, match="towers:Towers now gives others"):
        tiny.train("run", **asked)


def test_the_text_tower_is_optional_and_serves_as_an_encoder(write_towers):
    named, described = (
        class_vectors(["Hook"], ["a hook"], "phrases", encoder)
        for encoder in ("towers:Towers", describe("towers:Towers", None))
    )
    np.testing.assert_array_equal(named, described)
    write_towers(EXAMPLE.split("    def encode_text")[0])
    assert not describe("towers:Towers", None).has_text
    with pytest.raises(InputError, match="has no encode_text"):
        class_vectors(["Hook"], ["a hook"], "phrases", "towers:Towers")


def test_its_probe_stays_as_stored_runs_have_it(write_towers):
    probe = backbone_probe(describe("towers:Towers", None))
    np.testing.assert_allclose(probe[::4], [-413.0746, 37.0903, 0.5322, 0.3647], atol=1e-2)


def test_its_functions_import_from_the_current_directory_too(write_towers):
    within = "        import their_package\n        self.model ="
    write_towers(
        EXAMPLE.replace("import their_package", "")
        .replace("        self.model =", within)
        .split("    def encode_text")[0]
    )
    path = sys.path.copy()
    assert describe("towers:Towers", None).width == 6
    assert sys.path == path


HOOKED = """self.model.image.register_forward_hook(lambda *seen: setattr(self, "kept", seen[2]))
    def forward(self, images):
        self.model.encode_image(images)
        return self.kept
    def unused("""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import their_package", "import absent", "cannot be imported"),
        ("weights.pth", "absent.pth", r"its code fails \(FileNotFoundError"),
        ("self.model = their", "self.model = [0]; their", "holds its weights"),
        ("image_size,", "side,", "needs the attributes"),
        ("0.485", "123.7", "pixels from 0 to 1"),
        ("encode_image(images)", "encode_image(images)[:, None]", r"\[2, width\], not \[2, 1, 6\]"),
        ("encode_image(images)", "encode_image(nn.functional.dropout(images))", "that frame alone"),
        ("encode_image(images)", "encode_image(images).cumsum(0)", "that frame alone"),
        ("def forward(", f"    {HOOKED}", "that frame alone"),
        ("tokenize(texts))", "tokenize(texts))[:, :4]", r"must return \[1, 6\], not \[1, 4\]"),
    ],
)
def test_code_that_cannot_work_is_refused(write_towers, old, new, cause):
    write_towers(EXAMPLE.replace(old, new))
    with pytest.raises(InputError, match=cause):
        describe("towers:Towers", None)
