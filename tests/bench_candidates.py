"""Candidates for the harness's tests, in a module that their processes can import."""

import os

from endoshot.bench.timing.results import Measurement, within


def logging(path, name):
    def repeat():
        with path.open("a") as log:
            log.write(f"{name} {os.getpid()}\n")

    yield [Measurement("case", repeat)]


def wrong():
    yield [Measurement("case", list, checked=within("the answer", 0.5, 0.1))]


def dying():
    yield [Measurement("case", lambda: os._exit(3))]


def filling(before, during):
    b"x" * before
    yield [Measurement("case", lambda: b"x" * during)]
