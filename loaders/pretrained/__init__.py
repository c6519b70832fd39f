"""Finding and loading pretrained image models, and files of features. This record needs no torch."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar, TypeVarTuple

NPY, OWN, OPEN_CLIP, SEVERAL = "npy", "own code", "open_clip", "side by side"
JOINER = " + "
OPEN_CLIP_CONFIG = "open_clip_config.json"
# Where they are not named as the library is.
PACKAGES = {OPEN_CLIP: ("open_clip_torch", "timm"), SEVERAL: ("transformers", "open_clip_torch", "timm")}
Key = TypeVarTuple("Key")
Loaded = TypeVar("Loaded")
_kept: ContextVar[dict[object, Any]] = ContextVar("kept")


@contextmanager
def keeping_models(keeper: dict[object, Any] | None = None) -> Iterator[None]:
    """Meanwhile each model is loaded only once, and shared: nobody may move or change it.

    The models in a `keeper` stay there afterwards.
    """
    kept = {} if keeper is None else keeper
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        if kept and keeper is None:
            kept.clear()
            gc.collect()


def once(load: Callable[[*Key], Loaded]) -> Callable[[*Key], Loaded]:
    """`load`, with its results kept within `keeping_models`."""

    def load_or_reuse(*key: *Key) -> Loaded:
        kept = _kept.get({})
        if (load, key) not in kept:
            kept[load, key] = load(*key)
        return kept[load, key]

    return load_or_reuse


def library_versions(*names: str) -> dict[str, str]:
    """Of those that are installed, without importing them."""
    packages = [package for name in names for package in PACKAGES.get(name, [name])]
    return {name: found.version for name in packages for found in list(metadata.distributions(name=name))[:1]}


def is_feature_file(name: object) -> bool:
    return str(name).lower().endswith(".npy")


def model_names(name: str) -> list[str]:
    """Those of `A+B`, or the one. With spaces around the plus, a path may have a plus of its own."""
    if is_feature_file(name) or os.path.exists(os.path.expanduser(name)):
        return [name]
    return [one.strip() for one in name.split(JOINER if JOINER in name else "+")]


@dataclass(frozen=True)
class Pretrained:
    """What a run records of a pretrained model, or of a file of features. It is enough to load that again."""

    name: str
    """A hub name, an absolute path, or `module:name`; or several with JOINER between them."""
    library: str
    """`transformers`, `timm`, OPEN_CLIP, OWN, SEVERAL or NPY."""
    revision: str
    """The hub's commit, or a digest of the files or weights."""
    width: int
    size: int = 0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    deviation: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The standard deviation. Both are for pixels from 0 to 1."""
    has_text: bool = False
    """Whether a text tower embeds sentences in the same space."""

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Pretrained":
        normalization: dict[str, Any] = {key: tuple(content[key]) for key in ("mean", "deviation")}
        return Pretrained(**content | normalization)

    def __str__(self) -> str:
        revision = "+".join(one[:12] for one in self.revision.split("+"))
        facts = f"{self.name} ({self.library}, revision {revision}, {self.width} features"
        if self.library == NPY:
            return f"{facts})"
        mean, std = (" ".join(f"{x:.3g}" for x in three) for three in (self.mean, self.deviation))
        return f"{facts}; {self.size} x {self.size}, mean {mean}, std {std})"
