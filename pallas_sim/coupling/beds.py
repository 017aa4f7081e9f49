"""What grains and continua share when they are joined to a robot: checks, and warnings of common slips."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from pallas_sim import checks, kernels, rigid
from pallas_sim.coupling.geoms import geom_ids
from pallas_sim.coupling.substeps import count
from pallas_sim.coupling.types import State, System
from pallas_sim.rigid.model.tables import HFIELD, PLANE, geoms_of

_CALLER = 4  # frames up from a warning, through a medium's `start` and `make_state`


def check_pair(robot: rigid.System, medium: Any) -> None:
    checked(medium, robot.qpos0.dtype)
    if len(medium.periodic) != 3:
        raise ValueError("a robot moves in three dimensions, but this medium is in two; make it in 3D")
    if not len(geom_ids(robot)):
        raise ValueError(
            "the model has no geom that could meet the medium: a sphere, capsule, ellipsoid, cylinder, box "
            "or mesh whose contype or conaffinity is not 0"
        )


def gradient_substeps(robot: rigid.System, medium: Any, asked: int | None) -> int | None:
    """Reverse mode needs their number beforehand. It is None if that rests on a traced time step."""
    if asked is not None:
        checks.require_count("substeps", asked)
        return asked
    if checks.is_traced((robot.opt.timestep, medium.dt)):
        return None
    return int(np.max(count(robot.opt.timestep, medium.dt)))


class Substepped:
    """The options of a medium that takes substeps: a `Struct` with `substeps` and `gradient_substeps`."""

    def _following(self: Any, robot: rigid.System, medium: Any) -> Any:
        """For a system whose time steps may have changed. Traced ones leave the number as it was."""
        steps = robot.opt.timestep, medium.dt
        if checks.is_traced(steps) or not all(x is not None and (np.asarray(x) > 0).all() for x in steps):
            return self
        return self.replace(gradient_substeps=gradient_substeps(robot, medium, self.substeps))


def checked(medium: Any, dtype: Any) -> Any:
    """A dt of zero would ask for substeps without end."""
    if np.ndim(medium.dt):
        raise ValueError(
            f"the medium's dt has shape {np.shape(medium.dt)}, but all environments share one system of "
            "grains or of a continuum; to vary that, use jax.vmap over coupling.step"
        )
    checks.require("the medium's dt", medium.dt, *checks.POSITIVE)
    return medium


def with_gradient_of(twin: Callable[[State, System], State], f: Callable[[State, System], State]) -> Any:
    """`differentiated_as` for one environment, which passes nothing back if its robot blows up.

    Its NaN would otherwise reach the gradient of whatever a batch shares, though the loss leaves it out.
    """

    def jvp(primals: tuple[State, System], tangents: tuple[State, System]) -> tuple[State, State]:
        leaves, tree = kernels.flatten(primals)
        moved = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

        def narrowed(given: dict[int, Array]) -> State:
            return twin(*tree.unflatten([given.get(k, x) for k, x in enumerate(leaves)]))

        after, linear = jax.linearize(narrowed, {k: leaves[k] for k in moved})
        return after, linear({k: jnp.where(after.robot.diverged, 0, t) for k, t in moved.items()})

    result: Any = jax.custom_jvp(f)
    result.defjvp(jvp, symbolic_zeros=True)
    return result


def warn_of_gravity(robot: rigid.System, medium: Any, package: str, is_held: bool) -> None:
    """`is_held` says whether the medium has anything of its own to rest on."""
    has_plane = np.isin(robot.topology.geom_type, (PLANE, HFIELD)).any()
    if np.any(medium.gravity) and has_plane and not is_held:
        warnings.warn(
            "the model's planes and height fields hold only the robot, and the medium has no walls, so it "
            f"will fall through; give {package}.make_system a floor, as in walls=[{package}.Plane(...)]",
            stacklevel=_CALLER,
        )
    if np.any(robot.opt.gravity) and is_held and not np.any(medium.gravity):
        warnings.warn(
            "the robot has gravity but the medium has none, and so a sand has no strength; give "
            f"{package}.make_system gravity=[0, 0, -9.81]",
            stacklevel=_CALLER,
        )


def _floors(robot: rigid.System) -> list[int]:
    """The planes that stop every moving geom. One that lets a tool through may well cover a bed."""
    tree, ids = robot.topology, geom_ids(robot)
    pairs, moving = np.asarray(geoms_of(tree.all_pairs)), ids[np.asarray(tree.geom_lastdof)[ids] >= 0]
    planes = np.flatnonzero(np.asarray(tree.geom_type) == PLANE)
    return [int(k) for k in planes if len(moving) and np.isin(moving, pairs[(pairs == k).any(axis=1)]).all()]


def warn_if_covered(robot: rigid.System, centers: np.ndarray, axes: np.ndarray, r: np.ndarray) -> None:
    """Most models have a floor at z = 0. The frames are those of all geoms, and `r` holds the particles."""
    for k in _floors(robot):
        if len(r) and ((r - centers[k]) @ axes[k, :, 2] < 0).all():
            warnings.warn(
                f"the whole medium lies beneath the rigid floor (geom {k}), so the robot will stand on that "
                "and never touch it. Raise the bed, or lower the floor, with robot = "
                f"robot.replace(geom_pos=robot.geom_pos.at[..., {k}, 2].add(-1))",
                stacklevel=_CALLER,
            )
