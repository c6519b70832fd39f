"""A variant's class vectors: those that it began with, and no others than its neighbours' for the same texts."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.run.folder import Run, digest, vectors_key
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.settings import Settings
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.pretrained import model_names
from endoshot.loaders.pretrained.locate import is_code
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.text.vector_files import NAME_THEM, has_sentences, is_vector_file
from endoshot.loaders.vectors import identical_classes, same_vectors

T = TypeVar("T")


class Encoded(NamedTuple):
    name: str
    settings: Settings
    classes: Classes
    vectors: np.ndarray


def continued_vectors(variant: Variant, encode: Callable[..., np.ndarray], earlier: Run | None) -> np.ndarray:
    """For a variant whose own are not yet set. A resumed one needs no hub for them, unless their file is lost."""
    if earlier is None or variant.name not in earlier.record.variants:
        return _new_vectors(variant, encode)
    name, encoder = variant.name, variant.settings.encoder
    began_with, stored = earlier.record.variants[name].settings.encoder, stored_vectors(earlier, name)
    if stored is not None and _were_trained_on(replace(variant, vectors=stored), earlier) is not False:
        is_local = (is_code(one) or os.path.exists(os.path.expanduser(one)) for one in model_names(encoder))
        may_differ = encoder != began_with or any(is_local)
        if not may_differ or any(same_vectors(fresh, stored) for fresh in readings(encode)):
            return stored
    else:
        for fresh in readings(encode):
            if verdict := _were_trained_on(replace(variant, vectors=fresh), earlier):
                return fresh
            if verdict is None:
                raise InputError(
                    f"{earlier.vectors_path(name)} is lost, and nothing else in the run shows which class vectors "
                    f"{name} began with. Restore it, or choose another --out."
                )
    raise InputError(
        f"{earlier.folder} holds a different run: the class vectors of {name} came from {began_with}, and "
        f"{encoder} now gives others. Choose another --out."
    )


def _new_vectors(variant: Variant, encode: Callable[..., np.ndarray]) -> np.ndarray:
    settings = variant.settings
    if unused_sentences(settings):
        raise InputError(
            f"variant {variant.name!r}: `phrases` would change nothing, as the vectors come from {settings.encoder}. "
            f"Leave them out, or set `phrase_encoder` to a model or to a file that has these sentences. {NAME_THEM}"
        )
    vectors = encode()
    unshuffled = replace(variant, vectors=vectors, settings=replace(settings, shuffle_text=False))
    normalized = Job(unshuffled, 0).class_vectors()[0]
    if settings.compares_directly:  # a cosine does not see their length
        normalized /= np.linalg.norm(normalized, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    for own, when in ((vectors, ""), (normalized, " once they are normalised")):
        if twins := identical_classes(variant.classes.names, own):
            raise InputError(
                f"variant {variant.name!r}: {settings.encoder} gives these classes identical vectors{when}, so no "
                f"model could tell them apart: {twins}. Give each a text or a vector of its own, or merge them."
            )
    return vectors


def readings(encode: Callable[..., T]) -> Iterator[T]:
    """`encode` as text is read today, and then as earlier releases read it. If both fail, today's error."""
    errors = []
    for as_released in (False, True):
        try:
            yield encode(as_released=as_released)
        except InputError as error:
            errors.append(error)
    if len(errors) == 2:
        raise errors[0]


def compare_vectors(variants: Sequence[Variant], earlier: Run | None) -> None:
    """Refuse two variants whose encoder has one name but not one meaning, as their comparison would hide that."""
    own = [Encoded(one.name, one.settings, one.classes, one.vectors) for one in variants]
    recorded = earlier.record.variants if earlier else {}
    new = [one for one in own if one.name not in recorded]
    others = [one for one in own if one.name in recorded]
    for name in recorded.keys() - {one.name for one in own} if new else ():
        record, stored = recorded[name], stored_vectors(earlier, name) if earlier else None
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
    others, new = _distinct(others), _distinct(new)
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


def _distinct(variants: list[Encoded]) -> list[Encoded]:
    """The first of each kind. Most of a sweep's members are of one."""
    kinds: dict[object, Encoded] = {}
    for one in variants:
        key = one.settings.embedding, one.settings.encoder, one.classes.phrases, one.vectors.tobytes()
        kinds.setdefault(key, one)
    return list(kinds.values())


def unused_sentences(settings: Settings) -> list[str]:
    """A warning, if the variant's own sentences cannot reach its vectors. A new variant is refused for that."""
    if settings.phrases and settings.embedding == "phrases" and is_vector_file(file := settings.encoder):
        warning = f"the sentences given for {listed(settings.phrases)} change nothing: the vectors are those in {file}"
        return [] if has_sentences(file) else [warning]
    return []


def _same_encoder(a: Settings, b: Settings) -> bool:
    return (a.embedding, a.encoder) == (b.embedding, b.encoder)


def stored_vectors(run: Run, name: str) -> np.ndarray | None:
    with contextlib.suppress(FileNotFoundError, InputError):
        return run.vectors(name)
    return None


def _were_trained_on(variant: Variant, run: Run) -> bool | None:
    """By their fingerprint, or else by a replicate's weights: another machine's encoder rounds otherwise, and
    format 1 kept no fingerprint. None if there is neither.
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
