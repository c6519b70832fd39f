"""Time endoshot against its peers."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from endoshot.bench.setup import BENCHMARKS, Setup
from endoshot.engine.backbones import DENSENETS
from endoshot.engine.cli.declared import add_declared
from endoshot.engine.settings import AUTO, Options


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def numbers(text: str) -> list[int]:
    return list(map(int, _words(text)))


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    add("--out", type=Path, default=Setup.out, metavar="DIR", help="(default: %(default)s)")
    add_declared(parser, Options(), ("device",))
    add(
        "--precision",
        choices=(AUTO, "fp32", "bf16"),
        default=AUTO,
        help="of the backbone; features also times int8",
    )
    add("--backbone", choices=tuple(DENSENETS), help="(default: the paper's)")
    add("--image-size", type=int, metavar="N", help="(default: the paper's)")
    add("--batch-size", type=int, metavar="N", help="(default: the paper's)")
    add("--rounds", type=int, metavar="N", help="turns for each candidate (default: 1 to 5, by benchmark)")
    add("--concurrency", type=numbers, default=[], metavar="N,N", help="the lanes that train sweeps over")
    add("--only", type=_words, default=[], metavar="A,B", help="candidates and cases, as fused,eager or adam")
    add("--quick", action="store_true", help="tiny sizes and no compiling: a check that it runs")
    add("--trace", action="store_true", help="also save profiler traces of our side in DIR/traces")


def run(arguments: Namespace) -> int:
    from endoshot.bench.suite import run_benchmarks

    setup = Setup(**{field.name: getattr(arguments, field.name) for field in fields(Setup)})
    found = run_benchmarks(arguments.names or BENCHMARKS, setup)
    print(f"Saved in {setup.out}")
    return int(any(m.failure for results in found.values() for m in results.measurements))
