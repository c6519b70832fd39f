"""A user's own head or loss, as docs/pretrained.md describes them: finding it by name, and its dry run."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.backbones.modules import fill_from, place, stored_shapes
from endoshot.engine.model.criteria import CRITERIA, Criterion, MainLoss
from endoshot.engine.model.heads import HEADS, CosineHead, Generators, Head, Widths
from endoshot.engine.model.method import Heads, Terms
from endoshot.engine.settings import Code
from endoshot.kernels.layout import Shapes
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.user_code import find_code
from endoshot.loaders.user_code.source_digest import source_digest

OWN = "head"  # the prefix of its tensors
_GLOBAL_GENERATOR = threading.Lock()


@dataclass(frozen=True)
class OwnHead(CosineHead):
    """An nn.Module that maps frames and classes."""

    make: Callable[..., Any] = field(kw_only=True)
    placed: nn.Module | None = field(default=None, kw_only=True)
    """The module on one lane's tensors, once `for_lane` has made it."""

    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        return _own_shapes(self, widths)

    def initialize(self, tensors: Tensors, widths: Widths, random: Generators) -> None:
        fill_from(self.module(widths, random["visual"].initial_seed()), OWN, tensors)

    def for_lane(self, tensors: Heads, widths: Widths) -> Head:
        return replace(self, placed=place(self.module(widths), OWN, tensors))

    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        assert self.placed is not None
        return self.placed(features, vectors)

    def scores(self, tensors: Heads, features: Tensor, vectors: Tensor) -> Tensor:
        self._set_mode(training=False)
        return super().scores(tensors, features, vectors)

    def terms(self, tensors: Heads, features: Tensor, vectors: Tensor, truth: Tensor, split: Tensor) -> Terms:
        self._set_mode(training=True)
        return super().terms(tensors, features, vectors, truth, split)

    def _set_mode(self, training: bool) -> None:
        if self.placed is not None and self.placed.training != training:
            self.placed.train(training)

    def module(self, widths: Widths, seed: int = 0) -> nn.Module:
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.make(*widths)

    def check(self, widths: Widths, batch: int, classes: int) -> None:
        with _dry_run(self.name, "--head"):
            module = self.module(widths)
            if not isinstance(module, nn.Module) or not self.shapes(widths)[0]:
                raise InputError(
                    f"--head {self.name}: called with two widths, it must give an nn.Module that learns"
                )
            mapped = module(torch.ones(batch, widths.features), torch.ones(classes, widths.vectors))
            sizes = [tuple(one.shape) for one in mapped] if isinstance(mapped, tuple | list) else []
            if [size[:-1] for size in sizes] != [(batch,), (classes,)] or sizes[0][1] != sizes[1][1]:
                raise InputError(
                    f"--head {self.name}: forward(features, vectors) must return the mapped frames [{batch}, E] and "
                    f"the mapped classes [{classes}, E], not {sizes or type(mapped).__name__}"
                )


@functools.cache
def _own_shapes(head: OwnHead, widths: Widths) -> tuple[Shapes, Shapes]:
    return stored_shapes(head.module(widths), OWN)


class OwnCriterion(Criterion):
    """Its formula takes scores and float truth."""

    def function(self, reference: bool) -> MainLoss:
        return lambda scores, truth, margin: self.formula(scores, truth.to(scores.dtype))

    def check(self, batch: int, seen: int) -> None:
        scores = torch.linspace(-0.5, 0.5, batch * seen).view(batch, seen).requires_grad_()
        with _dry_run(self.name, "--loss"), torch.enable_grad():
            value = self.formula(scores, F.one_hot(torch.arange(batch) % seen, seen).float())
            if not (isinstance(value, Tensor) and value.dim() == 0 and value.requires_grad):
                raise InputError(
                    f"--loss {self.name}: called with scores and truth, it must give one number that has a gradient"
                )


def find_head(name: str) -> Head:
    if name in HEADS:
        return HEADS[name]
    make = _find_code(name, "--head")
    return OwnHead(str(name), digest=source_digest(make, name), make=make)


def find_criterion(name: str) -> Criterion:
    if name in CRITERIA:
        return CRITERIA[name]
    own = _find_code(name, "--loss")
    return OwnCriterion(str(name), own, digest=source_digest(own, name))


def _find_code(name: str, option: str) -> Callable[..., Any]:
    return name.function if isinstance(name, Code) else find_code(name, option)


@contextlib.contextmanager
def _dry_run(name: str, option: str) -> Iterator[None]:
    """For a first call of the user's code: its errors become InputError, and it must draw nothing at random."""
    try:
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            yield
            drew = not torch.equal(before, torch.get_rng_state())
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{option} {name}: fails in a dry run ({type(error).__name__}: {error})") from error
    if drew:
        raise InputError(
            f"{option} {name}: draws random numbers in a step, as dropout does. Replicates that run side by side "
            "would share one generator, and no longer depend on their seeds alone."
        )
