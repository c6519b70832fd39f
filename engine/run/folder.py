"""The run folder: where everything lies, and how it is read. docs/run-folder.md describes the format."""

import copy
import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from endoshot.engine.run.replicate import LOCK, Outcome, ReplicateFolder
from endoshot.engine.settings import Settings, suggestion
from endoshot.loaders.common.errors import InputError, as_path, expect
from endoshot.loaders.common.files import write_json
from endoshot.loaders.common.locks import Lock, wait_for_lock
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frames import Frames, frame_name, read_frames, write_frames
from endoshot.loaders.tables.scores import Scores, match_frames, read_scores, read_written_scores

if TYPE_CHECKING:
    import pandas

FORMAT = 3  # the one that is written; all earlier ones are read
RECORD, RESULTS, REPORT, TEST_FRAMES = "run.json", "results.csv", "report.html", "test-frames.csv"
VALIDATION, OTHER_METHOD = "validation.csv", "method.json"
OWN_NAMES = (RESULTS, VALIDATION, REPORT, "report", TEST_FRAMES)  # what every run writes beside its record
MEAN = "mean-of-replicates"  # the other method that `evaluate` adds
ALTERED = (
    "its frames, labels or videos are not those that the run was scored on. Repeat the run's command to restore the "
    "file; `endoshot score` takes other labels."
)
FOREIGN = f"is not part of a run that {RECORD} describes. Choose another --out."
ALIVE = ".alive"  # each process that trains the run has a share in this lock
VAL_PATHS, TEST_PATHS, TEST_LABELS = "val paths", "test paths", "test labels"  # among the fingerprints
REPEATS = "frames with the content of a later split's"  # a reason to leave frames out, and a fingerprint
SHARED = "lies in more than one split"


def digest(parts: Iterable[np.ndarray | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else part.tobytes())
    return total.hexdigest()[:16]


def paths_fingerprint(frames: Frames | Scores) -> str:
    names = map(frame_name, frames.paths, frames.numbers)
    return digest(f"{name}\n".encode() for name in names)


def labels_fingerprint(labels: np.ndarray) -> str:
    return f"{labels.sum()} labels, {digest([labels])}"


def rows_fingerprint(frames: Frames) -> str:
    """Of each frame with its video and labels, in any order."""
    rows = zip(frames.paths, frames.numbers, frames.videos, frames.labels, strict=True)
    lines = (f"{path}\0{number}\0{video}\0".encode() + own.tobytes() for path, number, video, own in rows)
    return digest(sorted(lines))


def validation_key(variant: str) -> str:
    return f"validation frames of {variant}"


def vectors_key(variant: str) -> str:
    """Among the fingerprints."""
    return f"class vectors of {variant}"


class Baseline(NamedTuple):
    """The untrained model that a variant is compared with. It reads a class without a sentence by its name."""

    model: Pretrained | None
    phrases: tuple[str, ...]
    normalize: str
    encoder: str | None
    """Unless the model's text tower encodes."""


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
    probes: dict[str, list[float]] = field(default_factory=dict)
    """What the user's own backbone, head or loss gave on fixed inputs, by its setting."""
    runs: int = 1
    """Whose mean each replicate of an evaluation is: one for each fold, and none for a pretrained model."""

    @property
    def is_untrained(self) -> bool:
        """Whether its scores are the backbone's own."""
        own = self.settings
        has_other_text = own.shuffle_text or own.no_s2_text or (self.has_text and own.encoder != own.backbone)
        is_plain = (own.head, own.context, own.sweep) == ("none", "none", None)
        return is_plain and not has_other_text and "examples" not in self.frames

    @property
    def baseline(self) -> Baseline:
        own, phrases = self.settings, self.classes.phrases
        read = phrases if own.embedding == "phrases" else ("",) * len(phrases)
        normalize = own.normalize if self.is_untrained or not self.runs else Settings.normalize
        return Baseline(self.pretrained, read, normalize, None if self.has_text else own.encoder)

    @property
    def has_text(self) -> bool:
        """Whether its backbone has a text tower."""
        return self.pretrained is not None and self.pretrained.has_text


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
    shared_videos: bool = False
    """Whether `--allow-shared-videos` let a video lie in two splits."""
    crop: str = ""
    """What was cut off each frame, as `--crop` takes it; empty for nothing."""
    replaced: list[str] = field(default_factory=list)
    """The variants whose name, or whose sweep's, a later command defined without them."""

    @property
    def configuration(self) -> dict[str, Any]:
        """What run.json stores as `path`."""
        return self.path

    @property
    def is_evaluation(self) -> bool:
        """Whether `evaluate` wrote it, for a model that was made elsewhere."""
        return all(one.frames.get("train") == 0 for one in self.variants.values())

    @property
    def has_first_rules(self) -> bool:
        """Whether it began when leaks were only warned of. It then goes on with the frames that it began with."""
        return not any(REPEATS in key for key in self.fingerprints)


@dataclass(repr=False)
class Run:
    """A run folder, finished or still going."""

    folder: Path
    record: Record

    def __repr__(self) -> str:
        from endoshot.engine.run.display import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from endoshot.engine.run.display import as_html

        return as_html(self)

    def to_frame(self) -> "pandas.DataFrame":
        """results.csv"""
        import pandas

        return pandas.read_csv(self.folder / RESULTS, converters={"variant": str})

    def save(self) -> None:
        write_json(self.folder / RECORD, {"format": FORMAT, **asdict(self.record)})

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

    def add_other_method(self, name: str, replicates: int) -> None:
        write_json(self.folder / name / OTHER_METHOD, {"replicates": replicates})

    def classes(self, variant: str) -> Classes:
        """Another method has those of the first variant."""
        self._require(variant)
        return self.record.variants.get(variant, next(iter(self.record.variants.values()))).classes

    def _require(self, name: str) -> None:
        expect(name, str, "a variant's name must be text")
        if name not in self.record.variants and name not in (others := self.other_methods()):
            known = [*self.record.variants, *others]
            raise InputError(f"{self.folder} has no variant {name!r}; {suggestion(name, known)}")

    def ended(self, variant: str) -> dict[int, Outcome]:
        """The replicates that have ended, failed ones included. No scores are measured."""
        self._require(variant)
        own = self.record.variants.get(variant)
        numbers = range(own.replicates if own else self.other_methods()[variant])
        return {i: outcome for i in numbers if (outcome := self.replicate(variant, i).outcome())}

    def outcomes(self, variant: str) -> dict[int, Outcome]:
        """As `ended`, with the metrics of each replicate's scores."""
        from endoshot.engine.run.measured import Measurer  # needs torch

        ended = self.ended(variant)
        if not (self.folder / TEST_FRAMES).exists() and all(
            one.metrics or one.failure for one in ended.values()
        ):
            return ended  # with what format 1 or 2 stored
        for number, measured in Measurer(self).replicates(variant, ended)[0].items():
            ended[number] = replace(ended[number], metrics=measured.metrics)
        return ended

    def finished(self, variant: str) -> list[int]:
        """The replicates that have scores."""
        return [i for i, outcome in self.ended(variant).items() if outcome.failure is None]

    def damaged(self, variant: str) -> list[int]:
        """The replicates of a variant that once ended, but have lost or altered files."""
        numbers = range(self.record.variants[variant].replicates)
        return [i for i in numbers if self.replicate(variant, i).is_damaged()]

    def owns(self, path: Path | str) -> bool:
        """Whether a file is one that the run keeps."""
        path = Path(path)
        parts = self.record.parts.folders if self.record.parts else ()
        names = (RECORD, *OWN_NAMES, *self.record.variants, *self.other_methods(), *parts)
        kept = (self.folder / name for name in names)
        return path.exists() and any(path.resolve().is_relative_to(own.resolve()) for own in kept)

    def write_test_frames(self, frames: Frames) -> None:
        """The record has their fingerprint. They are remembered, as reading a long table back takes seconds."""
        path, classes = self.folder / TEST_FRAMES, next(iter(self.record.variants.values())).classes
        write_frames(path, frames, classes)
        kept = replace(frames, lines=list(range(2, len(frames) + 2)), folds=[], warnings=())
        known = kept, self.record.fingerprints[TEST_FRAMES]
        _read_table(_Table(digest([path.read_bytes()]), classes.names, path, classes, known))

    def test_frames(self) -> Frames:
        """The test frames and their labels, in the order that the run began with. The images may be gone."""
        classes, began = next(iter(self.record.variants.values())).classes, self.record.fingerprints
        frames = self._checked_frames(self.folder / TEST_FRAMES, classes, TEST_FRAMES)
        if began.get(TEST_PATHS) not in (None, paths_fingerprint(frames)):
            finished = (self.replicate(name, i) for name in self.record.variants for i in self.finished(name))
            tables = (read_scores(files.scores, classes) for files in finished)
            original = next((one for one in tables if paths_fingerprint(one) == began[TEST_PATHS]), None)
            if original is None:
                return frames
            frames = frames.take(_rows_of(original, frames))
        # Format 1 has no other check of the labels.
        if began.get(TEST_LABELS) not in (None, labels_fingerprint(frames.labels)):
            raise InputError(f"{frames.table}: {ALTERED}")
        return frames

    def _checked_frames(self, path: Path, classes: Classes, key: str) -> Frames:
        if not path.exists():
            raise InputError(f"{path} is missing: repeat the run's command to restore it")
        frames, found = _read_table(_Table(digest([path.read_bytes()]), classes.names, path, classes))
        if self.record.fingerprints.get(key) not in (None, found):
            raise InputError(f"{path}: {ALTERED}")
        root, crop = Path(self.record.root).absolute(), parse_crop(self.record.crop)
        own = {name: copy.copy(value) for name, value in vars(frames).items()}  # the cache keeps its own
        return replace(Frames(**own), table=path, root=root, crop=crop)

    def validation_frames_path(self, variant: str) -> Path:
        return self.folder / variant / "validation-frames.csv"

    def validation_frames(self, variant: str) -> Frames:
        path = self.validation_frames_path(variant)
        return self._checked_frames(path, self.classes(variant), validation_key(variant))

    def scores(self, variant: str, replicate: int, frames: Frames | None = None) -> np.ndarray:
        """fp32 `[test frames, classes]`, joined to `test_frames` by frame. Give those as `frames` if you have them."""
        path, classes = self.replicate(variant, replicate).scores, self.classes(variant)
        frames = self.test_frames() if frames is None else frames
        values = read_written_scores(path, classes.names, frames)
        return (joined(read_scores(path, classes), frames) if values is None else values).astype(np.float32)

    def baselines(self) -> dict[Baseline, str]:
        """Those of models with two towers that no variant shows, each with the first variant that has it."""
        first: dict[Baseline, str] = {}
        shown = set()
        for name, one in self.record.variants.items():
            if one.has_text and name not in self.record.replaced:
                first.setdefault(one.baseline, name)
                if one.is_untrained:
                    shown.add(one.baseline)
        return {baseline: name for baseline, name in first.items() if baseline not in shown}

    def baseline_path(self, variant: str) -> Path:
        """In a pooled run, a name may come to stand for another model or other sentences."""
        one = self.record.variants[variant]
        facts = one.pretrained and (one.pretrained.revision, one.pretrained.size), one.baseline.phrases
        return self.folder / variant / f"untrained-{digest([json.dumps(facts).encode()])}.safetensors"

    def vectors_path(self, variant: str) -> Path:
        return self.folder / variant / "vectors.npy"

    def vectors(self, variant: str) -> np.ndarray:
        """The class vectors as the encoder gave them."""
        self._require(variant)
        path = self.vectors_path(variant)
        try:
            vectors = np.asarray(np.load(path, allow_pickle=False))
            if self.record.fingerprints.get(vectors_key(variant)) in (None, digest([vectors])):
                return vectors
        except (ValueError, EOFError, SyntaxError, TokenError):
            pass
        raise InputError(f"{path} is damaged or was replaced: repeat the run's command to restore it")


@dataclass(frozen=True)
class _Table:
    """A frames table, equal to any other with its content. All turns of a rotation have the same."""

    content: str
    names: tuple[str, ...]
    path: Path = field(compare=False)
    classes: Classes = field(compare=False)
    known: tuple[Frames, str] | None = field(default=None, compare=False)
    """What reading it would give."""


@functools.lru_cache(8)
def _read_table(table: _Table) -> tuple[Frames, str]:
    if table.known:
        return table.known
    frames = read_frames(table.path, table.classes, as_written=True)
    return frames, rows_fingerprint(frames)


def joined(scores: Scores, frames: Frames) -> np.ndarray:
    """The scores' values in the order of `frames`, which must be the same frames."""
    return scores.values[np.argsort(_rows_of(scores, frames))]


def _rows_of(scores: Scores, frames: Frames) -> np.ndarray:
    if len(scores.paths) != len(frames):
        raise InputError(
            f"{scores.table} has {len(scores.paths):,} frames, but {frames.table} has {len(frames):,}"
        )
    in_order = (scores.paths, scores.numbers) == (frames.paths, frames.numbers)
    return np.arange(len(frames)) if in_order else match_frames(scores, frames)


def lock_run(folder: Path) -> Lock:
    """For the run's own files: its record, results and report."""
    return wait_for_lock(folder / LOCK, f"starting {folder} or writing its report")


def open_run(folder: Path | str) -> Run:
    """Read a run folder that `train` or `study` wrote."""
    path = as_path(folder, "a run's folder") / RECORD
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {RECORD}")
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format")
        if version in range(1, FORMAT + 1):
            content["variants"] = {name: _variant(entry) for name, entry in content["variants"].items()}
            if content.get("parts"):
                content["parts"] = Parts(**content["parts"])
            warnings = (warning for one in content["variants"].values() for warning in one.warnings)
            content.setdefault("shared_videos", any(SHARED in warning for warning in warnings))
            return Run(Path(folder), Record(**content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or is not endoshot's ({error!r})") from None
    raise InputError(
        f"{path} has format {version}, and this release reads up to format {FORMAT}: upgrade endoshot"
    )


def _variant(entry: dict[str, Any]) -> VariantRecord:
    classes = Classes(**{key: tuple(values) for key, values in entry["classes"].items()})
    entry.update(settings=Settings(**entry["settings"]), classes=classes)
    if entry.get("pretrained"):
        entry["pretrained"] = Pretrained.from_json(entry["pretrained"])
    return VariantRecord(**entry)
