"""Vectors for classes that a run was not trained with, from an encoder that is seen to fit it."""

from dataclasses import replace
from functools import partial

import numpy as np

from endoshot.engine.plan.vectors import readings
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.text.vector_files import (
    NAME_THEM,
    has_sentences,
    held_classes,
    is_positional,
    is_vector_file,
)
from endoshot.loaders.vectors import ROUNDING, class_vectors, same_vectors

GIVE_VECTORS = f"Give --encoder a .npy file with one row for each class of --classes. {NAME_THEM}"


def kept_classes(record: VariantRecord, classes: Classes) -> dict[int, int]:
    """By their place in `classes`, the run's classes that are there with an unchanged text."""
    known = _rows(record)
    return {
        place: row
        for place, (name, phrase) in enumerate(zip(classes.names, classes.phrases, strict=True))
        if (row := known.get(class_key(name))) is not None
        and (record.settings.embedding == "labels" or phrase in ("", record.classes.phrases[row]))
    }


def without_idle_sentences(record: VariantRecord, classes: Classes) -> Classes:
    """`--head ridge` fits a seen class, and any with `--shots`, to frames. No other sentence can stand in for that."""
    settings, rows, kept = record.settings, _rows(record), kept_classes(record, classes)
    fitted = [
        place
        for place, key in enumerate(map(class_key, classes.names))
        if settings.head == "ridge"
        and key in rows
        and (settings.shots or record.classes.groups[rows[key]] == "seen")
    ]
    if reworded := [classes.names[place] for place in fitted if place not in kept]:
        log.warning(
            f"Leaving the sentence of {listed(reworded)} as in training, since --head ridge learned them from frames"
        )
    phrases = ("" if place in fitted else text for place, text in enumerate(classes.phrases))
    return replace(classes, phrases=tuple(phrases))


def encode_added(
    run: Run, variant: str, classes: Classes, new: list[int], encoder: str | Pretrained
) -> np.ndarray:
    """The vectors of the classes at the places `new`. The encoder must give the run's classes their own."""
    record = run.record.variants[variant]
    embedding = record.settings.embedding
    if not run.vectors_path(variant).exists():
        raise InputError(
            f"{run.vectors_path(variant)} is missing, and without it no encoder can be matched to the run's "
            "classes. Repeat the run's command to restore it."
        )
    trained = run.vectors(variant)
    names, phrases = [classes.names[place] for place in new], [classes.phrases[place] for place in new]
    if new:
        log.info(f"Encoding, as new or changed: {listed(names)}")
    if isinstance(encoder, str) and is_positional(encoder):
        try:
            table = class_vectors(classes.names, classes.phrases, embedding, encoder)
        except InputError as error:
            raise InputError(f"{error}\n{GIVE_VECTORS}") from None
        _check_order(record, trained, classes, table, encoder)
        vectors = table[new]
    else:
        as_released = next(readings(partial(_check_fit, record, trained, names, encoder)))
        if not new:
            return trained[:0]
        vectors = class_vectors(names, phrases, embedding, encoder, as_released=as_released)
    if vectors.shape[1] != trained.shape[1]:
        raise InputError(
            f"the encoder gives {vectors.shape[1]} numbers a class, and the run has {trained.shape[1]}"
        )
    if isinstance(encoder, str) and is_vector_file(encoder) and not has_sentences(encoder):
        # Nothing in the file says which texts it was made from, but a row that the run has is not a new text's.
        own, old = _rows(record), []
        for place, name, vector in zip(new, names, vectors, strict=True):
            row = own.get(class_key(name), place if is_positional(encoder) else len(trained))
            if row < len(trained) and same_vectors(vector, trained[row], ROUNDING):
                old.append(name)
        if old:
            raise InputError(
                f"{encoder} has no new vector for {listed(old)}, only one of the run's own classes'. {GIVE_VECTORS}"
            )
    return vectors


def _rows(record: VariantRecord) -> dict[str, int]:
    return {class_key(name): row for row, name in enumerate(record.classes.names)}


def _check_fit(
    record: VariantRecord,
    trained: np.ndarray,
    changed: list[str],
    encoder: str | Pretrained,
    as_released: bool,
) -> bool:
    """Returns `as_released` if, so read, all of the run's classes with a text or a vector get their own."""
    names, embedding = record.classes.names, record.settings.embedding
    phrases = record.classes.phrases if embedding == "phrases" else [""] * len(names)
    if isinstance(encoder, str) and is_vector_file(encoder):
        anew = set(map(class_key, changed))
        rows = [row for row in held_classes(encoder, names, phrases) if class_key(names[row]) not in anew]
    else:
        rows = [row for row, phrase in enumerate(phrases) if phrase or embedding == "labels"]
    if rows:
        tried, texts = [names[row] for row in rows], [phrases[row] for row in rows]
        now = class_vectors(tried, texts, embedding, encoder, as_released=as_released)
        _insist_on_same(encoder if isinstance(encoder, str) else encoder.name, tried, now, trained[rows])
    return as_released


def _check_order(
    record: VariantRecord, trained: np.ndarray, classes: Classes, table: np.ndarray, file: str
) -> None:
    """The rows of the classes that the run knows show whether a .npy file follows `classes`."""
    kept = kept_classes(record, classes)
    for place, row in kept.items():
        if same_vectors(table[place], trained[row], ROUNDING):
            continue
        for name, vector in zip(record.classes.names, trained, strict=True):
            if same_vectors(table[place], vector, ROUNDING):
                raise InputError(
                    f"{file} is not in the order of --classes: row {place + 1} is the vector of {name}, "
                    f"not of {classes.names[place]}. {GIVE_VECTORS}"
                )
    _insist_on_same(file, [classes.names[p] for p in kept], table[list(kept)], trained[list(kept.values())])


def _insist_on_same(encoder: str, names: list[str], now: np.ndarray, trained: np.ndarray) -> None:
    rows = zip(names, now, trained, strict=True)
    if differing := [name for name, one, was in rows if not same_vectors(one, was, ROUNDING)]:
        raise InputError(
            f"{encoder} gives {listed(differing)} other vectors than the run was trained with, so new classes would "
            "not fit in. Give --encoder the one that the run had, as it was then."
        )
