"""`load`: MuJoCo parses and compiles the file, and its numbers are copied into a System."""

import dataclasses
import os
import warnings
from typing import Any, cast

import jax
import numpy as np

from pallas_sim.rigid.loading.building.common import Model, enum_name, flag_names
from pallas_sim.rigid.loading.sources import import_mujoco, model_path
from pallas_sim.rigid.loading.urdf.document import is_urdf
from pallas_sim.rigid.loading.urdf.reading import read_urdf
from pallas_sim.rigid.model.appearance import appearance_of
from pallas_sim.rigid.model.system import Options, System


def load(source: str | os.PathLike[str] | Model, **urdf_options: Any) -> System:
    """Reads an MJCF or URDF file, a `mujoco.MjModel` or `MjSpec`, or a bundled model, such as "quadruped".

    A URDF takes the keywords of `read_urdf`. Raises NotImplementedError, listing them all, if the model has
    features that would change its motion but are not simulated. Precision follows `jax_enable_x64`.
    """
    mujoco = import_mujoco()
    from pallas_sim.rigid.loading.building.topology import build_topology
    from pallas_sim.rigid.loading.building.unsupported import unsupported_features, unsupported_sensors

    model = read_model(source, **urdf_options)
    disabled = flag_names(model.opt.disableflags, mujoco.mjtDisableBit)
    if problems := unsupported_features(model, disabled):
        raise NotImplementedError(
            "\n  - ".join(["this model uses features that are not simulated:", *problems])
        )
    if model.nv == 0:
        raise ValueError(
            "nothing in this model can move; give a body a <joint> or a <freejoint>, or a URDF floating=True"
        )
    if unknown := unsupported_sensors(model, disabled):
        warnings.warn(
            "\n  - ".join(["these sensors are not simulated, and read NaN:", *unknown]), stacklevel=2
        )

    choices = {
        "integrator": enum_name(mujoco.mjtIntegrator, model.opt.integrator),
        "solver": enum_name(mujoco.mjtSolver, model.opt.solver),
        "cone": enum_name(mujoco.mjtCone, model.opt.cone),
        "fricmix": enum_name(mujoco.mjtFricMix, model.opt.fricmix),
        "solmix": enum_name(mujoco.mjtSolMix, model.opt.solmix),
    }
    if choices["solver"] == "pgs":
        warnings.warn(
            "the model asks for the PGS solver; Newton solves the same problem instead", stacklevel=2
        )
        choices["solver"] = "newton"
    override = "override" in flag_names(model.opt.enableflags, mujoco.mjtEnableBit)
    topology = build_topology(model, disabled, override)
    fluid = _optional(model.opt, ("density", "viscosity", "wind"), deciding=2)
    shares = _optional(model, ("actuator_armature", "actuator_damping", "actuator_dampingpoly"), deciding=3)
    options = _options(model.opt, choices | fluid)
    system = jax.device_put(System(opt=options, params={}, topology=topology, **_leaves(model), **shares))
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(system))
    optional = tuple(name for name, leaf in (fluid | shares).items() if leaf is not None)
    system = system.replace(_appearance=appearance_of(model))
    return system.replace(
        topology=dataclasses.replace(topology, leaf_shapes=shapes, optional_leaves=optional)
    )


def read_model(source: str | os.PathLike[str] | Model, **urdf_options: Any) -> Model:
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
    if is_parsed:
        return source if isinstance(source, mujoco.MjModel) else cast(Any, source).compile()
    try:
        return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise ValueError(f"{path} is not a valid MJCF or URDF model: {str(error).strip()}") from None


def _leaf(value: Any) -> Any:
    # The copy keeps later edits of the MjModel out of the System.
    return np.array(value, jax.dtypes.canonicalize_dtype(float))


def _optional(source: Any, names: tuple[str, ...], deciding: int) -> dict[str, Any]:
    """Leaves that are all None, and so cost nothing, if the first `deciding` of them are zero."""
    is_used = any(np.any(getattr(source, name)) for name in names[:deciding])
    return {name: _leaf(getattr(source, name)) if is_used else None for name in names}


def _options(opt: Any, choices: dict[str, Any]) -> Options:
    names = ("timestep", "gravity", "impratio", "tolerance", "magnetic", "o_margin", "o_solref", "o_solimp")
    numbers: dict[str, Any] = {name: _leaf(getattr(opt, name)) for name in names}
    return Options(o_friction=_leaf(opt.o_friction), iterations=int(opt.iterations), **numbers, **choices)


def _leaves(model: Model) -> dict[str, Any]:
    from pallas_sim.rigid.loading.building.anchors import edited_equalities

    names = [field.name for field in dataclasses.fields(System) if field.type is jax.Array]
    values = {name: np.array(getattr(model, name)) for name in names}
    # Every supported actuator is affine once the terms that its type ignores are zero.
    affine_gain, affine_bias = model.actuator_gaintype[:, None] == 1, model.actuator_biastype[:, None] == 1
    values["actuator_gainprm"] = np.where(
        affine_gain | [[True, False, False]], model.actuator_gainprm[:, :3], 0
    )
    values["actuator_biasprm"] = np.where(affine_bias, model.actuator_biasprm[:, :3], 0)
    values["actuator_dynprm"] = model.actuator_dynprm[:, :1]
    values["eq_data"][edited_equalities(model), 11] = -1  # so that `weights` does not derive them again
    return {name: _leaf(value) for name, value in values.items()}
