"""A variant's class vectors: those that it began with, and no others than its neighbours' for the same texts."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.run.folder import Run, digest, vectors_key
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.settings import Settings
from endoshot.loaders.classes import Classes
from endoshot.loaders.errors import InputError, listed
from endoshot.loaders.vector_files import NAME_THEM, has_sentences, is_vector_file
from endoshot.loaders.vectors import same_vectors


class Encoded(NamedTuple):
    name: str
    settings: Settings
    classes: Classes
    vectors: np.ndarray


def continued_vectors(variant: Variant, encode: Callable[[], np.ndarray], earlier: Run | None) -> np.ndarray:
    """For a variant whose own are not yet set. A resumed one needs no hub for them, unless their file is lost."""
    if earlier is None or variant.name not in earlier.record.variants:
        return encode()
    name, encoder = variant.name, variant.settings.encoder
    began_with, stored = earlier.record.variants[name].settings.encoder, _stored(earlier, name)
    if stored is not None and _were_trained_on(replace(variant, vectors=stored), earlier) is not False:
        may_differ = encoder != began_with or Path(encoder).expanduser().exists()
        if not may_differ or same_vectors(encode(), stored):
            return stored
    elif verdict := _were_trained_on(replace(variant, vectors=(fresh := encode())), earlier):
        return fresh
    elif verdict is None:
        raise InputError(
            f"{earlier.vectors_path(name)} is lost, and nothing else in the run shows which class vectors {name} "
            "began with. Restore it, or choose another --out."
        )
    raise InputError(
        f"{earlier.folder} holds a different run: the class vectors of {name} came from {began_with}, and "
        f"{encoder} now gives others. Choose another --out."
    )


def compare_vectors(variants: Sequence[Variant], earlier: Run | None) -> None:
    """Refuse two variants whose encoder has one name but not one meaning, as their comparison would hide that."""
    own = [Encoded(one.name, one.settings, one.classes, one.vectors) for one in variants]
    recorded = earlier.record.variants if earlier else {}
    new = [one for one in own if one.name not in recorded]
    others = [one for one in own if one.name in recorded]
    for name in recorded.keys() - {one.name for one in own} if new else ():
        record, stored = recorded[name], _stored(earlier, name) if earlier else None
        if stored is not None:
            others.append(Encoded(name, record.settings, record.classes, stored))
        elif earlier and any(
            _same_encoder(one.settings, record.settings)
            and digest([one.vectors]) != earlier.record.fingerprints.get(vectors_key(name))
            for one in new
        ):
            raise InputError(
                f"{earlier.vectors_path(name)} is lost or damaged, and {record.settings.encoder} may now give other "
                f"class vectors. Repeat the command of {name} first, which restores it, or choose another --out."
            )
    for a, b in itertools.chain(itertools.product(others, new), itertools.combinations(new, 2)):
        if not _same_encoder(a.settings, b.settings):
            continue
        texts = zip(a.classes.phrases, b.classes.phrases, strict=True)
        same = np.array([x == y or a.settings.embedding == "labels" for x, y in texts])
        if a.vectors.shape != b.vectors.shape or not same_vectors(a.vectors[same], b.vectors[same]):
            raise InputError(
                f"{a.settings.encoder} now gives other class vectors than it gave {a.name}, so {b.name} would differ "
                "from that in more than its settings. Restore them, or choose another --out."
            )
        if is_vector_file(a.settings.encoder) and not same.all():
            raise InputError(
                f"{a.name} and {b.name} have different sentences for {listed(np.array(a.classes.names)[~same])}, but "
                f"the same file of vectors, {a.settings.encoder}. Give each its own. {NAME_THEM}"
            )


def unused_sentences(settings: Settings) -> list[str]:
    """A warning, if the variant's own sentences cannot be seen to reach its vectors."""
    if settings.phrases and settings.embedding == "phrases" and is_vector_file(file := settings.encoder):
        warning = f"the sentences given for {listed(settings.phrases)} change nothing: the vectors are those in {file}"
        return [] if has_sentences(file) else [warning]
    return []


def _same_encoder(a: Settings, b: Settings) -> bool:
    return (a.embedding, a.encoder) == (b.embedding, b.encoder)


def _stored(run: Run, name: str) -> np.ndarray | None:
    with contextlib.suppress(FileNotFoundError, InputError):
        return run.vectors(name)
    return None


def _were_trained_on(variant: Variant, run: Run) -> bool | None:
    """By their fingerprint, or else by a replicate's weights: another machine's encoder rounds otherwise, and the
    first release kept no fingerprint. None if there is neither.
    """
    fingerprint = run.record.fingerprints.get(vectors_key(variant.name))
    if fingerprint == digest([variant.vectors]):
        return True
    for number in run.finished(variant.name):
        with contextlib.suppress(FileNotFoundError, InputError):
            tensors, _ = read_tensors(run.replicate(variant.name, number).weights)
            vectors, fitted = Job(variant, number).class_vectors()
            now = {"class_vectors": vectors, "normalization.mean": fitted.mean}
            return all(same_vectors(array, tensors[key].numpy(), 1e-3) for key, array in now.items())
    return None if fingerprint is None else False
