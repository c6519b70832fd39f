"""Class vectors that another program computed: a .npy file in table order, or a .npz file that names its classes."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.tables.classes import class_key, sentences

MAX_WIDTH = 65_536
MAX_BYTES = 1 << 30  # of a .npz file, unpacked
NAME_THEM = "A .npz file can name its classes and sentences: see docs/class-vectors.md."


def is_vector_file(encoder: object) -> bool:
    return isinstance(encoder, str) and Path(encoder).suffix.lower() in (".npy", ".npz")


def is_positional(encoder: object) -> bool:
    """Whether its rows belong to classes by nothing but their order."""
    return isinstance(encoder, str) and Path(encoder).suffix.lower() == ".npy"


def read_vector_file(encoder: str, names: Sequence[str], phrases: Sequence[str]) -> np.ndarray:
    """A row for each of `names`. If the file has sentences, they must be `phrases`, where those are given."""
    path = Path(os.path.expanduser(encoder))
    if is_positional(encoder):
        return _checked(path, map_array(path), len(names))
    own_names, vectors, own_phrases = _named(path)
    rows: dict[str, int] = {}
    for row, name in enumerate(own_names):
        if rows.setdefault(class_key(name), row) != row:
            raise InputError(f"{path}: has two vectors for class {name}")
    if missing := [name for name in names if class_key(name) not in rows]:
        raise InputError(f"{path}: has no vector for {listed(missing)}; it has {listed(own_names)}")
    order = [rows[class_key(name)] for name in names]
    texts = zip(names, phrases, order, strict=False) if own_phrases else ()
    if changed := [name for name, phrase, row in texts if not _fits(phrase, own_phrases[row])]:
        raise InputError(f"{path}: was made from another sentence for {listed(changed)}; encode it again")
    return vectors[order]


def has_sentences(encoder: str) -> bool:
    return not is_positional(encoder) and bool(_named(Path(os.path.expanduser(encoder)))[2])


def held_classes(encoder: str, names: Sequence[str], phrases: Sequence[str]) -> list[int]:
    """The places of the classes that a .npz file has; with these sentences, where both have any."""
    own_names, _, own_phrases = _named(Path(os.path.expanduser(encoder)))
    stored = dict(zip_longest(map(class_key, own_names), own_phrases))  # None for a file without sentences
    held = [place for place, name in enumerate(names) if class_key(name) in stored]
    return [at for at in held if not own_phrases or _fits(phrases[at], stored[class_key(names[at])])]


def _fits(phrase: str, stored: str) -> bool:
    return not phrase or " ".join(sentences(phrase)).split() == stored.split()


def map_array(path: Path) -> np.ndarray:
    """Mapped read-only, so that a wrong shape is refused unread. This reader never unpickles."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable .npy array of numbers ({error})") from error


def _named(path: Path) -> tuple[list[str], np.ndarray, list[str]]:
    """The names, the vectors, and the sentences if it has any."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise InputError(f"unpacks to {size:,} bytes; the limit is {MAX_BYTES:,}")
        with np.load(path, allow_pickle=False) as content:
            arrays = {name: np.asarray(array) for name, array in content.items()}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        advice = "; save texts as a list of str" if "pickle" in str(error) else ""
        raise InputError(f"{path}: not a readable .npz file of numbers and texts ({error}){advice}") from None
    if "names" not in arrays:
        if len({array.shape for array in arrays.values()}) != 1 or next(iter(arrays.values())).ndim != 1:
            raise InputError(
                f"{path}: needs the arrays `names` and `vectors`, or one vector under each class's name; "
                f"it has {listed(arrays) or 'nothing'}"
            )
        return list(arrays), _checked(path, np.stack(list(arrays.values())), len(arrays)), []
    names, phrases = (arrays.get(key, np.array([], str)) for key in ("names", "phrases"))
    if any(texts.dtype.kind != "U" or texts.ndim != 1 for texts in (names, phrases)):
        raise InputError(f"{path}: `names` and `phrases` must be lists of str")
    if "vectors" not in arrays or len(phrases) not in (0, len(names)):
        raise InputError(f"{path}: needs `vectors`, and `phrases` if any, with an entry for each of `names`")
    return names.tolist(), _checked(path, arrays["vectors"], len(names)), phrases.tolist()


def _checked(path: Path, vectors: np.ndarray, classes: int) -> np.ndarray:
    if vectors.dtype.kind not in "fiub":
        raise InputError(f"{path}: holds {vectors.dtype}, not real numbers")
    if vectors.ndim != 2 or len(vectors) != classes or not vectors.shape[1]:
        raise InputError(
            f"{path}: has shape {vectors.shape}, but needs one row for each of {classes} classes"
        )
    if vectors.shape[1] > MAX_WIDTH:
        raise InputError(f"{path}: {vectors.shape[1]:,} dimensions are over the limit of {MAX_WIDTH:,}")
    return vectors
