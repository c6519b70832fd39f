"""Vectors for classes that a run was not trained with, from an encoder that is seen to fit it."""

from pathlib import Path

import numpy as np

from endoshot.engine.notices import notify
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.loaders.classes import Classes, class_key
from endoshot.loaders.errors import InputError, listed
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.vector_files import NAME_THEM, has_sentences, is_positional, is_vector_file
from endoshot.loaders.vectors import class_vectors, same_vectors

GIVE_VECTORS = f"Give --encoder a .npy file with one row for each class of --classes. {NAME_THEM}"


def kept_classes(record: VariantRecord, classes: Classes) -> dict[int, int]:
    """By their place in `classes`, the run's classes that are there with an unchanged text."""
    known = {class_key(name): row for row, name in enumerate(record.classes.names)}
    return {
        place: row
        for place, (name, phrase) in enumerate(zip(classes.names, classes.phrases, strict=True))
        if (row := known.get(class_key(name))) is not None
        and (record.settings.embedding == "labels" or phrase in ("", record.classes.phrases[row]))
    }


def encode_added(
    run: Run, variant: str, classes: Classes, new: list[int], encoder: str | Pretrained, is_given: bool
) -> np.ndarray:
    """The vectors of the classes at the places `new`. An encoder that `is_given` is meant for this table."""
    record = run.record.variants[variant]
    embedding = record.settings.embedding
    own = {class_key(name): row for row, name in enumerate(record.classes.names)}
    names, phrases = [classes.names[place] for place in new], [classes.phrases[place] for place in new]
    notify(f"Encoding, as new or changed: {listed(names)}")
    if not run.vectors_path(variant).exists():
        if is_vector_file(encoder):
            raise InputError(
                f"{run.vectors_path(variant)} is missing, and without it {encoder} cannot be matched to the run's "
                "classes. Repeat the run's command to restore it."
            )
        return class_vectors(names, phrases, embedding, encoder, notify)
    trained = run.vectors(variant)
    if isinstance(encoder, str) and is_positional(encoder):
        try:
            table = class_vectors(classes.names, classes.phrases, embedding, encoder, notify)
        except InputError as error:
            raise InputError(f"{error}\n{GIVE_VECTORS}") from None
        _check_order(record, trained, classes, table, encoder, is_given)
        vectors = table[new]
    else:
        vectors = class_vectors(names, phrases, embedding, encoder, notify)
        _check_encoder(record, trained, encoder, is_given)
    if isinstance(encoder, Pretrained) or not is_vector_file(encoder) or has_sentences(encoder):
        return vectors

    # Nothing in the file says which texts it was made from, but a row that the run has is not a new text's.
    def is_old(place: int, vector: np.ndarray) -> bool:
        row = own.get(class_key(classes.names[place]), place if is_positional(encoder) else len(own))
        return row < len(trained) and same_vectors(vector, trained[row])

    if old := [classes.names[p] for p, vector in zip(new, vectors, strict=True) if is_old(p, vector)]:
        _doubt(f"{encoder} has no new vector for {listed(old)}, only one of the run's own classes'", is_given)
    return vectors


def _check_encoder(
    record: VariantRecord, trained: np.ndarray, encoder: str | Pretrained, is_given: bool
) -> None:
    """A local one may have changed since training. It is tried on the run's first class."""
    if isinstance(encoder, Pretrained) or not Path(encoder).expanduser().exists():
        return
    classes, embedding = record.classes, record.settings.embedding
    try:
        now = class_vectors(classes.names[:1], classes.phrases[:1], embedding, encoder, notify)
    except InputError:  # a file of the new classes alone
        return
    if not same_vectors(now, trained[:1]):
        _doubt(f"{encoder} gives {classes.names[0]} another vector than the run was trained with", is_given)


def _check_order(
    record: VariantRecord, trained: np.ndarray, classes: Classes, table: np.ndarray, file: str, is_given: bool
) -> None:
    """The rows of the classes that the run knows show whether a .npy file follows `classes`."""
    kept = kept_classes(record, classes)
    differing = [place for place, row in kept.items() if not same_vectors(table[place], trained[row])]
    for place in differing:
        for name, vector in zip(record.classes.names, trained, strict=True):
            if same_vectors(table[place], vector):
                raise InputError(
                    f"{file} is not in the order of --classes: row {place + 1} is the vector of {name}, "
                    f"not of {classes.names[place]}. {GIVE_VECTORS}"
                )
    if differing:
        names = listed(classes.names[place] for place in differing)
        _doubt(f"{file} gives {names} other vectors than the run was trained with", is_given)


def _doubt(cause: str, is_given: bool) -> None:
    """The user vouches for an encoder that they name."""
    if not is_given:
        raise InputError(
            f"{cause}. Name an encoder that fits with --encoder; a .npy file needs a row for each of --classes."
        )
    notify(f"Warning: {cause}, so the scores of new classes may mean nothing")
