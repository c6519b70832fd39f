"""Two studies on synthetic frames that need no data set: the demo, and the zero-shot control."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from endoshot.engine.settings import DefaultSize, Options, Settings
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log

if TYPE_CHECKING:
    from endoshot.engine.run.folder import Run

DEMO = Settings(image_size=DefaultSize(64), epochs=15, lr=1e-3, augment="flip", backbone="densenet21")
DEMO_OPTIONS = Options(replicates=4)
CONTROL = Settings(image_size=DefaultSize(64), epochs=12, lr=1e-3, augment="flip", backbone="densenet21")
CONTROL_OPTIONS = Options(replicates=3)


def demo(
    out: Path | str, settings: Settings = DEMO, options: Options = DEMO_OPTIONS, command: str | None = None
) -> "Run":
    """Compare `labels-raw` with `phrases-zscore` on synthetic 1920 x 1080 frames."""
    from endoshot.engine.synthetic import draw_demo

    variants = (
        replace(settings, embedding="labels", normalize="raw"),
        replace(settings, embedding="phrases", normalize="zscore"),
    )
    return _study(Path(out), "synthetic-demo", draw_demo, {v.name: v for v in variants}, options, command)


def control(
    out: Path | str,
    settings: Settings = CONTROL,
    options: Options = CONTROL_OPTIONS,
    command: str | None = None,
) -> "Run":
    """Compare true sentences with shuffled ones, on synthetic classes whose unseen ones recombine seen parts."""
    from endoshot.engine.synthetic import draw_control

    variants = {"true-sentences": settings, "shuffled-sentences": replace(settings, shuffle_text=True)}
    return _study(Path(out), "synthetic-control", draw_control, variants, options, command)


def _study(
    out: Path,
    name: str,
    draw: Callable[[Path], None],
    variants: dict[str, Settings],
    options: Options,
    command: str | None,
) -> "Run":
    from endoshot.engine.plan.resume import earlier_run
    from endoshot.engine.run.replicate import LOCK
    from endoshot.engine.train.study import study
    from endoshot.loaders.common.locks import wait_for_lock

    data = out / name
    if earlier_run(out, variants) is not None and not data.exists():
        raise InputError(f"{out} holds a different run. Choose another --out.")
    data.mkdir(parents=True, exist_ok=True)
    with wait_for_lock(data / LOCK, f"drawing synthetic frames into {data}"):
        if not (data / "frames.csv").exists():  # which is written last
            log.info(f"Drawing synthetic frames into {data}")
            draw(data)
    return study(data / "frames.csv", data / "classes.csv", out, variants, options, command=command)
