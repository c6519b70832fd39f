"""`train` and `study`: from two tables to a finished run folder."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from endoshot.engine.configure.auto import candidate_backends, precision_for_stores
from endoshot.engine.configure.capacity import lane_bytes
from endoshot.engine.configure.for_training import check_room, choose_on_cpu, choose_on_gpu
from endoshot.engine.device.machine import (
    Compute,
    computing,
    find_device,
    find_precision,
    find_rank,
    usable_cores,
)
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.notices import Notify, notify
from endoshot.engine.plan.designs import resolve_designs
from endoshot.engine.plan.inputs import Inputs, load_inputs, variant_classes
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.parts import Part, compare_parts, plan_parts
from endoshot.engine.plan.resume import (
    compare_designs,
    compare_inputs,
    compare_settings,
    continued_options,
    earlier_run,
)
from endoshot.engine.run.command import STUDY_FILE, study_command, study_file
from endoshot.engine.run.folder import ALIVE, Run, lock_run
from endoshot.engine.run.pooling import record_pool
from endoshot.engine.run.tensorboard import require_tensorboard
from endoshot.engine.settings import AUTO, Options, Settings
from endoshot.engine.train.estimate import disk_estimate
from endoshot.engine.train.pool import Pool
from endoshot.engine.train.record import conclude_run, record_run, withdraw_run
from endoshot.engine.variants import check_names, paper_variants
from endoshot.loaders.classes import Classes, read_classes
from endoshot.loaders.dali_decoder import DaliStartError
from endoshot.loaders.decode import with_decoder
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import remove_partials, write_text
from endoshot.loaders.frames import read_frames
from endoshot.loaders.locks import require_locks, share_lock
from endoshot.loaders.pretrained import NPY
from endoshot.loaders.store import Store


def train(
    frames: Path | str,
    classes: Path | str,
    out: Path | str,
    settings: Settings | None = None,
    options: Options | None = None,
    *,
    command: str | None = None,
) -> Run:
    """Train the replicates of one variant into the folder `out`, or resume them. See `study`."""
    settings = settings or Settings()
    return study(frames, classes, out, {settings.name: settings}, options, command=command, estimate=False)


def study(
    frames: Path | str,
    classes: Path | str,
    out: Path | str,
    variants: Mapping[str, Settings] | None = None,
    options: Options | None = None,
    *,
    command: str | None = None,
    estimate: bool = True,
) -> Run:
    """Train all replicates of all variants (by default the paper's six), then write the results and the report.

    What `out` already holds of the same run is kept. Bad input raises InputError before anything is written.
    `command` is recorded as the one that repeats the run. Progress goes to standard error. With folds or
    rotations, `out` holds a run for each, and the run that is returned pools them.
    """
    options, rank = options or Options(), find_rank()
    request = _Request(Path(frames), Path(classes), Path(out), _checked(variants), options)
    device, loaded = request.load()
    # The parts have the same rows and stores, so one pool of lanes serves them all.
    inputs = replace(loaded[-1], variants=[variant for own in loaded for variant in own.variants])
    # Replicate by replicate, so that a study that is still going already compares all its variants.
    jobs = [Job(variant, replicate) for replicate in range(options.replicates) for variant in inputs.variants]

    with ExitStack() as alive:
        with lock_run(request.out):
            began = request.earlier_runs(loaded)  # again, as another process may have started them meanwhile
            compute, lanes = _choose(
                request.options, device, inputs, -(-len(jobs) // rank.world), request.note
            )
            repeat = command or study_command(Path(frames), Path(classes), Path(out), options)
            runs = request.record(began, loaded, compute, lanes, repeat)
            if command is None:
                write_text(request.out / STUDY_FILE, study_file(request.variants))
            alive.enter_context(share_lock(request.out / ALIVE))
        described = (_description(*one, request.options, lanes) for one in zip(runs, loaded, strict=False))
        for line in dict.fromkeys(line for lines in described for line in lines):
            request.say(line)
        if estimate:
            cached = [*inputs.pixels.values(), *(s for m, s in inputs.features.items() if m.library != NPY)]
            request.say(disk_estimate(request.out, jobs, lanes * rank.world, sum(s.nbytes for s in cached)))
        try:
            with computing(compute.threads):
                estimates = estimate and rank.number == 0
                Pool(runs[-1], inputs, request.options, compute, lanes, rank, estimates).train(jobs)
        except (FaultyPathError, InputError):
            alive.close()
            withdraw_run(request.out)
            raise
        return [conclude_run(run.folder) for run in runs][-1]


def _checked(variants: Mapping[str, Settings] | None) -> dict[str, Settings]:
    variants = paper_variants() if variants is None else variants
    if not variants:
        raise InputError("a study needs at least one variant")
    sweeps = {settings.sweep for settings in variants.values() if settings.sweep}
    check_names([*variants, *sweeps - set(variants)])
    if both := variants.keys() & sweeps:
        raise InputError(f"{min(both)!r} names both a variant and a sweep")
    return {name: _anchored(settings) for name, settings in variants.items()}


class _Request:
    """A command's tables and settings, held against what its folder has. `options` lose their `auto` on the way."""

    def __init__(
        self, frames: Path, classes: Path, out: Path, variants: Mapping[str, Settings], options: Options
    ) -> None:
        self.out, self.options, self._notices = out, options, list[str]()
        self.say: Notify = notify if find_rank().number == 0 else lambda message: None
        if options.tensorboard:
            require_tensorboard()
        self._listed = read_classes(classes)
        root = None if options.root is None else Path(options.root)
        table = read_frames(frames, self._listed, root, not options.folds)
        parts, self._pools = plan_parts(table, self._listed, variants, options)
        earlier_run(out, variants)
        require_locks(out)
        withdraw_run(out)
        compare_parts(out, self._pools)
        first = earlier_run(out / parts[0].folder, variants)
        self.variants, self._designs = resolve_designs(variants, first, self.say)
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
        notify(message)
        self._notices.append(message)

    def earlier_runs(self, loaded: Sequence[Inputs] = ()) -> list[Run | None]:
        """What each part's folder holds, which must be the same run; its options then carry over."""
        runs = [earlier_run(self.out / part.folder, self.variants) for part in self._parts]
        for part, earlier, inputs in zip_longest(self._parts, runs, loaded):
            if earlier:
                compare_parts(earlier.folder, {})
                compare_settings(earlier, part.variants, self._tables(part))
                compare_designs(earlier, self._designs)
                self.options = continued_options(earlier, self.options, self.variants)
                if inputs:
                    compare_inputs(earlier, inputs)
        return runs

    def load(self) -> tuple[torch.device, list[Inputs]]:
        """The inputs of each part."""
        began = self.earlier_runs()
        device, backbones = (
            find_device(self.options.device, self.note),
            [d.backbone for d in self._designs.values()],
        )
        # Refuse what this device or these backbones cannot do before decoding, which can take long.
        find_precision(self.options.precision, device, self.options.backend)
        candidate_backends(self.options.backend, device, backbones)
        precision = precision_for_stores(self.options, device, backbones, self.say)
        placed = replace(self.options, device=device.type, precision=precision)
        fits = functools.partial(check_room, placed, device)

        def load(decoder: str) -> tuple[Options, list[Inputs]]:
            chosen, opened, loaded = replace(placed, decoder=decoder), dict[int, Store](), []
            for part, earlier in zip(self._parts, began, strict=True):
                asked = part.table, self._tables(part), part.variants, chosen
                with computing(usable_cores()), _naming(part):
                    own = load_inputs(*asked, device.index, earlier, self.say, self._designs, opened, fits)
                loaded.append(replace(own, variants=[replace(one, part=part.folder) for one in own.variants]))
            return chosen, loaded

        self.options, loaded = with_decoder(self.options.decoder, load, self.note)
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


def _anchored(settings: Settings) -> Settings:
    """With local files named by absolute path, so that `predict` finds an encoder from any directory."""
    paths = {key: getattr(settings, key) for key in ("init", "label_encoder", "phrase_encoder")}
    found: dict[str, Any] = {
        key: str(Path(path).absolute()) for key, path in paths.items() if path and Path(path).exists()
    }
    return replace(settings, **found)


def _choose(
    options: Options, device: torch.device, inputs: Inputs, jobs: int, note: Callable[[str], None]
) -> tuple[Compute, int]:
    if device.type == "cpu":
        return choose_on_cpu(options, [variant.shape for variant in inputs.variants], jobs)
    stock = Compute(device, "reference", "fp32", 1)
    largest = max(inputs.variants, key=lambda variant: lane_bytes(variant.shape, stock))
    pixels = inputs.store(largest)
    others = [variant.shape for variant in inputs.variants if variant is not largest]
    return choose_on_gpu(options, device, largest, pixels, inputs.frames.labels, jobs, notify, note, others)


def _description(run: Run, inputs: Inputs, options: Options, lanes: int) -> list[str]:
    used, card = run.record.configuration, run.record.hardware
    lines = [
        f"Device {used['device']} ({card.get('gpu') or card['processor'] + ', ' + card['instructions']}), "
        f"back end {used['backend']}, precision {used['precision']}, decoder {used['decoder']}, "
        f"concurrency {lanes}, threads {used['threads']}"
    ]
    if options.concurrency != AUTO and lanes < int(options.concurrency):
        lines.append(f"--concurrency {options.concurrency} is more than there is work or free memory for")
    for variant in inputs.variants:
        record = run.record.variants[variant.name]
        kept = ", ".join(f"{count:,} {split}" for split, count in record.frames.items())
        left = ", ".join(f"{count:,} {reason}" for reason, count in record.left_out.items())
        if record.pretrained:
            lines.append(
                f"Backbone {record.pretrained}, {'frozen' if variant.settings.is_frozen else 'fine-tuned'}"
            )
        own = [f"Frames: {kept}; left out: {left or 'none'}", *(f"Warning: {w}" for w in record.warnings)]
        lines += [f"{variant.part}: {line}" if variant.part else line for line in own]
    lines += [f"Skipped {frame}: {cause}" for frame, cause in list(inputs.skipped.items())[:20]]
    return list(dict.fromkeys(lines))
