"""The code keeps to the layers in docs/internals/architecture.md, and the docs cover every public name."""

import ast
import pathlib
import re

import pytest

import pallas_sim as ps
from pallas_sim import learning, particles, rigid

ROOT = pathlib.Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "pallas_sim"


def depths():
    """Of each part in the diagram, whose remarks start after a wide gap."""
    diagram = (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8").split("```")[1].strip()
    return {part: k for k, line in enumerate(diagram.splitlines()) for part in line.split(" " * 4)[0].split()}


def imports(file):
    """Each as its path within the package, also those inside functions."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(start + alias.name).split(".") for alias in node.names]
            yield from (path[1:] for path in paths if path[0] == "pallas_sim")


def test_imports_point_down():
    depth = depths()
    depth[""] = depth["view"] - 0.5  # the package itself, which gathers the public names

    def part(path):
        return two if (two := "/".join(path[:2])) in depth else "".join(path[:1])

    upward = []
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = part(file.relative_to(PACKAGE).with_suffix("").parts)
        others = set(map(part, imports(file))) - {own}
        upward += [(str(file), other) for other in others if depth[other] <= depth[own]]
    assert not upward


@pytest.mark.parametrize("module", [ps, particles, rigid, learning, ps.casadi], ids=lambda x: x.__name__)
def test_every_public_name_is_documented(module):
    docs = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    assert not [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", docs)]
