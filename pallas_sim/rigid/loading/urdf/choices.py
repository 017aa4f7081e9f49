"""The keywords of `read_urdf`, checked."""

import dataclasses
import numbers
from collections.abc import Collection

import numpy as np

from pallas_sim.geometry.meshes.reading import check_gltf_up
from pallas_sim.rigid.loading.urdf.paths import Packages


@dataclasses.dataclass(frozen=True)
class Choices:
    floating: bool | None
    ground: bool
    actuators: str | None
    kp: float | None
    packages: Packages
    self_collision: bool
    visuals: bool
    max_hull_vertices: int | None
    decompose: bool | Collection[str]
    gltf_up: str

    def __post_init__(self) -> None:
        for name in ("floating", "ground", "self_collision", "visuals"):
            value = getattr(self, name)
            if not _is_flag(value) and not (name == "floating" and value is None):
                raise TypeError(f"{name} is {value!r}; it should be True or False")
        if not isinstance(self.actuators, str | None) or self.actuators not in (None, "position", "motor"):
            raise ValueError(f'actuators is {self.actuators!r}; choose "position", "motor" or None')
        if self.kp is not None and self.actuators != "position":
            raise ValueError('kp is the gain of position actuators; also pass actuators="position"')
        if self.kp is not None and not _is_positive(self.kp):
            raise ValueError(f"kp is {self.kp!r}; it should be one positive number")
        most = self.max_hull_vertices
        if most is not None and not (isinstance(most, numbers.Integral) and 4 <= int(most) < 2**31):
            raise ValueError(f"max_hull_vertices is {most!r}; it should be a whole number, at least 4")
        if not _is_flag(self.decompose) and not _are_names(self.decompose):
            raise TypeError(
                f"decompose is {self.decompose!r}; it should be True, False or a list of links' names"
            )
        check_gltf_up(self.gltf_up)

    def decomposed_links(self, names: list[str]) -> set[str]:
        """Those of the robot's links whose collision meshes are to be decomposed."""
        if not isinstance(self.decompose, Collection):
            return set(names if self.decompose else ())
        if unknown := sorted(set(self.decompose) - set(names)):
            raise ValueError(f"decompose names {unknown[0]!r}, but the links are {', '.join(names)}")
        return set(self.decompose)


def _is_flag(value: object) -> bool:
    return isinstance(value, int | np.integer | np.bool_) and value in (0, 1)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < np.inf


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(x, str) for x in value)
