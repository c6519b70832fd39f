"""Time endoshot against its peers."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path

from endoshot.bench.setup import BENCHMARKS, Setup
from endoshot.engine.backbones import DENSENETS
from endoshot.engine.cli.declared import add_declared
from endoshot.engine.settings import Options


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def numbers(text: str) -> list[int]:
    return list(map(int, _words(text)))


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    add(
        "--out",
        type=Path,
        default=Setup.out,
        metavar="DIR",
        help="for tables and plots (default: %(default)s)",
    )
    add_declared(parser, Options(), ("device", "precision"))
    add("--backbone", choices=tuple(DENSENETS), help="(default: the paper's)")
    add("--image-size", type=int, metavar="N", help="(default: the paper's)")
    add("--batch-size", type=int, metavar="N", help="(default: the paper's)")
    add("--rounds", type=int, metavar="N", help="turns for each contender (default: 2 to 5, by benchmark)")
    add("--concurrency", type=numbers, default=[], metavar="N,N", help="the lanes that train sweeps over")
    add(
        "--only",
        type=_words,
        default=[],
        metavar="A,B",
        help="contenders and cases, as in fused,eager or adam",
    )
    add("--quick", action="store_true", help="tiny sizes and no compiling: a check that it runs")
    add("--trace", action="store_true", help="also save profiler traces of train and kernels in DIR/traces")


def run(arguments: Namespace) -> int:
    given = {field.name: getattr(arguments, field.name) for field in fields(Setup)}
    given |= {name: tuple(given[name]) for name in ("concurrency", "only")}
    setup = Setup(**given)

    from endoshot.bench.suite import run_benchmarks

    found = run_benchmarks(arguments.names or BENCHMARKS, setup, partial(print, flush=True))
    print(f"Saved in {setup.out}")
    return int(any(figure.failure for results in found.values() for figure in results.figures))
