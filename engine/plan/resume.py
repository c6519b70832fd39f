"""Whether a request continues the run that a folder already holds, and what differs if it does not."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from operator import attrgetter
from pathlib import Path

from endoshot.engine.model.design import Design, changed_code
from endoshot.engine.plan.inputs import FEATURE_ROWS, Inputs, init_digest
from endoshot.engine.plan.jobs import Variant
from endoshot.engine.plan.vectors import stored_vectors
from endoshot.engine.run.folder import FOREIGN, OWN_NAMES, RECORD, Run, VariantRecord, open_run
from endoshot.engine.settings import AUTO, VARIANT_AXES, Options, Settings, flag
from endoshot.engine.variants import check_names
from endoshot.loaders.common.errors import LISTED, InputError, listed
from endoshot.loaders.media.crop import Crop, parse_crop
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.user_code.source_digest import same_source
from endoshot.loaders.vectors import same_vectors

KEPT_OPTIONS = ("device", "backend", "precision", "decoder", "threads")
BY_CONTENT = ("init", "label_encoder", "phrase_encoder", "groups", "phrases")  # files may move


def earlier_run(folder: Path, variants: Mapping[str, Settings]) -> Run | None:
    """The run in `folder`; or None, if one can start there without overwriting anything."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder")
    # In a pool, a sweep has a folder too.
    names = [*variants, *(one.sweep for one in variants.values() if one.sweep)]
    # Looked for before the record, which a run that is starting beside us writes first.
    taken = [name for name in (*OWN_NAMES, *names) if (folder / name).exists()]
    run = open_run(folder) if (folder / RECORD).exists() else None
    if run is not None:
        if run.record.is_evaluation:
            raise InputError(f"{folder} holds an evaluation. Choose another --out.")
        recorded = run.record.variants
        swept = {one.settings.sweep for one in recorded.values()} - variants.keys()
        taken = [name for name in taken if name in names and name not in recorded and name not in swept]
    if taken:
        raise InputError(f"{folder / taken[0]} {FOREIGN}")
    return run


def continued_options(run: Run, options: Options, variants: Mapping[str, Settings]) -> Options:
    """`auto` means what the run began with: another configuration would change the numbers."""
    began = run.record.configuration
    kept = [name for name in KEPT_OPTIONS if name != "threads" or began["device"] == "cpu"]
    given = {name: getattr(options, name) for name in kept}
    _refuse(
        run,
        [
            _change(flag(name), began[name], now)
            for name, now in given.items()
            if now not in (AUTO, began[name])
        ],
    )
    recorded = run.record.variants
    grows = any(name not in recorded or recorded[name].replicates < options.replicates for name in variants)
    # More work may use more lanes.
    if began["device"] == "cuda" and options.concurrency == AUTO and not grows:
        kept.append("concurrency")
    return replace(options, **{name: began[name] for name in kept})


def compare_settings(run: Run, variants: Mapping[str, Settings], classes: Mapping[str, Classes]) -> None:
    recorded = run.record.variants
    check_names(list({**recorded, **variants}))
    differences = []
    for name, settings in variants.items():
        if name in recorded:
            changes = _changes(recorded[name].settings, settings)
            changes += _class_changes(recorded[name].classes, classes[name], settings.embedding == "phrases")
        else:
            first = next(iter(recorded.values()))
            changes = (
                []
                if first.classes.names == classes[name].names
                else _class_changes(first.classes, classes[name], False)
            )
            changes = changes or _table_changes(recorded, settings, classes[name])
            fellows = [r for r in recorded.values() if settings.sweep and r.settings.sweep == settings.sweep]
            if fellows and not changes:
                regrouped = _class_changes(fellows[0].classes, classes[name], False)
                if (shots := fellows[0].settings.shots) != settings.shots:
                    regrouped.append(_change("--shots", shots, settings.shots))
                changes = [f"in its sweep, {change}" for change in regrouped]
            # A request that shares no variant with the run extends it only along the paper's axes.
            if not recorded.keys() & variants.keys():
                against_each = [_changes(r.settings, settings, VARIANT_AXES) for r in recorded.values()]
                nearest = min(against_each, key=len)
                changes += nearest
        differences += [f"{name}: {change}" for change in changes]
    _refuse(run, differences)


def compare_crop(run: Run, crop: Crop) -> None:
    if (was := parse_crop(run.record.crop)) != crop:
        _refuse(run, [_change("--crop", was, crop)])


def compare_designs(run: Run, designs: Mapping[str, Design]) -> None:
    """A pretrained backbone and a user's code are compared by content."""
    differences = []
    recorded = run.record.variants
    for name, design in designs.items():
        for other in (
            [name] if name in recorded else recorded
        ):  # a new variant must agree with all earlier ones
            record, who = recorded[other], name if other == name else f"{name}, against {other}"
            was, now = record.pretrained, design.backbone.pretrained
            if was and now and (other == name or was.name == now.name) and was.revision != now.revision:
                differences.append(f"{who}: {_change('--backbone', was, now)}")
            differences += [
                f"{who}: the source of {flag(key)} {getattr(record.settings, key)} has changed"
                for key, digest in design.sources.items()
                if getattr(record.settings, key) == getattr(design, key).name
                and not same_source(record.sources.get(key, digest), digest)
            ]
    _refuse(run, sorted(differences))


def compare_inputs(run: Run, inputs: Inputs) -> None:
    before, recorded = run.record.fingerprints, run.record.variants
    differences = [
        _change(key, before[key], now)
        for key, now in inputs.fingerprints.items()
        if before.get(key, now) != now
    ]
    if any(FEATURE_ROWS in difference for difference in differences):
        differences.insert(0, "the .npy file goes by the table's rows, so a sorted table needs a sorted file")
    shares_none = not any(variant.name in recorded for variant in inputs.variants)
    for variant in inputs.variants:
        if own := recorded.get(variant.name):
            differences += changed_code(variant.settings, own.probes, variant.probes)
        else:
            differences += _changed_since_others(run, variant)
        now, path = init_digest(variant.init), variant.settings.init
        if shares_none:
            differences += _other_files(run, variant, now)
        alike = [record for record in recorded.values() if record.settings.init == path]
        for record in [recorded[variant.name]] if variant.name in recorded else alike[:1]:
            if record.init_digest != now:
                was = f"{record.settings.init} ({record.init_digest})" if record.init_digest else None
                differences.append(f"{variant.name}: {_change('--init', was, now and f'{path} ({now})')}")
    _refuse(run, list(dict.fromkeys(differences)))


def _changed_since_others(run: Run, variant: Variant) -> Iterator[str]:
    """A new variant's own code, on the inputs with which the first earlier variant has tried that code."""
    for key in variant.probes:
        code = attrgetter(key) if key == "loss" else attrgetter(key, "backbone", "image_size")
        for name, record in run.record.variants.items():
            is_same = key in record.probes and code(record.settings) == code(variant.settings)
            if is_same and (vectors := stored_vectors(run, name)) is not None:
                now = variant.design.probes(record.settings, record.classes, vectors.shape[1])
                yield from changed_code(variant.settings, {key: record.probes[key]}, now)
                break


def _other_files(run: Run, variant: Variant, digest: str | None) -> Iterator[str]:
    """The settings `BY_CONTENT`, for a request that may extend the run only along the paper's axes.

    `digest` is that of the variant's `init`.
    """
    settings, recorded = variant.settings, run.record.variants
    inits = {one.init_digest: one.settings.init for one in recorded.values()}
    if digest not in inits and settings.init not in inits.values():
        yield f"{variant.name}: {_change('--init', next(iter(inits.values())), settings.init)}"
    alike = {
        name: one.settings for name, one in recorded.items() if one.settings.embedding == settings.embedding
    }
    encoders = [one.encoder for one in alike.values()]
    stored = (stored_vectors(run, name) for name in alike)
    has_moved = (one is not None and same_vectors(one, variant.vectors) for one in stored)
    if encoders and settings.encoder not in encoders and not any(has_moved):
        yield f"{variant.name}: {_change('the encoder', encoders[0], settings.encoder)}"


def _change(what: str, was: object, now: object) -> str:
    return f"{what} was {was}, now {now}"


def _changes(was: Settings, now: Settings, ignored: tuple[str, ...] = ()) -> list[str]:
    if not ignored and was.is_pretrained and now.is_pretrained:
        ignored = ("backbone",)  # see `compare_designs`
    names = [setting.name for setting in fields(Settings) if setting.name not in BY_CONTENT + ignored]
    return [
        _change(flag(n), getattr(was, n), getattr(now, n))
        for n in names
        if getattr(was, n) != getattr(now, n)
    ]


def _table_changes(recorded: Mapping[str, VariantRecord], settings: Settings, now: Classes) -> list[str]:
    """For a new variant: where the classes table has changed, in what neither it nor an earlier one overrides."""
    changes = []
    for record in recorded.values():
        was, both = record.classes, (record.settings, settings)
        columns = {}
        for column in ("groups", "phrases"):
            own = {class_key(name) for one in both for name in getattr(one, column)}
            values = zip(was.names, getattr(was, column), getattr(now, column), strict=True)
            columns[column] = tuple(new if class_key(name) in own else old for name, old, new in values)
        changes += _class_changes(
            replace(was, **columns), now, all(one.embedding == "phrases" for one in both)
        )
    return list(dict.fromkeys(changes))


def _class_changes(was: Classes, now: Classes, with_phrases: bool) -> list[str]:
    if was.names != now.names:
        pairs = enumerate(zip(was.names, now.names, strict=False))
        start = next((place for place, (a, b) in pairs if a != b), min(len(was.names), len(now.names)))
        what = f"the list of classes from number {start + 1} on" if start else "the list of classes"
        return [_change(what, listed(was.names[start:]) or "empty", listed(now.names[start:]) or "empty")]
    columns = [("group", was.groups, now.groups)]
    if with_phrases:
        columns.append(("sentence", was.phrases, now.phrases))
    return [
        _change(f"the {what} of {name}", repr(before), repr(after))
        for what, old, new in columns
        for name, before, after in zip(was.names, old, new, strict=True)
        if before != after
    ]


def _refuse(run: Run, differences: list[str]) -> None:
    if differences:
        lines = "".join(f"\n  {difference}" for difference in differences[:LISTED])
        if len(differences) > LISTED:
            lines += f"\n  and {len(differences) - LISTED:,} more"
        raise InputError(
            f"{run.folder} holds a different run:{lines}\nRestore that to resume, or choose another --out."
        )
