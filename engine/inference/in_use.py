"""The files that a model and its inputs are read from, which no output may replace."""

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from endoshot.engine.inference.sources import Inputs
from endoshot.engine.run.folder import Run, open_run
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.outputs import check_writable, output_file
from endoshot.loaders.pretrained import model_names


class InUse(NamedTuple):
    run: Run | None
    files: frozenset[Path]

    def with_inputs(self, inputs: Inputs) -> "InUse":
        files = {source.path for source in inputs.sources} | {one.table for one in inputs.tables.values()}
        here = Path.cwd()
        return self._replace(files=self.files | {here / file for file in files})

    def check(self, *outputs: Path) -> None:
        for place, out in enumerate(outputs):
            check_writable(out, [*outputs[:place], *(self.files if os.path.exists(out) else ())])
            runs = [self.run] if self.run else []
            for folder in out.resolve().parents:
                with suppress(InputError, OSError):  # most folders hold no run
                    runs.append(open_run(folder))
            if any(run.owns(out) for run in runs):
                raise InputError(f"{out} is an input or a part of the run; choose another file to write")

    def output(self, path: Path | str) -> AbstractContextManager[Path]:
        """As `output_file`, once `check` allows it."""
        self.check(Path(path))
        return output_file(path)


def files_of(run: Run | None, given: Iterable[object] = ()) -> InUse:
    """Those that the run and the `given` arguments name, also as a folder, in `A+B` or as `MODULE:NAME`."""
    named = list(given)
    for variant in run.record.variants.values() if run else ():
        own, model = variant.settings, variant.pretrained
        named += [own.encoder, own.init, own.head, own.loss, model and model.name]
    texts = {os.fspath(name) for name in named if isinstance(name, str | os.PathLike)}
    names = {one for text in texts for one in model_names(text) if one}
    modules = {name.partition(":")[0].replace(".", "/") for name in names if ":" in name}
    modules = {os.path.join(folder, module) for folder in ("", *sys.path) for module in modules}
    names |= modules | {f"{module}.py" for module in modules}  # a package's folder, or a file
    paths = {Path(os.path.expanduser(name)).absolute() for name in names}
    files = (file for path in paths for file in (path.iterdir() if os.path.isdir(path) else [path]))
    return InUse(run, frozenset(files))
