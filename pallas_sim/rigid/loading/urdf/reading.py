"""`read_urdf`, which can be imported without MuJoCo."""

import os
import warnings
from typing import Any

from pallas_sim.rigid.loading.sources import import_mujoco, model_path
from pallas_sim.rigid.loading.urdf.paths import Packages


def read_urdf(
    path: str | os.PathLike[str],
    *,
    floating: bool | None = None,
    ground: bool = False,
    actuators: str | None = None,
    kp: float | None = None,
    packages: Packages = None,
    self_collision: bool = True,
    visuals: bool = True,
    max_hull_vertices: int | None = None,
) -> Any:
    """A URDF file as a `mujoco.MjSpec`, to which more can be added before `load` takes it.

    `floating` frees or fixes the base, and `ground` adds a plane at z = 0. `actuators` is "motor", or
    "position" with the gain `kp`. `packages` says where package:// leads: a folder, several, or a dict by
    name. Warns of everything that it repairs or leaves out.
    """
    import_mujoco()
    from pallas_sim.rigid.loading.urdf.scene import Choices, build_spec

    choices = Choices(floating, ground, actuators, kp, packages, self_collision, visuals, max_hull_vertices)
    spec, notes = build_spec(file := model_path(path), choices)
    for note in notes:
        warnings.warn(f"{file.name}: {note}", stacklevel=2)
    return spec
