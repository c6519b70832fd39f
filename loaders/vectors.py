"""Class vectors from names or sentences, cached per text, and their normalisation."""

import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endoshot.loaders.common.checksum import read_cached, write_cached
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.log import diverted, log
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.locate import hub_name, is_code
from endoshot.loaders.tables.classes import sentences
from endoshot.loaders.text import encoders, word_vectors
from endoshot.loaders.text.vector_files import is_vector_file, read_vector_file

FORMAT = 2  # raise it when the vector that a text gives changes
ROUNDING = 1e-3  # between two vectors of one text; it leaves room for a file of float16
NORMALIZATIONS = ("raw", "zscore", "zscore-vector")


@dataclass(frozen=True)
class Normalization:
    """A normalisation fitted to one classes table. It is saved with the model, for classes added later.

    `mean` and `std` are float32 [D]: zeros and ones unless `kind` is `zscore` or the vectors are
    centred. A constant dimension has std 0, and becomes 0 for every class.
    """

    kind: str
    mean: np.ndarray
    std: np.ndarray

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Normalise [C, D] into float32 [C, D]. No row's result depends on another row."""
        if vectors.shape[1] != len(self.mean):
            raise InputError(
                f"the class vectors have {vectors.shape[1]} dimensions, the model's {len(self.mean)}"
            )
        centred, std = vectors.astype(np.float64) - self.mean, self.std
        if self.kind == "zscore-vector":
            mean, std = (moment[:, None] for moment in _moments(centred, axis=1))
            centred -= mean
        return np.divide(centred, std, out=np.zeros_like(centred), where=std != 0).astype(np.float32)


def fit_normalization(vectors: np.ndarray, kind: str, centred: bool = False) -> Normalization:
    """Fit `raw`, `zscore` (per dimension, across classes) or `zscore-vector` (within each vector).

    With `centred`, every kind first takes off the mean across classes.
    """
    if kind not in NORMALIZATIONS:
        raise InputError(f"--normalize {kind}: choose one of {', '.join(NORMALIZATIONS)}")
    if kind == "zscore":
        return Normalization(kind, *(moment.astype(np.float32) for moment in _moments(vectors, axis=0)))
    mean = _moments(vectors, axis=0)[0] if centred else np.zeros(vectors.shape[1])
    return Normalization(kind, mean.astype(np.float32), np.ones(vectors.shape[1], np.float32))


def name_as_words(name: str) -> str:
    """`SpecimenBag`, `specimen_bag` and `Specimen-Bag` all as "specimen bag"; `CTScan` as "ct scan"."""
    spaced = ""
    for before, letter, after in zip(f" {name}", name, f"{name[1:]} ", strict=False):
        starts_word = letter.isupper() and (before.islower() or (before.isupper() and after.islower()))
        spaced += f" {letter}" if starts_word else letter
    return re.sub(r"[\s_-]+", " ", spaced).strip().lower()


def class_vectors(
    names: Sequence[str],
    phrases: Sequence[str],
    embedding: str,
    encoder: str | Pretrained,
    notify: Callable[[str], None] | None = None,
    as_released: bool = False,
) -> np.ndarray:
    """float32 [C, D] for the classes' names (`embedding` is `labels`) or their sentences (`phrases`).

    `encoder` is a hub name, a model folder, a `.npy` or `.npz` file of vectors, a model with a text tower or, for
    names, a file of static word vectors. A class with several sentences gets the mean of their vectors. Texts that
    this encoder has met before come from the cache, without loading it. `notify` gets the messages in place of the log.

    `as_released` is for a stored run. It reads text as earlier releases did: unchecked, with its capitals, and
    through BERT's or Sentence-BERT's path for any hub name or folder.
    """
    if notify:
        with diverted(notify):
            return class_vectors(names, phrases, embedding, encoder, as_released=as_released)
    encoder = os.fspath(encoder) if isinstance(encoder, os.PathLike) else encoder
    if embedding not in ("labels", "phrases"):
        raise InputError(f"--embedding {embedding}: choose labels or phrases")
    if not encoder:
        raise InputError(f"the encoder for {embedding} has an empty name")
    if isinstance(encoder, str) and is_vector_file(encoder):
        found = read_vector_file(encoder, names, phrases if embedding == "phrases" else ())
        return _checked(found, names, encoder)
    title, identity, encode = _encoder(encoder, embedding, as_released)
    texts = class_texts(names, phrases, embedding)

    folder = cache_dir("vectors") / _hash([FORMAT, *identity])
    paths = {text: folder / f"{_hash(text)}.f32" for own in texts for text in own}
    vectors = {}
    for text, path in paths.items():
        if content := read_cached(path):
            vectors[text] = np.frombuffer(content, "<f4")
        elif path.exists():
            log.warning(f"The cached class vector {path} is damaged; rebuilding it")
    if missing := [text for text in paths if text not in vectors]:
        words = f": {listed(missing)}" if embedding == "labels" else ""
        log.info(f"Encoding {len(missing)} {embedding} with {title}{words}")
        for text, vector in zip(missing, _in_step(folder, missing, encode, title), strict=True):
            vectors[text] = vector
            write_cached(paths[text], vector.astype("<f4").tobytes())
    return _checked(np.stack([np.mean([vectors[text] for text in own], 0) for own in texts]), names, title)


def class_texts(names: Sequence[str], phrases: Sequence[str], embedding: str) -> list[list[str]]:
    """What an encoder is to read for each class. Raises InputError if that is nothing."""
    texts = [[name_as_words(n)] for n in names] if embedding == "labels" else list(map(sentences, phrases))
    if silent := [name for name, own in zip(names, texts, strict=True) if not all(own)]:
        who = f"class {silent[0]} has" if len(silent) == 1 else f"each of the classes {listed(silent)} has"
        lack = "word in its name" if embedding == "labels" else "phrase: write one, or use --embedding labels"
        raise InputError(f"{who} no {lack}")
    return texts


def same_vectors(a: np.ndarray, b: np.ndarray, rounding: float = 1e-4) -> bool:
    """Up to the rounding of another machine's encoder. What is not finite equals nothing."""
    if a.shape != b.shape or not np.isfinite(b).all():
        return False
    return not a.size or np.allclose(a, b, rounding, rounding * np.abs(b).mean())


def identical_classes(names: Sequence[str], vectors: np.ndarray) -> str:
    """Those that no model can tell apart, as their vectors differ by rounding at most. Empty if there are none."""
    along = vectors @ np.random.default_rng(0).standard_normal(vectors.shape[1])
    order = np.argsort(along).tolist()  # equal vectors become neighbours
    groups = [order[:1]]
    for a, b in itertools.pairwise(order):
        if not same_vectors(vectors[a], vectors[b], 1e-5):
            groups.append([])
        groups[-1].append(b)
    twins = sorted(sorted(group) for group in groups if len(group) > 1)
    return listed([f"({listed([names[row] for row in rows], 4)})" for rows in twins], 4)


def vector_warnings(names: Sequence[str], vectors: np.ndarray) -> list[str]:
    """For a run that began before identical vectors were refused."""
    twins = identical_classes(names, vectors)
    return [f"classes with identical vectors get the same scores: {twins}"] if twins else []


def _encoder(
    encoder: str | Pretrained, embedding: str, as_released: bool
) -> tuple[str, list[object], Callable[[list[str]], np.ndarray]]:
    """Its name for messages, what its vectors are cached by, and a call that takes texts."""
    if isinstance(encoder, Pretrained) or is_code(encoder):
        from endoshot.loaders.pretrained.model import behaviour, describe, encode_texts  # needs torch

        model = encoder if isinstance(encoder, Pretrained) else describe(encoder, None)
        tower = functools.partial(encode_texts, model, as_released=as_released)
        return model.name, ["tower", model.revision, as_released, *behaviour(model)], tower
    local = Path(os.path.expanduser(encoder))
    if not local.exists() and (encoder.startswith(("/", ".", "~")) or local.suffix in word_vectors.SUFFIXES):
        raise InputError(f"{encoder}: the encoder's file or folder is missing")
    if local.is_file() and embedding == "phrases":
        raise InputError(f"{encoder}: a phrase encoder is a hub name, a folder, or a .npy or .npz file")
    identity: list[object] = [embedding, _state(local) if local.exists() else encoder]
    if local.is_file():
        return encoder, identity, functools.partial(word_vectors.encode_names, local)
    name = str(local) if local.exists() else hub_name(encoder)
    encode = functools.partial(encoders.encode, name, embedding, as_released=as_released)
    return encoder, [*identity, as_released], encode


def _in_step(
    folder: Path, texts: list[str], encode: Callable[[list[str]], np.ndarray], title: str
) -> np.ndarray:
    """A hub name may come to mean other weights, so the first text of its cache is encoded again, and compared."""
    if not (content := read_cached(path := folder / "first.json")):
        vectors = encode(texts)
        write_cached(path, json.dumps([texts[0], vectors[0].tolist()]).encode())
        return vectors
    first, cached = json.loads(content)
    vectors = encode([*texts, first])
    if not same_vectors(vectors[-1], np.array(cached), ROUNDING):
        raise InputError(
            f"{title} has changed since its vectors were cached, so new texts would not fit them. "
            f"Name a folder with the model as it was, or delete {folder} to encode all texts anew"
        )
    return vectors[:-1]


def _moments(vectors: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Mean and population std. Constancy is tested exactly, as a rounded mean leaves a std."""
    wide = vectors.astype(np.float64)
    return wide.mean(axis), np.where(np.ptp(wide, axis) == 0, 0, wide.std(axis))


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def _state(encoder: Path) -> list[object]:
    """A local encoder's place, and the size and times of each of its files."""
    encoder = encoder.resolve()
    statuses = {str(file): file.stat() for file in sorted([encoder, *encoder.rglob("*")]) if file.is_file()}
    return [(file, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for file, own in statuses.items()]


def _checked(vectors: np.ndarray, names: Sequence[str], encoder: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        vectors = np.array(vectors, np.float32, order="C")
    if rows := np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist():
        more = f", nor are {len(rows) - 1:,} more" if len(rows) > 1 else ""
        raise InputError(
            f"{encoder}: row {rows[0] + 1}, the vector of class {names[rows[0]]}, is not finite{more}"
        )
    return vectors
