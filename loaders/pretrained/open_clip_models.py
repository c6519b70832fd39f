"""A model folder through open_clip: its image network, its input, and its text tower."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import once
from endoshot.loaders.pretrained.libraries import ImageModel, unit_vectors
from endoshot.loaders.text.tokens import NO_TOKENIZER, check_lengths, check_texts, has_tokenizer


class ImageTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.encode_image(images, normalize=False)


def load_open_clip(folder: Path) -> ImageModel:
    model = _model(folder, None)
    config = model.visual.preprocess_cfg
    patch = next((part.patch_size for part in model.visual.modules() if hasattr(part, "patch_size")), 1)
    size, mean, std = np.max(config["size"]), config["mean"], config["std"]
    image = ImageModel(ImageTower(model).eval(), size, mean, std, np.max(patch), has_text=True)
    return image._replace(resized=lambda size: ImageTower(_model(folder, size)).eval())


def encode_with_open_clip(folder: Path, texts: Sequence[str]) -> np.ndarray:
    """float32 [N, D] at unit length."""
    import open_clip
    from transformers import AutoTokenizer

    from_files = _text_config(folder).get("hf_tokenizer_name")
    if from_files:
        if not has_tokenizer(folder):
            raise InputError(NO_TOKENIZER)
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False)  # open_clip would offer to run code
    model, tokenizer = _model(folder, None), open_clip.get_tokenizer(f"local-dir:{folder}")
    if from_files:
        check_texts(tokenizer.tokenizer, list(map(tokenizer.clean_fn, texts)), tokenizer.context_length)
    tokens = {text: tokenizer.encode(text, add_special_tokens=True) for text in texts}
    check_lengths(tokens, tokenizer.context_length)
    return unit_vectors(lambda text: model.encode_text(tokenizer([text])), texts)


@once
def _model(folder: Path, size: int | None) -> Any:
    import open_clip

    if text_model := _text_config(folder).get("hf_model_name"):
        from transformers import AutoConfig

        AutoConfig.from_pretrained(text_model, trust_remote_code=False)  # open_clip would offer to run code
    model = open_clip.create_model(f"local-dir:{folder}", force_image_size=size, require_pretrained=True)
    return model.eval()


def _text_config(folder: Path) -> dict[str, Any]:
    import open_clip

    config = open_clip.get_model_config(f"local-dir:{folder}")
    return dict(config.get("text_cfg") or config.get("multimodal_cfg") or {})
