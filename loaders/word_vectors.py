"""Class names through static word vectors, read by gensim: word2vec, GloVe and fastText."""

import gzip
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.loaders.errors import InputError, refuse

SUFFIXES = frozenset({".txt", ".vec", ".bin", ".gz"})
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
PICKLE_MAGIC = b"\x80"


def encode_names(path: Path, names: Sequence[str]) -> np.ndarray:
    """float32 [N, D]: the mean over each name's words. A word outside the vocabulary is an InputError."""
    vectors = _load(path)
    words = dict.fromkeys(word for name in names for word in name.split())
    # The vocabulary itself is asked, since fastText would make up a vector for any misspelling.
    refuse(
        [f'{path}: has no vector for the word "{word}"' for word in words if word not in vectors.key_to_index]
    )
    return np.stack([np.mean([vectors[word] for word in name.split()], axis=0) for name in names])


def _load(path: Path) -> Any:
    if find_spec("gensim") is None:
        raise InputError(f"{path}: these class vectors are not cached, and gensim is not installed")
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors

    name = str(path.absolute())  # gensim would read a relative name with a colon as an address
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            first_line = file.readline(100)
        if first_line.startswith(FASTTEXT_MAGIC):
            return load_facebook_vectors(name)
        if first_line.startswith(PICKLE_MAGIC):
            raise InputError(
                f"{path}: is a pickle, which could run code when loaded. Export it with save_word2vec_format."
            )
        fields = first_line.split()
        has_header = len(fields) == 2 and all(field.isdigit() for field in fields)  # GloVe has none
        binary = path.name.lower().removesuffix(".gz").endswith(".bin")
        return KeyedVectors.load_word2vec_format(name, binary=binary, no_header=not has_header)
    except InputError:
        raise
    except Exception as error:  # gensim checks little, so damage surfaces as any built-in type
        raise InputError(f"{path}: not a whole word2vec, GloVe or fastText file ({error})") from error
