"""Folders of tiny models with random weights, as transformers and timm save them."""

import json
import shutil
from functools import cached_property

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from endoshot.engine.backbones.embedder import CpuEmbedder, Engine

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.5, 0.6, 0.7)
LAYERS = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = (
    "<pad> <unk> a . grasper bipolar hook scissors clipper specimen bag specimenbag irrigator stapler thin"
)


def embed(model, frames, precision="fp32"):
    """By the library's plain model."""
    return CpuEmbedder(model, Engine(torch.device("cpu"), precision, "reference"), frames)(frames)


def random_frames(size):
    """Three frames, and the same as a network takes them."""
    frames = np.random.default_rng(0).integers(0, 256, (3, size, size, 3), np.uint8)
    images = (torch.from_numpy(frames) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
    return frames, images.movedim(3, 1)


def _update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _redrawn(model):
    """With the same matrices under every version of transformers, whose own initialisation changes."""
    rng = np.random.default_rng(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.dim() > 1:
            weight.data.copy_(torch.from_numpy(rng.normal(0, weight[0].numel() ** -0.5, weight.shape)))
    return model


class OwnTower(torch.nn.Sequential):
    image_size, mean, std = 32, MEAN, DEVIATION

    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 4, 16, 16), torch.nn.BatchNorm2d(4), torch.nn.Flatten())


class TinyModels:
    def __init__(self, folder):
        self.folder = folder

    def _save(self, name, make, size):
        transformers = pytest.importorskip("transformers")
        torch.manual_seed(0)
        make(transformers).save_pretrained(self.folder / name)
        processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": size, "width": size}}
        processor |= {"image_mean": MEAN, "image_std": DEVIATION}
        (self.folder / name / "preprocessor_config.json").write_text(json.dumps(processor))
        return self.folder / name

    @cached_property
    def siglip(self):
        """Two towers, for frames of 48 x 48."""
        text = LAYERS | {"vocab_size": len(WORDS.split()), "max_position_embeddings": 8}
        towers = {"text_config": text, "vision_config": LAYERS | {"image_size": 48, "patch_size": 8}}
        folder = self._save("siglip", lambda t: _redrawn(t.SiglipModel(t.SiglipConfig(**towers))), 48)
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS.split())}, "<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", model_input_names=["input_ids"]
        ).save_pretrained(folder)
        return folder

    @cached_property
    def vit(self):
        """A classifier's checkpoint, which has no pooler."""
        sizes = LAYERS | {"image_size": 32, "patch_size": 8}
        return self._save("vit", lambda t: t.ViTForImageClassification(t.ViTConfig(**sizes)), 32)

    def two_towers(self, folder, kind, **vision):
        """A transformers class of the CLIP family, with SigLIP's processor and tokenizer."""
        import transformers

        torch.manual_seed(0)
        shutil.copytree(self.siglip, folder)
        text = LAYERS | {"vocab_size": len(WORDS.split()), "max_position_embeddings": 8}
        make = getattr(transformers, kind)
        model = make(make.config_class(text_config=text, vision_config=LAYERS | {"patch_size": 8} | vision))
        model.save_pretrained(folder)
        return model.eval()

    def naflex(self, folder):
        from transformers import Siglip2ImageProcessor

        model = self.two_towers(folder, "Siglip2Model", num_patches=16)
        colours = {"image_mean": MEAN, "image_std": DEVIATION}
        Siglip2ImageProcessor(patch_size=8, max_num_patches=16, **colours).save_pretrained(folder)
        return model

    def open_clip(self, folder, bert=False):
        """Its own towers; or as BiomedCLIP is, with timm's and a BERT whose configuration lies elsewhere."""
        import open_clip
        import transformers

        vision = {"image_size": 32, "patch_size": 8, "width": 24, "head_width": 12, "layers": 1}
        text = {"context_length": 8, "width": 4, "heads": 1, "layers": 1}
        folder.mkdir()
        if bert:
            sizes = {"img_size": 32, "patch_size": 8, "depth": 1, "embed_dim": 24}
            vision = {"image_size": 32, "timm_model_name": "vit_tiny_patch16_224", "timm_model_kwargs": sizes}
            vision |= {"timm_pool": "", "timm_proj": "linear"}
            transformers.BertConfig(vocab_size=20, **LAYERS).save_pretrained(elsewhere := f"{folder}-bert")
            text = {"context_length": 8, "hf_model_name": elsewhere, "hf_tokenizer_name": elsewhere}
            text |= {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
            for file in self.siglip.glob("*token*"):
                shutil.copy(file, folder)
        config = {"model_cfg": {"embed_dim": 10, "vision_cfg": vision, "text_cfg": text}}
        config["preprocess_cfg"] = {"mean": MEAN, "std": DEVIATION}
        (folder / "open_clip_config.json").write_text(json.dumps(config))
        torch.manual_seed(0)
        model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
        torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")
        return model.eval()

    def cased_siglip(self, folder, **settings):
        """Its tokenizer keeps capitals whatever its settings say, as SigLIP 2's does."""
        shutil.copytree(self.siglip, folder)
        _update(folder / "tokenizer.json", normalizer=None)
        _update(folder / "tokenizer_config.json", **settings)
        return folder

    def with_processor(self, folder, kind, **settings):
        shutil.copytree(self.vit, folder)
        _update(folder / "preprocessor_config.json", image_processor_type=kind, **settings)
        return folder

    def timm(self, architecture, **arguments):
        timm, folder = pytest.importorskip("timm"), self.folder / architecture
        if not folder.exists():
            torch.manual_seed(0)
            model = timm.create_model(architecture, num_classes=3, **arguments)
            for (
                parameter
            ) in model.parameters():  # a residual branch starts at zero, and would get no gradient
                parameter.data.add_(0.5 * (parameter.dim() == 1 and not parameter.any()))
            folder.mkdir()
            save_file(model.state_dict(), folder / "model.safetensors")
            own = {"input_size": [3, 64, 64], "mean": MEAN, "std": DEVIATION, "num_classes": 3}
            own["classifier"] = model.pretrained_cfg["classifier"]
            config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": own}
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    @property
    def resnet18(self):
        return self.timm("resnet18", channels=[8, 8, 16, 16], drop_rate=0.5)

    @property
    def timm_vit(self):
        return self.timm("vit_tiny_patch16_224", img_size=64, depth=1, embed_dim=24)

    @property
    def patch_dropping_vit(self):
        return self.timm("vit_small_patch16_224", img_size=64, depth=1, embed_dim=24, patch_drop_rate=0.5)

    @property
    def tiny_vit(self):
        return self.timm("tiny_vit_5m_224", embed_dims=[8] * 4, depths=[1] * 4, num_heads=[1] * 4)
