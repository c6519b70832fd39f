"""Text through BERT and Sentence-BERT.

Each text is encoded alone, in fp32, on one CPU thread: padding, batch size and thread count all change the
rounding, and a cached vector must equal the one that would be computed afresh.
"""

import contextlib
import gc
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.loaders.errors import InputError, listed

NO_TOKENIZER = "its tokenizer is missing, so all texts would read alike. Save it into that folder too."


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def encode_names(encoder: str, names: Sequence[str], notify: Callable[[str], None]) -> np.ndarray:
    """float32 [N, D]: the last layer's mean over each name's own tokens, without [CLS] and [SEP]."""
    with _encoding(encoder, "transformers", "--label-encoder"):
        return _mean_of_tokens(encoder, names, notify)


def encode_phrases(encoder: str, phrases: Sequence[str], notify: Callable[[str], None]) -> np.ndarray:
    """float32 [N, D]: each sentence's embedding, with the pooling and scaling that the model defines."""
    with _encoding(encoder, "sentence_transformers", "--phrase-encoder"):
        return _sentence_embeddings(encoder, phrases, notify)


def _mean_of_tokens(encoder: str, names: Sequence[str], notify: Callable[[str], None]) -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, loading = AutoModel.from_pretrained(encoder, trust_remote_code=False, output_loading_info=True)
    _check_weights(encoder, loading)
    model = model.float().eval()
    tokenizer = AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
    _check_tokenizer(encoder, tokenizer, names, notify)
    vectors = []
    for name in names:
        tokens = tokenizer(name, return_special_tokens_mask=True, return_tensors="pt")
        own = tokens.pop("special_tokens_mask")[0] == 0
        with torch.no_grad():
            vectors.append(model(**tokens).last_hidden_state[0, own].mean(0).numpy())
    return np.stack(vectors)


def _sentence_embeddings(encoder: str, phrases: Sequence[str], notify: Callable[[str], None]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(encoder, device="cpu", trust_remote_code=False).float().eval()
    if (network := getattr(model[0], "auto_model", None)) is not None:
        # sentence-transformers does not pass on which weights were missing, so the file is loaded once more.
        modules = Path(encoder, "modules.json")
        place = json.loads(modules.read_bytes())[0]["path"] if modules.exists() else ""
        _, loading = type(network).from_pretrained(encoder, subfolder=place, output_loading_info=True)
        _check_weights(encoder, loading)
        _check_tokenizer(encoder, model.tokenizer, phrases, notify)
        limit = model.max_seq_length
        if cut := [
            f'"{text[:40]}..."' for text in phrases if len(model.tokenizer(text)["input_ids"]) > limit
        ]:
            notify(f"{encoder} reads only the first {limit} tokens of {listed(cut, 3)}")
    return np.stack([model.encode(phrase, show_progress_bar=False) for phrase in phrases])


def _check_weights(encoder: str, loading: dict[str, Any]) -> None:
    """The pooler is not used. Any other weight that the file lacks would be random."""
    if random := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{encoder}: the model's file lacks {len(random)} weights, among them {random[0]}")


def _check_tokenizer(
    encoder: str, tokenizer: Any, texts: Sequence[str], notify: Callable[[str], None]
) -> None:
    """Without its files, transformers makes a tokenizer of special tokens and at most a space."""
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
        raise InputError(f"{encoder}: {NO_TOKENIZER}")
    tokens = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
    if odd := [
        f'"{text[:60]}"' for text, own in zip(texts, tokens, strict=True) if tokenizer.unk_token_id in own
    ]:
        notify(f"{encoder} reads part of {listed(odd, 3)} as its unknown token")


def _encoding(encoder: str, package: str, option: str) -> contextlib.AbstractContextManager[None]:
    if find_spec(package) is None:
        raise InputError(
            f"{encoder}: these class vectors are not cached, and {package} is not installed. "
            f"Install it, or give {option} a .npy file."
        )

    def message(error: Exception) -> str:
        if isinstance(error, InputError):
            return str(error)
        if Path(encoder, "config.json").exists() and not has_tokenizer(
            Path(encoder)
        ):  # transformers 4 fails here
            return f"{encoder}: {NO_TOKENIZER}"
        return (
            f"{option} {encoder}: this encoder cannot be used. Give a model folder, a .npy file, "
            f"or a hub name, which needs the network once.\n{error}"
        )

    return quietly(message)


@contextlib.contextmanager
def quietly(message: Callable[[Exception], str]) -> Iterator[None]:
    """One thread and no library chatter; afterwards the process is as it was, and an unused model is freed.

    Any error becomes an InputError with its `message`.
    """
    import torch

    try:
        with contextlib.ExitStack() as undo:
            from transformers.utils import logging as transformers_logging

            undo.callback(gc.collect)
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.callback(logging.disable, logging.root.manager.disable)
            if transformers_logging.is_progress_bar_enabled():
                undo.callback(transformers_logging.enable_progress_bar)
            torch.set_num_threads(1)
            logging.disable(logging.WARNING)
            transformers_logging.disable_progress_bar()
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                yield
    except Exception as error:  # the hub, safetensors and the tokenizers each raise types of their own
        raise InputError(message(error)) from error
