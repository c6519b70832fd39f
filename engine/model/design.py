"""A variant's backbone, head and loss, as objects."""

from typing import NamedTuple

from endoshot.engine.backbones.base import Backbone
from endoshot.engine.backbones.pretrained import Finetuned, Frozen
from endoshot.engine.model.criteria import Criterion
from endoshot.engine.model.heads import Head
from endoshot.engine.model.user_code import find_criterion, find_head
from endoshot.engine.settings import Settings
from endoshot.loaders.pretrained import Pretrained


class Design(NamedTuple):
    backbone: Backbone
    head: Head
    loss: Criterion

    @property
    def sources(self) -> dict[str, str]:
        """A digest of each part that is the user's own code, by its setting."""
        return {name: part.digest for name, part in (("head", self.head), ("loss", self.loss)) if part.digest}


def backbone_of(settings: Settings, model: Pretrained | None) -> Backbone:
    if model is None:
        return settings.network
    return (Finetuned if settings.finetune else Frozen)(model.name, model)


def design_of(settings: Settings, model: Pretrained | None) -> Design:
    """`model` is what `settings.backbone` stands for, unless that is one of ours."""
    return Design(backbone_of(settings, model), find_head(settings.head), find_criterion(settings.loss))
