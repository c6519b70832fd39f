"""Whether a model's tokenizer can read the texts that it is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log

NO_TOKENIZER = "its tokenizer is missing, so all texts would read alike. Save it into that folder too."


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def check_texts(tokenizer: Any, texts: Sequence[str], limit: int, prompt: str = "") -> None:
    """Raise InputError if a text behind `prompt` has over `limit` tokens, or has no word that the tokenizer knows."""
    # Without its files, transformers makes a tokenizer of special tokens and at most a space.
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
        raise InputError(NO_TOKENIZER)
    check_lengths({text: tokenizer(prompt + text)["input_ids"] for text in texts}, limit)
    words = {text: tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts}
    odd = [text for text in texts if tokenizer.unk_token_id in words[text]]
    known = {text: tokenizer.decode(words[text], skip_special_tokens=True) for text in odd}
    if unread := [text for text in odd if not any(map(str.isalnum, known[text]))]:
        raise InputError(f"it knows no word of {_quoted(unread)}. Reword that, or choose another encoder.")
    if odd:
        log.warning(f"The encoder reads part of {_quoted(odd)} as its unknown token")


def check_lengths(tokens: Mapping[str, Sequence[int]], limit: int) -> None:
    if cut := [text for text in tokens if len(tokens[text]) > limit]:
        raise InputError(
            f"it reads only {limit} tokens, and would lose the end of {_quoted(cut)}. Shorten the text, or give "
            "the class several sentences."
        )


def _quoted(texts: Sequence[str]) -> str:
    return listed([f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."' for text in texts], 3)
