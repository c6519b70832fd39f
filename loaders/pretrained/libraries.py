"""A model folder through transformers or timm: its image network, its input, and its text tower."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import once
from endoshot.loaders.pretrained.locate import weights_variant
from endoshot.loaders.text.tokens import NO_TOKENIZER, check_texts, has_tokenizer

UNUSED = ("mask_token", "num_batches_tracked", "logit_scale", "logit_bias")
WHOLE_TOKENIZERS = ("TokenizersBackend", "PreTrainedTokenizerFast")
FLAT_COLOURS = ((0, 0, 0), (255, 255, 255), (40, 120, 220))


class ImageModel(NamedTuple):
    network: nn.Module
    """From normalised `[N, 3, H, W]` images to `[N, width]`."""
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    patch: int = 1
    has_text: bool = False
    resized: Callable[[int], nn.Module] | None = None
    """The network with its positions resampled, for a size that `network` does not take."""


class Pooled(nn.Module):
    """A two-tower model's image embedding; or else the pooled output, the first token or the last map's mean."""

    def __init__(self, model: Any, has_pooler: bool, **options: bool) -> None:
        super().__init__()
        self.model, self.has_pooler, self.options = model, has_pooler, options

    def forward(self, images: Tensor) -> Tensor:
        call = self.model.get_image_features if has_towers(self.model) else self.model
        if self.model.config.model_type.startswith("siglip2"):
            output = call(*_naflex_inputs(images, _patch(self.model)))
        else:
            output = call(pixel_values=images, **self.options)
        if has_towers(self.model):
            return _embedding(output)
        if self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        last = output.feature_maps[-1] if hasattr(output, "feature_maps") else output.last_hidden_state
        if last.dim() == 4:
            return last.mean((2, 3))
        embeddings = getattr(self.model, "embeddings", None)
        if hasattr(embeddings, "cls_token"):
            return last[:, 0]
        patches = last[:, 1:] if hasattr(embeddings, "class_embedding") else last  # as CLIP's classifier does
        return patches.mean(1)


def _naflex_inputs(images: Tensor, patch: int) -> tuple[Tensor, None, Tensor]:
    """Rows of patches as SigLIP 2's processor cuts them, no mask as none is padding, and each frame's grid."""
    patches = images.unfold(2, patch, patch).unfold(3, patch, patch).movedim(1, -1)
    grids = torch.full((images.shape[0], 2), patches.shape[1], device=images.device)
    return patches.flatten(3).flatten(1, 2), None, grids


def _patch(model: Any) -> int:
    return int(np.max(getattr(getattr(model.config, "vision_config", model.config), "patch_size", None) or 1))


def load_timm(folder: Path) -> ImageModel:
    network = _timm_network(folder, None)
    config = network.pretrained_cfg
    patch = np.max(getattr(getattr(network, "patch_embed", None), "patch_size", 1))
    size, mean, std = config["input_size"][-1], config["mean"], config["std"]
    return ImageModel(network, size, mean, std, patch, resized=lambda size: _timm_network(folder, size))


@once
def _timm_network(folder: Path, size: int | None) -> Any:
    import timm

    # With its classifier: without one, timm would let any other weight be missing too.
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=size)
    network.reset_classifier(0)
    return network.eval()


@once
def load_transformers(folder: Path) -> ImageModel:
    from transformers import AutoImageProcessor

    model, has_pooler = _model(folder)
    if not any(folder.glob("*processor_config.json")):
        raise InputError(
            "it has no preprocessor_config.json, so its normalisation and input size are unknown"
        )
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    mean, std = _normalisation(processor)
    if hasattr(processor, "max_num_patches"):
        size = math.isqrt(processor.max_num_patches) * _patch(model)
    else:
        sides = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
        size = sides.get("height") or sides["shortest_edge"]
    network = Pooled(model, has_pooler).eval()
    resampling = Pooled(model, has_pooler, interpolate_pos_encoding=True).eval()
    return ImageModel(network, size, mean, std, _patch(model), has_towers(model), lambda _: resampling)


def _normalisation(processor: Any) -> tuple[list[float], list[float]]:
    """The mean and std that do what the processor does to a black and a white image.

    Its settings do not tell: EfficientNet's adds an offset, and divides by the std twice.
    """
    images = [Image.new("RGB", (224, 224), colour) for colour in FLAT_COLOURS]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    if hasattr(processor, "max_num_patches"):  # rows of patches; the first pixel stands for the image
        pixels = pixels[:, 0, :3, None, None]
    if pixels.dim() != 4 or pixels.shape[1] != 3:
        raise InputError("its processor does not give one RGB image for a frame")
    black, white, third = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].double().numpy()
    span = white - black
    if not span.all() or not np.allclose(third, black + span * FLAT_COLOURS[2] / 255, atol=1e-4):
        raise InputError("it takes its colours in another order than red, green, blue, or on a varying scale")

    def rounded(values: np.ndarray) -> list[float]:
        return [float(f"{x:.6g}") + 0.0 for x in values]  # the digits that fp32 has kept, and no -0.0

    return rounded(-black / span), rounded(1 / span)


def encode_with_tower(folder: Path, texts: Sequence[str], as_released: bool = False) -> np.ndarray:
    """float32 [N, D] at unit length. Text is padded to the tower's full length, as SigLIP was trained.

    `as_released` keeps capitals and the padding's side, and cuts long texts short, as earlier releases did.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    if not has_towers(model := _model(folder)[0]):
        raise InputError("its file has no text tower")
    # Without its files, transformers may make an empty tokenizer that reads every sentence alike.
    if not has_tokenizer(folder):
        raise InputError(NO_TOKENIZER)
    # For SigLIP 2 NaFlex, AutoTokenizer would keep only the vocabulary of a tokenizer that its file defines.
    is_whole = get_tokenizer_config(folder).get("tokenizer_class") in WHOLE_TOKENIZERS
    reader = PreTrainedTokenizerFast if is_whole else AutoTokenizer
    tokenizer = reader.from_pretrained(folder, trust_remote_code=False)
    length = model.config.text_config.max_position_embeddings
    if not as_released:
        is_siglip = model.config.model_type.startswith("siglip")
        # SigLIP 2 was trained on lower case, and its GemmaTokenizer ignores the setting that says so.
        if tokenizer.init_kwargs.get("do_lower_case", is_siglip):
            texts = [text.lower() for text in texts]
        if not is_siglip:  # on the left, padding would shift the positions and stand in for the first token
            tokenizer.padding_side = "right"
        check_texts(tokenizer, texts, length)

    def embed(text: str) -> Tensor:
        tokens = tokenizer(
            text, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        tokens.pop("token_type_ids", None)
        return _embedding(model.get_text_features(**tokens))

    return unit_vectors(embed, texts)


@torch.no_grad()
def unit_vectors(embed: Callable[[str], Tensor], texts: Sequence[str]) -> np.ndarray:
    return np.stack([F.normalize(embed(text).float())[0].numpy() for text in texts])


@once
def _model(folder: Path) -> tuple[Any, bool]:
    """Also whether its pooler was trained: a classifier's checkpoint has none."""
    from transformers import AutoModel

    model, loading = AutoModel.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True, variant=weights_variant(folder)
    )
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith(UNUSED))
    unused: tuple[str, ...] = ("pooler.",)
    if missing and has_towers(model) and "ForImageClassification" in str(model.config.architectures):
        # CLIP's and SigLIP's classifiers keep the image tower, and train it through the mean of its patches.
        model, unused = model.vision_model, ("text_", "visual_projection.", "vision_model.head.")
    elif not has_towers(model) and model.main_input_name != "pixel_values":
        raise InputError("it is not an image model")
    if random := [key for key in missing if not key.startswith(unused)]:
        raise InputError(f"its file lacks {len(random)} weights, among them {random[0]}")
    if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would hide most patches
        model.config.mask_ratio = 0.0
    for weight in (*model.parameters(), *model.buffers()):  # mapped, they would follow an overwritten file
        weight.data = weight.data.to(torch.float32 if weight.is_floating_point() else None, copy=True)
    return model.eval(), not missing


def has_towers(model: Any) -> bool:
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def _embedding(output: Any) -> Tensor:
    """transformers 4 returns the tensor itself."""
    return getattr(output, "pooler_output", output)
