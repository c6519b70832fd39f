"""Every setting, declared once. The command line, the study file and the run's record follow from these."""

import math
import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from endoshot.engine.backbones import DENSENETS, MAKERS, PAPER_BACKBONE, find_backbone
from endoshot.loaders.errors import InputError

if TYPE_CHECKING:
    from endoshot.engine.backbones.base import Backbone

BACKBONES = DENSENETS  # the released name
AUTO = "auto"
VARIANT_AXES = ("embedding", "normalize", "optimizer")


def declare(default: Any, text: str, **rules: Any) -> Any:
    """A setting with its help text. Rules: `choices`, `within` (inclusive), `metavar`, `file` (may be a path)."""
    return field(default=default, metadata={"help": text, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown word."""
    close = get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"known are {', '.join(known)}"


def _expectation(declared: Field[Any], value: Any) -> str | None:
    """What the setting should have been, if `value` is not that."""
    rules, default = declared.metadata, declared.default
    if "choices" in rules:
        return None if value in tuple(rules["choices"]) else f"one of {', '.join(rules['choices'])}"
    if "within" in rules:
        low, high = rules["within"]
        fractional = isinstance(default, float)
        number = type(value) is int or (fractional and isinstance(value, float) and math.isfinite(value))
        if (number and low <= value <= high) or value == default == AUTO:
            return None
        kind = "a number" if fractional else "a whole number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        return f"{'auto or ' if default == AUTO else ''}{kind} {limits}"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    if "help" in rules:
        return None if (isinstance(value, str) and value) or value is default else "text"
    texts = isinstance(value, dict) and all(isinstance(text, str) for text in value.values())
    return None if texts else 'a table such as { Hook = "..." }'


def builtin(value: Any) -> Any:
    """A path as text, and a NumPy scalar as Python's own. float32's 0.3 stays 0.3, as it was typed."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) == 0 and type(value).__module__ == "numpy":
        return float(str(value)) if value.dtype.kind == "f" else value.item()
    return value


def _validate(settings: Any) -> None:
    for declared in fields(settings):
        value = builtin(getattr(settings, declared.name))
        object.__setattr__(settings, declared.name, value)
        if expected := _expectation(declared, value):
            name = flag(declared.name) if declared.metadata else declared.name
            raise InputError(f"{name} must be {expected}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What one variant learns, and how. The defaults are the paper's."""

    embedding: str = declare("phrases", "embed class names or sentences", choices=("labels", "phrases"))
    normalize: str = declare(
        "zscore", "normalisation of the class vectors", choices=("raw", "zscore", "zscore-vector")
    )
    optimizer: str = declare(
        "shared", "split: the semantic head follows the consistency loss alone", choices=("shared", "split")
    )
    epochs: int = declare(50, "epochs per replicate", within=(1, 10_000))
    batch_size: int = declare(16, "frames per step", within=(1, 4096))
    image_size: int = declare(224, "side of the resized frames, in pixels", within=(32, 2048))
    lr: float = declare(1e-4, "peak learning rate of the one-cycle schedule", within=(0, math.inf))
    weight_decay: float = declare(1e-5, "L2 weight decay", within=(0, math.inf))
    margin: float = declare(0.3, "margin of the ranking loss", within=(0, math.inf))
    ranking_weight: float = declare(1.0, "weight of the ranking loss", within=(0, math.inf))
    alignment_weight: float = declare(0.01, "weight of the alignment loss", within=(0, math.inf))
    consistency_weight: float = declare(0.01, "weight of the consistency loss", within=(0, math.inf))
    seed: int = declare(
        0, "with a replicate's number, decides all that is random in it", within=(0, 2**63 - 1)
    )
    augment: str = declare("none", "crop: random resized crop and flip", choices=("none", "flip", "crop"))
    backbone: str = declare(PAPER_BACKBONE, "the image network", choices=MAKERS)
    init: str | None = declare(
        None, "start the backbone from this state dict, as torchvision saves it", metavar="FILE", file=True
    )
    label_encoder: str = declare(
        "google-bert/bert-base-uncased",
        "for names: hub name, folder, word-vector file or .npy",
        metavar="ENCODER",
        file=True,
    )
    phrase_encoder: str = declare(
        "sentence-transformers/all-mpnet-base-v2",
        "for sentences: hub name, folder or .npy",
        metavar="ENCODER",
        file=True,
    )
    stride: int = declare(1, "keep every Nth training frame of each video", within=(1, 10**9))
    no_s2_text: bool = declare(False, "keep the text of s2 classes out of training and of the z-score")
    shuffle_text: bool = declare(
        False, "a control: give every class another's vector, anew in each replicate"
    )
    groups: dict[str, str] = field(default_factory=dict)
    """Groups that replace those of the classes table, by class name."""
    phrases: dict[str, str] = field(default_factory=dict)
    """Sentences that replace those of the classes table, by class name."""

    def __post_init__(self) -> None:
        _validate(self)
        if self.lr == 0:
            raise InputError("--lr must be above 0")
        if self.batch_size == 1 and self.image_size < (least := self.network.least_size_alone):
            raise InputError(
                f"--batch-size 1 needs --image-size {least} or more: batch norm cannot train on one value per channel"
            )

    @property
    def name(self) -> str:
        """The variant's name, as in `phrases-zscore-split`."""
        return f"{self.embedding}-{self.normalize}" + ("-split" if self.optimizer == "split" else "")

    @property
    def encoder(self) -> str:
        return self.label_encoder if self.embedding == "labels" else self.phrase_encoder

    @property
    def network(self) -> "Backbone":
        return find_backbone(self.backbone)

    @property
    def layers(self) -> tuple[int, ...]:
        """For released programs; the engine asks `network`."""
        return DENSENETS[self.backbone]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is carried out; the same for all its variants."""

    replicates: int = declare(25, "bootstrap replicates per variant", within=(1, 10_000))
    backend: str = declare(AUTO, "implementation", choices=(AUTO, "reference", "compiled", "fused"))
    decoder: str = declare(AUTO, "image decoder", choices=(AUTO, "dali", "pillow"))
    device: str = declare(AUTO, "where to train", choices=(AUTO, "cpu", "cuda"))
    precision: str = declare(AUTO, "of the backbone; all else is fp32", choices=(AUTO, "fp32", "bf16"))
    # torch has 32 streams to hand out, and then repeats them.
    concurrency: int | str = declare(AUTO, "replicates trained at once", within=(1, 32), metavar="auto|N")
    threads: int | str = declare(AUTO, "threads per replicate on a CPU", within=(1, 256), metavar="auto|N")
    checkpoint_every: float = declare(
        120.0,
        "most work to lose if killed; 0 saves after each epoch",
        within=(0, math.inf),
        metavar="SECONDS",
    )
    root: str | None = declare(None, "folder that the table's paths are relative to", metavar="DIR")
    skip_unreadable: bool = declare(False, "go on without frames that cannot be read, and record which")
    tensorboard: bool = declare(False, "also write the curves for TensorBoard")

    def __post_init__(self) -> None:
        _validate(self)
