"""Runs the command line, and dies by SIGKILL at one chosen moment: `python killed.py KIND COUNT WORDS...`.

`step` is before the COUNTth training step. `write` is inside the COUNTth file written, which is left half done;
`renamed` is just after it has appeared.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from endoshot.engine.cli import main
from endoshot.engine.lanes.lane import Lane

kind, count, *words = sys.argv[1:]
moments = itertools.count(1)
learn, rename = Lane._learn_batch, Path.replace


def learn_or_die(lane):
    if kind == "step" and next(moments) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)
    learn(lane)


def rename_or_die(partial, target):
    if kind != "step" and next(moments) == int(count):
        if kind == "write":
            os.truncate(partial, partial.stat().st_size // 2)
        else:
            rename(partial, target)
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(partial, target)


Lane._learn_batch, Path.replace = learn_or_die, rename_or_die
sys.exit(main(words))
