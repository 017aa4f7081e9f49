"""The code keeps to the layers in docs/internals/architecture.md."""

import ast
import functools
import graphlib
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "pallas_sim"
DOOR = ("kernels", "__init__")


def diagrams():
    """For each folder that has a diagram, the line of each part. Remarks start after a wide gap."""
    page = (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8")
    return {
        () if name == "pallas_sim" else (name,): {
            part: k for k, line in enumerate(lines.splitlines()) for part in line.split(" " * 4)[0].split()
        }
        for name, lines in re.findall(r"```\n(\w+)/\n(.*?)```", page, re.DOTALL)
    }


def module_of(path):
    """The module that a dotted path within the package lies in."""
    if PACKAGE.joinpath(*path, "__init__.py").exists():
        return (*path, "__init__")
    return path if PACKAGE.joinpath(*path).with_suffix(".py").exists() else module_of(path[:-1])


def imported_by(file):
    """Also inside functions, and for type checking only."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [tuple((start + alias.name).split(".")) for alias in node.names]
            yield from (module_of(path[1:]) for path in paths if path[0] == "pallas_sim")


@functools.cache
def imports():
    files = PACKAGE.rglob("*.py")
    return {file.relative_to(PACKAGE).with_suffix("").parts: set(imported_by(file)) for file in files}


@pytest.mark.parametrize(
    "folder", [(), ("kernels",), ("rigid",), ("particles",), ("coupling",)], ids="/".join
)
def test_imports_point_down(folder):
    line, depth = diagrams()[folder], len(folder)
    inside = {module for module in imports() if module[:depth] == folder}
    assert set(line) == {module[depth] for module in inside}
    upward = [
        ("/".join(module), "/".join(other))
        for module in inside
        for other in imports()[module] & inside
        if other[depth] != module[depth] and line[other[depth]] <= line[module[depth]]
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: others - {module} for module, others in imports().items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises at a circle, and names it
    assert len(order) == len(graph)


def test_kernels_is_entered_through_its_door():
    outside = {module: others for module, others in imports().items() if module[0] != "kernels"}
    assert not [(x, y) for x, others in outside.items() for y in others if y[0] == "kernels" and y != DOOR]


def test_private_jax_is_imported_in_one_module():
    private = [
        x for x in PACKAGE.rglob("*.py") if re.search(r"(from|import) jax\._src", x.read_text("utf-8"))
    ]
    assert private == [PACKAGE / "kernels/base/compat.py"]
