import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import GROUPS, NAMES, contents, numbers_of, read_csv, read_matrix, write_csv
from torchvision.models import DenseNet

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.metrics import EVERY_GROUP, EVERY_METRIC, reference
from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.folder import REPEATS

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT = "phrases-zscore"


def scores_of(out, replicate=1):
    return (out / VARIANT / f"{replicate:02d}" / "scores.csv").read_bytes()


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_run_learns_and_its_results_are_scikit_learns_on_its_scores(tiny, tmp_path, capsys, backend):
    out = tmp_path / "run"
    assert main(tiny.words(out, "--epochs", 8, "--backend", backend, "--lr", 3e-3)) == 0
    printed = capsys.readouterr()
    assert f"back end {backend}, precision fp32, decoder pillow" in printed.err
    assert "training frames that show an unseen class" in printed.err
    assert "2 of 2 replicates" in printed.out

    test = [row for row in read_csv(tiny.frames) if row["split"] == "test"]
    truth = torch.tensor([[name in row["labels"].split("|") for name in NAMES] for row in test])
    results = {
        (r["replicate"], r["group"], r["metric"]): float(r["value"]) for r in read_csv(out / "results.csv")
    }
    assert len(results) == 2 * 30
    run = endoshot.open_run(out)
    for replicate in range(2):
        files = run.replicate(VARIANT, replicate)
        assert [row["path"] for row in read_csv(files.scores)] == [row["path"] for row in test]
        want = reference.evaluate_all(
            torch.tensor(read_matrix(files.scores))[None], truth, GROUPS, np.arange(21) % 2
        )[0]
        got = [[results[str(replicate), group, metric] for metric in EVERY_METRIC] for group in EVERY_GROUP]
        np.testing.assert_allclose(got, want, atol=1e-9)
        history = files.history()
        assert history[-1].ranking < history[0].ranking / 2
        assert files.outcome().best_epoch == 1 + np.argmax([round(e.val_macro_f1, 12) for e in history])
        assert not files.checkpoint.exists()
    record = json.loads((out / "run.json").read_text())
    assert (record["format"], record["path"]["backend"]) == (3, backend)
    assert record["versions"]["torch"] in torch.__version__


def test_the_kept_weights_give_the_best_epochs_validation_figure(tiny, tmp_path):
    run = tiny.train(tmp_path / "run", epochs=5, replicates=1)
    rows = [
        r
        for r in read_csv(tiny.frames)
        if r["split"] == "val" and not {"Scissors", "Irrigator"} & set(r["labels"].split("|"))
    ]
    scores = endoshot.predict(run.folder, [tiny.folder / row["path"] for row in rows]).mean
    truth = torch.tensor([[name in row["labels"].split("|") for name in NAMES] for row in rows])
    f1 = reference.macro_f1(torch.tensor(scores), truth, torch.tensor([g != "s2" for g in GROUPS]))
    assert float(f1) == pytest.approx(
        max(epoch.val_macro_f1 for epoch in run.replicate(VARIANT, 0).history())
    )


@pytest.mark.parametrize(("backend", "threads"), [("fused", 1), ("fused", 2), ("reference", 1)])
def test_scores_do_not_depend_on_company_or_on_test_labels(tiny, tmp_path, backend, threads):
    common = {"backend": backend, "threads": threads, "augment": "crop"}
    tiny.train(tmp_path / "alone", concurrency=1, **common)
    tiny.train(tmp_path / "crowd", concurrency=3, replicates=3, **common)

    def rotate_test_labels(rows):
        test = [row for row in rows if row["split"] == "test"]
        for row, labels in zip(test, np.roll([row["labels"] for row in test], 1), strict=True):
            row["labels"] = labels

    tiny.edit(rotate_test_labels)
    tiny.train(tmp_path / "shuffled", concurrency=2, **common)
    assert scores_of(tmp_path / "alone") == scores_of(tmp_path / "crowd") == scores_of(tmp_path / "shuffled")
    assert scores_of(tmp_path / "alone", 0) != scores_of(tmp_path / "alone", 1)


def test_s2_frames_and_withheld_text_have_no_influence(tiny, tmp_path):
    others = [name for name, group in zip(NAMES, GROUPS, strict=True) if group != "s2"]

    def trained(name, **changes):
        run = tiny.train(tmp_path / name, replicates=1, **changes)
        return read_matrix(run.replicate(VARIANT, 0).scores, others)

    withheld, used = trained("a", no_s2_text=True), trained("b")
    for row in read_csv(tiny.frames):
        if row["split"] != "test" and {"Scissors", "Irrigator"} & set(row["labels"].split("|")):
            Image.new("RGB", (9, 9), "red").save(tiny.folder / row["path"])
    assert np.array_equal(trained("c"), used)
    np.save(tiny.vectors, np.load(tiny.vectors) * np.where(np.array(GROUPS) == "s2", -3, 1)[:, None])
    assert np.array_equal(trained("d", no_s2_text=True), withheld)
    assert not np.array_equal(trained("e"), used)


def test_a_diverging_replicate_fails_and_the_others_go_on(tiny, tmp_path, monkeypatch, capsys):
    tiny.train(tmp_path / "valid")
    class_vectors = Job.class_vectors

    def poisoned(job):
        vectors, normalization = class_vectors(job)
        return vectors * (np.nan if job.replicate == 0 else 1), normalization

    monkeypatch.setattr(Job, "class_vectors", poisoned)
    assert main(tiny.words(tmp_path / "run", "--concurrency", 1)) == 0
    assert "replicate 0 failed" in capsys.readouterr().out
    assert scores_of(tmp_path / "run") == scores_of(tmp_path / "valid")
    assert {row["value"] for row in read_csv(tmp_path / "run/results.csv") if row["replicate"] == "0"} == {""}
    assert [one.state for one in endoshot.status(tmp_path / "run")] == ["failed", "done"]
    assert main(tiny.words(tmp_path / "all", "--lr", 1e30)) == 1


def test_the_study_runs_six_variants_and_each_equals_its_own_run(tiny, tmp_path, capsys):
    assert main(tiny.words(tmp_path / "study", "--replicates", 1, command="study")) == 0
    progress = capsys.readouterr().err
    assert progress.count("Decoding") == 1
    assert "Estimated disk" in progress
    assert "Estimated time" in progress
    names = [
        "labels-raw",
        "phrases-raw",
        "labels-zscore",
        VARIANT,
        "labels-zscore-split",
        "phrases-zscore-split",
    ]
    assert list(endoshot.open_run(tmp_path / "study").record.variants) == names
    tiny.train(tmp_path / "one", replicates=1, optimizer="split")
    one = contents(tmp_path / "one", "scores.csv")
    assert len(one) == 1
    assert one.items() <= contents(tmp_path / "study", "scores.csv").items()


def test_variants_of_a_config_may_differ_in_anything(tiny, tmp_path):
    stock = DenseNet(block_config=(2, 2, 2, 2)).state_dict()
    save_file(stock, tmp_path / "start.safetensors")
    (tmp_path / "variants.toml").write_text(
        'epochs = 1\n[variants.small]\nImage-Size = 40\nbatch_size = 4\nstride = 2\nnormalize = "ZSCORE-vector"\n'
        '[variants."other classes"]\ngroups = { hook = "S2-UC", "specimen bag" = "s2" }\n'
        '[variants.warm]\ninit = "start.safetensors"\nlr = 1e-12\n'
    )
    out = tmp_path / "run"
    assert main(tiny.words(out, "--config", tmp_path / "variants.toml", command="study")) == 0
    run = endoshot.open_run(out)
    small, other, warm = run.record.variants.values()
    assert small.left_out["frames skipped by the stride"] == 22
    assert other.classes.groups == ("seen", "s1", "s2", "s2", "seen", "s2", "s2")
    assert max(small.frames["train"], other.frames["train"]) < warm.frames["train"]
    assert [run.finished(name) for name in run.record.variants] == [[0, 1]] * 3
    name = "features.denseblock2.denselayer1.conv2.weight"
    torch.testing.assert_close(load_file(run.replicate("warm", 1).weights)[name], stock[name])


def test_the_recorded_command_repeats_a_python_call(tiny, tmp_path):
    changes = {"margin": 0.2, "no_s2_text": True, "embedding": "labels", "crop": "top=5% left=5%"}
    run = tiny.train(tmp_path / "my run", phrases={"Hook": 'A "hook".'}, **changes)
    words = shlex.split(run.record.command)
    words[words.index("--out") + 1] = str(tmp_path / "again")
    assert main(words[1:]) == 0
    assert numbers_of(tmp_path / "again") == numbers_of(run.folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[variants.a]\nmargn = 1", "did you mean 'margin'"),
        ("[variant.a]\nmargin = 1", "did you mean 'variants'"),
        ("[variants.a]\nepochs = 1.5", "must be a whole number"),
        ("[variants.a]\nreplicates = 3", "give it as --replicates"),
        ('[variants."../a"]', "variant name '../a'"),
        ('[variants."=1+1"]', "variant name"),
        ("[variants.a]\n[variants.A]", "letter case"),
        ('[variants.a]\ngroups = { Hok = "s1" }', "did you mean 'Hook'"),
        ('[variants.a]\ngroups = { Hook = "s3" }', "unknown group 's3'"),
        ("margin = ", "variants.toml"),
        ("", "defines no variant"),
    ],
)
def test_a_bad_config_is_refused(tiny, tmp_path, capsys, text, message):
    (tmp_path / "variants.toml").write_text(text)
    assert main(tiny.words(tmp_path / "run", "--config", tmp_path / "variants.toml", command="study")) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (lambda rows: rows[5].update(labels="Hammer"), [], "row 7"),
        (lambda rows: rows[5].update(split="holdout"), [], "holdout"),
        (lambda rows: [row.pop("split") for row in rows], [], "split"),
        (lambda rows: rows[-1].update(path=rows[0]["path"]), [], "train00.png"),
        (lambda rows: [row.update(labels="") for row in rows[:44]], [], "no usable training frames"),
        (len, ["--batch-size", 64], "do not fill one batch"),
        (len, ["--batch-size", 1], "batch norm"),
        (len, ["--epochs", 0], "--epochs must be"),
        (len, ["--lr", "nan"], "--lr must be"),
        (len, ["--image-size", 31], "--image-size must be"),
        (len, ["--concurrency", 0], "--concurrency must be"),
        (len, ["--init", "absent.pth"], "absent.pth"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tiny, tmp_path, capsys, change, words, message):
    tiny.edit(change)
    assert main(tiny.words(tmp_path / "run", *words)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("decoder", ["pillow", "auto"])
def test_unreadable_frames_are_listed_together_or_skipped(tiny, tmp_path, capsys, decoder):
    images, out = tiny.folder / "images", tmp_path / "run"
    (images / "train10.png").unlink()
    (images / "val03.png").write_bytes(b"")
    (images / "test04.png").write_bytes((images / "test04.png").read_bytes()[:900])
    assert main(tiny.words(out, "--decoder", decoder)) == 2
    error = capsys.readouterr().err
    for row, name in ((12, "train10"), (49, "val03"), (66, "test04")):
        assert f"row {row}: images/{name}.png" in error
    assert not out.exists()
    assert main(tiny.words(out, "--decoder", decoder, "--skip-unreadable")) == 0
    run = endoshot.open_run(out)
    assert list(run.record.skipped) == ["images/train10.png", "images/val03.png", "images/test04.png"]
    assert run.scores(VARIANT, 0).shape == (20, 7)
    assert run.record.variants[VARIANT].left_out["unreadable frames"] == 3


@pytest.mark.parametrize("is_released", [False, True])
def test_a_skipped_frame_that_is_back_is_new_data_unless_an_older_decoder_skipped_it(
    tiny, tmp_path, capsys, is_released
):
    image, words = tiny.folder / "images/test04.png", tiny.words(tmp_path / "run", "--skip-unreadable")
    image.rename(aside := tmp_path / "aside.png")
    assert main(words) == 0
    if is_released:
        run = endoshot.open_run(tmp_path / "run")
        del run.record.fingerprints[f"{REPEATS} in {VARIANT}"]
        run.save()
    aside.rename(image)
    capsys.readouterr()
    assert main(words) == (0 if is_released else 2)
    assert (
        "unreadable when the run began" if is_released else "test images was 20"
    ) in capsys.readouterr().err


def test_someone_elses_files_are_not_overwritten(tiny, tmp_path):
    write_csv(tmp_path / "results.csv", [{"mine": 1}])
    assert main(tiny.words(tmp_path)) == 2
    assert main(tiny.words(tmp_path / "results.csv")) == 2
    assert read_csv(tmp_path / "results.csv") == [{"mine": "1"}]


def test_tensorboard_reads_the_curves(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tiny.train(tmp_path / "run", epochs=3, replicates=1, tensorboard=True)
    points = (
        EventAccumulator(str(run.folder / "tensorboard" / VARIANT / "00")).Reload().Scalars("loss/ranking")
    )
    history = run.replicate(VARIANT, 0).history()
    assert [(p.step, p.value) for p in points] == [(e.epoch, pytest.approx(e.ranking)) for e in history]


def test_help_answers_without_torch():
    program = "import sys, endoshot.engine.cli as cli; cli.make_parser(); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
