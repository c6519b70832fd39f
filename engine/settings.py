"""Every setting, declared once. The command line, the study file and the run's record follow from these."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple

from endoshot.engine.backbones import MAKERS, PAPER_BACKBONE, find_backbone
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.pretrained import is_feature_file
from endoshot.loaders.tables.classes import BETWEEN_SENTENCES
from endoshot.loaders.user_code import CODE_NAME

if TYPE_CHECKING:
    from endoshot.engine.backbones.base import Backbone

AUTO = "auto"
VARIANT_AXES = ("embedding", "normalize", "optimizer")


class HeadChoice(NamedTuple):
    """What must be known of a head without torch. The defaults hold for a user's."""

    trains: bool = True
    compares_directly: bool = False
    """Whether class vectors pass through no head, and so must lie in the backbone's own space."""
    takes_split: bool = False
    """Whether `--optimizer split` is allowed."""


HEAD_CHOICES = {  # model/heads.py has the heads
    "mlp": HeadChoice(takes_split=True),
    "adapter": HeadChoice(compares_directly=True, takes_split=True),
    "ridge": HeadChoice(trains=False, compares_directly=True),
    "none": HeadChoice(trains=False, compares_directly=True, takes_split=True),
}
LOSS_CHOICES = {  # with their titles in the report; model/criteria.py has the formulas
    "ranking": "Ranking loss",
    "bce": "BCE loss",
    "asl": "Asymmetric loss",
}


def head_choice(name: str) -> HeadChoice:
    return HEAD_CHOICES.get(name, HeadChoice())


class DefaultSize(int):
    """A size that nobody gave, so a pretrained backbone's own takes its place."""


class DefaultEncoder(str):
    """An encoder that nobody gave, so the backbone's text tower may take its place."""


class Code(str):
    """A Python callable as a setting: its `module:name`, which is what a run records, and the callable itself."""

    function: Callable[..., Any]

    @staticmethod
    def of(function: Callable[..., Any]) -> "Code":
        named = function if hasattr(function, "__qualname__") else type(function)
        code = Code(f"{named.__module__}:{named.__qualname__}")
        code.function = function
        return code


def declare(default: Any, text: str, **rules: Any) -> Any:
    """A setting with its help text.

    Rules: `choices`, `within` (inclusive), `metavar`, `file` (may be a path), `names` (the built-in ones, in any
    letter case) and `code` (else a callable, or `module:name`).
    """
    return field(default=default, metadata={"help": text, **rules})


def loss_weight(default: float, text: str, trains: str) -> Any:
    """The setting `NAME_weight`, which declares the loss term NAME. model/method.py has the formulas.

    Under `--optimizer split` the term `trains` one side: `visual`, which includes the backbone, or `semantic`.
    """
    return declare(default, text, within=(0, math.inf), trains=trains)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown word."""
    close = get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"known are {listed(known, 40)}"


def _expectation(declared: Field[Any], value: Any) -> str | None:
    """What the setting should have been, if `value` is not that."""
    rules, default = declared.metadata, declared.default
    if "choices" in rules:
        return None if value in tuple(rules["choices"]) else f"one of {', '.join(rules['choices'])}"
    if "code" in rules:
        known = isinstance(value, str) and (value in rules["names"] or CODE_NAME.fullmatch(value))
        return (
            None
            if known or isinstance(value, Code)
            else f"one of {', '.join(rules['names'])}, or MODULE:NAME"
        )
    if "within" in rules:
        low, high = rules["within"]
        fractional = isinstance(default, float)
        number = type(value) in (int, DefaultSize) or (
            fractional and isinstance(value, float) and math.isfinite(value)
        )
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


def _plain(declared: Field[Any], value: Any) -> Any:
    if isinstance(value, str) and value.lower() in declared.metadata.get("names", ()):
        return value.lower()
    if "code" in declared.metadata and callable(value):
        return Code.of(value)
    if declared.name == "phrases" and isinstance(value, dict):
        return {name: _joined(phrase) for name, phrase in value.items()}
    return builtin(value)


def _joined(phrase: Any) -> Any:
    several = isinstance(phrase, list | tuple) and all(isinstance(sentence, str) for sentence in phrase)
    return BETWEEN_SENTENCES.join(phrase) if several else phrase


def _validate(settings: Any) -> None:
    for declared in fields(settings):
        value = _plain(declared, getattr(settings, declared.name))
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
    image_size: int = declare(
        DefaultSize(224),
        "side of the resized frames; a pretrained backbone brings its own",
        within=(32, 2048),
    )
    lr: float = declare(1e-4, "peak learning rate of the one-cycle schedule", within=(0, math.inf))
    weight_decay: float = declare(1e-5, "L2 weight decay", within=(0, math.inf))
    margin: float = declare(0.3, "margin of the ranking loss", within=(0, math.inf))
    ranking_weight: float = loss_weight(1.0, "weight of --loss", trains="visual")
    alignment_weight: float = loss_weight(0.01, "weight of the alignment loss", trains="visual")
    consistency_weight: float = loss_weight(0.01, "weight of the consistency loss", trains="semantic")
    seed: int = declare(
        0, "with a replicate's number, decides all that is random in it", within=(0, 2**63 - 1)
    )
    augment: str = declare("none", "crop: random resized crop and flip", choices=("none", "flip", "crop"))
    backbone: str = declare(
        PAPER_BACKBONE,
        f"{', '.join(MAKERS)}; a transformers, timm or open_clip name or folder, "
        "or several as A+B; MODULE:NAME; or FEATURES.npy",
        metavar="NAME",
        names=MAKERS,
        file=True,
    )
    finetune: bool = declare(False, "train a pretrained timm backbone too; without this, it is frozen")
    head: Any = declare(
        "mlp",
        "adapter, ridge and none need a frozen backbone, and use its text tower",
        metavar="|".join([*HEAD_CHOICES, "MODULE:NAME"]),
        names=HEAD_CHOICES,
        code=True,
    )
    """Or a callable, as docs/pretrained.md describes it; so may `loss` be. Both then hold a `Code`."""
    loss: Any = declare(
        "ranking",
        "on the scores of the seen classes",
        metavar="|".join([*LOSS_CHOICES, "MODULE:NAME"]),
        names=LOSS_CHOICES,
        code=True,
    )
    init: str | None = declare(
        None, "start the backbone from this state dict, as torchvision saves it", metavar="FILE", file=True
    )
    label_encoder: str = declare(
        DefaultEncoder("google-bert/bert-base-uncased"),
        "for names: hub name, folder, word-vector file, .npy or .npz",
        metavar="ENCODER",
        file=True,
    )
    phrase_encoder: str = declare(
        DefaultEncoder("sentence-transformers/all-mpnet-base-v2"),
        "for sentences: hub name, folder, .npy or .npz",
        metavar="ENCODER",
        file=True,
    )
    stride: int = declare(1, "keep every Nth training frame of each video", within=(1, 10**9))
    no_s2_text: bool = declare(False, "keep the text of s2 classes out of training and of the z-score")
    shuffle_text: bool = declare(
        False, "a control: give every class another's vector, anew in each replicate"
    )
    shots: int = declare(
        0,
        "example frames for each unseen class, from the training videos; needs --head ridge",
        within=(0, 10_000),
        metavar="K",
    )
    context: str = declare(
        "none", "video: mix in the scores of neighbours in time and appearance", choices=("none", "video")
    )
    sweep: str | None = declare(
        None, "variants with the same name here are ranked on validation", in_files_only=True
    )
    groups: dict[str, str] = field(default_factory=dict)
    """Groups that replace those of the classes table, by class name."""
    phrases: dict[str, str] = field(default_factory=dict)
    """Sentences that replace those of the classes table, by class name. A list gives a class several."""

    def __post_init__(self) -> None:
        _validate(self)
        if self.lr == 0:
            raise InputError("--lr must be above 0")
        if conflict := self._conflict():
            raise InputError(conflict)

    def _conflict(self) -> str | None:
        if is_feature_file(self.backbone) and (self.finetune or self.augment != "none"):
            option = "--finetune" if self.finetune else f"--augment {self.augment}"
            return f"{option} needs a model and frames, and --backbone {self.backbone} holds only features"
        if self.is_frozen and self.augment == "crop":
            return (
                "--augment crop makes a new picture in every epoch, but a frozen backbone sees each frame once and "
                "its features are stored. Use --augment flip, or --finetune."
            )
        if self.is_frozen and self.init:
            return "--init is for a backbone that trains; add --finetune, or give --backbone a model folder"
        if self.compares_directly and not self.is_frozen:
            return f"--head {self.head} needs a frozen, pretrained --backbone, without --finetune"
        if self.shots and self.head != "ridge":
            return f"--shots needs --head ridge, and --head {self.head} cannot learn from examples"
        if self.optimizer == "split" and not head_choice(self.head).takes_split:
            return f"--optimizer split needs a visual and a semantic head, which --head {self.head} does not name"
        return None

    def why_idle(self, name: str) -> str | None:
        """The choice under which that setting changes nothing."""
        of_semantic_head = ("optimizer", "consistency_weight") if self.compares_directly else ()
        if name in (of_semantic_head if self.trained_epochs else OF_TRAINING):
            return f"--head {self.head}"
        if name == "margin" and self.loss != "ranking":
            return f"--loss {self.loss}"
        if name in (("phrase_encoder", "phrases") if self.embedding == "labels" else ("label_encoder",)):
            return f"--embedding {self.embedding}"
        return None

    @property
    def in_use(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not self.why_idle(name)}

    @property
    def is_pretrained(self) -> bool:
        return self.backbone not in MAKERS

    @property
    def is_frozen(self) -> bool:
        return self.is_pretrained and not self.finetune

    @property
    def compares_directly(self) -> bool:
        return head_choice(self.head).compares_directly

    @property
    def trained_epochs(self) -> int:
        return self.epochs if head_choice(self.head).trains else 0

    @property
    def name(self) -> str:
        """The variant's name, as in `phrases-zscore-split`."""
        return f"{self.embedding}-{self.normalize}" + ("-split" if self.optimizer == "split" else "")

    @property
    def encoder(self) -> str:
        return self.label_encoder if self.embedding == "labels" else self.phrase_encoder

    @property
    def network(self) -> "Backbone":
        """Unless `is_pretrained`: see `model.design`."""
        return find_backbone(self.backbone)

    @property
    def loss_weights(self) -> list[float]:
        return [float(getattr(self, f"{name}_weight")) for name in LOSSES]

    def loss_title(self, name: str) -> str:
        """The term `ranking` holds whichever --loss was chosen."""
        return LOSS_CHOICES.get(self.loss, "Own loss") if name == "ranking" else f"{name.capitalize()} loss"


LOSS_SIDES = {
    setting.name.removesuffix("_weight"): setting.metadata["trains"]
    for setting in fields(Settings)
    if "trains" in setting.metadata
}
LOSSES = tuple(LOSS_SIDES)  # the history's columns and the curves follow from these
OF_TRAINING = (
    *("optimizer", "epochs", "batch_size", "lr", "weight_decay", "margin", "loss", "augment"),
    *(f"{name}_weight" for name in LOSSES),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is carried out; the same for all its variants."""

    replicates: int = declare(25, "bootstrap replicates per variant", within=(1, 10_000))
    folds: int = declare(
        0, "cross-validate by video, or by the table's column `fold`; 0: none", within=(0, 100), metavar="K"
    )
    rotate_unseen: bool = declare(False, "let each class take its turn as s2")
    allow_shared_videos: bool = declare(False, "let a video lie in two splits, which flatters the results")
    independent_frames: bool = declare(False, "let --folds divide the frames that name no video one by one")
    backend: str = declare(AUTO, "implementation", choices=(AUTO, "reference", "compiled", "fused"))
    decoder: str = declare(AUTO, "image decoder", choices=(AUTO, "dali", "pillow"))
    device: str = declare(AUTO, "where to train", choices=(AUTO, "cpu", "cuda"))
    precision: str = declare(
        AUTO,
        "of the backbone; int8 is for a frozen vision transformer on a CPU",
        choices=(AUTO, "fp32", "bf16", "int8"),
    )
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
    crop: str | None = declare(
        None,
        "cut this off each frame, as in 'top=5% bottom=15%' or none, whatever the table or the run says",
        metavar="SIDES",
    )
    skip_unreadable: bool = declare(False, "go on without frames that cannot be read; a run records which")
    tensorboard: bool = declare(False, "also write the curves for TensorBoard")

    def __post_init__(self) -> None:
        _validate(self)
        parse_crop(self.crop or "")
        if self.folds == 1:
            raise InputError("--folds must be 2 or more, or 0 for the table's own splits")
