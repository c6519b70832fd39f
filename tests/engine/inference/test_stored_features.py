"""Behind a frozen model nothing is done twice. These tests count what is loaded, decoded and computed."""

import errno
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pictures import save_video
from tiny import NAMES, read_csv, shared_tiny, write_csv

import endoshot
from endoshot import Settings
from endoshot.engine.backbones.embedder import CpuEmbedder
from endoshot.loaders import decode
from endoshot.loaders.cache import row_file
from endoshot.loaders.cache.row_file import RowFile
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.source import Source

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = {"batch_size": 8, "epochs": 1, "head": "adapter"}


@pytest.fixture
def counts(monkeypatch):
    """`with_counts(call)` gives its result, and how much it has done of each kind of work."""
    transformers, counted, alive = pytest.importorskip("transformers"), Counter(), weakref.WeakSet()

    def count(owner, name, kind, amount=lambda *arguments: 1):
        def counting(*arguments, **named):
            counted[kind] += amount(*arguments)
            result = call(*arguments, **named)
            if kind == "loads":
                alive.add(result[0])
            return result

        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, counting)

    def with_counts(call, *arguments, **named):
        counted.clear()
        decode._count_frames.cache_clear()  # as in a new process
        result = call(*arguments, **named)
        assert not alive
        return result, dict(counted)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # it is the CPU's work that is counted
    count(transformers.AutoModel, "from_pretrained", "loads")
    count(CpuEmbedder, "__call__", "frames", lambda embedder, frames: len(frames))
    count(decode, "read_pictures", "decoded")
    count(decode, "intact_frames", "probed")
    return with_counts


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        settings = Settings(backbone=models.siglip, **QUICK)
        return endoshot.train(tiny.frames, tiny.classes, folder / "run", settings, tiny.options()).folder


@pytest.fixture
def reworded(tiny, tmp_path):
    rows = read_csv(tiny.classes)
    rows[NAMES.index("Hook")]["phrase"] = "a thin hook"
    write_csv(tmp_path / "reworded.csv", rows)
    return tmp_path / "reworded.csv"


def test_a_study_loads_its_model_once_for_both_towers_and_all_folds_and_then_not_at_all(
    tiny, models, tmp_path, counts
):
    base = QUICK | {"backbone": models.siglip, "augment": "flip", "batch_size": 2}
    variants = {"a": Settings(**base), "b": Settings(**base, phrases={"Hook": "a thin hook"})}
    asked = variants, tiny.options(folds=3, replicates=1)
    _, first = counts(endoshot.study, tiny.frames, tiny.classes, tmp_path / "first", *asked)
    assert first["loads"] == 1 and 81 < first["frames"] <= 2 * 81
    assert counts(endoshot.study, tiny.frames, tiny.classes, tmp_path / "second", *asked)[1] == {}


def test_a_video_is_seen_once_whatever_is_asked_of_it(run, tiny, reworded, tmp_path, counts):
    pytest.importorskip("av")
    one, other = save_video(tmp_path / "a.mp4", 20), save_video(tmp_path / "b.mp4", 7)
    fifth, done = counts(endoshot.predict, run, one, every=5)
    assert done == {"loads": 1, "frames": 4, "decoded": 1, "probed": 1}
    whole, done = counts(endoshot.predict, run, [other, tiny.folder / "images", one], classes=reworded)
    assert done == {"loads": 1, "frames": 7 + 81 + 16, "decoded": 2, "probed": 1}
    again, done = counts(endoshot.predict, run, [one, tiny.folder / "images"], every=2)
    assert done == {}
    np.testing.assert_allclose(again.mean[:10:5], fifth.mean[::2], atol=1e-6)
    changed = np.abs(whole.mean[-20::2] - again.mean[:10]).max(0) > 1e-5
    assert changed.tolist() == [name == "Hook" for name in NAMES]

    write_csv(reworded, [{"name": "Stapler", "phrase": "a stapler"}])
    assert counts(endoshot.predict, run, [one, other], classes=reworded)[1] == {"loads": 1}
    save_video(one, 20, rotation=90)
    turned, done = counts(endoshot.predict, run, one, every=5)
    assert done["frames"] == 4 and np.abs(turned.mean - fifth.mean).max() > 1e-4

    [store] = [store for store in endoshot.list_stores() if store.source == str(other)]
    assert (store.kind, store.state) == ("features", "ready")
    endoshot.prune_stores([store.folder.name])
    assert counts(endoshot.predict, run, other)[1]["frames"] == 7


def test_a_cut_video_is_scored_up_to_the_cut_and_only_on_request(run, tiny, tmp_path):
    pytest.importorskip("av")
    video = save_video(tmp_path / "a.mkv", 60)
    whole = endoshot.predict(run, video).mean
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 7 // 10])
    with pytest.raises(endoshot.InputError, match=r"a.mkv, from frame \d\d: the video is truncated"):
        endoshot.predict(run, video)
    model = endoshot.load(run, options=tiny.options(skip_unreadable=True))
    first = model.predict(video).mean
    assert 20 < len(first) < 50 and len(model.predict(video, context="video").mean) == len(first)
    np.testing.assert_allclose(first, whole[: len(first)], atol=1e-6)
    write_csv(tmp_path / "early.csv", [{"path": "a.mkv", "frame": number} for number in (0, 15)])
    np.testing.assert_allclose(endoshot.predict(run, tmp_path / "early.csv").mean, whole[[0, 15]], atol=1e-6)


def test_a_file_s_notices_go_with_its_last_row(tmp_path):
    sources = [Source(tmp_path / name, frame) for name in ("a.ts", "b.ts") for frame in (0, 1)]
    rows = RowFile(tmp_path / "features.bin", sources, 4, views=2)
    for source in sources:
        source.path.write_text("a video")
        rows.note(f"{source.path}: was cut")
    rows.write((row, b"read") for row in (0, 1, 2, 7))
    rows.clear([0, 1, 2])
    assert rows.notices() == [f"{tmp_path / 'b.ts'}: was cut"]


def test_features_outlast_a_restored_file_but_not_an_edited_one(run, tiny, tmp_path, counts):
    images = shutil.copytree(tiny.folder / "images", tmp_path / "frames")
    first = endoshot.predict(run, images).mean
    shutil.copytree(tiny.folder / "images", images, copy_function=shutil.copy, dirs_exist_ok=True)
    again, done = counts(endoshot.predict, run, images)
    assert done == {} and np.array_equal(again.mean, first)
    shutil.copy(images / "test01.png", images / "test00.png")
    edited, done = counts(endoshot.predict, run, images)
    assert done["frames"] == 1
    np.testing.assert_allclose(edited.mean, first[[1, *range(1, 81)]], atol=1e-6)


def test_a_row_whose_file_changed_while_it_was_made_is_made_again(tmp_path):
    (file := tmp_path / "a.png").write_text("read")
    rows = RowFile(tmp_path / "features.bin", [Source(file)], 4)
    file.write_text("then edited")
    rows.write([(0, b"read")])
    assert RowFile(rows.path, [Source(file)], 4).missing(np.ones(1, bool)).all()


def test_a_video_is_hashed_once_in_whatever_order_its_frames_come(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(row_file, "_file_hash", lambda path: read.append(path.name) or path.name.encode())
    sources = [Source(tmp_path / name, frame) for frame in range(3) for name in "ab"]
    assert len(set(map(row_file.SourceDigests(), sources))) == 6 and read == ["a", "b"]


def test_few_images_of_many_folders_share_a_store(run, tiny, tmp_path):
    before = len(endoshot.list_stores())
    for image in sorted((tiny.folder / "images").glob("test*")):
        (tmp_path / "patients" / image.stem).mkdir(parents=True)
        shutil.copy(image, tmp_path / "patients" / image.stem)
    got = endoshot.predict(run, tmp_path / "patients", replicate=0).mean
    np.testing.assert_allclose(got, endoshot.open_run(run).scores("phrases-zscore", 0), atol=1e-5)
    assert len(endoshot.list_stores()) == before + 1


@pytest.mark.parametrize("trouble", ["cannot be made", "has no room", "fills up"])
def test_predict_goes_on_without_a_cache(run, tiny, reworded, tmp_path, monkeypatch, heard, counts, trouble):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "broken.png").write_text("not a picture")
    inputs = [
        tmp_path / "broken.png",
        tiny.folder / "images",
        shutil.copy(tiny.folder / "images/val00.png", tmp_path),
    ]
    asked = {"classes": reworded, "options": tiny.options(skip_unreadable=True)}
    with monkeypatch.context() as patch:
        if trouble == "cannot be made":  # as the rights of a folder do not hold for root
            patch.setenv("ENDOSHOT_CACHE", str(tmp_path / "broken.png" / "cache"))
        elif trouble == "has no room":
            patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
        else:
            patch.setattr(RowFile, "write", full)
        got, done = counts(endoshot.predict, run, inputs, **asked)
    assert done["loads"] == 1
    assert any("Going on without the cache" in line for line in heard)
    assert any("Skipped 1 file(s)" in line for line in heard)
    want = endoshot.predict(run, inputs, **asked)
    assert got.sources == want.sources and np.array_equal(got.mean, want.mean)


def test_a_damaged_description_is_found_anew(models, cache, counts):
    model = describe(str(models.vit), None)
    [file] = (cache / "facts").iterdir()
    file.write_bytes(file.read_bytes().replace(b"24", b"25", 1))
    assert counts(describe, str(models.vit), None) == (model, {"loads": 1})
    assert counts(describe, str(models.vit), None) == (model, {})


def test_with_all_in_the_cache_neither_library_is_imported(tiny, models, tmp_path):
    script = f"""
import sys, endoshot, endoshot.engine.report.page
endoshot.engine.report.page.write_page = lambda *arguments: None
variants = {{
    "towers": endoshot.Settings(backbone={str(models.siglip)!r}, **{QUICK}),
    "timm": endoshot.Settings(backbone={str(models.resnet18)!r}, epochs=1, phrase_encoder={str(tiny.vectors)!r}),
}}
options = endoshot.Options(replicates=1, decoder="pillow", device="cpu", precision="fp32")
run = endoshot.study({str(tiny.frames)!r}, {str(tiny.classes)!r}, sys.argv[1], variants, options)
for name in variants:
    endoshot.predict(run.folder, {str(tiny.folder / "images")!r}, variant=name)
print(sorted({{"transformers", "timm"}} & set(sys.modules)))
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", str(tmp_path / "first")])
        exec(script, {})
    second = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "second"], capture_output=True, text=True
    )
    assert second.stdout == "[]\n", second.stderr
