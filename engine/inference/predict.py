"""Scoring new images and videos with a run's replicates."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.engine.backbones.embedder import Engine
from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.configure.for_scoring import choose_for_scoring
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import computing, find_device
from endoshot.engine.inference.ensemble import Ensemble
from endoshot.engine.inference.features import given_features, stored_features
from endoshot.engine.inference.load import load_thresholds, load_trained, trained_design
from endoshot.engine.inference.sources import list_sources
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.run.folder import open_run
from endoshot.engine.run.validation import choose_variant
from endoshot.engine.settings import AUTO, Options, builtin
from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.log import log, progress
from endoshot.loaders.common.outputs import check_writable, output_file
from endoshot.loaders.decode import choose_decoder, decode, readable, working_decoder
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.media.video import PAST_THE_END
from endoshot.loaders.pretrained import NPY, keeping_models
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


@keeping_models()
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
    if every < 1:
        raise InputError(f"--every must be at least 1, not {every}")
    run, options = open_run(folder), options or Options()
    variant = choose_variant(run, variant)
    record = run.record.variants[variant]
    design = trained_design(record, builtin(backbone), head)
    frozen = design.backbone.pretrained if design.backbone.frozen else None
    given = given_features(inputs, every, frozen) if frozen and frozen.library == NPY else None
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
    found: Iterable[tuple[int, np.ndarray | str]]
    if given is None:
        if crop := parse_crop(run.record.crop if options.crop is None else options.crop):
            log.info(f"Cropping {crop} off each frame")
        cropped = [source._replace(crop=crop) for source in sources]
        if frozen:
            engine = Engine(device, compute.precision, compute.backend)
            found = stored_features(cropped, Extractor(frozen, engine, decoder))
        else:
            found = decode(cropped, size, decoder, device.index, log.warning)
    else:
        found = enumerate(given.values())
    unreadable: dict[int, str] = {}
    frames = readable(found, unreadable)
    with computing(compute.threads), progress("Scored", len(sources), "frames") as bar:
        ensemble = Ensemble(shape, with_tiles(compute, shape), models)
        while decoded := dict(islice(frames, chunk)):
            if not options.skip_unreadable and _problems(sources, unreadable):
                continue  # only to list them all
            scores = ensemble.score(np.stack(list(decoded.values())))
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
