"""The model object, on which `predict`, `evaluate`, `explain` and `export` are built."""

import gc
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from endoshot.engine.inference.added_classes import without_idle_sentences
from endoshot.engine.inference.classes import Row, column_of, table_of, with_classes
from endoshot.engine.inference.examples import Examples, Fitted, fit_examples, read_examples
from endoshot.engine.inference.in_use import InUse, files_of
from endoshot.engine.inference.origins import FromRun, Origin, Untrained, require_frames
from endoshot.engine.inference.prediction import NO_THRESHOLDS, Prediction
from endoshot.engine.inference.replicates import Threshold
from endoshot.engine.inference.scoring.scorer import Chunk, Scorer
from endoshot.engine.inference.scoring.whole_videos import in_context
from endoshot.engine.inference.sources import Given, Inputs, as_image
from endoshot.engine.run.folder import RECORD, Run
from endoshot.engine.settings import Options, builtin
from endoshot.loaders.common.errors import InputError, as_path, expect, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.media.pillow_decoder import read_picture
from endoshot.loaders.media.resize import cropped
from endoshot.loaders.pretrained import keeping_models
from endoshot.loaders.source import MAX_PIXELS
from endoshot.loaders.tables.classes import Classes, class_key, read_classes
from endoshot.loaders.tables.data_frames import TableLike, table_file

if TYPE_CHECKING:
    from endoshot.engine.inference.pictures.heat_maps import HeatMaps

SCORING = threading.RLock()  # a model has one set of buffers, and torch's switches hold for the whole process


@dataclass(eq=False, repr=False)
class Model:
    """The mean of a run's replicates and folds, or a pretrained model with two towers. `endoshot.load` gives one.

    Its weights are read when they are first needed, and then stay.
    """

    origin: Origin
    described: Classes
    """The classes that have a text or a vector."""
    table: Classes
    """Those of `--classes`. A `.npy` encoder has a row for each, and they give its scale to a class without a text."""
    examples: Examples | None
    options: Options
    given_thresholds: dict[str, float]
    in_use: InUse
    kept: dict[object, Any] = field(default_factory=dict)
    """For `keeping_models`."""

    def __post_init__(self) -> None:
        for name, value in self.given_thresholds.items():
            self.place(name)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"the threshold of {name} must be a finite number, not {value!r}")

    def __repr__(self) -> str:
        parts = self.origin.parts
        folds = f" in {len(parts)} folds" if len(parts) > 1 else ""
        replicates = f", {sum(len(part.numbers) for part in parts)} replicate(s){folds}" if parts else ""
        return f"Model {self.origin.name} ({self.origin.variant}{replicates}): {listed(self.names)}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the scores' columns. Those that only the examples describe come last."""
        own, keys = self.described.names, set(map(class_key, self.described.names))
        shown = self.examples.names if self.examples else ()
        return *own, *(name for name in shown if class_key(name) not in keys)

    def place(self, name: str) -> int:
        """A class's column."""
        return column_of(name, self.names)

    @cached_property
    def fitted(self) -> Fitted:
        """The weights, with all that the examples add."""
        with keeping_models(self.kept):
            replicates = self.origin.trained(self.described, self.table)
            if self.examples:
                return fit_examples(self.examples, self.names, self.table, self.origin, replicates)
        return Fitted(self.origin.design, replicates, {})

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.origin, self.fitted.design, self.fitted.replicates, self.options)

    @cached_property
    def _validated(self) -> list[Threshold] | str:
        """Or why there are none."""
        try:
            return self.origin.thresholds(self.described)
        except InputError as error:
            return str(error)

    @cached_property
    def chosen_thresholds(self) -> dict[str, Threshold]:
        """By name, for the classes that have one: the given one, or else the examples', or else validation's."""
        found = {} if isinstance(self._validated, str) else dict(enumerate(self._validated))
        if isinstance(self._validated, str) and self.origin.parts:
            log.warning(self._validated)
        if self.examples:  # they change their classes' scores
            changed = set(map(self.place, self.examples.names))
            found = {c: one for c, one in found.items() if c not in changed} | self.fitted.thresholds
        for name, value in self.given_thresholds.items():
            found[self.place(name)] = Threshold(float(value), "given")
        chosen = {self.names[c]: found[c] for c in sorted(found)}
        for line in doubt_lines({name: one.doubt for name, one in chosen.items()}):
            log.warning(line)
        return chosen

    @property
    def thresholds(self) -> np.ndarray:
        """For each class, or NaN."""
        chosen = self.chosen_thresholds
        return np.array([chosen[name].value if name in chosen else np.nan for name in self.names])

    @property
    def doubts(self) -> dict[str, str]:
        """By class, why its decisions should not be trusted."""
        return {name: one.doubt for name, one in self.chosen_thresholds.items() if one.doubt}

    def require_thresholds(self) -> None:
        if not (self.given_thresholds or self.examples) and isinstance(self._validated, str):
            raise InputError(f"{self._validated} {NO_THRESHOLDS}")

    def gather(self, inputs: Given, every: int = 1) -> Inputs:
        """List and check what `predict` is given, without loading anything."""
        if isinstance(inputs, Inputs):
            return inputs
        given = Inputs(self.options, self.origin.crop).add(inputs, builtin(every), self.origin.feature_file)
        if self.options.crop is None:  # then only a table's column can give another
            for warning in self.crop_warnings(given):
                log.warning(warning)
        return given

    def crop_warnings(self, inputs: Inputs) -> list[str]:
        own = self.origin.crop
        others = {source.crop for source in inputs.sources if self.origin.run} - {own}
        return [
            f"The frames have the crop {crop or 'none'}, and training had {own or 'none'}" for crop in others
        ]

    def context_for(self, inputs: Inputs, asked: str | None) -> str:
        """The one asked for, or else the run's. A warning says where scores then differ from the run's."""
        if asked not in (None, "none", "video"):
            raise InputError(f"--context must be none or video, not {asked!r}")
        if (context := asked or self.origin.context) == "video" and self.origin.feature_file:
            raise InputError(
                "--context video needs each frame's video and time, which a file of features does not hold. "
                "Give --context none to score each row alone"
            )
        for warning in self.context_warnings(context):
            log.warning(warning)
        if context == "none":
            return context
        try:
            videos = inputs.recordings(sorted(set(range(len(inputs.sources))) - inputs.unreadable.keys()))
        except InputError as error:
            raise InputError(f"{error}, or give --context none") from None
        if alone := len(inputs.sources) - len(inputs.unreadable) - sum(len(rows) for rows, _ in videos):
            log.warning(
                f"Scoring {alone:,} frame(s) without a video's context. For images to have one, list them in a "
                "frames table with the column `video`."
            )
        return context

    def context_warnings(self, context: str) -> Iterator[str]:
        """For thresholds that were chosen under another context."""
        if context != (own := self.origin.context) and self.origin.parts:
            yield f"The run's thresholds were chosen with --context {own}, and fit these scores less well"
        if context == "video" and self.examples:
            yield "The examples' thresholds were chosen without context, and fit these scores less well"

    def score(self, inputs: Inputs, context: str) -> Iterator[Chunk]:
        """Each readable frame once, in any order."""
        with SCORING, keeping_models(self.kept), closing(self.scorer(inputs)) as chunks:
            yield from in_context(chunks, inputs) if context == "video" else chunks

    def predict(
        self, inputs: Given, *, every: int = 1, context: str | None = None, decide: bool = True
    ) -> Prediction:
        """Score images, folders, frames tables, PIL images, uint8 RGB arrays and every `every`-th frame of videos.

        A run on a `.npy` file of features takes such files. `context` is `none` or `video`, and by default the run's.
        Without `decide`, no thresholds are looked for.
        """
        given = self.gather(inputs, every)
        return self._predict(given, self.context_for(given, context), decide)

    def frame_scores(self, frames: np.ndarray) -> np.ndarray:
        """`[frames, classes]`, for uint8 frames that have been cropped already, each on its own."""
        given = Inputs(replace(self.options, crop="none"), self.origin.crop).add(frames)
        return self._predict(given, "none", decide=False).mean

    def _predict(self, given: Inputs, context: str, decide: bool) -> Prediction:
        mean, deviation = np.full((2, len(given.sources), len(self.names)), np.nan, np.float32)
        rows: list[int] = []
        for some, scores, _ in self.score(given, context):
            mean[some] = scores.mean(0)
            deviation[some] = scores.std(0, ddof=1) if len(scores) > 1 else np.nan
            rows += some
        rows.sort()
        return Prediction(
            sources=[given.sources[row] for row in rows],
            paths=[given.paths[row] for row in rows],
            spans=given.spans(rows),
            names=self.names,
            mean=mean[rows],
            deviation=deviation[rows],
            thresholds=self.thresholds if decide else None,
            doubts=self.doubts if decide else {},
            in_use=self.in_use.with_inputs(given),
        )

    def explain(self, image: Given, *names: str, frame: int | None = None) -> "HeatMaps":
        """Heat maps of these classes, or of all, for one image or for frame number `frame` of a video."""
        from endoshot.engine.inference.pictures.heat_maps import HeatMaps, occlusion  # matplotlib is slow

        require_frames(self.origin)
        places, given = list(map(self.place, names)) or list(range(len(self.names))), self.gather(image)
        fitting = [source for source in given.sources if source.frame == frame]
        if len(fitting) != 1:
            raise InputError(
                "a heat map needs one image, or one video and --frame, counted from 0; "
                f"the input has {len(given.sources):,} frame(s)"
            )
        [source] = fitting
        held = given.held.get(given.sources.index(source))
        picture = read_picture(source, MAX_PIXELS) if held is None else cropped(as_image(held), source.crop)
        names = tuple(self.names[c] for c in places)
        scores, cells = occlusion(picture, self.scorer.size, lambda many: self.frame_scores(many)[:, places])
        return HeatMaps(picture, names, scores, cells, self.in_use.with_inputs(given))

    def evaluate(
        self,
        frames: TableLike,
        out: Path | str,
        *,
        rename: Mapping[str, str] | None = None,
        split: str | None = None,
        context: str | None = None,
        command: str | None = None,
    ) -> Run:
        """Test on a labelled frames table, or its `split`, and write the results and the report into the folder `out`.

        `rename` maps the table's class names to the model's. `command` is recorded as the one that repeats this.
        """
        from endoshot.engine.inference.evaluation import evaluate_model

        table, folder = table_file(frames), as_path(out, "out")
        return evaluate_model(
            self, table, folder, rename or {}, split=split, context=context, command=command
        )

    def export(self, out: Path | str) -> None:
        """Write all that `predict` computes for a frame as one ONNX file, once ONNX Runtime has reproduced that."""
        from endoshot.engine.inference.onnx_file import write_onnx

        write_onnx(self, as_path(out, "out"))


def doubt_lines(doubts: Mapping[str, str | None]) -> Iterator[str]:
    for doubt in filter(None, dict.fromkeys(doubts.values())):
        doubted = [name for name, own in doubts.items() if own == doubt]
        yield f"Do not trust the decisions on {listed(doubted)}: {doubt}"


def load(
    source: Path | str,
    classes: TableLike | None = None,
    *,
    examples: TableLike | None = None,
    variant: str | None = None,
    replicate: int | None = None,
    thresholds: Mapping[str, float] | None = None,
    options: Options | None = None,
    encoder: Path | str | None = None,
    backbone: Path | str | None = None,
    head: str | Callable[..., Any] | None = None,
    lazy: bool = False,
) -> Model:
    """A model that stays loaded: a run folder's, with or without folds, or a hub name or folder with two towers.

    `classes` is a table, or a list of names, that replaces the run's; new ones need no retraining.

    - `examples`: a frames table of a few labelled frames, which add or sharpen classes and set their thresholds.
    - `variant`, `replicate`: by default, the mean of all finished replicates of the only or the paper's best variant.
    - `thresholds`: by class name, in place of those from the validation frames.
    - `options`: its device, back end, precision, decoder, threads, root, crop and `skip_unreadable` count. `auto` means
      all cores, and otherwise what the run used if this machine has it.
    - `encoder`, `backbone`, `head`: stand in for the run's if they have moved, and must equal them in content.
    - `lazy`: read the weights only when they are first needed, so that an input is checked before.
    """
    folder, thresholds = as_path(source, "a run or a model"), {} if thresholds is None else thresholds
    expect(options, Options | None, "options must be an endoshot.Options")
    expect(thresholds, Mapping, "thresholds must be a dict of numbers by class name")
    if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        import pandas

        classes = pandas.DataFrame({"name": classes})
    table = None if classes is None else read_classes(table_file(classes), need_groups=False)
    of_a_run = {
        "variant": variant,
        "replicate": replicate,
        "encoder": encoder,
        "backbone": backbone,
        "head": head,
    }
    origin: Origin
    no_run = f"{source} is not a run folder: it has no {RECORD}. A pretrained model"
    if (folder / RECORD).exists():
        origin = FromRun(folder, **{key: builtin(value) for key, value in of_a_run.items()})
        table = table and without_idle_sentences(origin.record, table)
    elif used := [f"--{key}" for key, value in of_a_run.items() if value is not None]:
        raise InputError(f"{no_run} takes no {listed(used)}.")
    elif table is None and examples is None:
        raise InputError(f"{no_run} needs --classes.")
    else:
        log.info(f"{source} has no {RECORD}, so it is taken for a pretrained model")
        origin = Untrained(builtin(source))
    table, options, shown = table or origin.own, options or Options(), None
    in_use = files_of(origin.run, [classes, encoder, backbone, head, None if origin.run else source])
    if examples is not None:
        require_frames(origin)
        shown = read_examples(table_file(examples), [*table.names, *origin.own.names], origin, options)
        in_use = in_use.with_inputs(shown.inputs)
        if not table.names:  # a pretrained model then reads their names
            table = table_of(map(Row, shown.names))
    # A class of the run that has examples or a threshold is scored even if the table leaves it out.
    described = with_classes(table, origin.own, [*(shown.names if shown else ()), *map(str, thresholds)])
    model = Model(origin, described, table, shown, options, dict(thresholds), in_use)
    if not lazy:
        _ = model.fitted, model._validated  # together, as the run may change later
    return model


def predict(
    folder: Path | str,
    inputs: Given,
    *,
    every: int = 1,
    context: str | None = None,
    decide: bool = False,
    **choices: Any,
) -> Prediction:
    """`Model.predict` of the model that `load` gives for `folder` and the `choices`."""
    with _used_once(folder, choices) as model:
        given = model.gather(inputs, every)
        if decide:
            model.require_thresholds()
        decide = decide or bool(model.given_thresholds or model.examples)
        return model.predict(given, context=context, decide=decide)


def evaluate(
    folder: Path | str,
    frames: TableLike,
    out: Path | str,
    *,
    rename: Mapping[str, str] | None = None,
    split: str | None = None,
    context: str | None = None,
    **choices: Any,
) -> Run:
    """`Model.evaluate` of the model that `load` gives for `folder` and the `choices`."""
    with _used_once(folder, choices) as model:
        return model.evaluate(frames, out, rename=rename, split=split, context=context)


@contextmanager
def _used_once(source: Path | str, choices: dict[str, Any]) -> Iterator[Model]:
    """A pretrained network has cycles, so it takes a collection to free its memory."""
    model = load(source, lazy=True, **choices)
    try:
        yield model
    finally:
        has_loaded = bool(model.kept)
        vars(model).clear()
        if has_loaded:
            gc.collect()
