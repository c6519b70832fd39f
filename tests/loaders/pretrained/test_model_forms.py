"""Models in the forms that people keep them in, and what is said of those that cannot be loaded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny_models import DEVIATION, LAYERS, MEAN, embed, random_frames

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import keeping_models
from endoshot.loaders.pretrained.model import describe, load_network
from endoshot.loaders.vectors import class_vectors

transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
SIGLIPS = ("timm/ViT-B-16-SigLIP", "google/siglip-base-patch16-224")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"
TEXTS, TOKENS = ["a hook", "a thin bag"], torch.tensor([[2, 6] + [0] * 6, [2, 14, 10] + [0] * 5])


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach(), atol=1e-5)


def vectors(encoder, texts=TEXTS):
    return class_vectors(texts, texts, "phrases", encoder)


@pytest.fixture
def served(monkeypatch, tmp_path):
    """The folder `model` as the hub's `owner/model`. Gives the folder that its files are fetched into."""
    source, snapshot = tmp_path / "model", tmp_path / ("c" * 40)

    def download(name, revision, allow_patterns, ignore_patterns=None):
        assert name == "owner/model"
        files = [str(file.relative_to(source)) for file in source.rglob("*.*")]
        for file in hub.utils.filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    return snapshot


@pytest.mark.parametrize("bert", [False, True])
def test_open_clip_gives_both_towers_of_its_library(models, tmp_path, served, bert):
    import open_clip

    stock, (frames, images) = models.open_clip(folder := tmp_path / "model", bert), random_frames(32)
    model = describe("hf-hub:owner/model" if bert else str(folder), None)
    assert (model.library, model.size, model.width, model.has_text) == ("open_clip", 32, 10, True)
    assert (model.mean, model.deviation) == (MEAN, DEVIATION)
    assert_close(embed(model, frames), stock.encode_image(images))
    tokens = TOKENS if bert else open_clip.tokenize(TEXTS, 8)
    for encoder in (model, str(folder)):
        assert_close(vectors(encoder), F.normalize(stock.encode_text(tokens)))
    with pytest.raises(InputError, match="reads only 8 tokens"):
        vectors(model, ["a thin " * 5])


def test_open_clip_runs_no_code_and_guesses_no_checkpoint(models, tmp_path, monkeypatch):
    models.open_clip(folder := tmp_path / "model", bert=True)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="tokenizer is missing"):
        vectors(str(folder))
    monkeypatch.setattr("builtins.input", lambda question: "y")
    (tmp_path / "model-bert" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "model-bert" / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never run"):
        describe(str(folder), None)
    assert not (tmp_path / "ran").exists()
    shutil.copy(
        (folder / "open_clip_pytorch_model.bin").rename(folder / "epoch_1.bin"), folder / "epoch_9.bin"
    )
    with pytest.raises(InputError, match=r"several checkpoints \(epoch_1"):
        describe(str(folder), None)


def test_a_checkpoint_that_is_cut_short_is_named(models, tmp_path):
    models.open_clip(folder := tmp_path / "model")
    file = folder / "open_clip_pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"only the start of open_clip_pytorch_model\.bin"):
        describe(str(folder), None)


def test_a_model_in_both_forms_keeps_to_transformers(models, tmp_path, served):
    models.open_clip(tmp_path / "model")
    shutil.copytree(models.siglip, tmp_path / "model", dirs_exist_ok=True)
    assert describe("owner/model", None).library == "transformers"
    assert not list(served.glob("*.bin"))


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_a_classifier_gives_the_features_that_it_classifies(models, tmp_path, family):
    stock = models.two_towers(folder := tmp_path / "model", f"{family}ForImageClassification", image_size=48)
    model, (frames, images) = describe(str(folder), None), random_frames(48)
    assert not model.has_text
    assert_close(stock.classifier(torch.from_numpy(embed(model, frames))).detach(), stock(images).logits)
    with pytest.raises(InputError, match="no text tower"):
        vectors(str(folder))
    weights = load_file(folder / "model.safetensors")
    save_file({name: one for name, one in weights.items() if "fc1" not in name}, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks 2 weights"):
        describe(str(folder), None)


def test_a_model_that_gives_only_its_maps_is_pooled_as_its_classifier_does(tmp_path):
    torch.manual_seed(0)
    widths = {
        "stage_in_channels": [48, 8, 8, 8],
        "stage_mid_channels": [8] * 4,
        "stage_out_channels": [8] * 4,
    }
    stock = transformers.HGNetV2ForImageClassification(
        transformers.HGNetV2Config(**widths, hidden_sizes=[8] * 4)
    )
    frames, images = random_frames(64)
    torch.optim.swa_utils.update_bn([images], stock)  # without statistics, its maps are all but zero
    stock.eval().save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=64, image_mean=MEAN, image_std=DEVIATION).save_pretrained(tmp_path)
    features = torch.from_numpy(embed(describe(str(tmp_path), None), frames))
    assert features.std(0).max() > 0.01
    assert_close(stock.fc(features).detach(), stock(images).logits)


@pytest.mark.parametrize(("size", "patches"), [(None, 16), (48, 36)])
def test_naflex_gets_the_patches_of_its_processor(models, tmp_path, size, patches):
    stock = models.naflex(folder := tmp_path / "model")
    processor = transformers.Siglip2ImageProcessor.from_pretrained(folder)
    model, (frames, _) = describe(str(folder), size), random_frames(size or 32)
    inputs = processor(
        list(frames), max_num_patches=patches, return_tensors="pt", input_data_format="channels_last"
    )
    assert (model.size, model.has_text) == (size or 32, True)
    assert_close(embed(model, frames), stock.vision_model(*inputs.values()).pooler_output)
    assert_close(vectors(model), F.normalize(stock.text_model(TOKENS).pooler_output))


@pytest.mark.parametrize("library", ["timm", "transformers", "open_clip"])
def test_positions_are_resampled_for_another_size(models, tmp_path, library):
    frames, images = random_frames(80)
    if library == "timm":
        import timm

        stock = timm.create_model(f"local-dir:{(folder := models.timm_vit)}", pretrained=True).eval()
        stock.set_input_size(80)
        want = stock.forward_features(images)[:, 0]
    elif library == "transformers":
        stock = transformers.SiglipModel.from_pretrained(folder := models.siglip)
        want = stock.vision_model(images, interpolate_pos_encoding=True).pooler_output
    else:
        import open_clip

        models.open_clip(folder := tmp_path / "model")
        want = open_clip.create_model(f"local-dir:{folder}", force_image_size=80).eval().encode_image(images)
    assert_close(embed(describe(str(folder), 80), frames), want)


def test_a_model_that_would_cut_its_positions_short_is_refused(tmp_path):
    vision = LAYERS | {"image_size": 64, "patch_size": 16, "initializer_range": 0.1}
    config = transformers.BlipConfig(text_config=LAYERS | {"vocab_size": 9}, vision_config=vision)
    transformers.BlipModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    assert describe(str(tmp_path), None).size == 64
    with pytest.raises(InputError, match="cut its position embeddings short"):
        describe(str(tmp_path), 32)


def test_the_model_that_sentence_transformers_names_is_loaded(models, tmp_path, served):
    folder, (frames, _) = tmp_path / "model", random_frames(48)
    shutil.copytree(models.siglip, folder / "0_CLIPModel")
    (folder / "modules.json").write_text('[{"path": "0_CLIPModel"}, {"path": "1_Normalize"}]')
    plain, local, fetched = (describe(str(name), None) for name in (models.siglip, folder, "owner/model"))
    assert (local.revision, fetched.revision) == (plain.revision, served.name)
    for model in (local, fetched):
        np.testing.assert_array_equal(embed(model, frames), embed(plain, frames))
    np.testing.assert_array_equal(vectors(fetched), vectors(plain))
    (folder / "modules.json").write_text('[{"path": "0_CLIPModel"}, {"path": "1_Dense"}]')
    (shutil.copytree(models.siglip, flat := tmp_path / "flat") / "modules.json").write_text(
        '[{"path": ""}, {"path": "1_Dense"}]'
    )
    for name in map(str, (folder, flat)):
        with pytest.raises(InputError, match="adds 1_Dense"):
            describe(name, None)
        with pytest.raises(InputError, match="adds 1_Dense"):
            vectors(name)


def test_timm_guesses_no_checkpoint(models, tmp_path):
    folder = shutil.copytree(models.resnet18, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "a1.safetensors")
    (folder / "training_args.bin").write_text("settings")
    assert describe(str(folder), None).library == "timm"
    shutil.copy(folder / "a1.safetensors", folder / "a9.safetensors")
    with pytest.raises(InputError, match=r"several checkpoints \(a1, a9\)"):
        describe(str(folder), None)


@pytest.mark.parametrize("shard", ["1GB", "10KB"])
def test_the_only_variant_of_the_weights_is_loaded(models, tmp_path, shard):
    folder = shutil.copytree(
        models.siglip, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    stock, (frames, images) = (
        transformers.SiglipModel.from_pretrained(models.siglip).half(),
        random_frames(48),
    )
    stock.save_pretrained(folder, variant="fp16", max_shard_size=shard)
    assert_close(embed(describe(str(folder), None), frames), stock.float().vision_model(images).pooler_output)
    stock.save_pretrained(folder, variant="ema")
    with pytest.raises(InputError, match="several variants"):
        describe(str(folder), None)


@pytest.mark.parametrize("embedding", ["labels", "phrases"])
def test_a_text_encoder_is_loaded_and_explained_alike(models, tmp_path, embedding):
    folder = shutil.copytree(models.siglip, tmp_path / "model", ignore=shutil.ignore_patterns("pre*"))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(folder)
    want = class_vectors(TEXTS, TEXTS, embedding, str(folder))
    file = (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    np.testing.assert_array_equal(class_vectors(TEXTS, TEXTS, embedding, str(folder)), want)
    file.write_text(POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        class_vectors(TEXTS, TEXTS, embedding, str(folder))


@pytest.mark.parametrize(
    ("kind", "name", "content", "cause"),
    [
        ("siglip", "model.safetensors", POINTER, r"LFS pointer in place of model\.safetensors.*git lfs pull"),
        ("resnet18", "model.safetensors", POINTER, "git lfs pull"),
        ("siglip", "model.safetensors", "", "damaged or cut short"),
        ("resnet18", "model.safetensors", None, "broken link in place of model"),
        ("siglip", "preprocessor_config.json", "{", r"\.json files is damaged"),
        ("siglip", "config.json", '{"model_type": "novel"}', "novel"),
        (
            "vit",
            "config.json",
            '{"model_type": "vit", "num_hidden_layers": 1}',
            "other shapes than its config",
        ),
    ],
)
def test_a_folder_s_fault_is_named_and_the_network_is_not_blamed(
    models, tmp_path, kind, name, content, cause
):
    file = shutil.copytree(getattr(models, kind), tmp_path / "model") / name
    file.unlink()
    if content is None:
        file.symlink_to("../blobs/0")
    else:
        file.write_text(content)
    with pytest.raises(InputError, match=cause) as raised:
        describe(str(file.parent), None)
    assert "hub" not in str(raised.value).splitlines()[0]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("GatedRepoError", "Accept its terms"),
        ("RepositoryNotFoundError", "no such folder, and the hub shows no such model"),
        ("LocalEntryNotFoundError", "could not be reached"),
        ("LocalEntryNotFoundError HfHubHTTPError", "answered with an error"),
    ],
)
def test_the_hub_s_refusal_is_named(monkeypatch, error, cause):
    def download(*arguments, **options):
        kinds = [getattr(hub.errors, name) for name in error.split()]
        outer, *inner = (kind.__new__(kind) for kind in kinds)  # their arguments vary with the version
        raise outer from next(iter(inner), None)

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(InputError, match=cause):
        describe("owner/model", None)


@pytest.mark.slow
@keeping_models()
def test_siglip_from_the_hub_is_the_same_through_open_clip_but_for_its_gelu():
    converted, original = (describe(name, None) for name in SIGLIPS)
    frames, texts = random_frames(224)[0], ["A Hook, with a bent tip.", "a specimen bag"]
    assert converted.library == "open_clip"
    for part in load_network(converted).modules():
        if isinstance(part, torch.nn.GELU):
            part.approximate = "tanh"
    np.testing.assert_allclose(embed(converted, frames), embed(original, frames), atol=1e-3)
    np.testing.assert_allclose(vectors(converted, texts), vectors(original, texts), atol=1e-5)


def test_a_timm_name_whose_repository_has_another_activation_is_refused_for_a_new_run(models, monkeypatch):
    monkeypatch.setattr("endoshot.loaders.pretrained.locate.fetch", lambda *_: Path(models.timm_vit))
    began = describe("vit_base_patch16_clip_224.openai", None)
    with pytest.raises(InputError, match="another activation"):
        describe(name := "vit_base_patch16_clip_quickgelu_224.openai", None)
    assert describe(name, None, began.revision, began) == began
