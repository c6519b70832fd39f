"""What a PyTorch user would write to train heads on stored features, and the task that all candidates get."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.bench.cases.train_lanes import start_replicates
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.results import Measurement, Offers, within
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.kinds import make_lane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.model.design import design_of
from endoshot.engine.model.heads import adapter_input
from endoshot.engine.model.method import cosines, head
from endoshot.engine.model.weights import draw_weights
from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.settings import Settings
from endoshot.kernels.compare import relative_error
from endoshot.kernels.ranking import ranking_loss_reference
from endoshot.loaders.pretrained import Pretrained

ALLOWED = 1e-3  # of the weighted loss, summed over an epoch


class HeadTask(NamedTuple):
    head: str
    width: int
    batch: int
    steps: int

    def make(self, device: torch.device) -> tuple[Variant, Data]:
        settings = Settings(backbone="synthetic", head=self.head, batch_size=self.batch, epochs=10_000)
        design = design_of(settings, Pretrained("synthetic", "timm", "", self.width))
        return random_task(settings, device, self.steps * self.batch, 1, self.width, design=design)

    def check(self, loss: Tensor) -> float:
        """Hold the loss of replicate 0's first epoch against the reference back end's."""
        cpu = torch.device("cpu")
        variant, data = self.make(cpu)
        want = first_epoch([make_lane(variant.shape, Compute(cpu, "reference", "fp32", 1), data)], variant)
        return within("the first epoch's loss", relative_error(loss, want), ALLOWED)


def first_epoch(lanes: Sequence[Lane], variant: Variant) -> Tensor:
    """Start a replicate on each lane, and return the first one's weighted loss, summed over the epoch."""
    start_replicates(lanes, variant, training_plan(variant.selection.train, variant.settings, 0, 1))
    return (lanes[0].buffers.loss_sums * lanes[0].buffers.loss_weights).sum().cpu()


class Stock:
    """One replicate, or `count` of them under vmap."""

    def __init__(self, task: HeadTask, device: torch.device, count: int | None) -> None:
        torch.set_flush_denormal(True)
        variant, data = task.make(device)
        self._settings = settings = variant.settings
        shape, numbers = variant.shape, range(count or 1)
        drawn = [{n: t for one in shape.layouts for n, t in one.views(one.zeros()).items()} for _ in numbers]
        for number, tensors in enumerate(drawn):
            draw_weights(shape.backbone, tensors, settings.seed, number, head=shape.head, width=shape.width)
        plans = [training_plan(variant.selection.train, settings, number, 1)[..., 0] for number in numbers]

        def stacked(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
            return (torch.stack(list(tensors), axis) if count else tensors[0].clone()).to(device)

        self._weights = {
            n: stacked([one[n] for one in drawn]).requires_grad_() for n in shape.layouts[0].shapes
        }
        self._plan = stacked([torch.from_numpy(plan) for plan in plans], 1)
        self._features, self._truth = data.pixels, data.labels[:, variant.columns("seen")].float()
        if task.head == "adapter":
            self._features = adapter_input(drawn[0], data.pixels.cpu()).to(device)
        vectors, _ = Job(variant, 0).class_vectors()
        self._texts = torch.from_numpy(vectors[variant.training_classes]).to(device)
        self._cosines = cosines(self._texts, self._texts)
        self._margin = torch.tensor(settings.margin, device=device)
        self._loss = torch.func.vmap(self._one_loss) if count else self._one_loss
        self._adam = torch.optim.Adam(self._weights.values(), weight_decay=settings.weight_decay, fused=True)
        self._cycle = torch.optim.lr_scheduler.OneCycleLR(
            self._adam, settings.lr, task.steps * settings.epochs
        )

    def _one_loss(self, weights: dict[str, Tensor], x: Tensor, truth: Tensor) -> Tensor:
        settings, learns_classes = self._settings, self._settings.head == "mlp"
        visual = head(weights, "visual", x)
        frames = F.normalize(visual if learns_classes else x + visual, dim=1)
        classes = head(weights, "semantic", self._texts) if learns_classes else self._texts
        units, seen = F.normalize(classes, dim=1), truth.shape[1]
        loss = ranking_loss_reference(frames @ units[:seen].T, truth, self._margin)
        alignment = 1 - (frames * F.normalize(truth @ classes[:seen], dim=1)).sum(1).mean()
        loss = loss + settings.alignment_weight * alignment
        if learns_classes:
            consistency = (self._cosines - units @ units.detach().T).abs().mean()
            loss = loss + settings.consistency_weight * consistency
        return loss

    def epoch(self) -> float:
        """The summed loss of the first replicate."""
        losses = []
        for rows in self._plan:
            loss = self._loss(self._weights, self._features[rows], self._truth[rows])
            self._adam.zero_grad()
            loss.sum().backward()
            self._adam.step()
            self._cycle.step()
            losses.append(loss.detach())
        return float(torch.stack(losses).sum(0).flatten()[0])


@cache
def _own_replicate(task: HeadTask, device: torch.device) -> Stock:
    torch.set_num_threads(1)
    return Stock(task, device, None)


def _loop_epoch(task: HeadTask, device: torch.device) -> float:
    return _own_replicate(task, device).epoch()


def loops(setup: Setup, task: HeadTask, count: int) -> Offers:
    """A process each, as threads would wait for Python's lock."""
    with same_terms(setup) as compute, ExitStack() as running:
        spawn = multiprocessing.get_context("spawn")
        workers = [running.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]

        def epoch() -> list[float]:
            started = [worker.submit(_loop_epoch, task, compute.device) for worker in workers]
            return [one.result() for one in started]

        checked = task.check(torch.tensor(epoch()[0]))
        name = "a loop on each core"
        yield [Measurement(task.head, epoch, count * task.steps, "steps", candidate=name, checked=checked)]


def vmapped(setup: Setup, task: HeadTask, counts: Sequence[int]) -> Offers:
    """Few replicates stay in a processor's cache, and many spread the cost of Python."""
    with same_terms(setup) as compute:
        offered = []
        for count in counts:
            stock = Stock(task, compute.device, count)
            checked, name = task.check(torch.tensor(stock.epoch())), f"vmap over {count}"
            steps = count * task.steps
            offered += [Measurement(task.head, stock.epoch, steps, "steps", candidate=name, checked=checked)]
        yield offered
