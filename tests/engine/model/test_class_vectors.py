"""Class vectors and pretrained models that a new run refuses, and that a stored run goes on with."""

import functools
import shutil
from importlib.metadata import version

import numpy as np
import pytest
import torch
from fabricated_runs import gathered
from safetensors.torch import save_file
from tiny import NAMES, read_csv, write_csv
from tiny_models import DEVIATION, MEAN

import endoshot
from endoshot import InputError, Settings
from endoshot.engine.report.caveats import find_warnings
from endoshot.loaders import vectors
from endoshot.loaders.common.checksum import append_checksum
from endoshot.loaders.common.files import cache_dir, whole_file
from endoshot.loaders.pretrained import libraries, model

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT = "phrases-zscore"


@pytest.fixture
def features(tiny):
    return tiny.random_features(24)


def train(tiny, replicates=1, **settings):
    chosen = Settings(**{"batch_size": 8, "epochs": 1} | settings)
    return endoshot.train(
        tiny.frames, tiny.classes, tiny.folder / "run", chosen, tiny.options(replicates=replicates)
    )


@pytest.mark.parametrize(
    ("rows", "changes"),
    [
        (np.eye(7, 24)[[0, 1, 2, 3, 4, 5, 3]], {}),
        (np.eye(7, 24), {"no_s2_text": True}),  # the dimensions of s2 are constant over the other classes
        (np.vstack([np.eye(6, 24), 3 * np.eye(6, 24)[3]]), {"head": "none", "normalize": "raw"}),
    ],
)
def test_classes_that_a_model_cannot_tell_apart_are_refused(tiny, features, rows, changes):
    np.save(tiny.vectors, rows)
    with pytest.raises(InputError, match=r"identical vectors.*: \(Scissors, Irrigator\)\."):
        train(tiny, backbone=features, phrase_encoder=tiny.vectors, **changes)
    assert not (tiny.folder / "run").exists()


def test_a_variant_s_sentences_must_reach_its_vectors(tiny, features):
    own = {"backbone": features, "phrases": {"Hook": "An L-shaped tip."}}
    rows = np.load(tiny.vectors)
    np.savez(tiny.folder / "named.npz", names=NAMES, vectors=rows)
    for file in (tiny.vectors, tiny.folder / "named.npz"):
        with pytest.raises(InputError, match="`phrases` would change nothing"):
            train(tiny, phrase_encoder=file, **own)
    phrases = [own["phrases"].get(name, f"A {name}.") for name in NAMES]
    np.savez(tiny.folder / "made.npz", names=NAMES, vectors=rows, phrases=phrases)
    assert np.array_equal(train(tiny, phrase_encoder=tiny.folder / "made.npz", **own).vectors(VARIANT), rows)


def test_a_run_that_began_with_either_resumes_and_its_report_says_so(tiny, features, monkeypatch):
    np.save(tiny.vectors, np.load(tiny.vectors)[[0, 1, 2, 3, 4, 5, 3]])
    own = {"backbone": features, "phrase_encoder": tiny.vectors, "phrases": {"Hook": "An L-shaped tip."}}
    with monkeypatch.context() as patch:
        patch.setattr("endoshot.engine.plan.vectors._new_vectors", lambda variant, encode: encode())
        train(tiny, **own)
    run = train(tiny, 2, **own)
    assert run.finished(VARIANT) == [0, 1]
    said = "\n".join(item for caveat in find_warnings(gathered(run.folder), []) for item in caveat.items)
    assert "same scores: (Scissors, Irrigator)" in said and "given for Hook change nothing" in said


@pytest.mark.parametrize("option", ["phrase_encoder", "backbone"])
def test_a_stored_run_reads_text_as_it_began_to_and_a_new_one_does_not(
    tiny, features, models, tmp_path, monkeypatch, option
):
    """As an encoder the tower read unpadded text, and as a backbone capitals."""
    if option == "phrase_encoder" and version("sentence-transformers").startswith("5.0."):
        pytest.skip("this version cannot load a model with two towers, so no such run began with it")
    folder = models.cased_siglip(tmp_path / "model")
    own = {"backbone": features, "head": "none", option: folder}
    with monkeypatch.context() as patch:
        as_released = functools.partial(vectors.class_vectors, as_released=True)
        patch.setattr("endoshot.engine.plan.inputs.class_vectors", as_released)
        patch.setattr("endoshot.engine.plan.vectors._new_vectors", lambda variant, encode: encode())
        began = train(tiny, **own).vectors(VARIANT)
    (tiny.folder / "run" / VARIANT / "vectors.npy").unlink()
    run = train(tiny, 2, **own)
    assert run.finished(VARIANT) == [0, 1] and np.array_equal(run.vectors(VARIANT), began)

    write_csv(tmp_path / "more.csv", [*read_csv(tiny.classes), {"name": "Twin", "phrase": "A Hook."}])
    inputs = tiny.folder / "images/test00.png" if option == "backbone" else features
    scores = endoshot.predict(run.folder, inputs, classes=tmp_path / "more.csv").mean
    np.testing.assert_allclose(scores[:, -1], scores[:, NAMES.index("Hook")], atol=1e-6)

    with pytest.raises(InputError, match="now gives other class vectors"):
        train(tiny, normalize="raw", **own)
    shutil.rmtree(run.folder)
    right = libraries.encode_with_tower(folder, [f"a {name.lower()}." for name in NAMES])
    assert np.array_equal(train(tiny, **own).vectors(VARIANT), right) and not np.allclose(right, began)


def test_vectors_that_an_earlier_release_cached_are_not_used(models):
    tower = model.describe(str(models.siglip), None)
    entry = (
        cache_dir("vectors") / vectors._hash([1, "tower", tower.revision]) / f"{vectors._hash('a hook')}.f32"
    )
    with whole_file(entry) as partial, partial.open("w+b") as file:
        file.write(np.ones(24, "<f4").tobytes())
        append_checksum(file)
    found = vectors.class_vectors(["Hook"], ["a hook"], "phrases", tower)
    assert np.array_equal(found, libraries.encode_with_tower(models.siglip, ["a hook"]))


def test_a_run_keeps_the_normalisation_and_the_unadapted_model_that_it_began_with(
    tiny, models, tmp_path, monkeypatch
):
    folder = models.with_processor(tmp_path / "model", "EfficientNetImageProcessor", include_top=True)
    save_file({"lora_A.weight": torch.ones(2, 24)}, folder / "adapter_model.safetensors")
    own = {"backbone": folder, "head": "none", "phrase_encoder": tiny.vectors}
    monkeypatch.setattr(model, "refuse_adapter", lambda folder: None)
    with monkeypatch.context() as patch:
        patch.setattr(libraries, "_normalisation", lambda processor: (MEAN, DEVIATION))
        train(tiny, **own)
    shutil.rmtree(cache_dir("facts"))  # which that release did not have
    with pytest.raises(InputError, match="not how that model's processor normalises"):
        train(tiny, normalize="raw", **own)
    monkeypatch.setattr(model, "refuse_adapter", pytest.fail)
    run = train(tiny, 2, **own)
    assert run.record.variants[VARIANT].pretrained.deviation == DEVIATION
    assert np.array_equal(run.scores(VARIANT, 1), run.scores(VARIANT, 0))
    predicted = endoshot.predict(run.folder, sorted((tiny.folder / "images").glob("test*")))
    np.testing.assert_allclose(predicted.mean, run.scores(VARIANT, 0), atol=1e-5)

    old_scores = run.scores(VARIANT, 0)
    shutil.rmtree(run.folder)
    monkeypatch.setattr(model, "refuse_adapter", lambda folder: None)
    fresh = train(tiny, **own)  # beside the stored features of the same files
    np.testing.assert_allclose(fresh.record.variants[VARIANT].pretrained.deviation, np.square(DEVIATION))
    assert np.abs(fresh.scores(VARIANT, 0) - old_scores).max() > 1e-3
