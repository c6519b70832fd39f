"""A command's tables and settings, held against what its folder has, and loaded."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch

from endoshot.engine.configure.auto import candidate_backends, precision_for_stores
from endoshot.engine.configure.for_training import check_room
from endoshot.engine.device.machine import (
    Compute,
    computing,
    find_device,
    find_precision,
    usable_cores,
)
from endoshot.engine.plan.designs import resolve_designs
from endoshot.engine.plan.inputs import Inputs, load_inputs, sweep_problems, variant_classes
from endoshot.engine.plan.parts import Part, compare_parts, plan_parts
from endoshot.engine.plan.protocol import shared_video_problems
from endoshot.engine.plan.resume import (
    compare_crop,
    compare_designs,
    compare_inputs,
    compare_settings,
    continued_options,
    earlier_run,
)
from endoshot.engine.plan.stores import Stores
from endoshot.engine.run.folder import RECORD, Run, lock_run, open_run
from endoshot.engine.run.pooling import record_pool
from endoshot.engine.run.replicate import LOCK
from endoshot.engine.run.untrained import clear_if_untrained, is_untrained
from endoshot.engine.settings import AUTO, Options, Settings
from endoshot.engine.train.record import record_run
from endoshot.engine.train.tensorboard import require_tensorboard
from endoshot.engine.variants import idle_settings
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.common.files import remove_partials
from endoshot.loaders.common.locks import require_locks
from endoshot.loaders.common.log import log, noting
from endoshot.loaders.decode import with_decoder
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.media.dali_decoder import DaliStartError
from endoshot.loaders.pretrained import is_feature_file
from endoshot.loaders.tables.classes import Classes, read_classes
from endoshot.loaders.tables.frames import read_frames
from endoshot.loaders.tables.patients import without_lone_patient


class Request:
    """Each `auto` in its `options` is settled as it goes: by the earlier run, and then by this machine."""

    def __init__(
        self, frames: Path, classes: Path, out: Path, variants: Mapping[str, Settings], options: Options
    ) -> None:
        self.out, self.options, self._notices = out, options, list[str]()
        if options.tensorboard:
            require_tensorboard()
        self._listed = read_classes(classes)
        require_locks(out)
        with self._reading():
            run = earlier_run(out, variants)
            if run is None and options.folds:  # the folds' records are written before the pool's
                run = next((open_run(path.parent) for path in out.glob(f"fold-0/**/{RECORD}")), None)
            began = None if run is None or is_untrained(out) else run.record
        self._first_rules = began is not None and began.has_first_rules
        root = None if options.root is None else Path(options.root)
        table = read_frames(frames, self._listed, root, not options.folds, as_written=self._first_rules)
        table = without_lone_patient(table)
        if options.crop is not None:
            table.crop = parse_crop(options.crop)
            if table.crop and any(is_feature_file(settings.backbone) for settings in variants.values()):
                raise InputError(
                    "--crop needs frames, and a .npy --backbone holds only features. If those are of cropped frames, "
                    "give the crop in the frames table's column `crop`"
                )
        parts, self._pools = plan_parts(table, self._listed, variants, options, self._first_rules)
        if not (options.allow_shared_videos or self._first_rules or (began and began.shared_videos)):
            for own in {id(part.table): part.table for part in parts}.values():
                refuse(shared_video_problems(own))
        with self._reading():
            first = None
            if not is_untrained(out):
                compare_parts(out, self._pools)
                for folder in self._pools:
                    earlier_run(out / folder, variants)
                first = earlier_run(out / parts[0].folder, variants)
        new = {name: one for name, one in variants.items() if not first or name not in first.record.variants}
        refuse(sweep_problems(self._listed, new))  # `compare_settings` holds them against the recorded ones
        for warning in idle_settings(variants):
            log.warning(warning)
        self.variants, self._designs = resolve_designs(variants, first)
        self._parts = [
            part._replace(
                variants={
                    name: replace(self.variants[name], groups=own.groups)
                    for name, own in part.variants.items()
                }
            )
            for part in parts
        ]

    def note(self, message: str) -> None:
        """Say something that the run is to record."""
        noting(self._notices)(message)

    def take_folder(self, loaded: Sequence[Inputs]) -> list[Run | None]:
        """The earlier runs once more, as another process may have started them meanwhile. The caller holds the lock."""
        clear_if_untrained(self.out)
        compare_parts(self.out, self._pools)
        return self._earlier_runs(loaded)

    def _reading(self) -> AbstractContextManager[object]:
        """Another rank may be clearing the folder. A new one is not touched until the request is accepted."""
        is_used = any((self.out / name).exists() for name in (LOCK, RECORD))
        return lock_run(self.out) if is_used else nullcontext()

    def _earlier_runs(self, loaded: Sequence[Inputs] = ()) -> list[Run | None]:
        """What each part's folder holds, which must be the same run; its options then carry over."""
        runs = [earlier_run(self.out / part.folder, self.variants) for part in self._parts]
        for part, earlier, inputs in zip_longest(self._parts, runs, loaded):
            if earlier:
                compare_parts(earlier.folder, {})
                compare_settings(earlier, part.variants, self._tables(part))
                compare_crop(earlier, part.table.crop)
                compare_designs(earlier, self._designs)
                self.options = continued_options(earlier, self.options, self.variants)
                if inputs:
                    compare_inputs(earlier, inputs)
        return runs

    def load(self) -> tuple[torch.device, list[Inputs]]:
        """The inputs of each part."""
        with self._reading():
            began = [None for _ in self._parts] if is_untrained(self.out) else self._earlier_runs()
        device = find_device(self.options.device, self.note)
        backbones = [design.backbone for design in self._designs.values()]
        # Refuse what this device or these backbones cannot do before decoding, which can take long.
        find_precision(self.options.precision, device, self.options.backend)
        candidate_backends(self.options.backend, device, backbones)
        precision = precision_for_stores(self.options, device, backbones)
        placed = replace(self.options, device=device.type, precision=precision)
        fits = functools.partial(check_room, placed, device)

        def load(decoder: str) -> tuple[Options, list[Inputs]]:
            chosen, loaded = replace(placed, decoder=decoder), []
            stores = Stores(chosen, device)
            for part, earlier in zip(self._parts, began, strict=True):
                asked = part.table, self._tables(part), part.variants, chosen
                with computing(usable_cores()), _naming(part):
                    own = load_inputs(
                        *asked,
                        earlier=earlier,
                        designs=self._designs,
                        stores=stores,
                        check_shape=fits,
                        first_rules=self._first_rules,
                    )
                loaded.append(replace(own, variants=[replace(one, part=part.folder) for one in own.variants]))
            return chosen, loaded

        decoder, numbers = self.options.decoder, self._parts[0].table.numbers
        if decoder == AUTO and 0 < numbers.count(None) < len(numbers):
            decoder = "pillow"  # which resizes videos too, so that a still is found equal to its frame
        self.options, loaded = with_decoder(decoder, load, self.note)
        return device, loaded

    def record(
        self, began: list[Run | None], loaded: list[Inputs], compute: Compute, lanes: int, command: str
    ) -> list[Run]:
        """The run of each part, and then those that pool them, the outermost last."""
        runs = []
        for part, earlier, own in zip(self._parts, began, loaded, strict=True):
            remove_partials(self.out / part.folder)
            noted = replace(own, notices=[*self._notices, *own.notices])
            runs.append(
                record_run(self.out / part.folder, earlier, noted, self.options, compute, lanes, command)
            )
        return [*runs, *(record_pool(self.out / folder, pool) for folder, pool in self._pools.items())]

    def _tables(self, part: Part) -> dict[str, Classes]:
        return {
            name: variant_classes(self._listed, name, settings) for name, settings in part.variants.items()
        }


@contextmanager
def _naming(part: Part) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not part.folder or isinstance(error, DaliStartError):
            raise
        raise InputError(f"{part.folder}: {error}") from None
