"""A user's own head or loss, as docs/pretrained.md describes them: finding it by name, and its dry run."""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.backbones.modules import fill_from, place, stored_shapes, stored_tensors
from endoshot.engine.model.criteria import CRITERIA, Criterion, MainLoss
from endoshot.engine.model.heads import HEADS, CosineHead, Generators, Head, Widths
from endoshot.engine.model.method import Heads, Terms, cosines
from endoshot.engine.settings import Code
from endoshot.kernels.layout import Layout, Shapes
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.user_code import find_code
from endoshot.loaders.user_code.probe import Probe, noise, probe_of
from endoshot.loaders.user_code.seeding import next_draws, seeded
from endoshot.loaders.user_code.source_digest import source_digest
from endoshot.loaders.user_code.state import keeps_state

OWN = "head"  # the prefix of its tensors
_GLOBAL_GENERATORS = threading.Lock()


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
        placed = place(self.module(widths), OWN, tensors)
        placed.train()  # which it may override, to keep a part in evaluation mode
        return replace(self, placed=placed)

    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        assert self.placed is not None
        return self.placed(features.clone(), vectors.clone())  # which it may change in place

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
        with _GLOBAL_GENERATORS, seeded(seed):
            return self.make(*widths)

    @torch.no_grad()
    def probe(self, widths: Widths, classes: int) -> Probe:
        """With noise in each tensor that a run stores, so that only the rest counts. Empty if that fails."""
        learned, others = self.shapes(widths)
        stored = dict(sorted((learned | others).items()))
        features, vectors, *values = noise((4, widths.features), (classes, widths.vectors), *stored.values())
        tensors = {}
        for (name, shape), value in zip(stored.items(), values, strict=True):
            may_be_variance = name in others and len(shape) < 2
            tensors[name] = value.abs() + 0.5 if may_be_variance else value / math.sqrt(math.prod(shape[1:]))
        (module := place(self.module(widths), OWN, tensors)).eval()
        try:
            return probe_of([cosines(*module(features.abs(), vectors))])
        except Exception:  # as where a buffer must be positive definite
            return []

    def check(self, widths: Widths, batch: int, classes: int, hides_text: bool = False) -> None:
        with _dry_run(self.name, "--head"):
            module = self.module(widths)
            if not isinstance(module, nn.Module) or not self.shapes(widths)[0]:
                raise InputError(
                    f"--head {self.name}: called with two widths, it must give an nn.Module that learns"
                )
            if any(isinstance(part, nn.SyncBatchNorm) for part in module.modules()):
                raise InputError(
                    f"--head {self.name}: a replicate trains on one device, so use BatchNorm1d for SyncBatchNorm"
                )
            mapped = module(torch.ones(batch, widths.features), torch.ones(classes, widths.vectors))
            sizes = [tuple(one.shape) for one in mapped] if isinstance(mapped, tuple | list) else []
            if [size[:-1] for size in sizes] != [(batch,), (classes,)] or sizes[0][1] != sizes[1][1]:
                raise InputError(
                    f"--head {self.name}: forward(features, vectors) must return the mapped frames [{batch}, E] and "
                    f"the mapped classes [{classes}, E], not {sizes or type(mapped).__name__}"
                )
            if fault := self._fault(widths, max(batch, 4), classes, hides_text):
                raise InputError(f"--head {self.name}: {fault}")

    @torch.enable_grad()
    def _fault(self, widths: Widths, batch: int, classes: int, hides_text: bool) -> str | None:
        """What a few steps show. A lane resets and stores only the tensors, and scores any frames together."""
        random = torch.Generator().manual_seed(0)
        features = torch.rand(batch, widths.features, generator=random)
        vectors = torch.randn(classes, widths.vectors, generator=random)

        def scores(module: nn.Module, training: bool, frames: int = batch, given: Tensor = vectors) -> Tensor:
            module.train(training)
            return cosines(*module(features[:frames].clone(), given.clone()))

        def copied(module: nn.Module) -> dict[str, Tensor]:
            layout = Layout(operator.or_(*self.shapes(widths)))  # with a lane's strides
            fill_from(module, OWN, views := layout.views(layout.zeros()))
            return {name: view.data for name, view in views.items()}

        untouched = self.module(widths)
        tensors = copied(untouched)
        used = self.module(widths)
        if not all(map(_same, tensors.values(), copied(used).values())):
            return "its first weights do not follow from the seed. Draw them with torch.nn.init"
        replaced = stored_tensors(used, OWN)[0]
        if hooked := [name for name, weight in replaced.items() if weight._backward_hooks]:
            return f"the hook on {hooked[0]} would never run. Use a mask or an autograd.Function in forward"
        place(used, OWN, tensors)

        def first_step() -> None:
            fill_from(untouched, OWN, tensors)
            scores(used, True).sum().backward()
            scores(used, False)

        has_state = keeps_state(used, first_step)
        for _ in range(2):
            scores(used, True).sum().backward()
            for name, parameter in used.named_parameters(OWN):
                if parameter.grad is not None:
                    tensors[name] -= 1e-3 * parameter.grad.sign()
        if endless := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            return (
                f"{endless[0]} is not finite, as if training had diverged. Give a constant persistent=False"
            )
        fresh = place(self.module(widths), OWN, {name: tensor.clone() for name, tensor in tensors.items()})
        pairs = [(scores(used, training), scores(fresh, training)) for training in (True, False)]
        pairs += zip(used.buffers(), fresh.buffers(), strict=True)
        if has_state or not all(_same(*pair) for pair in pairs):
            return (
                "it draws random numbers, or keeps state that a run would lose. Keep state in buffers of floats, "
                "change buffers and weights only in place, as with copy_, and give a batch norm a momentum"
            )
        gradients = torch.autograd.grad(scores(used, True).sum(), [*replaced.values()], allow_unused=True)
        if stale := [name for name, one in zip(replaced, gradients, strict=True) if one is not None]:
            return (
                f"it reaches {stale[0]} through a list, closure or view, which would keep its first value. Read it "
                "from its module in forward, or keep it in an nn.ParameterList"
            )
        if (before := scores(used, False)).requires_grad:
            before.sum().backward()  # which may reach parts that training has not yet, such as other experts
        if not _same(scores(used, False, 2), before[:2], 1e-4):
            return "outside training, a frame's scores must depend on that frame alone, not on its batch"
        if fault := _class_fault(lambda given: scores(used, False, given=given), vectors, hides_text):
            return fault
        for name, parameter in used.named_parameters(OWN):
            if parameter.requires_grad and parameter.grad is None:
                tensors[name] /= 2
                if not _same(scores(used, False), before):
                    return f"{name} gets no gradient, so weight decay would erase it. Give it requires_grad=False"
        return None


@torch.no_grad()
def _class_fault(scores: Callable[[Tensor], Tensor], vectors: Tensor, hides_text: bool) -> str | None:
    """Whether a class's scores depend on the classes' order, or on another class where text is withheld."""
    before = scores(vectors)
    nudged = scores(vectors * (1 + 2**-22))  # which shows how far this head amplifies rounding
    tolerance = 1e-5 + 10 * (nudged - before).abs().max().item()
    if not _same(scores(vectors.roll(1, 0)), before.roll(1, 1), tolerance):
        return (
            "it knows a class by its row, but training lists the seen classes first. Go by the vectors alone"
        )
    alike = torch.cat([vectors[:-1], vectors[:1] + 0.3 * vectors[-1:]])  # attention would mix no unlike ones
    if hides_text and not _same(scores(alike)[:, :-1], before[:, :-1], tolerance):
        return "it mixes the classes' vectors, so under --no-s2-text the s2 text would still reach validation"
    return None


def _same(a: Tensor, b: Tensor, tolerance: float = 1e-6) -> bool:
    return torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


@functools.cache
def _own_shapes(head: OwnHead, widths: Widths) -> tuple[Shapes, Shapes]:
    module, twin = head.module(widths), head.module(widths)
    # `place` moves a module's tensors into one lane, so no other lane may hold that module.
    if any(any(stored_tensors(part, OWN)) for part in set(module.modules()) & set(twin.modules())):
        raise InputError(
            f"--head {head.name}: two calls give the same module or part, whose weights all replicates would "
            "share. Make its layers in __init__, or take them with copy.deepcopy"
        )
    return stored_shapes(module, OWN)


class OwnCriterion(Criterion):
    """Its formula takes scores and float truth."""

    def function(self, reference: bool) -> MainLoss:
        return lambda scores, truth, margin: self.formula(scores, truth.to(scores.dtype))

    @torch.enable_grad()
    def probe(self, batch: int, seen: int) -> Probe:
        scores, truth = _loss_operands(batch, seen)
        return probe_of(torch.autograd.grad(self.formula(scores.clone(), truth), scores))

    def check(self, batch: int, seen: int) -> None:
        scores, truth = _loss_operands(batch, seen)
        with _dry_run(self.name, "--loss"), torch.enable_grad():
            value = self.formula(scores.clone(), truth.clone())
            if not (isinstance(value, Tensor) and value.dim() == 0 and value.requires_grad):
                raise InputError(
                    f"--loss {self.name}: called with scores and truth, it must give one number that has a gradient"
                )
            has_state = keeps_state(self.formula, lambda: self.formula(scores.clone(), truth.clone()))
            if self.formula(-scores.detach(), truth.flip(1)).requires_grad:
                raise InputError(
                    f"--loss {self.name}: its parameters would not be trained; make them constants"
                )
            if has_state or not _same(self.formula(scores.clone(), truth), value):
                raise InputError(
                    f"--loss {self.name}: it draws random numbers or keeps state, which all replicates would share. "
                    "It must give the same number for the same scores and truth"
                )


def _loss_operands(batch: int, seen: int) -> tuple[Tensor, Tensor]:
    scores = torch.linspace(-0.5, 0.5, batch * seen).view(batch, seen).requires_grad_()
    return scores, F.one_hot(torch.arange(batch) % seen, seen).float()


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
    with seeded(0):
        untouched = next_draws()
    try:
        with seeded(0):
            yield
            drew = next_draws() != untouched
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{option} {name}: fails in a dry run ({type(error).__name__}: {error})") from error
    if drew:
        raise InputError(
            f"{option} {name}: draws random numbers in a step, as dropout does. Replicates that run side by side "
            "would share one generator, and no longer depend on their seeds alone."
        )
