"""A variant's backbone, head and loss, as objects."""

from typing import NamedTuple

from endoshot.engine.backbones.base import Backbone
from endoshot.engine.backbones.pretrained import Finetuned, Frozen
from endoshot.engine.model.criteria import Criterion
from endoshot.engine.model.heads import Head, Widths
from endoshot.engine.model.user_code import find_criterion, find_head
from endoshot.engine.settings import Settings, flag
from endoshot.loaders.common.plain_torch import plain_torch
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import backbone_probe
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.user_code.probe import Probe, same_probe


class Design(NamedTuple):
    backbone: Backbone
    head: Head
    loss: Criterion

    @property
    def sources(self) -> dict[str, str]:
        """A digest of each part that is the user's own code, by its setting."""
        return {name: part.digest for name, part in (("head", self.head), ("loss", self.loss)) if part.digest}

    @plain_torch()
    def probes(self, settings: Settings, classes: Classes, width: int) -> dict[str, Probe]:
        """A probe of each part that is the user's own code, by its setting. `width` is the class vectors'."""
        found = {
            "backbone": backbone_probe(self.backbone.pretrained),
            "head": self.head.probe(Widths(self.backbone.width, width), len(classes.names)),
            "loss": self.loss.probe(settings.batch_size, classes.groups.count("seen")),
        }
        return {name: probe for name, probe in found.items() if probe}


def changed_code(settings: Settings, recorded: dict[str, Probe], now: dict[str, Probe]) -> list[str]:
    return [
        f"{flag(name)} {getattr(settings, name)} gives other numbers than in training. A data file or package "
        "that it uses has changed, or it draws a constant without a seed"
        for name, probe in now.items()
        if not same_probe(recorded.get(name, probe), probe)
    ]


def backbone_of(settings: Settings, model: Pretrained | None) -> Backbone:
    if model is None:
        return settings.network
    return (Finetuned if settings.finetune else Frozen)(model.name, model)


def design_of(settings: Settings, model: Pretrained | None) -> Design:
    """`model` is what `settings.backbone` stands for, unless that is one of ours."""
    return Design(backbone_of(settings, model), find_head(settings.head), find_criterion(settings.loss))
