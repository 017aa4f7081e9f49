"""`load`: MuJoCo parses and compiles the file, and its numbers are copied into a System."""

import os
from typing import TYPE_CHECKING, Any

from pallas_sim.rigid.loading.sources import import_mujoco, model_path
from pallas_sim.rigid.loading.urdf.document import is_urdf
from pallas_sim.rigid.loading.urdf.reading import read_urdf
from pallas_sim.rigid.model.system import System

if TYPE_CHECKING:  # MuJoCo is imported only when a model is read
    from mujoco import MjModel, MjSpec


def load(source: "str | os.PathLike[str] | MjModel | MjSpec", **urdf_options: Any) -> System:
    """Reads a robot or a scene. The System's precision follows `jax_enable_x64`.

    Args:
        source: the path of an MJCF or URDF file, a `mujoco.MjModel`, a `mujoco.MjSpec`, or the name of a
            bundled model: "cartpole" or "quadruped".
        **urdf_options: for a URDF file, the keywords of `read_urdf`.

    Returns:
        The System. It is a copy, so later edits of an `MjModel` do not reach it.

    Raises:
        NotImplementedError: the model has features that would change its motion but are not simulated. The
            message lists them all.
    """
    model = read_model(source, **urdf_options)
    from pallas_sim.rigid.loading.copying import system_of

    return system_of(model)


def read_model(source: "str | os.PathLike[str] | MjModel | MjSpec", **urdf_options: Any) -> "MjModel":
    """The compiled MuJoCo model of whatever `load` takes."""
    mujoco = import_mujoco()
    is_parsed = isinstance(source, mujoco.MjModel | mujoco.MjSpec)
    if not is_parsed and is_urdf(path := model_path(source)):
        from pallas_sim.rigid.loading.urdf.scene import compiled

        return compiled(read_urdf(path, **urdf_options), path)
    if urdf_options:
        raise TypeError(
            f"this model is no URDF file, so it takes no keywords, but got {', '.join(urdf_options)}"
        )
    if isinstance(source, mujoco.MjModel):
        return source
    if isinstance(source, mujoco.MjSpec):
        return source.compile()
    if path.suffix.lower() == ".npz":
        raise ValueError(f"{path} is no model file; what ps.save wrote is opened by ps.load")
    try:
        return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise ValueError(f"{path} is not a valid MJCF or URDF model: {str(error).strip()}") from None
