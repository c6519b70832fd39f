import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file
from tiny import Tiny, contents, numbers_of
from torchvision.models import DenseNet

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.plan.resume import continued_options
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.loaders.common.locks import share_lock

pytestmark = pytest.mark.usefixtures("no_report")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("weights.safetensors")}


def interrupted(tiny, out, monkeypatch, *words):
    """A run that stops with replicate 0's checkpoint at epoch 2 of 3."""
    note = ReplicateWriter.note

    def stop(writer, job, history):
        if len(history) == 3:
            raise KeyboardInterrupt
        note(writer, job, history)

    words = tiny.words(out, "--epochs", 3, "--concurrency", 1, "--checkpoint-every", 0, *words)
    with monkeypatch.context() as patch:
        patch.setattr(ReplicateWriter, "note", stop)
        assert main(words) == 130
    return words


def test_more_replicates_or_variants_train_only_what_is_new(tiny, tmp_path):
    out = tmp_path / "run"
    tiny.train(out, replicates=1)
    before = stamps(out)
    tiny.train(out, replicates=2, threads="auto")
    variants = {"phrases-zscore": tiny.settings(), "wide": tiny.settings(margin=0.5)}
    for folder in (out, tmp_path / "at once"):
        endoshot.study(tiny.frames, tiny.classes, folder, variants, tiny.options())
    assert before.items() < stamps(out).items()
    assert numbers_of(out) == numbers_of(tmp_path / "at once")
    assert list(tiny.train(out, normalize="raw").record.variants) == ["phrases-zscore", "wide", "phrases-raw"]


def test_a_resumed_gpu_run_keeps_its_choice_but_may_add_lanes_for_more_work(tiny, tmp_path):
    run = tiny.train(tmp_path / "run", replicates=1, epochs=1)
    run.record.path |= {"device": "cuda", "backend": "compiled", "precision": "bf16"}
    same, more = (
        continued_options(run, endoshot.Options(replicates=n), run.record.variants) for n in (1, 25)
    )
    assert (same.backend, same.precision, same.concurrency) == ("compiled", "bf16", 1)
    assert (more.backend, more.concurrency) == ("compiled", "auto")


def relabel(tiny):
    tiny.edit(
        lambda rows: rows[10].update(
            labels="Grasper|Hook|Clipper" if "|" not in rows[10]["labels"] else "Hook"
        )
    )


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "words", "difference"),
    [
        (id, ["--margin", 0.4], "--margin was 0.3, now 0.4"),
        (id, ["--normalize", "raw", "--seed", 1], "--seed was 0, now 1"),
        (id, ["--threads", 2], "--threads was 1, now 2"),
        (id, ["--backend", "reference"], "--backend was fused, now reference"),
        (relabel, [], "train labels was"),
        (lambda t: Image.new("RGB", (9, 9)).save(t.folder / "images/val05.png"), [], "val images was"),
        (lambda t: t.edit(list.pop), [], "test images was 21 frames"),
        (
            lambda t: replace_text(t.classes, "Bipolar,s1", "Bipolar,s2"),
            [],
            "group of Bipolar was 's1', now 's2'",
        ),
        (lambda t: replace_text(t.classes, "A Hook", "One hook"), [], "sentence of Hook"),
        (lambda t: np.save(t.vectors, -np.load(t.vectors)), [], "class vectors"),
    ],
)
def test_a_different_run_is_refused_with_the_difference(tiny, tmp_path, capsys, change, words, difference):
    out = tmp_path / "run"
    assert main(tiny.words(out, "--replicates", 1, "--epochs", 1)) == 0
    before = contents(out)
    change(tiny)
    assert main(tiny.words(out, "--epochs", 1, *words)) == 2
    assert difference in capsys.readouterr().err
    assert contents(out) == before


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_moved_run_on_moved_data_resumes_to_the_same_bits(tiny, tmp_path, monkeypatch, capsys, backend):
    tiny.train(tmp_path / "calm", epochs=3, backend=backend)
    interrupted(tiny, tmp_path / "run", monkeypatch, "--backend", backend)
    assert main(["status", str(tmp_path / "run")]) == 0
    assert "phrases-zscore/00 was stopped, with 2 of 3 epochs" in capsys.readouterr().out
    moved, out = Tiny(tiny.folder.rename(tmp_path / "data 2")), (tmp_path / "run").rename(tmp_path / "run 2")
    assert moved.train(out, epochs=3).record.path["backend"] == backend
    assert "Resuming phrases-zscore/00 after epoch 2" in capsys.readouterr().err
    assert numbers_of(out) == numbers_of(tmp_path / "calm")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:1000], lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_checkpoint_is_named_and_its_replicate_redone(tiny, tmp_path, monkeypatch, capsys, damage):
    tiny.train(tmp_path / "calm", epochs=3, replicates=1)
    words = interrupted(tiny, tmp_path / "run", monkeypatch, "--replicates", 1)
    checkpoint = tmp_path / "run/phrases-zscore/00/checkpoint.safetensors"
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    assert main(words) == 0
    assert f"{checkpoint} is damaged" in capsys.readouterr().err
    assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "calm")


def test_a_replicate_that_lost_a_file_is_trained_again(tiny, tmp_path):
    run = tiny.train(tmp_path / "run")
    before = numbers_of(run.folder)
    run.replicate("phrases-zscore", 0).scores.unlink()
    shutil.rmtree(run.replicate("phrases-zscore", 1).folder)
    tiny.train(run.folder)
    assert numbers_of(run.folder) == before


def test_a_later_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(endoshot.InputError, match="has format 99"):
        endoshot.open_run(tmp_path)


def test_a_variant_is_added_only_with_the_same_weights_and_vectors_wherever_they_lie(tiny, tmp_path):
    save_file(DenseNet(block_config=(2,) * 4).state_dict(), init := tiny.folder / "i.safetensors")
    np.save(other := tiny.folder / "other.npy", np.load(tiny.vectors)[::-1])
    same = {"replicates": 1, "epochs": 1, "init": init}
    tiny.train(tmp_path / "run", **same)
    for changes, cause in (({"init": None}, "--init was"), ({"phrase_encoder": other}, "the encoder was")):
        with pytest.raises(endoshot.InputError, match=cause):
            tiny.train(tmp_path / "run", normalize="raw", **same | changes)
    moved = {"init": init.rename(tmp_path / init.name), "phrase_encoder": tiny.vectors.rename(other)}
    assert tiny.train(tmp_path / "run", normalize="raw", **same | moved).finished("phrases-raw") == [0]


def test_a_crop_is_refused_if_it_would_miss_a_variant(tiny, tmp_path):
    variants = {"frames": tiny.settings(), "features": tiny.settings(backbone=tiny.random_features(10))}
    with pytest.raises(endoshot.InputError, match="--crop needs frames"):
        endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options(crop="top=25%"))


def swap_vectors(tiny):
    np.save(tiny.vectors, np.load(tiny.vectors)[::-1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_vectors, "now gives other class vectors than it gave phrases-zscore"),
        (lambda t: (swap_vectors(t), replace_text(t.classes, "A ", "The ")), "class vectors|sentence"),
        (lambda t: replace_text(t.classes, "A Hook", "One hook"), "sentence of Hook"),
        (lambda t: replace_text(t.classes, "Bipolar,s1", "Bipolar,s2"), "group of Bipolar"),
        (
            lambda t: save_file(DenseNet(block_config=(2,) * 4).state_dict(), t.folder / "i.safetensors"),
            "--init",
        ),
    ],
)
def test_a_variant_is_not_added_after_a_file_has_changed_in_place(tiny, tmp_path, change, cause):
    save_file(DenseNet(block_config=(2,) * 4).state_dict(), tiny.folder / "i.safetensors")
    same = {"replicates": 1, "epochs": 1, "init": tiny.folder / "i.safetensors"}
    tiny.train(tmp_path / "run", **same)
    before = contents(tmp_path / "run")
    change(tiny)
    with pytest.raises(endoshot.InputError, match=cause):
        tiny.train(tmp_path / "run", normalize="raw", **same)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1")])
def test_lost_class_vectors_are_restored_only_by_the_same(tiny, tmp_path, lose):
    run = tiny.train(tmp_path / "run", replicates=1, epochs=1)
    lose(run.vectors_path("phrases-zscore"))
    run.replicate("phrases-zscore", 0).weights.unlink()
    swap_vectors(tiny)
    with pytest.raises(endoshot.InputError, match="now gives others"):
        tiny.train(run.folder, epochs=1)
    swap_vectors(tiny)
    assert np.array_equal(tiny.train(run.folder, epochs=1).vectors("phrases-zscore"), np.load(tiny.vectors))


def test_sentences_that_cannot_reach_a_file_of_vectors(tiny, tmp_path, capsys):
    (tmp_path / "v.toml").write_text('[variants.a]\nphrases = { Hook = "An L-shaped tip." }')
    assert main(tiny.words(tmp_path / "run", "--config", tmp_path / "v.toml", command="study")) == 2
    assert "`phrases` would change nothing" in capsys.readouterr().err
    variants = {"a": tiny.settings(), "b": tiny.settings(phrases={"Hook": "An L-shaped tip."})}
    with pytest.raises(endoshot.InputError, match="'b': `phrases` would change nothing"):
        endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options())


def test_a_variant_is_not_added_to_lost_vectors_that_may_have_been_others(tiny, tmp_path):
    run = tiny.train(tmp_path / "run", replicates=1, epochs=1)
    run.vectors_path("phrases-zscore").unlink()
    swap_vectors(tiny)
    with pytest.raises(endoshot.InputError, match="is lost or damaged"):
        tiny.train(run.folder, replicates=1, epochs=1, normalize="raw")


def test_only_a_folder_with_nothing_to_keep_takes_another_command_and_only_a_sound_one(tiny, tmp_path):
    out = tiny.train(tmp_path / "run", replicates=1, epochs=1).folder
    moved = (out / "phrases-zscore/00").rename(tmp_path / "elsewhere")

    def assert_kept(cause="--epochs was 1", **changes):
        before = contents(out)
        with pytest.raises(endoshot.InputError, match=cause):
            tiny.train(out, **changes)
        assert contents(out) == before

    assert_kept()  # for its results
    (out / "results.csv").unlink()
    (out / "report").mkdir()
    for path in (out / "phrases-zscore/00", out / "report/notes"):
        path.symlink_to(moved)
        assert_kept()
        path.unlink()
    with share_lock(out / ".alive"):
        assert_kept()
    assert_kept("do not fill one batch", batch_size=4000)
    assert tiny.train(out).finished("phrases-zscore") == [0, 1]
