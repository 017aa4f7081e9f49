"""Where float32 falls short: how a step notices that, and how a kernel computes in float64 instead."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_sim.kernels import Index, loop, name_of, over
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.state import FARTHEST, PrecisionLoss, State, Stepped
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.stages import Problem

T = TypeVar("T")

# A diagonal entry of the mass matrix over its pivot. Beyond this, float32 leaves the pivot three digits.
_MOST_CANCELLATION = 1e4


def precision_loss(system: System, problem: Problem) -> Array:
    """The bits of PrecisionLoss that hold in this evaluation of the dynamics."""
    loss = jnp.int32(0)
    if problem.qacc_smooth.dtype != np.float32:
        return loss
    loss |= jnp.where(
        _cancellation(system, problem) > _MOST_CANCELLATION, int(PrecisionLoss.MASS_MATRIX), loss
    )
    if len(system.topology.tree_dofs) > 1:  # a lone tree always has the anchor beside it
        loss |= jnp.where(_farthest(system, problem) > FARTHEST, int(PrecisionLoss.DISTANCE), loss)
    return loss


def _cancellation(system: System, problem: Problem) -> Array:
    matrix, factor = problem.mass

    def visit(dof: Index, most: Array) -> Array:
        diagonal = matrix[dof, system.topology.dof_depth[dof]]
        return jnp.maximum(most, diagonal * factor.inverse_diagonal[dof])

    return loop(0, system.nv, visit, jnp.zeros((), matrix.dtype))


def _farthest(system: System, problem: Problem) -> Array:
    """Of the contacts and the jointed trees. A lone body in flight is exact at any distance."""
    tree = system.topology

    def by_contact(slot: Index, farthest: Array) -> Array:
        return jnp.maximum(farthest, jnp.max(jnp.abs(problem.found.touch.pos[slot])))

    def by_tree(dof: Index, farthest: Array) -> Array:
        return jnp.maximum(farthest, jnp.max(jnp.abs(problem.smooth.poses.origin[dof])))

    first_dofs, _ = tree.tree_dofs.T
    jointed = np.setdiff1d(first_dofs, tree.loose_bodies.columns.dofadr)
    farthest = over(jointed, by_tree, jnp.zeros((), problem.qacc_smooth.dtype))
    return loop(0, problem.found.kept, by_contact, farthest) if tree.pairs else farthest


def in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """The function of one environment, with float32 arguments and results. It must be traced with x64 on."""

    def one_environment(*args: object) -> T:
        return _converted(function(*_converted(args, np.float64)), np.float32)

    one_environment.__name__ = name_of(function)
    return one_environment


def _converted(tree: T, dtype: DTypeLike) -> T:
    """With all floats in this type. A float64 time or qpos takes in its remainder, or gives it up."""

    def has_parts(node: object) -> bool:
        return isinstance(node, State | Stepped)

    def of_array(x: Array) -> Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def of_node(node: State | Stepped | Array) -> State | Stepped | Array:
        if not isinstance(node, State | Stepped):
            return of_array(node)
        time = digits.joined(node.time, node._time_parts).astype(dtype)
        qpos = digits.joined(node.qpos, node._qpos_parts).astype(dtype)
        return jax.tree.map(of_array, node).replace(**digits.as_fields(time, qpos))

    return jax.tree.map(of_node, tree, is_leaf=has_parts)
