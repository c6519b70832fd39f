"""Running benchmarks and keeping what they find."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from endoshot.bench.setup import BENCHMARKS, Setup
from endoshot.bench.timing.ceiling import measure_ceiling
from endoshot.bench.timing.output import format_results, write_csv, write_plot
from endoshot.bench.timing.trials import Results
from endoshot.engine.backbones import DENSENETS
from endoshot.engine.configure.auto import choose_precision
from endoshot.engine.device.machine import find_device, hardware, versions
from endoshot.engine.settings import suggestion
from endoshot.loaders.common.errors import refuse
from endoshot.loaders.common.files import write_text


def run_benchmarks(
    names: Sequence[str] = BENCHMARKS, setup: Setup | None = None, show: Callable[[str], None] = print
) -> dict[str, Results]:
    """Run the named benchmarks. As each ends, `show` gets its text, and `setup.out` its table, CSV and plot.

    A contender that fails or disagrees with the reference raises nothing: see `Figure.failure`.
    """
    setup = setup or Setup()
    refuse([f"unknown benchmark {n!r}; {suggestion(n, BENCHMARKS)}" for n in names if n not in BENCHMARKS])
    modules = {name: import_module(f"endoshot.bench.{name}") for name in names if name != "traffic"}
    known = list(dict.fromkeys(choice for module in modules.values() for choice in module.CHOICES))
    refuse([f"--only: unknown name {n!r}; {suggestion(n, known)}" for n in setup.only if n not in known])
    device = find_device(setup.device)
    precision = choose_precision(setup.precision, device, "fused", setup.settings().network)
    setup = replace(setup, device=device.type, precision=precision, out=Path(setup.out).absolute())
    setup.out.mkdir(parents=True, exist_ok=True)

    settings = setup.settings()
    sizes = {name: getattr(settings, name) for name in ("backbone", "image_size", "batch_size")}
    machine = {"device": device.type, "precision": precision, **sizes, **hardware(device)}
    ceiling = measure_ceiling(setup) if modules.keys() - {"heads", "scale", "report"} else None
    if ceiling:
        machine |= {
            "product_gflop_s": round(ceiling.operations / 1e9),
            "copy_gb_s": round(ceiling.bytes / 1e9, 1),
        }
    found = {}
    for name, module in modules.items():
        own = machine | getattr(module, "CONDITIONS", {})
        heading = "\n".join(", ".join(f"{k} {v}" for k, v in facts.items()) for facts in (own, versions()))
        # Not in the system's temporary folder, which may be memory and would make writes look free.
        with TemporaryDirectory(prefix=".scratch-", dir=setup.out) as scratch:
            found[name] = results = module.run(setup, Path(scratch))
        text = f"== {name} ==\n{heading}\n\n{format_results(results, ceiling, setup.full_size)}\n"
        show(text)
        write_text(setup.out / f"{name}.txt", text)
        write_csv(setup.out / f"{name}.csv", results, ceiling, own | versions())
        where = machine.get("gpu") or f"{machine['processor']}, {machine['cores']} cores"
        write_plot(
            setup.out / name,
            results,
            f"endoshot bench {name}{' --quick' * setup.quick}: {where}, {own['precision']}",
        )
    if "traffic" in names:
        from endoshot.bench.traffic import format_traffic, traffic_model  # needs Triton

        rows = traffic_model(
            DENSENETS[settings.backbone], settings.batch_size, settings.image_size, not setup.quick
        )
        text = format_traffic(rows)
        show(f"== traffic ==\n{text}\n")
        write_text(setup.out / "traffic.md", f"{text}\n")
    return found
