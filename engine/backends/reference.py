"""The `reference` back end: the stock module, torch.optim, plain torch losses and scikit-learn."""

import warnings

import torch
from torch import Tensor

from endoshot.engine.backbones.base import PREFIX
from endoshot.engine.backends.base import Backend
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.metrics import reference as metrics_reference
from endoshot.engine.model.heads import Head
from endoshot.engine.settings import LOSS_SIDES, Settings


def _losses_of(side: str) -> list[int]:
    return [place for place, trained in enumerate(LOSS_SIDES.values()) if trained == side]


class ReferenceBackend(Backend):
    capturable = False
    macro_f1 = staticmethod(metrics_reference.macro_f1)

    def __init__(self, buffers: Buffers) -> None:
        shape = buffers.shape
        super().__init__(buffers, Head.losses, shape.loss.function(reference=True))
        self._backbone = shape.backbone.module_over(buffers.named(buffers.parameters, buffers.statistics))
        self._named = dict(self._backbone.named_parameters(prefix=PREFIX)) | self._head_parameters
        self._named = {name: tensor for name, tensor in self._named.items() if tensor.requires_grad}

    def restart(self, settings: Settings, step: int) -> None:
        """Split optimisation is taken literally: two optimizers, each with its own losses."""
        buffers = self._buffers
        semantic = [name for name in self._named if name.startswith("semantic.")]
        visual = [name for name in self._named if name not in semantic]
        sides = [(visual + semantic, list(range(len(LOSS_SIDES))))]
        if settings.optimizer == "split" and semantic:
            sides = [(visual, _losses_of("visual")), (semantic, _losses_of("semantic"))]
        first, second = map(buffers.layout.views, (buffers.first_moment, buffers.second_moment))
        self._sides = []
        for names, terms in sides if self._named else []:
            parameters = [self._named[name] for name in names]
            adam = torch.optim.Adam(parameters, settings.lr, weight_decay=settings.weight_decay)
            for name, parameter in zip(names, parameters, strict=True):
                adam.state[parameter] = {
                    "step": torch.tensor(float(step)),
                    "exp_avg": first[name],
                    "exp_avg_sq": second[name],
                }
            cycle = torch.optim.lr_scheduler.OneCycleLR(adam, settings.lr, total_steps=buffers.scheduled)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(step):
                    cycle.step()
            self._sides.append((parameters, terms, adam, cycle))

    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        buffers = self._buffers
        no_stop = torch.zeros_like(buffers.split)
        parts = self._losses(self._features(frames, plan, training=True), truth, no_stop)
        weighted = parts * buffers.loss_weights
        for parameters, terms, adam, _ in self._sides:
            weighted[terms].sum().backward(inputs=parameters, retain_graph=adam is not self._sides[-1][2])
        for _, _, adam, cycle in self._sides:
            adam.step()
            adam.zero_grad()
            cycle.step()
        return parts.detach()

    def _features(self, frames: Tensor, plan: Tensor, training: bool) -> Tensor:
        backbone, batch = self._buffers.shape.backbone, self._buffers.images
        backbone.gather(frames, plan, batch, reference=True)
        return backbone.features(self._backbone.train(training), batch)
