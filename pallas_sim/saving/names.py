"""The names by which files know this package's types, such as "particles.State".

A name holds no module, so a type may move within its package. A file can only pick from what is listed here:
it never chooses what is imported.
"""

import contextlib
import dataclasses
import enum
import importlib
import pkgutil
import sys
from collections.abc import Collection
from typing import Any

# Each package, and the module whose import defines its usual saved types and registers their saved forms.
_PACKAGES = {
    "calibration": "calibration.fitting",
    "coupling": "coupling.saved",
    "geometry": "geometry.walls.shapes",
    "io": "io.records",
    "kernels": "kernels",
    "learning": "learning",
    "mpm": "mpm",
    "particles": "particles.saved",
    "rigid": "rigid.saved",
}
_FUNCTIONS = ("mpm._without_params", "particles._without_params")  # all of ours that a static field may hold

# Files outlive names. Whoever renames a saved type or field adds a row here.
FORMER_TYPES: dict[str, str] = {
    "particles.Members": "kernels.Members",
    **{f"particles.{wall}": f"geometry.{wall}" for wall in ("Plane", "Box", "Cylinder", "Cone", "Mesh")},
}
# {(type, old field): new field, or None to drop it}
FORMER_FIELDS: dict[tuple[str, str], str | None] = {("particles.System", "tilt"): None}


def own_name(thing: object) -> str | None:
    """Of a class or a function, or None if it is not one that this package saves."""
    root, package, *_ = f"{getattr(thing, '__module__', '')}.".split(".")
    name = f"{package}.{getattr(thing, '__qualname__', '<')}"
    if root != "pallas_sim" or package not in _PACKAGES or "<" in name:
        return None
    return name if is_record(thing) or name in _FUNCTIONS else None


def foreign_name(thing: object) -> str:
    """Without the module, which is `__main__` in one program and something else in the next."""
    if isinstance(thing, enum.Enum):  # or another member in `like` would silently take its place
        return f"{type(thing).__name__}.{thing.name}"
    return str(getattr(thing, "__name__", type(thing).__name__))


def is_record(kind: object) -> bool:
    if not isinstance(kind, type):
        return False
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def field_names(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return list(kind._fields)  # type: ignore[attr-defined]


def import_types(name: str) -> None:
    """Those of the package that an own name starts with."""
    importlib.import_module(f"pallas_sim.{_PACKAGES[name.partition('.')[0]]}")


def _imported(name: str) -> list[Any]:
    package, _, short = name.partition(".")
    modules = [module for key, module in list(sys.modules.items()) if key.startswith(f"pallas_sim.{package}")]
    namesakes = [vars(module)[short] for module in modules if short in vars(module)]
    return [thing for thing in namesakes if own_name(thing) == name]


def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        with contextlib.suppress(ImportError):  # of an optional library, such as MuJoCo
            importlib.import_module(module.name)


def find(name: str, fields: Collection[str] = ()) -> Any | None:
    """The type or function of that name. Between two types of one name, the fields decide."""
    package = name.partition(".")[0]
    if package not in _PACKAGES:
        return None
    import_types(name)
    if not (found := _imported(name)):
        _import_all(f"pallas_sim.{package}")
        found = _imported(name)
    if not fields:
        return next(iter(found), None)

    def misfit(kind: Any) -> tuple[int, int]:
        """A type may have gained many fields since, so those that it lacks count first."""
        known = set(field_names(kind))
        return len(set(fields) - known), len(known - set(fields))

    return min(found, key=misfit, default=None)
