import threading
import tracemalloc
from itertools import product

import numpy as np
import pytest
import torch
from pictures import needs_dali
from PIL import Image
from tiny_models import embed

from endoshot.engine.backbones import extractor
from endoshot.engine.backbones.embedder import CpuEmbedder, Engine
from endoshot.engine.backbones.extractor import FRAMES_A_CORE, Extractor
from endoshot.engine.backbones.feature_store import open_features
from endoshot.engine.device.machine import computing
from endoshot.loaders.media import pillow_decoder
from endoshot.loaders.media.pillow_decoder import decode_image
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.source import Source

CPU, CPU_BATCH = torch.device("cpu"), 2 * FRAMES_A_CORE


@pytest.fixture
def store(tiny, models, monkeypatch):
    """Opens the store of the tiny frames. `store.embedded` counts the frames that the model then saw."""

    class Counting(CpuEmbedder):
        def __call__(self, frames):
            if opened.embedded >= opened.most:
                raise KeyboardInterrupt
            opened.embedded += len(frames)
            return super().__call__(frames)

    def opened(flipped=(), most=1000, decoder="pillow", precision="fp32", model=None, backend="auto"):
        wanted = np.repeat([[True], [False]], len(opened.paths), 1)
        wanted[1, list(flipped)] = True
        opened.embedded, opened.most = 0, most
        own = Extractor(model or opened.model, Engine(CPU, precision, backend), decoder)
        with computing(2):
            return open_features(list(map(Source, opened.paths)), wanted, own)

    def wanted(row, flip=1):
        return embed(opened.model, decode_image(opened.paths[row], 32)[None, :, ::flip])[0]

    monkeypatch.setattr(extractor, "CpuEmbedder", Counting)
    opened.paths, opened.model = sorted((tiny.folder / "images").iterdir()), describe(str(models.vit), None)
    opened.wanted = wanted
    return opened


def test_each_frame_is_seen_once_and_once_more_if_it_is_flipped(store):
    plain = store().features
    assert (plain.shape, store.embedded) == ((81, 24), 81)
    assert isinstance(plain, np.memmap)
    both = store(flipped=[4, 80]).features
    assert (len(both), store.embedded) == (162, 2)
    np.testing.assert_allclose(both[[80, 161]], [store.wanted(80), store.wanted(80, -1)], atol=1e-5)
    store(flipped=[80])
    assert store.embedded == 0


def test_a_build_that_was_stopped_goes_on_to_the_same_bits(store, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        store(most=CPU_BATCH)
    resumed = store().features
    assert store.embedded == 81 - CPU_BATCH
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / "other"))
    assert np.array_equal(resumed, store().features)


def test_a_changed_file_or_a_damaged_row_is_computed_again_and_an_open_store_stays_as_it_was(store):
    old = store()
    before = np.array(old.features)
    Image.new("RGB", (9, 9), "red").save(store.paths[5])
    new = store()
    assert store.embedded == 1
    np.testing.assert_allclose(new.features[5], store.wanted(5), atol=1e-5)
    assert np.array_equal(old.features, before)
    assert (old.digests != new.digests).any(1).nonzero()[0].tolist() == [5]

    with open(new.features.filename, "r+b") as file:
        file.write(b"damage")
        file.truncate(79 * 24 * 4)
    np.testing.assert_allclose(store().features[[0, 79, 80]], before[[0, 79, 80]], atol=1e-6)
    assert store.embedded == 3


def test_the_row_of_a_frame_that_has_become_unreadable_is_cleared_once(store, heard):
    store()
    store.paths[5].write_text("not a picture")
    assert not store().features[5].any() and list(store().unreadable) == [5]
    assert sum("are damaged" in line for line in heard) == 1


def test_another_model_engine_or_precision_gets_another_store(store, models):
    store()
    for changes in (
        {"precision": "bf16"},
        {"precision": "int8"},
        {"backend": "reference"},
        {"model": describe(str(models.siglip), None)},
    ):
        store(**changes)
        assert store.embedded == 81


@pytest.mark.parametrize(
    ("precision", "backend", "is_tuned"),
    [("fp32", "auto", True), ("bf16", "auto", True), ("fp32", "reference", False)],
)
def test_it_says_which_engine_runs(store, heard, precision, backend, is_tuned):
    store(precision=precision, backend=backend)
    assert ("in C++" if is_tuned else "through transformers") in heard[-1]


@pytest.mark.parametrize(
    ("kind", "precision"), [*product(["siglip", "resnet18"], ["fp32", "bf16"]), ("siglip", "int8")]
)
def test_a_frames_features_do_not_depend_on_its_batch(store, models, kind, precision):
    asked = {"model": describe(str(getattr(models, kind)), None), "precision": precision}
    among_all, paths = store(**asked).features, store.paths
    for rows in ([77], list(range(80, 30, -3))):
        store.paths = [paths[row] for row in rows]
        assert np.array_equal(store(**asked).features, among_all[rows])


def test_frames_are_decoded_while_the_model_runs(store, monkeypatch):
    last_is_decoded, waits, call = threading.Event(), [], CpuEmbedder.__call__

    def decode(path, *more):
        if path == store.paths[-1]:
            last_is_decoded.set()
        return decode_image(path, *more)

    def held_up(embedder, frames):
        waits.append(last_is_decoded.wait(20))
        return call(embedder, frames)

    monkeypatch.setattr(pillow_decoder, "decode_image", decode)
    monkeypatch.setattr(CpuEmbedder, "__call__", held_up)
    store()
    assert waits == [True] * 3


def test_frames_do_not_pile_up_in_memory(store, models):
    model, paths, peaks = describe(str(models.resnet18), None), store.paths, []
    for times in (3, 12):
        store.paths = paths * times
        tracemalloc.start()
        store(model=model)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.1 * 9 * len(paths) * 64 * 64 * 3


def test_an_unreadable_frame_is_named_each_time_without_loading_the_model(store, monkeypatch):
    store.paths[7].write_text("not a picture")
    assert list(store().unreadable) == [7]
    monkeypatch.delattr(extractor, "CpuEmbedder")
    assert "not an image" in store().unreadable[7]


@needs_dali
def test_dali_feeds_it_too(store):
    np.testing.assert_allclose(store(decoder="dali").features, store().features, atol=0.05)
