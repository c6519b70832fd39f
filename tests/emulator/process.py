"""The child process in which scenarios run.

Triton chooses its interpreter when a kernel is defined, and a process can load only one libcuda. So the process that
runs the tests can do neither of these things for the emulator.
"""

import ctypes
import functools
import importlib.util
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def start_process(folder):
    """Build the stub libcuda in `folder`, and return an executor whose one process has loaded it."""
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
    )
    (folder / "libcuda.so").symlink_to(library)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load_stub, (library,))


class Emulator:
    """An emulated GPU. `launched` counts the latest scenario's launches by the kernel's name."""

    def __init__(self, process, architecture):
        self._process, self.architecture = process, architecture
        self.launched = Counter()

    def run(self, scenario, *arguments, without=None):
        """Call `scenario`, a top-level function of a file in tests/, and return or raise what it does.

        To plant a fault, `without` is a regular expression for PTX to leave out of every kernel.
        """
        file = scenario.__code__.co_filename
        call = self._process.submit(_call, file, scenario.__name__, arguments, self.architecture, without)
        result, self.launched = call.result()
        return result


def _load_stub(library):
    """This runs before torch is imported, which on a machine with a GPU could load the real driver."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@functools.cache
def _load(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(file, function, arguments, architecture, without):
    from emulator.driver import emulating

    with emulating(architecture, without) as launched:
        return getattr(_load(file), function)(*arguments), launched
