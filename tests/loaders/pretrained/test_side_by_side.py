"""`--backbone A+B`."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from tiny import read_csv, write_csv
from tiny_models import embed, random_frames

import endoshot
from endoshot import InputError, Settings
from endoshot.engine.backbones.embedder import CpuEmbedder, Engine
from endoshot.engine.model.moments import unit
from endoshot.loaders.pretrained.model import describe, load_network
from endoshot.loaders.vectors import class_vectors


def change_colours(folder, mean):
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": mean, "image_std": [0.2] * 3}))


@pytest.fixture
def folders(models, tmp_path):
    first, second = (shutil.copytree(models.siglip, tmp_path / name) for name in ("first", "second"))
    change_colours(second, [0.1, 0.9, 0.5])
    return first, second


@pytest.mark.parametrize("backend", ["reference", "fused"])
def test_each_model_gives_what_it_would_alone(folders, backend):
    both, alone = describe("+".join(map(str, folders)), None), [describe(str(one), None) for one in folders]
    frames, texts = random_frames(48)[0], ["a hook", "a thin bag"]
    np.testing.assert_allclose(
        CpuEmbedder(both, Engine(torch.device("cpu"), "fp32", backend), frames)(frames),
        np.hstack([unit(embed(one, frames)) for one in alone]),
        atol=1e-5,
    )
    np.testing.assert_allclose(
        class_vectors(texts, texts, "phrases", both),
        np.hstack([unit(class_vectors(texts, texts, "phrases", one)) for one in alone]),
        atol=1e-6,
    )


def test_a_run_takes_them_from_beside_its_variants_and_predicts_a_new_class(tiny, folders, tmp_path):
    (tmp_path / "v.toml").write_text('backbone = "first+second"\nhead = "ridge"\n[variants.both]')
    variants = endoshot.read_variants(tmp_path / "v.toml", Settings())
    run = endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options(replicates=1))
    page = (run.folder / "report.html").read_text()
    assert "first + second, ridge" in page and str(tmp_path) not in page

    rows = [{"name": row["name"], "phrase": row["phrase"]} for row in read_csv(tiny.classes)]
    write_csv(tmp_path / "more.csv", [*rows, {"name": "Stapler", "phrase": "a thin stapler"}])
    images = [tiny.folder / row["path"] for row in read_csv(tiny.frames) if row["split"] == "test"]
    mean = endoshot.predict(run.folder, images, classes=tmp_path / "more.csv").mean
    np.testing.assert_allclose(mean[:, :7], run.scores("both", 0), atol=1e-3)
    assert mean[:, 7].std() > 0

    endoshot.export(run.folder, tmp_path / "model.onnx", classes=tmp_path / "more.csv")
    frames = np.stack([Image.open(path).resize((48, 48), Image.BILINEAR) for path in images])
    [scores] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["scores"], {"frames": frames})
    np.testing.assert_allclose(scores, mean, atol=1e-3)


def test_a_changed_model_is_refused(folders):
    both = describe(" + ".join(map(str, folders)), None)
    change_colours(folders[1], [0.5] * 3)
    with pytest.raises(InputError, match="no longer those"):
        load_network(both)


def test_a_model_without_text_leaves_the_pair_without(models):
    assert not describe(f"{models.siglip}+{models.vit}", None).has_text


@pytest.mark.parametrize("other", ["", "mine:Model"])
def test_only_hub_names_and_folders_are_joined(models, other):
    with pytest.raises(InputError, match="a plus joins hub names and model folders"):
        describe(f"{models.siglip}+{other}", None)
