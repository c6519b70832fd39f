"""The order in which the folders may import each other, as docs/code.md gives it."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
LEVELS = [  # each may import from the levels above its own
    "loaders kernels errors",
    "text_tables backbones metrics synthetic",
    "engine settings",
    "variants model",
    "run",
    "plan report",
    "device check",
    "backends",
    "lanes",
    "verify",
    "configure",
    "train inference doctor",
    "cli",
    "bench",
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}
SOURCES = [file for top in ("loaders", "kernels", "engine", "bench") for file in (ROOT / top).rglob("*.py")]


def part_of(path):
    """`lanes` for ("engine", "lanes", "streams"), and `kernels` for all of that folder."""
    return path[1] if path[0] == "engine" and path[1] != "__init__" else path[0]


def imports(file):
    """Also those inside functions, as paths under `endoshot`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *path in ((start + alias.name).split(".") for alias in node.names):
                if top == "endoshot" and path and path[0] != "_native":
                    yield path


def importers():
    return [
        (part_of(f.relative_to(ROOT).with_suffix("").parts), f, path) for f in SOURCES for path in imports(f)
    ]


def test_a_folder_imports_only_from_those_before_it():
    wrong = [
        f"{file.relative_to(ROOT)} imports {'.'.join(path)}"
        for own, file, path in importers()
        if part_of(path) != own and LEVEL[part_of(path)] >= LEVEL[own]
    ]
    assert wrong == []


def test_in_the_engine_only_the_backbones_use_the_densenet():
    knowing = {own for own, _, path in importers() if path[:2] == ["kernels", "dense"] or "densenet" in path}
    assert knowing == {"kernels", "backbones", "bench"}


def test_few_modules_lie_loose():
    assert len(list((ROOT / "engine").glob("*.py"))) <= 10
