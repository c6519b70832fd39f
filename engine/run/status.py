"""What is done, running, failed and left in a run folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from endoshot.engine.run.folder import open_run
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.locks import is_held

STATES = ("done", "running", "failed", "left")


@dataclass(frozen=True)
class ReplicateStatus:
    variant: str
    replicate: int
    state: str
    """One of STATES. A replicate whose process died is `left`."""
    epoch: int
    """Epochs behind it. Of a replicate that is `left`, only those that a resume would keep."""
    epochs: int
    failure: str | None
    kept: tuple[int, int] = (0, 0)
    """The epochs, and the steps of the next, in its checkpoint."""
    is_damaged: bool = False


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
            held, outcome = is_held(files.lock), files.outcome()
            failure = outcome.failure if outcome else None
            state = "failed" if failure else "done" if outcome else "running" if held else "left"
            if state == "left" and variant in run.record.replaced:
                continue  # no command asks for it any more
            kept = (0, 0) if outcome else _kept(files.checkpoint)
            epoch = kept[0] if state == "left" else len(files.history())
            is_damaged, epochs = state == "left" and files.is_damaged(), record.settings.trained_epochs
            found.append(ReplicateStatus(variant, replicate, state, epoch, epochs, failure, kept, is_damaged))
    return found


def _kept(checkpoint: Path) -> tuple[int, int]:
    if not checkpoint.exists():
        return 0, 0
    from endoshot.engine.run.checkpoints import kept_work  # needs torch

    return kept_work(checkpoint)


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
        elif one.is_damaged:
            lines.append(f"{name} has lost or altered files, so a resume trains it again")
        elif one.state == "running" or any(one.kept):
            verb = "is running" if one.state == "running" else "was stopped"
            steps = f" and {one.kept[1]:,} step(s)" if one.kept[1] else ""
            lines.append(
                f"{name} {verb}, with {one.epoch} of {one.epochs} epochs behind it; "
                f"a resume would keep {one.kept[0]} epoch(s){steps}"
            )
    return "\n".join(lines)
