"""The same training step as people write it in stock PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from endoshot.bench.cases.pictures import level_error
from endoshot.bench.cases.train_task import Expected, all_within, make_task
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.results import Measurement, Offers, within
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.model.heads import MLP
from endoshot.engine.model.method import HEAD_WIDTHS
from endoshot.engine.model.weights import draw_weights, flat_layouts
from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.verify.steps import STILL, compare_step
from endoshot.kernels.gather import IMAGENET
from endoshot.kernels.ranking import ranking_loss_reference

USUAL_EPOCH_STEPS = {"cpu": 2, "cuda": 96}
MOST_WORKERS = 8
GPU_WARM_UPS = 4  # `reduce-overhead` records its graphs on the second call, and replays from the third


def looped_ranking_loss(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    total = scores.new_zeros(())
    for row, present in zip(scores, truth.bool(), strict=True):
        total = total + torch.relu(margin + row[~present][None] - row[present][:, None]).sum()
    return total / len(scores)


def _head(inputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for outputs in HEAD_WIDTHS.values():
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers[:-1])


class Model(nn.Module):
    """torchvision's DenseNet and the two heads, with replicate 0's first weights."""

    def __init__(self, variant: Variant, compute: Compute, ranking_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        settings, device = variant.settings, compute.device
        backbone = settings.network
        self.features = backbone.module()
        self.visual, self.semantic = _head(backbone.width), _head(variant.shape.width)
        self.layout, self.running = flat_layouts(backbone, variant.shape.width, MLP)
        first = self.layout.views(self.layout.zeros()) | self.running.views(self.running.zeros())
        draw_weights(backbone, first, settings.seed, 0, head=MLP, width=variant.shape.width)
        self.load_state_dict(self.state_dict() | first | backbone.checking_weights())
        self.to(device)
        self.heads = {n: p for n, p in self.named_parameters() if not n.startswith("features.")}
        self.vectors = torch.tensor(Job(variant, 0).class_vectors()[0], dtype=torch.float32, device=device)
        self.texts = self.vectors[variant.training_classes]
        self.margin = torch.tensor(settings.margin, device=device)
        self.split = torch.tensor(False, device=device)
        self.mixed, self.ranking_loss = compute.precision == "bf16", ranking_loss

    def embed(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.mixed):
            maps: Tensor = self.features(images)
        return maps.relu().float().mean((2, 3))

    def forward(self, images: Tensor, truth: Tensor) -> Tensor:
        features = self.embed(images)
        return MLP.losses(
            self.heads,
            features,
            self.texts,
            truth,
            margin=self.margin,
            split=self.split,
            main=self.ranking_loss,
        )


class Trainer:
    """The loop of the peer `name`: `usual`, `eager` or `torch.compile`."""

    def __init__(self, name: str, variant: Variant, compute: Compute, data: Data) -> None:
        settings, device = variant.settings, compute.device
        self.variant, self.compute, self.pixels = variant, compute, data.pixels
        self.truth = data.labels[:, variant.columns("seen")]
        self.format = torch.contiguous_format if name == "usual" else torch.channels_last
        ranking_loss = looped_ranking_loss if name == "usual" else ranking_loss_reference
        self.model = Model(variant, compute, ranking_loss)
        self.model.to(memory_format=self.format)
        self.losses: Callable[[Tensor, Tensor], Tensor] = self.model
        self.embed: Callable[[Tensor], Tensor] = self.model.embed
        if name == COMPILED_PEER and device.type == "cpu":  # a GPU's targets are for training alone
            self.embed = torch.compile(self.model.embed)
        if name == COMPILED_PEER:
            self.losses = torch.compile(self.model, mode="reduce-overhead" if device.type == "cuda" else None)
        self.mean, self.std = torch.tensor(IMAGENET, device=device)[:, :, None, None]
        self.weights = torch.tensor(settings.loss_weights, device=device)
        plan = training_plan(variant.selection.train, settings, 0, 1)
        self.batches = cycle(torch.from_numpy(plan[..., 0]).to(device))
        self.scored = torch.arange(settings.batch_size, device=device)
        self.restart(STILL)

    def restart(self, lr: float) -> None:
        shape, decay = self.variant.shape, 0 if lr == STILL else self.variant.settings.weight_decay
        self.adam = torch.optim.Adam(self.model.parameters(), lr, weight_decay=decay)
        self.cycle = torch.optim.lr_scheduler.OneCycleLR(self.adam, lr, shape.steps * shape.epochs)

    def images(self, rows: Tensor) -> Tensor:
        images: Tensor = (self.pixels[rows].permute(0, 3, 1, 2) / 255 - self.mean) / self.std
        return images.contiguous(memory_format=self.format)

    def learn(self, images: Tensor, truth: Tensor) -> Tensor:
        self.adam.zero_grad()
        parts = self.losses(images, truth)
        (parts * self.weights).sum().backward()
        self.adam.step()
        self.cycle.step()
        return parts.detach()

    def step(self) -> Tensor:
        rows = next(self.batches)
        return self.learn(self.images(rows), self.truth[rows])

    @torch.inference_mode()
    def score(self) -> Tensor:
        model = self.model.eval()
        scores = MLP.scores(model.heads, self.embed(self.images(self.scored)), model.vectors)
        model.train()
        return scores

    def check(self, expected: Expected) -> float:
        """The first step, with the weights held still, under the bounds that our own back ends meet."""
        model = self.model
        got = {"losses": self.step().cpu(), "scores": self.score().cpu()}
        got |= {"gradients": model.layout.zeros(), "statistics": model.running.zeros()}
        moments = model.layout.views(got["gradients"])
        for name, view in moments.items():
            view.copy_(self.adam.state[model.get_parameter(name)]["exp_avg"])
        for name, view in model.running.views(got["statistics"]).items():
            view.copy_(model.get_buffer(name))
        shape = self.variant.shape
        return all_within(compare_step(got, expected.tensors, expected.stock_errors, shape, self.compute))


class Files(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, paths: list[Path], truth: Tensor, size: int, count: int) -> None:
        self.paths, self.truth, self.count = paths, truth, count
        self.transform = transforms.Compose(
            [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return self.transform(image.convert("RGB")), self.truth[index % len(self.truth)]


def _epoch_from_files(trainer: Trainer, pictures: list[Path], frames: int) -> Callable[[], None]:
    settings, device = trainer.variant.settings, trainer.compute.device
    files = Files(pictures, trainer.truth[trainer.variant.selection.train].cpu(), settings.image_size, frames)
    levels = 255 * (files[0][0] * trainer.std.cpu() + trainer.mean.cpu())
    within("the decoded frame", level_error(levels.permute(1, 2, 0).numpy(), pictures[0]), 1)
    workers, pinned = min(MOST_WORKERS, trainer.compute.threads), device.type == "cuda"
    loader = DataLoader(
        files, settings.batch_size, True, num_workers=workers, pin_memory=pinned, persistent_workers=True
    )
    list(loader)  # starts the workers, and leaves them nothing to decode in another candidate's turn

    def epoch() -> None:
        for batch in loader:
            trainer.learn(*(tensor.to(device, non_blocking=True) for tensor in batch))

    return epoch


def peer(name: str, setup: Setup, expected: Expected, pictures: list[Path]) -> Offers:
    with same_terms(setup) as compute:
        variant, data = make_task(setup, compute.device)
        trainer, batch = Trainer(name, variant, compute, data), variant.settings.batch_size
        measurement = partial(Measurement, unit="frames", checked=trainer.check(expected))
        trainer.restart(variant.settings.lr)
        for _ in range(GPU_WARM_UPS if setup.device == "cuda" else 1):
            trainer.step()
        if name == "usual":
            frames = batch * USUAL_EPOCH_STEPS["cpu" if setup.quick else setup.device]
            epoch = _epoch_from_files(trainer, pictures, frames)
            yield [measurement("step", epoch, frames, operations=frames * expected.training)]
        else:
            step = measurement("step", trainer.step, batch, operations=batch * expected.training)
            scoring = measurement("evaluation", trainer.score, batch, operations=batch * expected.evaluation)
            yield [step, scoring] if name == "eager" or setup.device == "cpu" else [step]
