"""Whole runs behind a pretrained backbone or a file of features."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fabricated_runs import gathered
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import GROUPS, NAMES, contents, numbers_of, read_csv, read_matrix, write_csv
from tiny_models import embed

import endoshot
from endoshot import InputError, Options, Settings
from endoshot.engine.cli import main
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.model.design import design_of
from endoshot.engine.report.comparisons import find_gains
from endoshot.engine.report.method_notes import summary
from endoshot.engine.verify.steps import check_step, stock_step
from endoshot.loaders.media.pillow_decoder import decode_image
from endoshot.loaders.pretrained import locate
from endoshot.loaders.pretrained.model import describe

VARIANT, CPU = "phrases-zscore", torch.device("cpu")
QUICK = {"batch_size": 8, "epochs": 3, "lr": 1e-3}


def train(tiny, out, backbone, options=None, **changes):
    settings = Settings(backbone=backbone, **QUICK | changes)
    return endoshot.train(tiny.frames, tiny.classes, out, settings, tiny.options(**options or {}))


def frames_of(tiny, split):
    return [tiny.folder / row["path"] for row in read_csv(tiny.frames) if split in (row["split"], "all")]


def features_of(model, paths):
    return embed(model, np.stack([decode_image(path, model.size) for path in paths]))


@pytest.fixture
def features(tiny):
    """Each row is the sum of its classes' vectors, with a little noise."""
    shown = np.array([[name in row["labels"].split("|") for name in NAMES] for row in read_csv(tiny.frames)])
    vectors = np.load(tiny.vectors)
    noise = np.random.default_rng(1).normal(0, 0.2, (len(shown), 24))
    np.save(tiny.folder / "features.npy", (shown @ (vectors - vectors.mean(0)) + noise).astype(np.float32))
    return tiny.folder / "features.npy"


@pytest.mark.slow
def test_a_study_of_all_heads_shares_one_store_and_is_reported(tiny, models, tmp_path, capsys):
    shutil.copytree(models.siglip, tmp_path / "model")
    (tmp_path / "v.toml").write_text(
        'backbone = "model"\nbatch_size = 8\nepochs = 2\n[variants.plain]\nhead = "None"\nnormalize = "raw"\n'
        '[variants.adapter]\nhead = "adapter"\nloss = "bce"\naugment = "flip"\n'
        'phrases = { Hook = ["a hook", "a thin hook"] }\n'
        '[variants.paper]\nphrase_encoder = "data/vectors.npy"\n'
        '[variants.dense]\nbackbone = "densenet21"\nimage_size = 32\nphrase_encoder = "data/vectors.npy"\n'
    )
    words = ["study", tiny.frames, "--classes", tiny.classes, "--out", tmp_path / "run", "--replicates", 2]
    words += [
        "--config",
        tmp_path / "v.toml",
        "--decoder",
        "pillow",
        "--device",
        "cpu",
        "--precision",
        "fp32",
    ]
    assert main(list(map(str, words))) == 0
    said, run = capsys.readouterr().err, endoshot.open_run(tmp_path / "run")
    assert said.count("Computing ") == 1
    assert "48 x 48, mean 0.5 0.4 0.3" in said
    assert "with whole steps in C++" in " ".join(run.record.notices)
    assert json.loads((run.folder / "run.json").read_text())["format"] == 3
    record = run.record.variants["plain"]
    assert (record.settings.image_size, record.pretrained) == (48, describe(str(tmp_path / "model"), None))

    frames, vectors = (
        torch.from_numpy(features_of(record.pretrained, frames_of(tiny, "test"))),
        run.vectors("plain"),
    )
    np.testing.assert_allclose(run.scores("plain", 1), F.normalize(frames).numpy() @ vectors.T, atol=1e-5)
    assert (run.vectors("adapter") != vectors).any(1).tolist() == [name == "Hook" for name in NAMES]
    page = (run.folder / "report.html").read_text()
    assert record.pretrained.revision[:12] in page
    assert "An untrained model scores a frame by its cosine" in page
    assert {one.state for one in endoshot.status(run.folder)} == {"done"}

    before = contents(run.folder, "*.safetensors")
    assert main(list(map(str, words))) == 0
    assert "Computing " not in capsys.readouterr().err
    assert contents(run.folder, "*.safetensors") == before


@pytest.mark.usefixtures("no_report")
class TestWithoutReport:
    def test_two_towers_get_the_row_that_head_none_would_give(self, tiny, models, tmp_path, capsys):
        tiny.edit(lambda rows: [row.update(video=f"v{i % 5}") for i, row in enumerate(rows)])
        options = {"options": {"folds": 2, "replicates": 1}, "epochs": 1, "batch_size": 4}
        run, asked = (
            train(tiny, tmp_path / head, models.siglip, head=head, **options) for head in ("adapter", "none")
        )
        for part in ("", "fold-1"):
            report, [want] = gathered(run.folder / part), gathered(asked.folder / part).scored
            trained, untrained = report.scored
            assert untrained.title == want.title
            np.testing.assert_allclose(untrained.mean_scores, want.mean_scores, atol=1e-5)
            assert [(one.first, one.second) for one in find_gains(report)] == [(untrained, trained)]
        assert {row["variant"] for row in read_csv(run.folder / "results.csv")} == {VARIANT}
        before = gathered(run.folder).scored[1].mean_scores
        write_csv(run.folder / "test-frames.csv", read_csv(run.folder / "test-frames.csv")[::-1])
        np.testing.assert_array_equal(gathered(run.folder).scored[1].mean_scores, before[::-1])
        for damaged in (run.baseline_path(VARIANT).read_bytes()[:-4] + bytes(4), b""):
            run.baseline_path(VARIANT).write_bytes(damaged)
            with pytest.raises(endoshot.InputError, match="is damaged"):
                gathered(run.folder)
        run.baseline_path(VARIANT).unlink()
        assert len(gathered(run.folder).scored) == 1 and "has no untrained row" in capsys.readouterr().err

    @pytest.mark.parametrize("order", [1, -1])
    def test_folds_get_the_untrained_row_of_their_sweep_s_winner(self, tiny, models, tmp_path, order):
        tiny.edit(lambda rows: [row.update(video=f"v{i % 5}") for i, row in enumerate(rows)])
        base = Settings(backbone=models.siglip, head="ridge", batch_size=4, sweep="swept")
        others = dict(zip(NAMES, NAMES[::-1], strict=True))
        members = [("a", base), ("b", replace(base, phrases=others))][::order]
        options = tiny.options(folds=2, replicates=1)
        run = endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", dict(members), options)
        assert [one.name for one in gathered(run.folder).scored] == ["swept", "swept/untrained"]

    def test_a_sweep_is_not_called_untrained_after_its_first_fold(self, tiny, models, tmp_path, monkeypatch):
        tiny.edit(lambda rows: [row.update(video=f"v{i % 5}") for i, row in enumerate(rows)])
        winners = {"fold-0": "none", "fold-1": "ridge"}
        monkeypatch.setattr(
            "endoshot.engine.run.pooling.choose_variant", lambda run, name: winners[run.folder.name]
        )
        variants = {
            head: Settings(backbone=models.siglip, head=head, batch_size=4, sweep="swept")
            for head in winners.values()
        }
        options = tiny.options(folds=2, replicates=1)
        run = endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", variants, options)
        report = gathered(run.folder)
        assert [(one.first.name, one.second.name) for one in find_gains(report)] == [
            ("swept/untrained", "swept")
        ]
        assert "was trained on" in summary(report)

    def test_a_gain_is_over_the_untrained_model_on_the_same_text(self, tiny, models, tmp_path):
        base = Settings(backbone=models.siglip, head="ridge", batch_size=4)
        other = replace(base, phrases={"Hook": "a bag"})
        variants = {
            "other": other,
            "base": base,
            "named": replace(base, embedding="labels", label_encoder=models.siglip),
            "names": replace(base, head="none", embedding="labels"),
            "raw": replace(base, head="none", normalize="raw"),
            "plain": replace(other, head="none"),
        }
        run = endoshot.study(
            tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options(replicates=1)
        )
        report = gathered(run.folder)
        assert {one.second.name: one.first.name for one in find_gains(report)} == {
            "other": "plain",
            "base": "base/untrained",
            "named": "names",
        }
        assert len({one.title for one in report.scored}) == 7

    def test_a_text_that_the_backbone_cannot_read_costs_only_its_own_row(self, tiny, models, tmp_path):
        base = Settings(backbone=models.siglip, head="ridge", batch_size=4)
        unread = replace(base, head="mlp", epochs=1, phrase_encoder=tiny.vectors)
        write_csv(tiny.classes, [row | {"phrase": "a hook " * 99} for row in read_csv(tiny.classes)])
        variants = {"long": unread, "named": replace(base, embedding="labels")}
        run = endoshot.study(
            tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options(replicates=1)
        )
        assert [one.name for one in gathered(run.folder).scored] == ["long", "named", "named/untrained"]

    def test_the_untrained_row_follows_folds_that_were_trained_anew(self, tiny, models, tmp_path):
        def untrained(out, **changes):
            options = {"folds": 2, "replicates": 1} | changes
            run = train(tiny, tmp_path / out, models.siglip, options, head="ridge", batch_size=4)
            return gathered(run.folder).scored[-1].mean_scores

        tiny.edit(lambda rows: [row.update(video=f"v{i % 5}") for i, row in enumerate(rows)])
        untrained("run")
        for fold in (tmp_path / "run").glob("fold-*"):
            shutil.rmtree(fold)
        np.testing.assert_array_equal(untrained("run", crop="top=30%"), untrained("fresh", crop="top=30%"))

    def test_an_untrained_adapter_is_the_centred_cosine(self, tiny, features, tmp_path):
        changes = {"head": "adapter", "normalize": "raw", "phrase_encoder": tiny.vectors, "lr": 1e-30}
        run = train(tiny, tmp_path / "run", features, **changes)
        rows, unseen = read_csv(tiny.frames), {n for n, g in zip(NAMES, GROUPS, strict=True) if g != "seen"}
        used = [
            r["split"] == "train" and bool(r["labels"]) and not unseen & set(r["labels"].split("|"))
            for r in rows
        ]
        x, vectors = F.normalize(torch.from_numpy(np.load(features))), torch.from_numpy(np.load(tiny.vectors))
        want = F.normalize(x[-21:] - x[used].mean(0)) @ F.normalize(vectors - vectors.mean(0)).T
        np.testing.assert_allclose(run.scores("phrases-raw", 0), want, atol=1e-5)

    def test_a_file_of_features_needs_no_images_and_transfers_to_unseen_classes(
        self, tiny, features, tmp_path
    ):
        shutil.rmtree(tiny.folder / "images")
        changes = {"head": "adapter", "phrase_encoder": tiny.vectors, "stride": 2}
        run = train(tiny, tmp_path / "run", features, **changes)
        assert run.outcomes(VARIANT)[0].metrics["s2"]["auroc"] > 0.9
        np.testing.assert_allclose(
            endoshot.predict(run.folder, features, replicate=1).mean[-21:], run.scores(VARIANT, 1), atol=1e-5
        )
        with pytest.raises(InputError, match=r"give a \.npy file of their features"):
            endoshot.predict(run.folder, tiny.folder / "frame.png")

        np.save(tmp_path / "wide.npy", np.asfortranarray(np.load(features).astype(np.float64)))
        train(tiny, tmp_path / "wide", tmp_path / "wide.npy", **changes)
        np.testing.assert_allclose(
            endoshot.open_run(tmp_path / "wide").scores(VARIANT, 0), run.scores(VARIANT, 0), atol=1e-4
        )
        np.save(features, np.load(features)[::-1].copy())
        with pytest.raises(InputError, match="--backbone was"):
            train(tiny, tmp_path / "run", features, **changes)

    def test_a_replicate_depends_on_its_seed_alone_and_survives_a_kill(self, tiny, features, tmp_path):
        more = "--backbone", features, "--epochs", 4, "--checkpoint-every", 0
        assert main(tiny.words(tmp_path / "whole", *more, "--replicates", 3, "--concurrency", 3)) == 0
        words = tiny.words(tmp_path / "run", *more, "--concurrency", 1)
        killer = [sys.executable, Path(__file__).parents[2] / "killed.py", "renamed", "10", *words]
        assert subprocess.run(killer, capture_output=True).returncode == -signal.SIGKILL
        assert list((tmp_path / "run").rglob("checkpoint.safetensors"))
        assert main([*words, "--replicates", "3"]) == 0
        assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "whole")

    @pytest.mark.slow
    def test_two_ranks_fill_one_store_and_give_the_same_numbers(self, tiny, models, tmp_path):
        more = "--backbone", models.vit, "--augment", "flip", "--replicates", 3
        ranks = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
        started = [tiny.start(tmp_path / "ranks", *more, env=env) for env in ranks]
        said = [process.communicate()[1] for process in started]
        assert [process.returncode for process in started] == [0, 0], said
        assert main(tiny.words(tmp_path / "alone", *more)) == 0
        assert numbers_of(tmp_path / "ranks") == numbers_of(tmp_path / "alone")

    def test_predict_takes_a_new_class_by_its_sentence_and_a_model_that_has_moved(
        self, tiny, models, tmp_path
    ):
        folder = shutil.copytree(models.siglip, tmp_path / "model")
        run = train(tiny, tmp_path / "run", folder, head="adapter")
        added = [{"name": "Copy", "phrase": "A Hook."}, {"name": "Stapler", "phrase": "a thin stapler"}]
        write_csv(
            tmp_path / "more.csv", [{k: row[k] for k in added[0]} for row in read_csv(tiny.classes)] + added
        )
        moved, frames = folder.rename(tmp_path / "moved"), frames_of(tiny, "test")
        with pytest.raises(InputError, match="no such model folder"):
            endoshot.predict(run.folder, frames)
        mean = endoshot.predict(
            run.folder, frames, classes=tmp_path / "more.csv", replicate=0, backbone=moved
        ).mean
        np.testing.assert_allclose(mean[:, :7], run.scores(VARIANT, 0), atol=1e-5)
        np.testing.assert_allclose(mean[:, 7], mean[:, NAMES.index("Hook")], atol=1e-5)
        assert np.abs(mean[:, 8:] - mean[:, :8]).max(0).min() > 1e-3

        assert train(tiny, tmp_path / "run", moved, {"replicates": 3}, head="adapter").finished(VARIANT) == [
            0,
            1,
            2,
        ]
        tensors = load_file(moved / "model.safetensors")
        save_file({name: 2 * t for name, t in tensors.items()}, moved / "model.safetensors", {"format": "pt"})
        stored = endoshot.predict(run.folder, frames, replicate=0).mean  # from the model as it was
        np.testing.assert_allclose(stored, run.scores(VARIANT, 0), atol=1e-5)
        with pytest.raises(InputError, match="no longer those that the run was trained with"):
            endoshot.predict(run.folder, frames_of(tiny, "val"))
        with pytest.raises(InputError, match="--backbone was"):
            train(tiny, tmp_path / "run", moved, head="adapter")

    @pytest.mark.parametrize("head", ["mlp", "adapter", "none"])
    def test_an_export_names_its_backbone_and_the_docs_recipe_gives_its_scores(
        self, tiny, models, tmp_path, head
    ):
        run = train(tiny, tmp_path / "run", models.siglip, head=head, phrase_encoder=models.siglip)
        endoshot.export(run.folder, tmp_path / "model.safetensors", replicate=1)
        model, tensors = run.record.variants[VARIANT].pretrained, load_file(tmp_path / "model.safetensors")
        with safe_open(tmp_path / "model.safetensors", "pt") as file:
            notes = file.metadata()
        assert (notes["backbone"], notes["revision"]) == (str(models.siglip), model.revision)
        assert not any(name.startswith("features.") for name in tensors)
        page, recipe = (Path(__file__).parents[3] / "docs" / "models.md").read_text(), {}
        exec(page.split("```python\n")[1].split("```")[0], recipe)
        seven = torch.from_numpy(features_of(model, frames_of(tiny, "test")[:7]))
        scores = recipe["scores"](tensors, seven, notes.get("head", "mlp"))
        np.testing.assert_allclose(scores, run.scores(VARIANT, 1)[:7], atol=1e-5)

    def test_a_python_run_records_a_command_that_repeats_it(self, tiny, models, tmp_path):
        run = train(
            tiny, tmp_path / "run", models.resnet18, image_size=224, epochs=1, phrase_encoder=tiny.vectors
        )
        assert (
            endoshot.read_variants(run.folder / "repeat.toml")[VARIANT]
            == run.record.variants[VARIANT].settings
        )
        assert main(run.record.command.split()[1:]) == 0

    @pytest.mark.parametrize("kind", ["resnet18", "timm_vit", "patch_dropping_vit"])
    def test_finetuning_starts_from_the_weights_and_moves_them(self, tiny, models, tmp_path, kind):
        folder, changes = (
            getattr(models, kind),
            {"finetune": True, "phrase_encoder": tiny.vectors, "augment": "crop"},
        )
        run = train(tiny, tmp_path / "run", folder, {"backend": "reference"}, **changes)
        train(tiny, tmp_path / "again", folder, {"backend": "reference", "concurrency": 1}, **changes)
        assert numbers_of(tmp_path / "again") == numbers_of(run.folder)
        prediction = endoshot.predict(run.folder, frames_of(tiny, "test"), replicate=0)
        np.testing.assert_allclose(prediction.mean, read_matrix(run.replicate(VARIANT, 0).scores), atol=1e-5)

        endoshot.export(run.folder, tmp_path / "model.safetensors")
        tuned, start = load_file(tmp_path / "model.safetensors"), load_file(folder / "model.safetensors")
        kept = {name for name in start if not name.startswith(("fc.", "head."))}
        assert {name.removeprefix("features.") for name in tuned if name.startswith("features.")} == kept
        changed = [
            float((tuned[f"features.{n}"] - start[n]).abs().max()) for n in kept if n.endswith("weight")
        ]
        assert 0 < min(changed) <= max(changed) < 0.02
        with pytest.raises(InputError, match="runs on compiled, reference"):
            train(tiny, tmp_path / "fused", folder, {"backend": "fused"}, **changes)


@pytest.mark.parametrize(
    "device",
    [pytest.param(CPU, marks=pytest.mark.slow), pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["resnet18", pytest.param("timm_vit", marks=pytest.mark.slow)])
def test_a_compiled_step_of_finetuning_agrees_with_the_reference(models, kind, device):
    model = describe(str(getattr(models, kind)), None)
    settings = Settings(backbone=model.name, finetune=True, image_size=64, epochs=1)
    variant, data = random_task(settings, device, 32, 16, 8, design=design_of(settings, model))
    compute = Compute(device, "compiled", "fp32", 1)
    stock = stock_step(variant, compute, data)
    checks = list(check_step(Lane(variant.shape, compute, data), variant, *stock))
    assert max(check.error for check in checks) < 1e-2, checks


def test_a_stem_with_a_strided_pointwise_convolution_trains_as_timm_s(tmp_path):
    timm = pytest.importorskip("timm")
    stage = {"layers": 1, "embed_dims": 48, "mlp_ratios": 1, "token_mixers": "repmixer", "pos_embs": None}
    small = {key: [value] for key, value in (stage | {"downsamples": False, "se_downsamples": False}).items()}
    stock = timm.create_model("fastvit_t8", num_classes=0, **small)
    timm.models.save_for_hf(stock, tmp_path, model_args=small, safe_serialization=True)
    model = describe(str(tmp_path), 64)
    backbone = design_of(Settings(backbone=model.name, finetune=True), model).backbone
    ours, images = (
        backbone.module().eval(),
        torch.randn(8, 64, 64, 3, generator=torch.Generator().manual_seed(0)),
    )
    backbone.features(ours, images).square().sum().backward()
    stock.eval()(images.permute(0, 3, 1, 2).contiguous()).square().sum().backward()
    found, right = (network.stem[0].conv_scale.conv.weight.grad for network in (ours, stock))
    assert (found - right).norm() < 1e-4 * right.norm()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{siglip} --image-size 48 --augment crop", "a frozen backbone sees each frame once"),
        ("{siglip} --image-size 36", "cannot take --image-size 36"),
        ("{vit} --finetune", "takes a timm model"),
        ("{vit} --init x.pth", "--init is for a backbone that trains"),
        ("{resnet18} --head adapter", "gives 16 numbers a frame and the encoder 24"),
        ("{resnet18} --finetune --head none", "needs a frozen, pretrained --backbone"),
        ("{resnet18} --finetune --batch-size 1", "needs --image-size 64"),
        ("densenet21 --head adapter", "needs a frozen, pretrained --backbone"),
        ("densenet21 --loss focal", "one of ranking, bce, asl, or MODULE:NAME"),
        ("{folder}/features.npy --augment flip", "holds only features"),
        ("{folder}/short.npy", "has 80 rows, but"),
        ("{folder}/nan.npy", "row 4 of"),
        ("{folder}/flat.npy", "needs one row of features for each frame"),
        ("{folder}/objects.npy", "not a readable .npy array"),
        ("{folder}/absent.npy", "not a readable .npy array"),
    ],
)
def test_bad_requests_exit_2_before_anything_is_written(
    tiny, models, features, tmp_path, capsys, words, cause
):
    values = np.load(features)
    others = {"short": values[1:], "flat": values[:, 0], "objects": values.astype(object)}
    for name, array in (others | {"nan": np.where(np.arange(81)[:, None] == 3, np.nan, values)}).items():
        np.save(tiny.folder / f"{name}.npy", array)
    named = {kind: getattr(models, kind) for kind in ("siglip", "vit", "resnet18") if f"{{{kind}}}" in words}
    assert (
        main(tiny.words(tmp_path / "run", "--backbone", *words.format(folder=tiny.folder, **named).split()))
        == 2
    )
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_adapter_without_a_text_tower_asks_for_an_encoder(tiny, features, tmp_path):
    with pytest.raises(InputError, match="Use --head mlp, or give --phrase-encoder"):
        endoshot.train(
            tiny.frames, tiny.classes, tmp_path, Settings(backbone=features, head="adapter"), Options()
        )


@pytest.mark.slow
def test_siglip_with_an_adapter_recognises_unseen_instruments(real_data, tmp_path, no_report):
    settings = Settings(backbone="google/siglip-base-patch16-224", head="adapter")
    run = endoshot.train(
        real_data / "m2cai16/frames.csv", real_data / "m2cai16/classes.csv", tmp_path, settings
    )
    assert np.mean([one.metrics["harmonic"]["auroc"] for one in run.outcomes(VARIANT).values()]) > 0.7


def test_int8_is_recorded_and_predict_takes_it_where_it_can(tiny, models, tmp_path, heard, no_report):
    run = tiny.train(
        tmp_path / "run", backbone=str(models.siglip), image_size=48, precision="int8", replicates=1
    )
    assert run.record.configuration["precision"] == "int8"
    [scores] = run.folder.glob("*/00/scores.csv")
    images = [tiny.folder / row["path"] for row in read_csv(scores)]
    np.testing.assert_allclose(
        endoshot.predict(run.folder, images, options=Options(device="cpu")).mean,
        read_matrix(scores),
        atol=1e-5,
    )
    plain = endoshot.predict(run.folder, images, options=Options(backend="reference", device="cpu"))
    assert "precision fp32" in "".join(heard)
    assert 0 < np.abs(plain.mean - read_matrix(scores)).max() < 0.02


def test_int8_is_refused_where_it_would_not_be_used(tiny, models, tmp_path):
    for changes, cause in (
        ({}, "is for a frozen backbone"),
        ({"backbone": str(tiny.random_features(8))}, "holds finished features"),
        ({"backbone": str(models.timm_vit), "finetune": True, "image_size": 64}, "is for a frozen backbone"),
        ({"backbone": str(models.vit), "backend": "reference"}, "another --backend than reference"),
        ({"backbone": str(models.resnet18)}, "is for standard vision transformers"),
    ):
        with pytest.raises(InputError, match=cause):
            tiny.train(tmp_path / "run", precision="int8", **changes)
        assert not (tmp_path / "run").exists()


def test_a_head_that_compares_directly_refuses_another_model_s_texts(tiny, tmp_path, models):
    with pytest.raises(InputError, match="from its own text tower, not from"):
        train(tiny, tmp_path / "run", models.siglip, head="ridge", phrase_encoder="someone/bert")


def test_a_wrapped_sentence_is_read_as_one_line_unless_the_run_began_otherwise(
    tiny, tmp_path, models, monkeypatch, no_report
):
    asked = {"head": "none", "phrases": {"Hook": "a thin\n    hook"}}
    assert "a thin hook" in train(tiny, tmp_path / "new", models.siglip, **asked).classes(VARIANT).phrases
    with monkeypatch.context() as patch:
        patch.setattr("endoshot.engine.plan.designs._on_one_line", str)
        train(tiny, tmp_path / "old", models.siglip, **asked)
    for name, phrase in (("new", "a thin hook"), ("old", "a thin\n    hook")):
        assert phrase in train(tiny, tmp_path / name, models.siglip, **asked).classes(VARIANT).phrases


def test_features_take_no_crop_when_they_are_scored(tiny, tmp_path, features, no_report):
    run = tiny.train(tmp_path / "run", backbone=str(features), replicates=1)
    with pytest.raises(InputError, match="--crop needs frames"):
        endoshot.predict(run.folder, features, options=tiny.options(crop="bottom=40%"))


def test_a_repeat_skips_only_the_bad_row_of_a_frame_that_is_listed_twice(tiny, tmp_path, no_report):
    tiny.edit(lambda rows: rows.append(rows[10]))
    values = np.load(file := tiny.random_features(24))
    values[10] = np.nan
    np.save(file, values)
    first, again = (
        tiny.train(tmp_path / "run", backbone=str(file), skip_unreadable=True, replicates=n) for n in (1, 2)
    )
    assert again.record.fingerprints == first.record.fingerprints and len(again.finished(VARIANT)) == 2


def test_a_stored_run_keeps_the_digest_and_the_checkpoint_that_it_began_with(
    tiny, models, tmp_path, monkeypatch
):
    folder = shutil.copytree(models.resnet18, tmp_path / "model")
    shutil.copy((folder / "model.safetensors").rename(folder / "a1.safetensors"), folder / "a9.safetensors")
    with monkeypatch.context() as released:
        released.setattr(locate, "LOADED", re.compile(".*"))  # no file's name counted
        first = train(tiny, tmp_path / "run", folder, {"replicates": 1}, image_size=64)
    run = train(tiny, tmp_path / "run", folder.rename(tmp_path / "moved"), image_size=64)
    assert run.finished(VARIANT) == [0, 1]
    assert (
        run.record.variants[VARIANT].pretrained.revision == first.record.variants[VARIANT].pretrained.revision
    )


def test_a_variant_is_added_to_a_stored_run_whose_model_has_a_trainer_s_files(
    tiny, models, tmp_path, monkeypatch
):
    folder = shutil.copytree(models.vit, tmp_path / "model")
    (folder / "training_args.bin").write_text("settings")
    with monkeypatch.context() as released:
        released.setattr(locate, "LOADED", re.compile(".*"))
        train(tiny, tmp_path / "run", folder)
    run = train(tiny, tmp_path / "run", folder, normalize="raw")
    assert len(run.record.variants) == 2
    assert len({one.pretrained.revision for one in run.record.variants.values()}) == 1


def test_a_stored_run_of_joined_models_is_not_refused_as_a_new_one_is(tiny, models, tmp_path, monkeypatch):
    folder = shutil.copytree(models.vit, tmp_path / "model")
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    with monkeypatch.context() as earlier:
        earlier.setattr("endoshot.loaders.pretrained.model.refuse_steps", lambda folder: None)
        train(tiny, tmp_path / "run", f"{folder}+{models.siglip}", {"replicates": 1})
    run = train(tiny, tmp_path / "run", f"{folder}+{models.siglip}")
    predicted = endoshot.predict(run.folder, frames_of(tiny, "test"), replicate=1)
    np.testing.assert_allclose(predicted.mean, run.scores(VARIANT, 1), atol=1e-5)
    with pytest.raises(InputError, match="adds 1_Pooling"):
        train(tiny, tmp_path / "new", f"{folder}+{models.siglip}")
