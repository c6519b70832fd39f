"""Scoring new images and videos with a run's replicates."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.engine.backbones.embedder import Embedder
from endoshot.engine.configure.for_scoring import choose_for_scoring
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import computing, find_device
from endoshot.engine.inference.ensemble import Ensemble
from endoshot.engine.inference.load import load_thresholds, load_trained, trained_design
from endoshot.engine.inference.sources import list_sources
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.run.folder import open_run
from endoshot.engine.run.validation import choose_variant
from endoshot.engine.settings import AUTO, Options, builtin
from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.log import log, progress
from endoshot.loaders.common.outputs import check_writable, output_file
from endoshot.loaders.decode import choose_decoder, decode, working_decoder
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.media.video import PAST_THE_END
from endoshot.loaders.pretrained import NPY, Pretrained, is_feature_file
from endoshot.loaders.pretrained.feature_file import map_features, rows_not_finite
from endoshot.loaders.source import Source
from endoshot.loaders.tables.classes import read_classes
from endoshot.loaders.tables.scores import write_scores

CHUNK_BYTES = 1 << 27  # of decoded frames held at a time


@dataclass(frozen=True)
class Prediction:
    """`mean` and `deviation` over the replicates are `[frames, classes]`; with one replicate the latter is NaN."""

    sources: list[Source]
    names: tuple[str, ...]
    mean: np.ndarray
    deviation: np.ndarray
    thresholds: np.ndarray | None = None
    """One for each class, chosen on validation, if `predict` was to `decide`."""

    @property
    def present(self) -> np.ndarray:
        """bool `[frames, classes]`"""
        return np.asarray(self.mean >= self._thresholds())

    def write_decisions(self, path: Path | str) -> None:
        """As `write`, with 1 where a class is present and 0 where not."""
        replace(self, mean=self.present.astype(np.float32)).write(path)

    def draw_timeline(self, path: Path | str) -> None:
        """For the videos among the inputs, as PNG, PDF or SVG."""
        from endoshot.engine.inference.timeline import draw_timeline  # matplotlib is slow to import

        with output_file(path) as file:
            draw_timeline(file, self.sources, self.names, self.mean, self._thresholds())

    def _thresholds(self) -> np.ndarray:
        if self.thresholds is None:
            raise InputError("there are no thresholds: call predict with decide=True")
        return self.thresholds

    def write(self, path: Path | str, spread: bool = False) -> None:
        """The means, or with `spread` the deviations, in the form of scores.csv.

        A byte of a file's name that is not UTF-8 is written as in `\\xe9`.
        """
        paths = [os.fsencode(source.path).decode(errors="backslashreplace") for source in self.sources]
        numbers = [source.frame for source in self.sources]
        with output_file(path) as file:
            write_scores(file, paths, numbers, self.names, self.deviation if spread else self.mean)


def predict(
    folder: Path | str,
    inputs: Sequence[Path | str] | Path | str,
    *,
    classes: Path | str | None = None,
    variant: str | None = None,
    replicate: int | None = None,
    encoder: Path | str | None = None,
    every: int = 1,
    options: Options | None = None,
    backbone: Path | str | None = None,
    head: str | Callable[..., Any] | None = None,
    decide: bool = False,
    timeline: Path | str | None = None,
) -> Prediction:
    """Score images, folders and every `every`-th frame of videos, by all finished replicates or by one.

    `classes` is a table whose rows replace the run's; new ones need no retraining. `encoder` stands in for the
    run's, if that has moved or was a `.npy` file. Of `options`, the device, back end, precision, decoder,
    threads, `skip_unreadable` and `crop` count. `auto` means all cores, and otherwise what the run used if this
    machine has it. Any CPU has bf16, if slowly. Without a `crop`, frames get the run's.

    `backbone` and `head` stand in for a model folder or a user's head that has moved, and must equal it in content.
    A run on a `.npy` file of features takes such files as its inputs. `decide` also chooses thresholds, and
    `timeline` names a picture to draw with them.
    """
    run, options = open_run(folder), options or Options()
    variant = choose_variant(run, variant)
    record = run.record.variants[variant]
    design = trained_design(record, builtin(backbone), head)
    frozen = design.backbone.pretrained if design.backbone.frozen else None
    unreadable: dict[int, str] = {}
    given = _given_features(inputs, every, frozen, unreadable) if frozen and frozen.library == NPY else None
    sources = list_sources(inputs, every) if given is None else list(given)
    table = record.classes if classes is None else read_classes(Path(classes), need_groups=False)
    models = load_trained(run, variant, replicate, table, builtin(encoder), design)

    thresholds = load_thresholds(run, variant, replicate, table) if decide or timeline else None
    if timeline:
        from endoshot.engine.inference.timeline import check_timeline

        check_timeline(Path(timeline), sources, len(table.names))
        check_writable(Path(timeline), dict.fromkeys(source.path for source in sources))

    device = find_device(options.device)
    trained_with = run.record.configuration
    size, batch = record.settings.image_size, record.settings.batch_size
    chunk = min(len(sources), max(batch, CHUNK_BYTES // (3 * size * size)))
    shape = LaneShape(
        **design._asdict(),
        batch=batch,
        size=size,
        width=models[0].vectors.shape[1],
        classes=len(table.names),
        scored=chunk,
        seen=0,
        training_classes=0,
        steps=0,
        epochs=0,
    )
    decoder = "pillow" if options.decoder == AUTO and trained_with["decoder"] == "pillow" else options.decoder
    has_images = any(source.frame is None for source in sources)
    decoder = working_decoder(decoder, device.index, log.warning) if has_images else choose_decoder(decoder)
    compute = choose_for_scoring(trained_with, options, device, shape)
    log.info(
        f"Device {device.type}, back end {compute.backend}, precision {compute.precision}, decoder {decoder}, "
        f"threads {compute.threads}"
    )
    log.info(f"Scoring {len(sources):,} frame(s) with {len(models)} replicate(s) of {variant}")

    mean, deviation = np.full((2, len(sources), len(table.names)), np.nan, np.float32)
    if given is None:
        if crop := parse_crop(run.record.crop if options.crop is None else options.crop):
            log.info(f"Cropping {crop} off each frame")
        cropped = [source._replace(crop=crop) for source in sources]
        frames = _readable(decode(cropped, size, decoder, device.index, log.warning), unreadable)
    else:
        frames = ((index, row) for index, row in enumerate(given.values()) if index not in unreadable)
    with computing(compute.threads), progress("Scored", len(sources), "frames") as bar:
        ensemble = Ensemble(shape, with_tiles(compute, shape), models)
        embed = Embedder(frozen, device, compute.precision) if frozen and given is None else None
        while decoded := dict(islice(frames, chunk)):
            if not options.skip_unreadable and _problems(sources, unreadable):
                continue  # only to list them all
            stacked = np.stack(list(decoded.values()))
            scores = ensemble.score(embed(stacked) if embed else stacked)
            mean[list(decoded)] = scores.mean(0)
            deviation[list(decoded)] = scores.std(0, ddof=1) if len(models) > 1 else np.nan
            bar.update(len(decoded))
    problems = _problems(sources, unreadable)
    if not options.skip_unreadable or len(unreadable) == len(sources):
        refuse(problems)
    if problems:
        log.warning(f"Skipped {len(problems):,} file(s): {listed(problems)}")
    kept = [index for index in range(len(sources)) if index not in unreadable]
    prediction = Prediction(
        [sources[index] for index in kept], table.names, mean[kept], deviation[kept], thresholds
    )
    if timeline:
        prediction.draw_timeline(timeline)
    return prediction


def _problems(sources: list[Source], causes: dict[int, str]) -> list[str]:
    """Frames past a video's end are none: its packets count too many if it turns to coding fields after its start."""
    real = (index for index in sorted(causes) if not causes[index].startswith(PAST_THE_END))
    return list(dict.fromkeys(f"{sources[index].path}: {causes[index]}" for index in real))


def _given_features(
    inputs: Sequence[Path | str] | Path | str, every: int, model: Pretrained, causes: dict[int, str]
) -> dict[Source, np.ndarray]:
    """Each row of each file, still mapped; its number stands as the frame's. `causes` gets the unusable ones."""
    if every < 1:
        raise InputError(f"--every must be at least 1, not {every}")
    rows: dict[Source, np.ndarray] = {}
    for path in dict.fromkeys(map(Path, [inputs] if isinstance(inputs, str | Path) else inputs)):
        if not is_feature_file(path):
            raise InputError(
                f"{path}: the run was trained on the features in {model.name} and has no model to look at frames "
                "with; give a .npy file of their features"
            )
        features = np.asarray(map_features(path))[::every]
        if features.shape[1] != model.width:
            raise InputError(f"{path}: has {features.shape[1]} features a row, and the run has {model.width}")
        causes |= {
            len(rows) + row: f"row {row * every + 1} is not finite" for row in rows_not_finite(features)
        }
        rows |= {Source(path, row * every): values for row, values in enumerate(features)}
    if not rows:
        raise InputError("there is nothing to score")
    return rows


def _readable(
    decoded: Iterator[tuple[int, np.ndarray | str]], causes: dict[int, str]
) -> Iterator[tuple[int, np.ndarray]]:
    for index, frame in decoded:
        if isinstance(frame, str):
            causes[index] = frame
        else:
            yield index, frame
