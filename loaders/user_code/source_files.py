"""The files of a user's own code: that of a module, and those that it imports."""

import ast
import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from endoshot.loaders.common.errors import InputError

LIBRARIES = ("torch", "numpy", "endoshot")
_first_read: dict[Path, tuple[object, bytes]] = {}  # with the module's spec, which a reload replaces


def is_library(module: str) -> bool:
    """Whether it is one of LIBRARIES or Python's own, and not a user's module of the same name."""
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    is_pythons = package in sys.stdlib_module_names and (file is None or is_installed(Path(file)))
    return is_pythons or package in LIBRARIES


def file_of(module: str) -> Path | None:
    """None for a library, a notebook or a prompt."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return file if file.is_file() and not is_library(module) else None


def as_imported(file: Path) -> bytes:
    """A file's content. Python goes on running the old code of an edited one, so that is refused."""
    content = file.read_bytes().replace(b"\r\n", b"\n")
    # A script has no spec, so nothing shows whether it was run again.
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in sys.modules.copy().values())
    named = (spec for spec in specs if spec and str(spec.origin).endswith(file.name))
    if spec := next((spec for spec in named if Path(spec.origin).resolve() == file), None):
        if file not in _first_read or _first_read[file][0] is not spec:
            _first_read[file] = spec, content
        if _first_read[file][1] != content:
            raise InputError(f"{file} has changed since Python imported it; reload it, or start Python anew")
    return content


def with_imports(files: Iterable[Path]) -> set[Path]:
    """Also the user's files that they import, at any depth."""
    found, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in found and file.is_file():
            found.add(file)
            with contextlib.suppress(SyntaxError, ValueError):  # a compiled module
                waiting += _imports(file)
    return found


def _imports(file: Path) -> Iterator[Path]:
    """Each file that an import statement in it may mean, also one inside a function."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".").split(".")
            level = getattr(node, "level", 0)
            for place in file.parents[level - 1 : level] if level else _folders(parts[0], file):
                if level:
                    yield place / "__init__.py"
                for part in parts:
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")


def _folders(package: str, importer: Path) -> list[Path]:
    """Where a top-level module of the user's may lie. An installed one counts only from within itself."""
    if package in LIBRARIES:
        return []
    folders = [importer.parent]
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
            folders += [Path(place).parent for place in places]
    own = [folder.parent for folder in importer.parents if folder.name == package]
    return own + [folder for folder in folders if not is_installed(folder)]


def is_installed(path: Path) -> bool:
    in_packages = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))
