"""`train` and `study`: from two tables to a finished run folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from endoshot.engine.configure.auto import candidate_backends, precision_for_stores
from endoshot.engine.configure.capacity import lane_bytes
from endoshot.engine.configure.for_training import choose_on_cpu, choose_on_gpu
from endoshot.engine.device.machine import (
    Compute,
    computing,
    find_device,
    find_precision,
    find_rank,
    usable_cores,
)
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.notices import notify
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
from endoshot.engine.run.folder import LOCK, Run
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
    return _study(Path(frames), Path(classes), Path(out), variants, options or Options(), command, estimate)


def _study(
    frames: Path,
    classes: Path,
    out: Path,
    variants: Mapping[str, Settings] | None,
    options: Options,
    command: str | None,
    estimate: bool,
) -> Run:
    requested, rank = options, find_rank()
    variants = {
        name: _anchored(s) for name, s in (paper_variants() if variants is None else variants).items()
    }
    if not variants:
        raise InputError("a study needs at least one variant")
    check_names(
        [*variants, *{settings.sweep for settings in variants.values() if settings.sweep} - set(variants)]
    )
    if both := variants.keys() & {settings.sweep for settings in variants.values()}:
        raise InputError(f"{min(both)!r} names both a variant and a sweep")
    if options.tensorboard:
        require_tensorboard()
    say = notify if rank.number == 0 else lambda message: None

    listed = read_classes(classes)
    table = read_frames(
        frames, listed, None if options.root is None else Path(options.root), not options.folds
    )
    parts, pools = plan_parts(table, listed, variants, options)
    earlier_run(out, variants)
    compare_parts(out, pools)
    variants, designs = resolve_designs(variants, earlier_run(out / parts[0].folder, variants), say)
    parts = [
        part._replace(
            variants={name: replace(variants[name], groups=own.groups) for name, own in part.variants.items()}
        )
        for part in parts
    ]

    def tables(part: Part) -> dict[str, Classes]:
        return {name: variant_classes(listed, name, settings) for name, settings in part.variants.items()}

    def compared(part: Part) -> Run | None:
        """What the part's folder holds, if that is the same run; its options then carry over."""
        nonlocal options
        if earlier := earlier_run(out / part.folder, variants):
            compare_parts(earlier.folder, {})
            compare_settings(earlier, part.variants, tables(part))
            compare_designs(earlier, designs)
            options = continued_options(earlier, options, variants)
        return earlier

    began = list(map(compared, parts))
    notices: list[str] = []

    def note(message: str) -> None:
        notify(message)
        notices.append(message)

    device = find_device(options.device, note)
    # Refuse what this device or these backbones cannot do before decoding, which can take long.
    find_precision(options.precision, device, options.backend)
    backbones = [design.backbone for design in designs.values()]
    candidate_backends(options.backend, device, backbones)
    placed = replace(
        options, device=device.type, precision=precision_for_stores(options, device, backbones, say)
    )

    def load(decoder: str) -> tuple[Options, list[Inputs]]:
        chosen, opened, loaded = replace(placed, decoder=decoder), dict[int, Store](), []
        for part, earlier in zip(parts, began, strict=True):
            with computing(usable_cores()), _naming(part):
                own = load_inputs(
                    part.table,
                    tables(part),
                    part.variants,
                    chosen,
                    device.index,
                    earlier,
                    say,
                    designs,
                    opened,
                )
            loaded.append(
                replace(own, variants=[replace(variant, part=part.folder) for variant in own.variants])
            )
        return chosen, loaded

    options, loaded = with_decoder(options.decoder, load, note)
    # The parts have the same rows and stores, so one pool of lanes serves them all.
    inputs = replace(loaded[-1], variants=[variant for own in loaded for variant in own.variants])

    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / LOCK):
        began = list(map(compared, parts))  # again, as another process may have started them meanwhile
        for earlier, own in zip(began, loaded, strict=True):
            if earlier:
                compare_inputs(earlier, own)
        compute, lanes = _choose(
            options, device, inputs, -(-len(inputs.variants) * options.replicates // rank.world), note
        )
        repeat, runs = command or study_command(frames, classes, out, requested), []
        for part, earlier, own in zip(parts, began, loaded, strict=True):
            remove_partials(out / part.folder)
            noted = replace(own, notices=[*notices, *own.notices])
            runs.append(record_run(out / part.folder, earlier, noted, options, compute, lanes, repeat))
        run = [*runs, *(record_pool(out / folder, pool) for folder, pool in pools.items())][-1]
        if command is None:
            write_text(out / STUDY_FILE, study_file(variants))

    # Replicate by replicate, so that a study that is still going already compares all its variants.
    jobs = [Job(variant, replicate) for replicate in range(options.replicates) for variant in inputs.variants]
    described = (_description(*one, options, lanes) for one in zip(runs, loaded, strict=True))
    for line in dict.fromkeys(line for lines in described for line in lines):
        say(line)
    if estimate:
        cached = [
            *inputs.pixels.values(),
            *(s for model, s in inputs.features.items() if model.library != NPY),
        ]
        say(disk_estimate(out, jobs, lanes * rank.world, sum(store.nbytes for store in cached)))
    try:
        with computing(compute.threads):
            Pool(run, inputs, options, compute, lanes, rank, estimate and rank.number == 0).train(jobs)
    except (FaultyPathError, InputError):
        if rank.world == 1:
            withdraw_run(out)
        raise
    return [conclude_run(out / folder) for folder in (*(part.folder for part in parts), *pools)][-1]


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
