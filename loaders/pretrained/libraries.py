"""A model folder through transformers or timm: its image network, its input, and its text tower."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endoshot.loaders.encoders import NO_TOKENIZER, has_tokenizer
from endoshot.loaders.errors import InputError, listed

UNUSED = ("mask_token", "num_batches_tracked", "logit_scale", "logit_bias")


class ImageModel(NamedTuple):
    network: nn.Module
    """From normalised `[N, 3, H, W]` images to `[N, width]`."""
    size: int
    mean: Sequence[float]
    deviation: Sequence[float]
    patch: int = 1
    has_text: bool = False


class Pooled(nn.Module):
    """A two-tower model's image embedding; or else the pooled output, the first token or the last map's mean."""

    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self.has_pooler = model, has_pooler

    def forward(self, images: Tensor) -> Tensor:
        if _has_towers(self.model):
            return _embedding(self.model.get_image_features(pixel_values=images))
        output = self.model(pixel_values=images)
        if self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        last = output.last_hidden_state
        if last.dim() == 4:
            return last.mean((2, 3))
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return last[:, 0] if has_class_token else last.mean(1)


def load_timm(folder: Path) -> ImageModel:
    import timm

    # With its classifier: without one, timm would let any other weight be missing too.
    network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    network.reset_classifier(0)
    config = network.pretrained_cfg
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", (1,))
    return ImageModel(network.eval(), config["input_size"][-1], config["mean"], config["std"], np.max(patch))


def load_transformers(folder: Path) -> ImageModel:
    from transformers import AutoImageProcessor

    model, has_pooler = _model(folder)
    if not any(folder.glob("*processor_config.json")):
        raise InputError(
            "it has no preprocessor_config.json, so its normalisation and input size are unknown"
        )
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if getattr(processor, "do_flip_channel_order", False):
        raise InputError("it takes its colours in another order than red, green, blue")
    sides = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    colours = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, deviation = (np.round(np.broadcast_to(moment, 3) / scale, 8).tolist() for moment in colours)
    patch = getattr(getattr(model.config, "vision_config", model.config), "patch_size", None) or 1
    size = sides.get("height") or sides["shortest_edge"]
    return ImageModel(
        Pooled(model, has_pooler).eval(), size, mean, deviation, np.max(patch), _has_towers(model)
    )


def encode_with_tower(folder: Path, texts: Sequence[str], notify: Callable[[str], None]) -> np.ndarray:
    """float32 [N, D] at unit length. Text is padded to the tower's full length, as SigLIP was trained."""
    from transformers import AutoTokenizer

    # Without its files, transformers may make an empty tokenizer that reads every sentence alike.
    if not has_tokenizer(folder):
        raise InputError(NO_TOKENIZER)
    model, tokenizer = _model(folder)[0], AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    length, vectors = model.config.text_config.max_position_embeddings, []
    if cut := [f'"{text[:40]}..."' for text in texts if len(tokenizer(text)["input_ids"]) > length]:
        notify(f"The text tower reads only the first {length} tokens of {listed(cut, 3)}")
    for text in texts:
        tokens = tokenizer(
            text, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        tokens.pop("token_type_ids", None)
        with torch.no_grad():
            vectors.append(F.normalize(_embedding(model.get_text_features(**tokens)))[0].numpy())
    return np.stack(vectors)


def _model(folder: Path) -> tuple[Any, bool]:
    """Also whether its pooler was trained: a classifier's checkpoint has none."""
    from transformers import AutoModel

    model, loading = AutoModel.from_pretrained(folder, trust_remote_code=False, output_loading_info=True)
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith(UNUSED))
    if random := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(f"its file lacks {len(random)} weights, among them {random[0]}")
    if not _has_towers(model) and model.main_input_name != "pixel_values":
        raise InputError("it is not an image model")
    if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would hide most patches
        model.config.mask_ratio = 0.0
    return model.float().eval(), not missing


def _has_towers(model: Any) -> bool:
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def _embedding(output: Any) -> Tensor:
    """transformers 4 returns the tensor itself."""
    return getattr(output, "pooler_output", output)
