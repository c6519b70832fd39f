import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import DEVIATION, LAYERS, MEAN, embed, random_frames

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained.locate import content_digest
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.tables.classes import BETWEEN_SENTENCES
from endoshot.loaders.vectors import class_vectors


def stock_features(kind, folder, images):
    if kind == "resnet18":
        import timm

        model = timm.create_model("resnet18", channels=[8, 8, 16, 16], num_classes=3).eval()
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model.forward_features(images).mean((2, 3))
    import transformers

    if kind == "vit":
        return (
            transformers.ViTForImageClassification.from_pretrained(folder).vit(images).last_hidden_state[:, 0]
        )
    return transformers.SiglipModel.from_pretrained(folder).vision_model(images).pooler_output


@pytest.mark.parametrize(
    ("kind", "size", "width"), [("siglip", 48, 24), ("vit", 32, 24), ("resnet18", 64, 16)]
)
def test_features_are_the_librarys_at_the_models_own_size_and_colours(models, kind, size, width):
    folder = getattr(models, kind)
    model = describe(str(folder), None)
    assert (model.size, model.width, model.has_text) == (size, width, kind == "siglip")
    assert (model.mean, model.deviation) == (MEAN, DEVIATION)
    frames = np.random.default_rng(0).integers(0, 256, (35, size, size, 3), np.uint8)
    images = ((torch.from_numpy(frames) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(
        0, 3, 1, 2
    )
    want = stock_features(kind, folder, images).detach().numpy()
    np.testing.assert_allclose(embed(model, frames), want, atol=1e-4)
    rounded = embed(model, frames, "bf16")
    assert rounded.dtype == np.float32
    assert 1e-4 < np.linalg.norm(rounded - want) / np.linalg.norm(want) < 5e-2


@pytest.mark.parametrize(("kind", "size"), [("siglip", 50), ("vit", 36), ("timm_vit", 40)])
def test_a_size_that_the_model_cannot_take_is_refused(models, kind, size):
    with pytest.raises(InputError, match=f"cannot take --image-size {size} .its own is"):
        describe(str(getattr(models, kind)), size)


@pytest.mark.parametrize(("name", "size"), [("pvt_v2_b0", 64), ("pit_b_224", 63)])
def test_overlapping_patches_need_no_multiple_of_their_size(tmp_path, name, size):
    import timm

    small = {"depth": [1, 1, 1], "heads": [1, 1, 1]} if "pit" in name else {"depths": [1, 1, 1, 1]}
    timm.models.save_for_hf(timm.create_model(name, **small), tmp_path, model_args=small)
    resized = {"img_size": size} if "pit" in name else {}
    stock = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **resized).eval()
    model, (frames, _) = describe(str(tmp_path), size), random_frames(size)
    images = (torch.from_numpy(frames) / 255 - torch.tensor(model.mean)) / torch.tensor(model.deviation)
    want = stock.forward_head(stock.forward_features(images.permute(0, 3, 1, 2)), pre_logits=True)
    np.testing.assert_allclose(embed(model, frames), want.detach(), atol=1e-4)
    if "pit" in name:  # which pads nothing, and would skip the last pixel
        with pytest.raises(InputError, match="no multiple of the 7 pixels"):
            describe(str(tmp_path), size + 1)


def test_hiera_takes_the_sizes_that_its_library_does(models, tmp_path):
    import transformers

    config = transformers.HieraConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, image_size=[32, 32])
    (stock := transformers.HieraModel(config).eval()).save_pretrained(tmp_path)
    shutil.copy(models.vit / "preprocessor_config.json", tmp_path)
    frames, images = random_frames(64)
    want = stock(images, interpolate_pos_encoding=True).pooler_output
    np.testing.assert_allclose(embed(describe(str(tmp_path), 64), frames), want.detach(), atol=1e-4)
    with pytest.raises(InputError, match="cannot take --image-size 56"):
        describe(str(tmp_path), 56)


@pytest.mark.parametrize("kind", ["siglip", "vit", "resnet18"])
def test_missing_weights_are_refused(models, kind, tmp_path):
    folder = shutil.copytree(getattr(models, kind), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors.pop(next(name for name in sorted(tensors) if "layer" in name and name.endswith("weight")))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 weights|Missing key"):
        describe(str(folder), None)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="its weights are missing"):
        describe(str(folder), None)


def test_other_obstacles_are_named(models, tmp_path):
    folder = shutil.copytree(models.siglip, tmp_path / "model")
    for file in folder.glob("*token*"):
        file.unlink()
    with pytest.raises(InputError, match=r"(?i)tokenizer"):
        class_vectors(["Hook"], ["a hook"], "phrases", describe(str(folder), None), print)
    (folder / "preprocessor_config.json").unlink()
    for name, cause in [
        (folder, "normalisation and input size are unknown"),
        (tmp_path, r"no config\.json"),
        (tmp_path / "absent", "no such model folder"),
        ("~models/siglip", "no such model folder"),
        (folder / "model.safetensors", "give the model's folder"),
        ("resnet17", "did you mean 'resnet1"),
    ]:
        with pytest.raises(InputError, match=cause):
            describe(str(name), None)


def test_code_that_comes_with_a_model_is_not_run(models, tmp_path):
    folder = shutil.copytree(models.vit, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never run"):
        describe(str(folder), None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["resnet18", "vit"])
def test_pickled_weights_are_read_but_their_code_is_not_run(models, kind, tmp_path, reads_old_format):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(getattr(models, kind), tmp_path / "model")
    frames = np.random.default_rng(0).integers(
        0, 256, (2, *[describe(str(folder), None).size] * 2, 3), np.uint8
    )
    want = embed(describe(str(folder), None), frames)
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    np.testing.assert_allclose(embed(describe(str(folder), None), frames), want, atol=1e-6)
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    if reads_old_format:
        np.testing.assert_allclose(embed(describe(str(folder), None), frames), want, atol=1e-6)
    else:
        with pytest.raises(InputError, match=r"format of PyTorch before 1\.6.*save it anew"):
            describe(str(folder), None)
    torch.save({**tensors, "hook": Touches()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="never run"):
        describe(str(folder), None)
    assert not (tmp_path / "ran").exists()


def test_the_tower_reads_padded_text_and_a_class_is_the_mean_of_its_sentences(models):
    import transformers

    model = describe(str(models.siglip), None)
    phrases = ["a hook", "a thin hook", f"a hook{BETWEEN_SENTENCES}a thin hook"]
    one, other, both = class_vectors(["A", "B", "C"], phrases, "phrases", model, print)
    tower = transformers.SiglipModel.from_pretrained(models.siglip).text_model
    want = tower(torch.tensor([[2, 6, 0, 0, 0, 0, 0, 0]])).pooler_output[0].detach()
    np.testing.assert_allclose(one, want / want.norm(), atol=1e-6)
    np.testing.assert_allclose(both, (one + other) / 2, atol=1e-7)
    with pytest.raises(InputError, match="reads only 8 tokens"):
        class_vectors(["A"], ["a thin " * 5], "phrases", model, print)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tower_that_pools_its_first_token_is_not_given_padding_there(models, tmp_path, side):
    import transformers

    folder = shutil.copytree(models.siglip, tmp_path / "model")
    reading = {"padding_side": side, "model_input_names": ["input_ids", "attention_mask"]}
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | reading))
    config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
        transformers.ViTConfig(**LAYERS, image_size=48),
        transformers.BertConfig(**LAYERS, vocab_size=20, max_position_embeddings=8),
    )
    torch.manual_seed(0)
    (model := transformers.VisionTextDualEncoderModel(config).eval()).save_pretrained(folder)
    want = model.text_projection(model.text_model(torch.tensor([[2, 6]])).pooler_output)[0].detach()
    [got] = class_vectors(["A"], ["a hook"], "phrases", describe(str(folder), None))
    np.testing.assert_allclose(got, want / want.norm(), atol=1e-6)


@pytest.mark.parametrize("embedding", ["labels", "phrases"])
def test_a_tower_reads_alike_whichever_option_names_it(models, tmp_path, embedding):
    shutil.copytree(models.siglip, tmp_path / "0_Model")
    (tmp_path / "modules.json").write_text('[{"path": "0_Model"}]')  # as sentence-transformers saves it
    as_backbone, *as_encoder = (
        class_vectors(["Hook", "SpecimenBag"], ["a hook", "a thin bag"], embedding, encoder, print)
        for encoder in (describe(str(models.siglip), None), str(models.siglip), str(tmp_path))
    )
    np.testing.assert_array_equal(as_encoder, [as_backbone] * 2)


@pytest.mark.parametrize("settings", [{"do_lower_case": True}, {}, {"do_lower_case": False}])
def test_siglip_reads_lower_case_unless_its_tokenizer_says_otherwise(models, tmp_path, settings):
    folder = models.cased_siglip(tmp_path / "model", **settings)
    capital, small = class_vectors("AB", ["a Hook", "a hook"], "phrases", describe(str(folder), None), print)
    assert np.array_equal(capital, small) == settings.get("do_lower_case", True)


def test_an_adapter_is_refused_by_name(models, tmp_path):
    folder = shutil.copytree(models.siglip, tmp_path / "model")
    began = describe(str(folder), None)
    save_file({"lora_A.weight": torch.ones(2, 24)}, folder / "adapter_model.safetensors")
    for lost in ("nothing", "model.safetensors", "config.json"):
        (folder / lost).unlink(missing_ok=True)
        with pytest.raises(InputError, match=r"adapter_model\.safetensors.*Merge it"):
            describe(str(folder), None, began=began)


@pytest.mark.parametrize(
    "settings",
    [
        {"include_top": True},
        {"include_top": False, "rescale_offset": True, "rescale_factor": 1 / 127.5, "do_normalize": False},
        {"include_top": True, "rescale_offset": True, "rescale_factor": 1 / 127.5},
        {"include_top": False, "do_rescale": False},
    ],
)
def test_frames_are_normalised_as_the_processor_does(models, tmp_path, settings):
    import transformers

    folder = models.with_processor(tmp_path / "model", "EfficientNetImageProcessor", **settings)
    model = describe(str(folder), None)
    frame = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    want = transformers.AutoImageProcessor.from_pretrained(folder)(frame, return_tensors="pt")["pixel_values"]
    got = (frame / 255 - model.mean) / model.deviation
    np.testing.assert_allclose(got, want[0].permute(1, 2, 0), rtol=1e-5, atol=1e-5)


def test_a_processor_that_swaps_the_colours_is_refused(models, tmp_path):
    folder = models.with_processor(tmp_path / "model", "MobileViTImageProcessor", do_center_crop=False)
    with pytest.raises(InputError, match="another order than red, green, blue"):
        describe(str(folder), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width", "red"),
    [
        ("google/siglip-base-patch16-224", 768, 0.5),
        ("facebook/dinov2-small", 384, 0.485),
        ("google/vit-base-patch16-224", 768, 0.5),
        ("microsoft/resnet-50", 2048, 0.485),
        ("timm/resnet18.a1_in1k", 512, 0.485),
        ("resnet18", 512, 0.485),
    ],
)
def test_models_from_the_hub(name, width, red):
    model = describe(name, None)
    assert (model.size, model.width, model.mean[0], len(model.revision)) == (224, width, red, 40)
    frames = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    assert np.array_equal(embed(model, frames), embed(model, frames))


def test_weights_that_are_swapped_by_renaming_are_another_model(models, tmp_path):
    folder = shutil.copytree(models.vit, tmp_path / "model")
    doubled = {name: 2 * weight for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(doubled, folder / "model_new.safetensors")
    before, released = describe(str(folder), None).revision, content_digest(sorted(folder.iterdir()))
    assert describe(str(folder), None, released).revision == released
    (folder / "model.safetensors").rename(folder / "model.bak.safetensors")
    (folder / "model_new.safetensors").rename(folder / "model.safetensors")
    assert describe(str(folder), None, before).revision != before
