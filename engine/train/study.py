"""`train` and `study`: from two tables to a finished run folder."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from endoshot.engine.configure.capacity import lane_bytes
from endoshot.engine.configure.for_training import choose_on_cpu, choose_on_gpu
from endoshot.engine.device.machine import Compute, computing, find_rank, usable_cores
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.plan.baseline import keep_baselines
from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.solving import solve_ridges
from endoshot.engine.run.command import STUDY_FILE, refuse_foreign_study_file, study_command, study_file
from endoshot.engine.run.folder import ALIVE, Run, lock_run
from endoshot.engine.run.pooling import record_pool
from endoshot.engine.run.untrained import clear_if_untrained
from endoshot.engine.settings import Options, Settings
from endoshot.engine.train.description import describe
from endoshot.engine.train.estimate import disk_estimate
from endoshot.engine.train.pool import Pool
from endoshot.engine.train.record import conclude_run
from endoshot.engine.train.request import Request
from endoshot.engine.variants import check_names, paper_variants
from endoshot.loaders.common.errors import InputError, as_path, expect
from endoshot.loaders.common.files import write_text
from endoshot.loaders.common.locks import share_lock
from endoshot.loaders.common.log import Note, log, quiet
from endoshot.loaders.pretrained import NPY, keeping_models
from endoshot.loaders.tables.data_frames import TableLike, table_file


def train(
    frames: TableLike,
    classes: TableLike,
    out: Path | str,
    settings: Settings | None = None,
    options: Options | None = None,
    *,
    command: str | None = None,
) -> Run:
    """Train the replicates of one variant into the folder `out`, or resume them. See `study`."""
    settings = Settings() if settings is None else settings
    expect(settings, Settings, "settings must be an endoshot.Settings")
    return study(frames, classes, out, {settings.name: settings}, options, command=command)


def study(
    frames: TableLike,
    classes: TableLike,
    out: Path | str,
    variants: Mapping[str, Settings] | None = None,
    options: Options | None = None,
    *,
    command: str | None = None,
) -> Run:
    """Train all replicates of all variants (by default the paper's six), then write the results and the report.

    What `out` already holds of the same run is kept. Bad input raises InputError before anything is written.
    `command` is recorded as the one that repeats the run. Progress goes to standard error. With folds or
    rotations, `out` holds a run for each, and the run that is returned pools them.
    """
    options, rank = options or Options(), find_rank()
    expect(options, Options, "options must be an endoshot.Options")
    frames, classes, out = table_file(frames), table_file(classes), as_path(out, "out")
    if command is None:
        refuse_foreign_study_file(out)
    with quiet(rank.number > 0), keeping_models():
        request = Request(frames, classes, out, _checked(variants), options)
        device, loaded = request.load()
    # The parts have the same rows and stores, so one pool of lanes serves them all.
    inputs = replace(loaded[-1], variants=[variant for own in loaded for variant in own.variants])
    # NumPy's and SciPy's threads would fight torch's for the cores, over products too small to share.
    with computing(usable_cores()), threadpool_limits(1, "blas"):
        inputs = replace(inputs, variants=solve_ridges(inputs, options.replicates, device))
    # Replicate by replicate, so that a study that is still going already compares all its variants.
    jobs = [Job(variant, replicate) for replicate in range(options.replicates) for variant in inputs.variants]

    with ExitStack() as alive:
        with lock_run(request.out):
            began = request.take_folder(loaded)
            compute, lanes = _choose(
                request.options, device, inputs, -(-len(jobs) // rank.world), request.note
            )
            repeat = command or study_command(frames, classes, out, options)
            runs = request.record(began, loaded, compute, lanes, repeat)
            if command is None:
                write_text(request.out / STUDY_FILE, study_file(request.variants))
            alive.enter_context(share_lock(request.out / ALIVE))
        if rank.number == 0:
            describe(runs[: len(loaded)], loaded, request.options, lanes)
            cached = [*inputs.pixels.values(), *(s for m, s in inputs.features.items() if m.library != NPY)]
            log.info(disk_estimate(request.out, jobs, lanes * rank.world, sum(s.nbytes for s in cached)))
        try:
            with computing(compute.threads):
                Pool(runs[-1], inputs, request.options, compute, lanes, rank).train(jobs)
        except (FaultyPathError, InputError):
            alive.close()
            with lock_run(request.out):  # so that the folder takes the corrected command
                clear_if_untrained(request.out)
            raise
        with lock_run(request.out):
            # A pool's record follows its sweeps' winners, which are known only now.
            runs = [record_pool(run.folder, run.record.parts) if run.record.parts else run for run in runs]
            keep_baselines(runs, inputs)
        return conclude_run(request.out)


def _checked(variants: Mapping[str, Settings] | None) -> dict[str, Settings]:
    variants = paper_variants() if variants is None else variants
    expect(variants, Mapping, "variants must be a dict of endoshot.Settings by name")
    for name, settings in variants.items():
        expect(name, str, "a variant's name must be text")
        expect(settings, Settings, f"variant {name!r} must be an endoshot.Settings")
    if not variants:
        raise InputError("a study needs at least one variant")
    sweeps = {settings.sweep for settings in variants.values() if settings.sweep}
    check_names([*variants, *sweeps - set(variants)])
    if both := variants.keys() & sweeps:
        raise InputError(f"{min(both)!r} names both a variant and a sweep")
    return {name: _anchored(settings) for name, settings in variants.items()}


def _anchored(settings: Settings) -> Settings:
    """With local files named by absolute path, so that `predict` finds an encoder from any directory."""
    paths = {key: getattr(settings, key) for key in ("init", "label_encoder", "phrase_encoder")}
    found: dict[str, Any] = {
        key: str(Path(path).absolute()) for key, path in paths.items() if path and Path(path).exists()
    }
    return replace(settings, **found)


def _choose(
    options: Options, device: torch.device, inputs: Inputs, jobs: int, note: Note
) -> tuple[Compute, int]:
    if device.type == "cpu":
        return choose_on_cpu(options, [variant.shape for variant in inputs.variants], jobs)
    stock = Compute(device, "reference", "fp32", 1)
    variants = sorted(inputs.variants, key=lambda variant: lane_bytes(variant.shape, stock), reverse=True)
    shapes = [variant.shape for variant in variants]
    return choose_on_gpu(options, device, shapes, inputs.store(variants[0]).nbytes, jobs, note)
