"""`read_urdf`, which can be imported without MuJoCo."""

import os
import warnings
from collections.abc import Collection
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
    decompose: bool | Collection[str] = False,
    gltf_up: str = "y",
) -> Any:
    """Reads a URDF file into a form to which more can be added before `load` takes it.

    It warns of everything that it repairs, and of whatever it leaves out that could change the motion.

    Args:
        path: the URDF file. A xacro template must be expanded first.
        floating: True frees the base, also from a planar joint to `world`, and False fixes it. None fixes
            it unless the file has a floating joint.
        ground: whether to add a plane at z = 0. A floating robot starts just above it, and a fixed one stays
            where the file puts it.
        actuators: "motor", whose control is a torque in N m or a force in N, or "position", whose control is
            an angle in rad or a distance in m. Each revolute, continuous or prismatic joint that mimics no
            other gets one. None adds none.
        kp: the gain of every position actuator, in N m/rad or N/m. By default each joint gets its own, from
            its effort limit and its load. Each gets the damping and rotor inertia that suit its gain.
        packages: where `package://` leads: a folder, a list of folders, or a dict of folders by package name.
            The folders above the file, and those of a ROS installation, are searched in any case.
        self_collision: False lets the robot collide only with other things.
        visuals: False skips the shapes that are only shown, which loads faster.
        max_hull_vertices: simplifies the hull of each collision mesh to this many vertices, at least 4.
        decompose: True cuts every concave collision mesh into convex pieces, so that a bowl collides as a
            bowl and not as its hull. A list of links' names does so for those links only. It needs the extra
            `pallas-sim[decompose]`, and takes seconds to minutes for each mesh.
        gltf_up: which axis of a glTF mesh becomes the link's +z. The format says "y". Pass "z" for files
            that were exported with z up regardless.

    Returns:
        A `mujoco.MjSpec`, in which bodies, joints and actuators are named after the links and joints.

    Raises:
        ValueError: if the file or a collision mesh is malformed. The message gives the line.
        FileNotFoundError: if the file or a collision mesh is missing.
    """
    import_mujoco()
    from pallas_sim.rigid.loading.urdf.choices import Choices
    from pallas_sim.rigid.loading.urdf.scene import build_spec

    choices = Choices(
        floating=floating,
        ground=ground,
        actuators=actuators,
        kp=kp,
        packages=packages,
        self_collision=self_collision,
        visuals=visuals,
        max_hull_vertices=max_hull_vertices,
        decompose=decompose,
        gltf_up=gltf_up,
    )
    file = model_path(path)
    spec, notes = build_spec(file, choices)
    for note in notes:
        warnings.warn(f"{file.name}: {note}", stacklevel=2)
    return spec
