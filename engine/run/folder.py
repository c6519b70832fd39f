"""The run folder: where everything lies, and how it is read. docs/run-folder.md describes the format."""

import csv
import json
import math
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from endoshot.engine.model.losses import LOSSES
from endoshot.engine.settings import SINCE_FORMAT_2, Settings, suggestion
from endoshot.loaders.classes import BETWEEN_SENTENCES, Classes
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import write_json
from endoshot.loaders.frames import Frames, read_frames
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.scores import read_scores
from endoshot.loaders.table import write_table

FORMAT = 1
NEWEST_FORMAT = 2  # adds pretrained backbones, other heads and losses, several sentences, sweeps and parts
RECORD, RESULTS, REPORT, TEST_FRAMES = "run.json", "results.csv", "report.html", "test-frames.csv"
VALIDATION, OTHER_METHOD = "validation.csv", "method.json"
LOCK = ".lock"  # of the run folder for its own files, and of each replicate's folder


if TYPE_CHECKING:  # the columns of the losses are known only when the program runs

    class Epoch(NamedTuple):
        epoch: int
        val_macro_f1: float
        seconds: float

else:
    Epoch = namedtuple("Epoch", ("epoch", *LOSSES, "val_macro_f1", "seconds"))
    Epoch.__doc__ = (
        "One row of a replicate's history: mean losses and the validation figure. Epochs count from 1."
    )


def epoch_from(columns: Mapping[str, Any]) -> Epoch:
    """From values by name. A loss that they lack is NaN."""
    return Epoch._make([int(columns["epoch"]), *(_figure(columns.get(name)) for name in Epoch._fields[1:])])


def _figure(cell: float | str | None) -> float:
    return math.nan if cell is None or cell == "" else float(cell)


@dataclass(frozen=True)
class Outcome:
    """How a replicate ended. `metrics[group][metric]` is None where undefined."""

    failure: str | None = None
    best_epoch: int | None = None
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """Bytes of each file that the replicate left, so that a lost or cut one is noticed."""


@dataclass
class VariantRecord:
    settings: Settings
    classes: Classes
    replicates: int
    frames: dict[str, int]
    """Frames used, by split."""
    left_out: dict[str, int]
    """Frames not used, by reason."""
    warnings: list[str]
    init_digest: str | None
    pretrained: Pretrained | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """A digest of the user's own head or loss, by its setting."""

    @property
    def format(self) -> int:
        """The oldest that can hold it, so that the paper's method stays readable by the first release."""
        several = any(BETWEEN_SENTENCES in phrase for phrase in self.classes.phrases)
        newer = several or self.pretrained or self.settings.stored().keys() & SINCE_FORMAT_2
        return NEWEST_FORMAT if newer else FORMAT

    def stored(self) -> dict[str, Any]:
        content = asdict(self) | {"settings": self.settings.stored()}
        return {key: value for key, value in content.items() if value or key not in ("pretrained", "sources")}


@dataclass
class Parts:
    """The run folders that a pooled run holds and is made from."""

    kind: str
    """`folds` or `rotations`."""
    folders: list[str]


@dataclass
class Record:
    """The content of run.json."""

    command: str
    """Repeats or resumes the run, from `directory`."""
    directory: str
    created: str
    root: str
    """The folder that the frames table's paths are relative to."""
    path: dict[str, Any]
    """device, backend, precision, decoder, threads and concurrency."""
    hardware: dict[str, Any]
    versions: dict[str, str]
    fingerprints: dict[str, str]
    skipped: dict[str, str]
    """Unreadable frames that were left out, with the cause."""
    notices: list[str]
    variants: dict[str, VariantRecord]
    parts: Parts | None = None

    @property
    def configuration(self) -> dict[str, Any]:
        """What run.json stores as `path`."""
        return self.path


class ReplicateFolder:
    """The files of one replicate."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scores, self.weights = folder / "scores.csv", folder / "weights.safetensors"
        self.checkpoint, self.lock = folder / "checkpoint.safetensors", folder / LOCK
        self.validation_scores, self.validation = folder / "validation-scores.csv", folder / "validation.json"
        self.decisions = folder / "decisions.json"
        self._history, self._outcome = folder / "history.csv", folder / "outcome.json"

    def outcome(self) -> Outcome | None:
        """None unless the replicate has ended and all its files are there."""
        try:
            outcome = Outcome(**json.loads(self._outcome.read_bytes()))
            whole = all((self.folder / name).stat().st_size == size for name, size in outcome.sizes.items())
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return outcome if whole else None

    def is_damaged(self) -> bool:
        """Whether the replicate once ended, but its files are no longer as it left them."""
        return self._outcome.exists() and self.outcome() is None

    def history(self) -> list[Epoch]:
        """The epochs so far."""
        try:
            header, *rows = csv.reader(self._history.read_text(encoding="utf-8").splitlines())
            return [epoch_from(dict(zip(header, row, strict=True))) for row in rows]
        except (FileNotFoundError, ValueError, KeyError):
            return []

    def write_history(self, history: list[Epoch]) -> None:
        write_table(self._history, Epoch._fields, history)

    def reopen(self) -> None:
        self._outcome.unlink(missing_ok=True)

    def conclude(self, outcome: Outcome) -> None:
        """The outcome is written last and marks the replicate as ended; its optimizer state then goes."""
        write_json(self._outcome, asdict(outcome))
        self.checkpoint.unlink(missing_ok=True)


@dataclass
class Run:
    """A run folder, finished or still going."""

    folder: Path
    record: Record

    def save(self) -> None:
        variants = self.record.variants
        content = asdict(self.record) | {"variants": {name: one.stored() for name, one in variants.items()}}
        version = max((one.format for one in variants.values()), default=FORMAT)
        if content["parts"] is None:
            del content["parts"]
        else:
            version = NEWEST_FORMAT
        write_json(self.folder / RECORD, {"format": version, **content})

    def replicate(self, variant: str, replicate: int) -> ReplicateFolder:
        return ReplicateFolder(self.folder / variant / f"{replicate:02d}")

    def other_methods(self) -> dict[str, int]:
        """Those whose scores were set beside the run's, with their numbers of replicates."""
        found = {}
        for path in sorted(self.folder.glob(f"*/{OTHER_METHOD}")):
            try:
                found[path.parent.name] = int(json.loads(path.read_bytes())["replicates"])
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path} is damaged: delete its folder and add that method again") from None
        return found

    def classes(self, variant: str) -> Classes:
        """Another method has those of the first variant."""
        return self.record.variants.get(variant, next(iter(self.record.variants.values()))).classes

    def outcomes(self, variant: str) -> dict[int, Outcome]:
        """The replicates that have ended, failed ones included."""
        own = self.record.variants.get(variant)
        numbers = range(own.replicates if own else self.other_methods()[variant])
        return {i: outcome for i in numbers if (outcome := self.replicate(variant, i).outcome())}

    def finished(self, variant: str) -> list[int]:
        """The replicates that have scores and weights."""
        return [i for i, outcome in self.outcomes(variant).items() if outcome.failure is None]

    def choose_variant(self, name: str | None) -> str:
        """`name`; or without one the only variant, or else the paper's best, `phrases-zscore`."""
        names = list(self.record.variants)
        if name is None and len(names) > 1 and Settings().name not in names:
            raise InputError(f"{self.folder} holds {', '.join(names)}: choose one with --variant")
        name = name or (names[0] if len(names) == 1 else Settings().name)
        if name not in names:
            raise InputError(f"{self.folder} has no variant {name!r}; {suggestion(name, names)}")
        return name

    def owns(self, path: Path | str) -> bool:
        """Whether a file is one that the run keeps."""
        path = Path(path)
        kept = [self.folder / name for name in (RECORD, RESULTS, REPORT, TEST_FRAMES, *self.record.variants)]
        kept += [self.folder / name for name in (VALIDATION, *self.other_methods())]
        return path.exists() and any(path.resolve().is_relative_to(own.resolve()) for own in kept)

    def test_frames(self) -> Frames:
        """The test frames and their labels, in the order of every scores.csv. The images may be gone."""
        classes = next(iter(self.record.variants.values())).classes
        return read_frames(self.folder / TEST_FRAMES, classes, Path(self.record.root))

    def validation_frames_path(self, variant: str) -> Path:
        return self.folder / variant / "validation-frames.csv"

    def validation_frames(self, variant: str) -> Frames:
        return read_frames(
            self.validation_frames_path(variant), self.classes(variant), Path(self.record.root)
        )

    def scores(self, variant: str, replicate: int) -> np.ndarray:
        """fp32 `[test frames, classes]`."""
        path = self.replicate(variant, replicate).scores
        return read_scores(path, self.classes(variant)).values.astype(np.float32)

    def vectors_path(self, variant: str) -> Path:
        return self.folder / variant / "vectors.npy"

    def vectors(self, variant: str) -> np.ndarray:
        """The class vectors as the encoder gave them."""
        path = self.vectors_path(variant)
        try:
            return np.asarray(np.load(path, allow_pickle=False))
        except (ValueError, EOFError):
            raise InputError(f"{path} is damaged: delete it and repeat the run's command") from None


def open_run(folder: Path | str) -> Run:
    """Read a run folder that `train` or `study` wrote."""
    path = Path(folder) / RECORD
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {RECORD}")
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format")
        if version in (FORMAT, NEWEST_FORMAT):
            content["variants"] = {name: _variant(entry) for name, entry in content["variants"].items()}
            if "parts" in content:
                content["parts"] = Parts(**content["parts"])
            return Run(Path(folder), Record(**content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or is not endoshot's ({error!r})") from None
    raise InputError(
        f"{path} has format {version}, and this release reads up to format {NEWEST_FORMAT}: upgrade endoshot"
    )


def _variant(entry: dict[str, Any]) -> VariantRecord:
    classes = Classes(**{key: tuple(values) for key, values in entry["classes"].items()})
    entry.update(settings=Settings(**entry["settings"]), classes=classes)
    if "pretrained" in entry:
        entry["pretrained"] = Pretrained.from_json(entry["pretrained"])
    return VariantRecord(**entry)
