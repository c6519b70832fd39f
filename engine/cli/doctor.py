"""Show what this machine will use, and check its decoder and back ends against their references."""

from argparse import ArgumentParser, Namespace

from endoshot.engine.cli.declared import add_declared, read_declared
from endoshot.engine.settings import Options
from endoshot.engine.text_tables import aligned


def configure(parser: ArgumentParser) -> None:
    add_declared(parser, Options(), ("device", "backend", "precision", "decoder"))


def _by_lanes(rates: dict[int, float]) -> str:
    return ", ".join(f"{rate:,.0f} with {lanes}" for lanes, rate in rates.items())


def run(arguments: Namespace) -> int:
    from endoshot.engine.doctor import describe, examine

    options = read_declared(arguments, Options)
    machine = describe(options)
    print(*aligned(list(machine.items()), left=(0, 1)), sep="\n")
    print(f"\n{'error':>9}{'allowed':>9}  check")
    failures = 0
    rates: dict[str, dict[int, float]] = {}
    for check in examine(options, rates):
        verdict = "ok" if check.passed else f"FAILED: use {check.remedy}"
        print(f"{check.error:9.1e}{check.bound:9.1e}  {check.name}: {verdict}", flush=True)
        failures += not check.passed
    if rates:
        print("\nTraining frames/s with the default settings, by number of lanes")
        timed = [[backend, _by_lanes(found)] for backend, found in rates.items()]
        print(*aligned(timed, left=(0, 1)), sep="\n")
    if machine["device"] == "cpu":
        print("\nNot checked, as no GPU is in use: Triton kernels, CUDA graphs and streams, DALI on a GPU.")
        if arguments.backend == "auto":
            print("The compiled back end takes minutes to build on a CPU; --backend compiled checks it.")
    print(f"{failures} checks failed." if failures else "All checks passed.")
    if "notice" in machine:
        print(machine["notice"])
    return 1 if failures else 0
