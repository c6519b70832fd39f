"""Opening and closing a run folder: the record before training, and the results after it."""

from dataclasses import replace
from pathlib import Path

from endoshot.engine.device.machine import Compute, circumstances
from endoshot.engine.plan.inputs import Inputs, init_digest
from endoshot.engine.plan.protocol import selection_warnings
from endoshot.engine.run.folder import (
    TEST_FRAMES,
    VAL_PATHS,
    Record,
    Run,
    VariantRecord,
    digest,
    lock_run,
    open_run,
    rows_fingerprint,
    validation_key,
    vectors_key,
)
from endoshot.engine.run.tensor_files import write_array
from endoshot.engine.run.trained_on import write_trained_on
from endoshot.engine.run.validation import measure_again, replaced_variants
from endoshot.engine.settings import Options
from endoshot.loaders.common.files import remove_partials
from endoshot.loaders.tables.frames import write_frames
from endoshot.loaders.tables.patients import shared_videos


def record_run(
    out: Path,
    earlier: Run | None,
    inputs: Inputs,
    options: Options,
    compute: Compute,
    lanes: int,
    command: str,
) -> Run:
    """Write run.json, extended by what is new, and then any file beside it that is missing."""
    variants = dict(earlier.record.variants) if earlier else {}
    for variant in inputs.variants:
        before = variants.get(variant.name)
        variants[variant.name] = VariantRecord(
            settings=variant.settings,
            classes=variant.classes,
            replicates=max(options.replicates, before.replicates if before else 0),
            frames={split: len(rows) for split, rows in variant.selection.by_split().items()},
            left_out=variant.selection.left_out,
            warnings=selection_warnings(
                inputs.frames, variant.classes, variant.selection, options.rotate_unseen
            )
            + variant.warnings,
            init_digest=init_digest(variant.init),
            pretrained=variant.design.backbone.pretrained,
            sources=variant.design.sources,
            probes=variant.probes | (before.probes if before else {}),
        )
    tested = inputs.frames.take(inputs.variants[0].selection.test)
    fingerprints = inputs.fingerprints | {TEST_FRAMES: rows_fingerprint(tested)}
    validated = {variant.name: inputs.frames.take(variant.selection.val) for variant in inputs.variants}
    for variant in inputs.variants:
        fingerprints[vectors_key(variant.name)] = digest([variant.vectors])
        fingerprints[validation_key(variant.name)] = rows_fingerprint(validated[variant.name])
    record = Record(
        command=command,
        root=str(inputs.frames.root.absolute()),
        fingerprints=fingerprints,
        skipped=inputs.skipped,
        notices=inputs.notices,
        variants=variants,
        shared_videos=bool(shared_videos(inputs.frames)),
        crop=str(inputs.frames.crop or ""),
        **circumstances(compute, options.decoder, lanes),
    )
    if earlier:
        began = earlier.record
        others = [f"{name} {now}" for name, now in record.versions.items() if began.versions.get(name) != now]
        others += [
            str(now)
            for key in ("processor", "gpu")
            if (now := record.hardware.get(key)) != began.hardware.get(key)
        ]
        notices = began.notices + record.notices
        if others:
            notices.append(f"The run was resumed with {', '.join(others)}.")
        record = replace(
            began,
            command=command,
            directory=record.directory,
            root=record.root,
            path=record.path,
            fingerprints=began.fingerprints | record.fingerprints,
            skipped=record.skipped | began.skipped,
            notices=list(dict.fromkeys(notices)),
            variants=variants,
            shared_videos=began.shared_videos or record.shared_videos,
            replaced=replaced_variants(began, {one.name: one.settings for one in inputs.variants}),
        )
    run = Run(out, record)
    run.save()
    run.write_test_frames(tested)
    for variant in inputs.variants:
        remove_partials(out / variant.name)
        write_frames(run.validation_frames_path(variant.name), validated[variant.name], variant.classes)
        # Where the paths are known to be the same, only the videos can differ.
        was, key = earlier.record.fingerprints if earlier else {}, validation_key(variant.name)
        if VAL_PATHS in was and was.get(key, fingerprints[key]) != fingerprints[key]:
            measure_again(run, variant.name)
        store = (
            inputs.store(variant) if variant.design.backbone.frozen and inputs.digests is not None else None
        )
        write_trained_on(run, variant.name, inputs.frames, inputs.digests, variant.selection.train, store)
        write_array(run.vectors_path(variant.name), variant.vectors)
    return run


def record_notice(out: Path, part: str, notice: str) -> None:
    """Add to a part's run.json something that happened during training."""
    with lock_run(out):  # as a rank that starts holds it, to write all parts' records
        run = open_run(out / part)
        if notice not in run.record.notices:
            run.record.notices.append(notice)
            run.save()


def conclude_run(out: Path) -> Run:
    """Write the results and the report."""
    from endoshot.engine.report.publish import publish  # matplotlib and scipy are slow to import

    with lock_run(out):
        publish(open_run(out))
        return open_run(out)
