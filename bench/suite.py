"""Running benchmarks and keeping what they find."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from endoshot.bench.setup import BENCHMARKS, SIZES, Setup
from endoshot.bench.timing.ceiling import measure_ceiling
from endoshot.bench.timing.output import format_results, table_rows, write_csv, write_plot
from endoshot.bench.timing.results import Results
from endoshot.engine.configure.auto import choose_precision
from endoshot.engine.device.machine import find_device, hardware, versions
from endoshot.engine.settings import suggestion
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.common.files import write_text


def run_benchmarks(names: Sequence[str], setup: Setup) -> dict[str, Results]:
    """Run the named benchmarks. As each ends, its table is printed, and `setup.out` gets that, a CSV and a plot.

    A candidate that fails or disagrees with the reference raises nothing: see `Measurement.failure`.
    """
    refuse([f"unknown benchmark {n!r}; {suggestion(n, BENCHMARKS)}" for n in names if n not in BENCHMARKS])
    modules = {name: import_module(f"endoshot.bench.{name}") for name in names if name != "traffic"}
    known = list(dict.fromkeys(choice for module in modules.values() for choice in module.CHOICES))
    refuse([f"--only: unknown name {n!r}; {suggestion(n, known)}" for n in setup.only if n not in known])
    if setup.only:
        names = [name for name, module in modules.items() if set(module.CHOICES) & set(setup.only)]
        modules = {name: modules[name] for name in names}
    taken = (path for name in names for path in _foreign_files(Path(setup.out), name))
    refuse([f"{path} is no benchmark's; choose another --out" for path in taken])
    device, settings = find_device(setup.device), setup.settings()
    precision = choose_precision(setup.precision, device, "fused", settings.network)
    setup = replace(setup, device=device.type, precision=precision, out=Path(setup.out).absolute())
    setup.out.mkdir(parents=True, exist_ok=True)

    sizes = {name: getattr(settings, name) for name in SIZES}
    machine = {"device": device.type, "precision": precision, **sizes, **hardware(device)}
    if ceiling := measure_ceiling(setup) if modules.keys() - {"heads", "scale", "report"} else {}:
        machine["product_gflop_s"] = round(ceiling[precision] / 1e9)
        machine["copy_gb_s"] = round(ceiling["copy"] / 1e9, 1)
    full_size = not setup.quick and settings == Setup().settings()
    found = {}
    for name, module in modules.items():
        # Not in the system's temporary folder, which may be memory and would make writes look free.
        with TemporaryDirectory(prefix=".scratch-", dir=setup.out) as scratch:
            found[name] = results = module.run(setup, Path(scratch))
        if not results.measurements:
            raise InputError(f"--only {','.join(setup.only)}: leaves {name} nothing to measure")
        conditions = machine | getattr(module, "CONDITIONS", {}) | versions()
        rows = table_rows(results.measurements, ceiling, conditions)
        heading = ", ".join(f"{key} {value}" for key, value in conditions.items())
        text = f"== {name} ==\n{heading}\n\n{format_results(rows, results, judged=full_size)}\n"
        print(text, flush=True)
        write_text(setup.out / f"{name}.txt", text)
        write_csv(setup.out / f"{name}.csv", rows)
        where = machine.get("gpu") or f"{machine['processor']}, {machine['cores']} cores"
        command = f"endoshot bench {name} --quick" if setup.quick else f"endoshot bench {name}"
        write_plot(setup.out / name, results.measurements, f"{command}: {where}, {conditions['precision']}")
    if "traffic" in names:
        from endoshot.bench.traffic import format_traffic, traffic_model  # needs Triton

        text = format_traffic(traffic_model(settings), settings.batch_size)
        print(f"== traffic ==\n{text}\n")
        write_text(setup.out / "traffic.md", f"{text}\n")
    return found


def _foreign_files(out: Path, name: str) -> list[Path]:
    """Those that the benchmark would write over, unless its table shows that they are its own."""
    start, kinds = (
        ("| Kernel (", ["md"]) if name == "traffic" else (f"== {name} ==", ["txt", "csv", "png", "pdf"])
    )
    table = out / f"{name}.{kinds[0]}"
    if table.is_file() and table.read_bytes().startswith(start.encode()):
        return []
    return [path for kind in kinds if (path := out / f"{name}.{kind}").exists()]
