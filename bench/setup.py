"""What a benchmark run is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from endoshot.engine.settings import AUTO, Options, Settings
from endoshot.loaders.common.errors import InputError

BENCHMARKS = ("train", "heads", "features", "kernels", "loader", "scale", "report", "traffic")
SIZES = ("backbone", "image_size", "batch_size")
COMPILED_PEER = "torch.compile"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Sizes left at None are the paper's, or tiny ones if `quick`. `only` names candidates and cases."""

    out: Path = Path("endoshot-bench")
    device: str = AUTO
    precision: str = AUTO
    backbone: str | None = None
    image_size: int | None = None
    batch_size: int | None = None
    rounds: int | None = None
    concurrency: Sequence[int] = ()
    only: Sequence[str] = ()
    quick: bool = False
    trace: bool = False

    def __post_init__(self) -> None:
        if self.rounds is not None and self.rounds < 1:
            raise InputError(f"--rounds must be a whole number of at least 1, not {self.rounds}")
        for lanes in self.concurrency or (1,):
            Options(device=self.device, precision=self.precision, concurrency=lanes)
        self.settings()

    def settings(self) -> Settings:
        usual = Settings(backbone="densenet21", image_size=32, batch_size=4) if self.quick else Settings()
        given = {name: getattr(self, name) for name in SIZES if getattr(self, name) is not None}
        return replace(usual, **given, epochs=10_000)  # so that no timing runs off the end of the schedule

    def chosen(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that `only` has, or all if it has none. A quick run compiles only if asked to."""
        usual = [name for name in names if not (self.quick and name in (COMPILED_PEER, "compiled"))]
        return [name for name in names if name in self.only] or usual
