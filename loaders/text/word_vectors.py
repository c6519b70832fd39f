"""Class names through static word vectors: word2vec, GloVe and fastText. gensim reads the binary formats."""

import codecs
import gzip
import itertools
import re
import statistics
import zlib
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed

SUFFIXES = frozenset({".txt", ".vec", ".bin", ".gz"})
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
PICKLE_MAGIC = b"\x80"
TEXT = re.compile(rb"\d+ \d+\s+\S+( [-+.\deE]+)+ ?\r?\n")
SAMPLED_BYTES = 1 << 16
SAMPLED_LINES = 20  # for the width of a file without a header


def encode_names(path: Path, names: Sequence[str]) -> np.ndarray:
    """float32 [N, D]: the mean over each name's words. A word outside the vocabulary is an InputError."""
    words = dict.fromkeys(word for name in names for word in name.split())
    vectors = _load(path, words)
    if missing := [f'"{word}"' for word in words if word not in vectors]:
        raise InputError(f"{path}: has no vector for the word {listed(missing)}")
    return np.stack([np.mean([vectors[word] for word in name.split()], axis=0) for name in names])


def _load(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(SAMPLED_BYTES)
            if start.startswith(PICKLE_MAGIC):
                raise InputError(
                    f"{path}: is a pickle, which could run code when loaded. Export it with save_word2vec_format."
                )
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(f"{path}: not UTF-8 text; save it as UTF-8")
            is_fasttext = start.startswith(FASTTEXT_MAGIC)
            is_binary = path.name.lower().removesuffix(".gz").endswith(".bin")
            if is_binary and TEXT.match(start):
                raise InputError(
                    f"{path}: holds text, but .bin means the binary format; give it the ending .txt"
                )
            if is_binary or is_fasttext:
                return _from_binary(path, words, is_fasttext)
            file.seek(0)
            return _from_text(path, file, words)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error})") from error


def _from_text(path: Path, file: BufferedIOBase, words: Collection[str]) -> dict[str, np.ndarray]:
    """Only the lines of `words` are parsed, so an odd line elsewhere does no harm. A word's first line counts."""
    top = [line.removeprefix(codecs.BOM_UTF8) for line in itertools.islice(file, SAMPLED_LINES)]
    rows = [fields for line in top if (fields := line.split())]
    has_header = bool(rows) and len(rows[0]) == 2 and all(map(bytes.isdigit, rows[0]))  # GloVe has none
    width = int(rows[0][1]) if has_header else statistics.mode([len(row) - 1 for row in rows] or [0])
    if not width:
        raise InputError(
            f"{path}: not a word2vec, GloVe or fastText file: its lines are not a word and numbers"
        )
    wanted, found = {word.encode(): word for word in words}, {}
    longer: dict[bytes, tuple[int, int]] = {}
    for number, line in enumerate(itertools.chain(top, file), 1):
        first, *rest = line.split(maxsplit=1) or [b""]
        if first not in wanted:
            continue
        if len(values := b"".join(rest).split()) > width:  # a token may hold spaces
            longer.setdefault(first, (number, len(values)))
            continue
        try:
            vector = np.array([float(value) for value in values], np.float32).reshape(width)
        except ValueError:
            raise InputError(
                f'{path}, line {number}: "{wanted[first]}" needs {width} numbers after it'
            ) from None
        found[wanted.pop(first)] = vector
        if not wanted:
            break
    if longer and not found:
        word, (number, count) = next(iter(longer.items()))
        raise InputError(f'{path}, line {number}: "{wanted[word]}" has {count} values, not {width}')
    return found


def _from_binary(path: Path, words: Collection[str], is_fasttext: bool) -> dict[str, np.ndarray]:
    if find_spec("gensim") is None:
        raise InputError(
            f"{path}: the binary format needs gensim, which is missing (4.4 does not build on Python 3.14). "
            "Install it, or give the vectors as .vec or .txt."
        )
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors

    name = str(path.absolute())  # gensim would read a relative name with a colon as an address
    try:
        if is_fasttext:
            vectors = load_facebook_vectors(name)
        else:
            vectors = KeyedVectors.load_word2vec_format(name, binary=True, unicode_errors="replace")
    except Exception as error:  # gensim checks little, so damage surfaces as any built-in type
        raise InputError(f"{path}: not a whole word2vec or fastText file ({error})") from error
    # The vocabulary itself is asked, since fastText would make up a vector for any misspelling.
    return {word: vectors[word] for word in words if word in vectors.key_to_index}
