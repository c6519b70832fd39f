"""Text through the model that an encoder option names: BERT, Sentence-BERT, or a text tower.

Each text is encoded alone, in fp32, on one CPU thread: padding, batch size and thread count all change the
rounding, and a cached vector must equal the one that would be computed afresh.
"""

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import OPEN_CLIP, OPEN_CLIP_CONFIG
from endoshot.loaders.pretrained.failures import explain
from endoshot.loaders.pretrained.locate import (
    fetch,
    locate,
    modules_of,
    refuse_adapter,
    refuse_checkpoints,
    refuse_steps,
    weights_variant,
)
from endoshot.loaders.text.tokens import NO_TOKENIZER, check_texts, has_tokenizer

LIBRARIES = ("transformers", "sentence_transformers", "huggingface_hub", "timm", "open_clip")  # their loggers


def encode(encoder: str, embedding: str, texts: Sequence[str], as_released: bool) -> np.ndarray:
    """float32 [N, D] from a hub name or a folder. A model with two towers reads as it does as a backbone."""
    by_text_model = _mean_of_tokens if embedding == "labels" else _sentence_embeddings
    with _encoding(encoder, embedding):
        if as_released:
            return by_text_model(encoder, texts, checked=False)
        from transformers.utils.peft_utils import find_adapter_config_file

        from endoshot.loaders.pretrained.libraries import encode_with_tower, has_towers
        from endoshot.loaders.pretrained.open_clip_models import encode_with_open_clip

        place = modules_of(Path(encoder))[0]
        if adapter := find_adapter_config_file(encoder, subfolder=place):
            refuse_adapter(Path(adapter).parent)
        if _has_open_clip_config(encoder) and (location := locate(encoder)).library == OPEN_CLIP:
            refuse_checkpoints(location)
            return encode_with_open_clip(location.folder, texts)
        if has_towers(_model_class(encoder, place)):
            folder = Path(encoder, place) if Path(encoder).is_dir() else fetch(encoder, None)
            refuse_steps(Path(encoder) if Path(encoder).is_dir() else folder)
            return encode_with_tower(folder, texts)
        return by_text_model(encoder, texts, checked=True)


def _has_open_clip_config(encoder: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    if Path(encoder).is_dir():
        return Path(encoder, OPEN_CLIP_CONFIG).is_file()
    with contextlib.suppress(OSError, errors.EntryNotFoundError):  # the next step names a fault of the hub
        return bool(hf_hub_download(encoder, OPEN_CLIP_CONFIG))
    return False


def _model_class(encoder: str, place: str) -> object:
    """None if it has no configuration that transformers knows, as a model of static embeddings."""
    from transformers import MODEL_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(encoder, subfolder=place, trust_remote_code=False)
        return MODEL_MAPPING[type(config)]
    except (OSError, ValueError, KeyError):
        return None


def _mean_of_tokens(encoder: str, texts: Sequence[str], checked: bool) -> np.ndarray:
    """The last layer's mean over each name's own tokens, without [CLS] and [SEP]."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, loading = AutoModel.from_pretrained(
        encoder, trust_remote_code=False, output_loading_info=True, variant=weights_variant(Path(encoder))
    )
    _check_weights(loading)
    model = model.float().eval()
    tokenizer = AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
    if checked:
        check_texts(tokenizer, texts, tokenizer.model_max_length)
    vectors = []
    for name in texts:
        tokens = tokenizer(name, return_special_tokens_mask=True, return_tensors="pt")
        own = tokens.pop("special_tokens_mask")[0] == 0
        with torch.no_grad():
            vectors.append(model(**tokens).last_hidden_state[0, own].mean(0).numpy())
    return np.stack(vectors)


def _sentence_embeddings(encoder: str, texts: Sequence[str], checked: bool) -> np.ndarray:
    """With the pooling and scaling that the model defines."""
    from sentence_transformers import SentenceTransformer

    place = modules_of(Path(encoder))[0]
    weights = {"variant": variant} if (variant := weights_variant(Path(encoder, place))) else {}
    model = SentenceTransformer(encoder, device="cpu", trust_remote_code=False, model_kwargs=weights)
    model.float().eval()
    if (network := getattr(model[0], "auto_model", None)) is not None:
        # sentence-transformers does not pass on which weights were missing, so the file is loaded once more.
        again = type(network).from_pretrained(encoder, subfolder=place, output_loading_info=True, **weights)
        _check_weights(again[1])
        if checked:
            prompt = model.prompts.get(model.default_prompt_name or "", "")
            check_texts(model.tokenizer, texts, model.max_seq_length, prompt)
    return np.stack([model.encode(phrase, show_progress_bar=False) for phrase in texts])


def _check_weights(loading: dict[str, Any]) -> None:
    """The pooler is not used. Any other weight that the file lacks would be random."""
    if random := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"the model's file lacks {len(random)} weights, among them {random[0]}")


def _encoding(encoder: str, embedding: str) -> contextlib.AbstractContextManager[None]:
    option = f"--{embedding[:-1]}-encoder"
    package = "transformers" if embedding == "labels" else "sentence_transformers"
    if find_spec(package) is None:
        raise InputError(
            f"{encoder}: these class vectors are not cached, and {package} is not installed. "
            f"Install it, or give {option} a .npy file."
        )

    def message(error: Exception) -> str:
        if isinstance(error, InputError):
            return f"{encoder}: {error}"
        if Path(encoder, "config.json").exists() and not has_tokenizer(Path(encoder)):
            return f"{encoder}: {NO_TOKENIZER}"  # transformers 4 fails on that
        return f"{option} {encoder}: {explain(error, encoder)}"

    return quietly(message)


@contextlib.contextmanager
def quietly(message: Callable[[Exception], str], library: str = "transformers") -> Iterator[None]:
    """One thread and no library chatter; afterwards the process is as it was, and an unused model is freed.

    Any error becomes an InputError with its `message`. No other library is imported than the one at work.
    """
    import torch

    from endoshot.loaders.common.plain_torch import plain_torch

    try:
        with plain_torch(), contextlib.ExitStack() as undo:
            from huggingface_hub import utils as hub

            if not hub.are_progress_bars_disabled():
                undo.callback(hub.enable_progress_bars)
            if library == "transformers":
                from transformers.utils import logging as transformers_logging

                if transformers_logging.is_progress_bar_enabled():
                    undo.callback(transformers_logging.enable_progress_bar)
                transformers_logging.disable_progress_bar()
            undo.callback(gc.collect)
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            for logger in map(logging.getLogger, LIBRARIES):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            torch.set_num_threads(1)
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                hub.disable_progress_bars()
                yield
    except Exception as error:  # the hub, safetensors and the tokenizers each raise types of their own
        raise InputError(message(error)) from error
