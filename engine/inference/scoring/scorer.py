"""A loaded model at work on a device: from frames to each replicate's scores, a chunk at a time."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from endoshot.engine.backbones.embedder import Engine
from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.configure.for_scoring import choose_for_scoring
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import computing, find_device
from endoshot.engine.inference.origins import Origin
from endoshot.engine.inference.replicates import Trained
from endoshot.engine.inference.scoring.ensemble import Ensemble
from endoshot.engine.inference.scoring.features import stored_features
from endoshot.engine.inference.sources import Inputs, as_image
from endoshot.engine.model.design import Design
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.settings import AUTO, Options
from endoshot.loaders.common.errors import listed, refuse
from endoshot.loaders.common.log import log, noting, progress
from endoshot.loaders.decode import choose_decoder, decode, readable, working_decoder
from endoshot.loaders.media.resize import resize
from endoshot.loaders.media.video import PAST_THE_END
from endoshot.loaders.source import Source

CHUNK_BYTES = 1 << 27  # of decoded frames held at a time
CHUNK = 1024  # the most frames at a time
CPU_CHUNK = 128  # frames through a trained backbone between two steps of the progress bar
HELD = 32  # pictures in memory that a frozen model gets at a time
FEW = 8  # fewer images than this are not worth a feature store


class Chunk(NamedTuple):
    rows: list[int]
    """Places in the inputs."""
    scores: np.ndarray
    """`[replicates, frames, classes]`"""
    features: np.ndarray | None
    """A frozen backbone's."""


class Scorer:
    def __init__(self, origin: Origin, design: Design, models: Sequence[Trained], options: Options) -> None:
        self._origin, self._models, self._options = origin, models, options
        self._has_held = False
        device, backbone, settings = find_device(options.device), design.backbone, origin.record.settings
        self.size, batch = settings.image_size, settings.batch_size
        most = CPU_CHUNK if device.type == "cpu" and not backbone.frozen else CHUNK
        self._shape = LaneShape(
            **design._asdict(),
            batch=batch,
            size=self.size,
            width=models[0].vectors.shape[1],
            classes=len(models[0].vectors),
            scored=max(batch, min(CHUNK_BYTES // (3 * self.size**2), most)),
            seen=0,
            training_classes=0,
            steps=0,
            epochs=0,
        )
        self.compute = compute = choose_for_scoring(origin.configuration, options, device, self._shape)
        was_pillow = options.decoder == AUTO and origin.configuration["decoder"] == "pillow"
        self.decoder = "pillow" if was_pillow else options.decoder
        model, engine = backbone.pretrained, Engine(device, compute.precision, compute.backend)
        self._extractor = Extractor(model, engine, self.decoder) if backbone.frozen and model else None

    def __call__(self, inputs: Inputs) -> Generator[Chunk, None, None]:
        """Each frame on its own, in any order. Unreadable frames never come."""
        causes = dict(inputs.unreadable)
        frames = readable(self._frames(inputs), causes)

        def problems() -> list[str]:
            # A video's packets count too many if it turns to coding fields after its start.
            real = {
                i: cause
                for i, cause in causes.items()
                if not (cause.startswith(PAST_THE_END) and inputs.step(inputs.sources[i].path))
            }
            return inputs.problems(real)

        # A frozen backbone's time goes into its features, which have their own bar.
        counting = nullcontext() if self._extractor else progress("Scored", len(inputs.sources), "frames")
        with computing(self.compute.threads), counting as bar:
            while chunk := dict(islice(frames, self._shape.scored)):
                if self._options.skip_unreadable or not problems():  # else it goes on only to list them all
                    held = np.stack(list(chunk.values()))
                    features = held if self._shape.backbone.frozen else None
                    yield Chunk(list(chunk), self._ensemble.score(held), features)
                if bar is not None:
                    bar.update(len(chunk))
        inputs.unreadable = causes
        if not self._options.skip_unreadable or len(causes) == len(inputs.sources):
            refuse(problems())
        if skipped := problems():
            log.warning(f"Skipped {len(skipped):,} file(s) or row(s): {listed(skipped)}")

    def of_features(self, features: np.ndarray) -> np.ndarray:
        """`[replicates, frames, classes]`, behind a frozen backbone."""
        starts = range(0, len(features), self._shape.scored)
        with computing(self.compute.threads):
            return np.hstack([self._ensemble.score(some) for some in np.split(features, starts[1:])])

    @cached_property
    def _ensemble(self) -> Ensemble:
        return Ensemble(self._shape, with_tiles(self.compute, self._shape), self._models)

    def _frames(self, inputs: Inputs) -> Iterator[tuple[int, np.ndarray | str]]:
        """Pixels, or a frozen backbone's features, or why there are none."""
        rows = [i for i in range(len(inputs.sources)) if i not in inputs.unreadable]
        held, places = (i for i in rows if i in inputs.held), [i for i in rows if i not in inputs.held]
        if inputs.held and not self._has_held:  # once, as such frames may come one at a time
            self._has_held = True
            self._describe(
                "none" if self._origin.feature_file else "pillow", [inputs.sources[min(inputs.held)]]
            )
        while some := list(islice(held, HELD)):
            if self._origin.feature_file:
                yield from ((i, np.asarray(inputs.held[i])) for i in some)
                continue
            pixels = [resize(as_image(inputs.held[i]), self.size, inputs.sources[i].crop) for i in some]
            yield from zip(some, self._extractor.embed(pixels) if self._extractor else pixels, strict=True)
        if not (sources := [inputs.sources[i] for i in places]):
            return
        gpu, note = self.compute.device.index, noting(inputs.notices)
        if has_images := any(source.frame is None for source in sources):
            self.decoder = working_decoder(self.decoder, gpu, note)
        self._describe(decoder := choose_decoder(self.decoder), sources)
        log.info(
            f"Scoring {len(sources):,} frame(s) with {len(self._models)} replicate(s) of {self._origin.variant}"
        )
        if self._extractor:
            self._extractor.decoder = decoder
            keep = not has_images or len(sources) >= FEW
            found = stored_features(sources, self._extractor, keep, inputs.notices)
        else:
            found = decode(sources, self.size, decoder, gpu, note)
        yield from ((places[i], frame) for i, frame in found)

    def _describe(self, decoder: str, sources: Sequence[Source]) -> None:
        compute = self.compute
        log.info(
            f"Device {compute.device.type}, back end {compute.backend}, precision {compute.precision}, "
            f"decoder {decoder}, threads {compute.threads}"
        )
        for crop in filter(None, dict.fromkeys(source.crop for source in sources)):
            log.info(f"Cropping {crop} off each frame")
