"""Whole runs through the CUDA path against the CPU's, on the simulated device and on a card if there is one."""

import gc
import itertools
import json
import signal
from functools import partial

import numpy as np
import pytest
import torch
from simulated_cuda import simulated_cuda
from tiny import numbers_of, read_csv, write_csv

import endoshot
from endoshot import Options, Settings
from endoshot.engine.configure import for_training
from endoshot.engine.report.page import write_page
from endoshot.engine.train import pool
from endoshot.engine.train.progress import Progress
from endoshot.kernels.compare import relative_error
from endoshot.loaders.common.checksum import read_cached

VARIANT = "phrases-zscore"
# A larger rate would let a fresh DenseNet turn another order of summing into another result.
DENSENET = {"lr": 1e-4, "stride": 2, "replicates": 3, "concurrency": 2}
ALLOWED = 1e-4  # the simulated device computes with the CPU's kernels
ALLOWED_ON_A_CARD = {"fp32": 0.02, "bf16": 0.2}


def scores_in(file):
    rows = read_csv(file)
    return torch.tensor([[float(row[name]) for name in row if name not in ("path", "frame")] for row in rows])


def on_both(cuda, train, folder, **changes):
    """The same run on the CPU and through CUDA, whose scores must agree. Returns the second."""
    train(folder / "cpu", **changes)
    with cuda():
        run = train(folder / "cuda", device="cuda", **changes)
    files = [file.relative_to(folder / "cpu") for file in sorted((folder / "cpu").rglob("scores.csv"))]
    allowed = ALLOWED if cuda is simulated_cuda else ALLOWED_ON_A_CARD[changes.get("precision", "fp32")]
    assert len(files) >= 2
    for file in files:
        got, want = (scores_in(folder / device / file) for device in ("cuda", "cpu"))
        assert relative_error(got, want) < allowed, file
    return run


def path_of(run):
    return tuple(run.record.configuration[key] for key in ("device", "backend", "precision"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_densenet_lanes(cuda, tiny, tmp_path, precision):
    run = on_both(cuda, tiny.train, tmp_path, precision=precision, augment="crop", **DENSENET)
    assert path_of(run) == ("cuda", "fused", precision)


@pytest.mark.simulated_cuda
def test_a_first_start_tunes_the_tiles_and_times_the_lanes(
    tiny, tmp_path, few_layers, no_report, monkeypatch, heard
):
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("endoshot.engine.verify.steps.RACE_STEPS", 2)
    monkeypatch.setattr(for_training, "TIMED_SECONDS", 0)
    for count in ("CALLS", "REPLAYS", "COPIES"):
        monkeypatch.setattr(f"endoshot.kernels.dense.gpu.tuning.{count}", 2)
    with simulated_cuda():
        run = tiny.train(tmp_path / "run", device="cuda", precision="auto", epochs=1, stride=2)
    [stored] = (tmp_path / "cache" / "tiles").glob("*.answer")
    assert len(json.loads(read_cached(stored))) == 2 * (3 + 2)  # both passes: 3 widths, and 2 sizes of map
    assert path_of(run) == ("cuda", "fused", "bf16") and run.finished(VARIANT) == [0, 1]
    assert any(line.startswith("fused with 2 lanes: ") for line in heard)


@pytest.mark.parametrize("kind", ["densenet", "heads"])
def test_a_streamed_store(cuda, tiny, heads, tmp_path, monkeypatch, capsys, kind):
    for module in (pool, for_training):
        monkeypatch.setattr(module, "must_stream", lambda size, shape, on, lanes: on.device.type == "cuda")
    run = on_both(cuda, heads if kind == "heads" else tiny.train, tmp_path, **DENSENET)
    assert path_of(run)[1] == "fused" and "streamed from the host" in capsys.readouterr().err


@pytest.mark.parametrize(("head", "loss"), [("mlp", "ranking"), ("adapter", "asl")])
def test_stacked_heads(cuda, heads, tmp_path, capsys, head, loss):
    run = on_both(cuda, heads, tmp_path, head=head, loss=loss, epochs=4, replicates=5, concurrency=3)
    assert "with the replicates as a batch axis" in capsys.readouterr().err
    best = [
        [o.best_epoch for o in one.outcomes(VARIANT).values()]
        for one in (run, endoshot.open_run(tmp_path / "cpu"))
    ]
    assert best[0] == best[1]


def test_a_caller_that_has_turned_autograd_off(cuda, heads, tmp_path):
    """On a GPU the steps run on the caller's own thread."""
    with torch.no_grad():
        assert path_of(on_both(cuda, heads, tmp_path, epochs=1))[1] == "fused"


@pytest.mark.parametrize("kind", ["densenet", "heads"])
def test_folds(cuda, tiny, heads, tmp_path, kind):
    tiny.edit(lambda rows: [row.update(video=f"v{i % 6}", split="") for i, row in enumerate(rows)])
    train = heads if kind == "heads" else partial(tiny.train, lr=1e-4, epochs=1, replicates=1)
    run = on_both(cuda, train, tmp_path, folds=3, batch_size=4, concurrency=2)
    assert path_of(run)[1] == "fused" and len(list(run.folder.glob("fold-*"))) == 3


def test_frozen_features(cuda, tiny, models, tmp_path):
    frozen = {"backbone": models.resnet18, "image_size": 64, "augment": "flip"}
    assert path_of(on_both(cuda, tiny.train, tmp_path, **frozen))[:2] == ("cuda", "fused")


@pytest.mark.parametrize("kind", [pytest.param("resnet18", marks=pytest.mark.slow), "tiny_vit"])
def test_finetuning(cuda, tiny, models, tmp_path, kind):
    """TinyViT has batch norms, and keeps its attention biases between evaluations, which must not outlast a step."""
    changes = DENSENET | {
        "backbone": getattr(models, kind),
        "finetune": True,
        "image_size": 64,
        "replicates": 2,
    }

    def train(out, device="cpu", **changes):
        return tiny.train(out, device=device, backend="auto" if device == "cuda" else "reference", **changes)

    assert path_of(on_both(cuda, train, tmp_path, **changes))[1] == "compiled"


def plain_loss(scores, truth):
    return (scores - truth).square().mean()


def masked_loss(scores, truth):
    return scores[truth == 0].square().mean() + (1 - scores[truth == 1]).square().mean()


@pytest.mark.parametrize(("kind", "loss"), [("heads", plain_loss), ("densenet", masked_loss)])
def test_a_users_loss_keeps_the_kernels_and_loses_the_graph_only_if_it_waits(
    cuda, tiny, heads, tmp_path, kind, loss
):
    run = on_both(cuda, heads if kind == "heads" else tiny.train, tmp_path, loss=loss, **DENSENET)
    assert path_of(run)[1] == "fused"
    assert any("without a CUDA graph" in notice for notice in run.record.notices) == (loss is masked_loss)


@pytest.mark.parametrize("kind", ["densenet", "heads"])
def test_a_signal_and_resuming(cuda, tiny, heads, tmp_path, monkeypatch, request, kind):
    """A DenseNet's lane saves within its epoch; a stack, whose epoch is one turn, at the end."""
    train = partial(heads, epochs=4) if kind == "heads" else tiny.train
    whole = on_both(cuda, train, tmp_path, **DENSENET)
    step, turns = Progress.step, itertools.count(1)

    def stop(progress, job, steps):
        step(progress, job, steps)
        if next(turns) == (5 if kind == "heads" else 1):
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda number, frame: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    with cuda():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Progress, "step", stop)
            train(tmp_path / "run", device="cuda", **DENSENET)
        kept = [one.kept for one in endoshot.status(tmp_path / "run")]
        train(tmp_path / "run", device="cuda", **DENSENET)
    epochs, steps = max(kept)
    assert kept[2] == (0, 0) and (epochs > 0 == steps if kind == "heads" else (epochs, steps) == (0, 1))
    assert numbers_of(tmp_path / "run") == numbers_of(whole.folder)


@pytest.mark.parametrize("kind", ["densenet", "frozen"])
def test_predict(cuda, tiny, models, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("endoshot.engine.inference.scoring.scorer.CHUNK_BYTES", 1)  # one batch at a time
    frozen = {"backbone": models.resnet18, "image_size": 64} if kind == "frozen" else {}
    run = tiny.train(tmp_path / "run", epochs=1, replicates=3, **frozen)
    frames = [tiny.folder / row["path"] for row in read_csv(tiny.frames) if row["split"] == "test"]
    with cuda():
        prediction = endoshot.predict(run.folder, frames, options=Options(device="cuda", decoder="pillow"))
    stored = np.stack([run.scores(VARIANT, replicate) for replicate in range(3)])
    assert relative_error(torch.from_numpy(prediction.mean), torch.from_numpy(stored.mean(0))) < 1e-3


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("kind", ["densenet", "frozen"])
def test_a_loaded_model_outlives_others_that_got_its_streams(short_checks, tiny, models, tmp_path, kind):
    frozen = {"backbone": models.resnet18, "image_size": 64} if kind == "frozen" else {}
    run, options = tiny.train(tmp_path / "run", epochs=1, replicates=1, **frozen), Options(device="cuda")
    frame = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    with simulated_cuda() as card:
        del card._pool[1:]  # torch's streams repeat after 32
        model = endoshot.load(run.folder, options=options)
        before = model.predict(frame).mean
        endoshot.predict(run.folder, frame, options=options)
        gc.collect()
        np.testing.assert_array_equal(model.predict(frame).mean, before)


def test_predict_with_examples(cuda, tiny, tmp_path):
    run, rows = tiny.train(tmp_path / "run", epochs=1, replicates=1), read_csv(tiny.frames)
    write_csv(examples := tiny.folder / "examples.csv", rows[-8:])

    def scores(device):
        options = Options(device=device, decoder="pillow", precision="fp32")
        frames = [tiny.folder / row["path"] for row in rows[:4]]
        return torch.from_numpy(endoshot.predict(run.folder, frames, examples=examples, options=options).mean)

    want = scores("cpu")
    with cuda():
        assert relative_error(scores("cuda"), want) < 1e-3


@pytest.mark.slow
def test_the_papers_study_on_real_frames(cuda, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("endoshot.engine.report.page.write_page", write_page)
    variants = endoshot.paper_variants(Settings(backbone="densenet21", image_size=64, epochs=2))

    def study(out, device="cpu"):
        options = Options(
            device=device, replicates=2, concurrency=2, threads=1, decoder="pillow", precision="fp32"
        )
        tables = (real_data / "m2cai16" / name for name in ("frames.csv", "classes.csv"))
        return endoshot.study(*tables, out, variants, options)

    run = on_both(cuda, study, tmp_path)
    assert (
        path_of(run) == ("cuda", "fused", "fp32")
        and [len(run.finished(name)) for name in variants] == [2] * 6
    )
    assert all(name in (run.folder / "report.html").read_text() for name in variants)


def test_the_closed_form_gives_the_cpus_scores(cuda, heads, tmp_path):
    run = on_both(cuda, heads, tmp_path, head="ridge", shots=2, context="video")
    assert path_of(run)[0] == "cuda"
