"""What is done, running, failed and left in a run folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from endoshot.engine.run.folder import ReplicateFolder, open_run
from endoshot.engine.text_tables import aligned

STATES = ("done", "running", "failed", "left")


@dataclass(frozen=True)
class ReplicateStatus:
    variant: str
    replicate: int
    state: str
    """One of STATES. A replicate whose process died is `left`."""
    epoch: int
    epochs: int
    failure: str | None


def status(folder: Path | str) -> list[ReplicateStatus]:
    """The state of every replicate of a run, which may still be going."""
    run = open_run(folder)
    if run.record.parts:
        own = ((part, one) for part in run.record.parts.folders for one in status(run.folder / part))
        return [replace(one, variant=f"{part}/{one.variant}") for part, one in own]
    found = []
    for variant, record in run.record.variants.items():
        for replicate in range(record.replicates):
            files = run.replicate(variant, replicate)
            held, outcome = _is_held(files), files.outcome()
            failure = outcome.failure if outcome else None
            state = "failed" if failure else "done" if outcome else "running" if held else "left"
            epoch = len(files.history())
            found.append(
                ReplicateStatus(variant, replicate, state, epoch, record.settings.trained_epochs, failure)
            )
    return found


def _is_held(files: ReplicateFolder) -> bool:
    if not files.lock.exists():
        return False
    try:
        with FileLock(files.lock, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that we may only read
        return False


def format_status(replicates: list[ReplicateStatus]) -> str:
    by_variant: dict[str, list[ReplicateStatus]] = {}
    for one in replicates:
        by_variant.setdefault(one.variant, []).append(one)
    rows = [*by_variant.items(), ("all variants", replicates)]
    counts = [
        [name, *(str(sum(one.state == state for one in group)) for state in STATES)] for name, group in rows
    ]
    lines = aligned([["variant", *STATES], *counts], least=len("running"))
    for one in replicates:
        name = f"{one.variant}/{one.replicate:02d}"
        if one.failure:
            lines.append(f"{name} failed: {one.failure}")
        elif one.state == "running" or (one.state == "left" and one.epoch):
            verb = "is running" if one.state == "running" else "was stopped"
            lines.append(f"{name} {verb}, with {one.epoch} of {one.epochs} epochs behind it")
    return "\n".join(lines)
