"""The public calls: each checks its arguments, and runs a function of one environment as a kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.loops import differentiated_as
from pallas_sim.rigid import derivatives, inertia
from pallas_sim.rigid.data import Data, observe
from pallas_sim.rigid.dynamics import mass_of
from pallas_sim.rigid.integrators import difference, displace
from pallas_sim.rigid.launch import run, run_implicit, weighed
from pallas_sim.rigid.state import State, field_dtype, field_shapes, is_sane
from pallas_sim.rigid.stepping import one_step, steps
from pallas_sim.rigid.system import System
from pallas_sim.running import repeats

Array = jax.Array


@repeats
@steps.serves
def step(state: State, system: System, n: int | Array = 1) -> State:
    """Advances every environment by `n` time steps, with the controls and applied forces held."""
    is_whole = isinstance(n, int | np.integer | jax.Array) and jnp.issubdtype(jnp.result_type(n), jnp.integer)
    if not is_whole or jnp.ndim(n) or (not isinstance(n, jax.core.Tracer) and n < 0):
        raise ValueError(f"n is a number of steps, so it must be a whole number, 0 or more, but is {n!r}")
    stepped = steps.run(*_checked(state, system), n if isinstance(n, jax.Array) else int(n))
    return state.replace(**stepped._asdict())


def forward(state: State, system: System) -> Data:
    """Poses, forces, contacts and accelerations at the current state, as MuJoCo's mj_forward."""
    return _forward(*_checked(state, system))


def mass_matrix(state: State, system: System) -> Array:
    """The dense joint-space inertia, (nv, nv) for each environment, armature included."""
    state, system = _checked(state, system)
    return _mass_matrix(state.qpos, system)


def solve_mass(state: State, system: System, b: Array) -> Array:
    """Solves M x = b through the sparse factorisation. `b` is (nv,), or (nv,) for each environment."""
    state, system = _checked(state, system)
    return _solve_mass(
        (state.qpos, _per_env("b", b, state.qpos.shape[:-1], (system.nv,), state.qpos.dtype)), system
    )


def linearize(state: State, system: System) -> tuple[Array, Array]:
    """The Jacobians of one step, A (2 nv, 2 nv) and B (2 nv, nu), as MuJoCo's mjd_transitionFD lays them out.

    A change of state is a displacement along each DoF, followed by a change of qvel.
    """
    return _linearize(*_checked(state, system))


@jax.jit
def _forward(state: State, system: System) -> Data:
    def solved(data: Data, state: State) -> State:
        return state.replace(qacc_warmstart=data.qacc, diverged=~is_sane(data.qacc))

    return run_implicit(observe, derivatives.observe, solved, state, weighed(system))


@jax.jit
def _mass_matrix(qpos: Array, system: System) -> Array:
    def dense_mass(qpos: Array, system: System) -> Array:
        return inertia.to_dense(system.topology, mass_of(system, qpos))

    twin = functools.partial(run, derivatives.dense_mass)
    return differentiated_as(twin, functools.partial(run, dense_mass), keep=True)(qpos, system)


@jax.jit
def _solve_mass(items: tuple[Array, Array], system: System) -> Array:
    def mass_solve(item: tuple[Array, Array], system: System) -> Array:
        factor = inertia.factorize(system.topology, mass_of(system, item[0]))
        return inertia.back_solve(system.topology, factor, item[1])

    return run_implicit(mass_solve, derivatives.mass_solve, lambda x, items: (*items, x), items, system)


@jax.jit
def _linearize(state: State, system: System) -> tuple[Array, Array]:
    nv, system = system.nv, weighed(system)

    def displaced(item: tuple[Array, Array], system: System) -> Array:
        return displace(system, *item)

    def displacement(item: tuple[Array, Array], system: System) -> Array:
        return difference(system, *item)

    def response(change: Array) -> Array:
        change = jnp.broadcast_to(change, (*state.time.shape, len(change)))
        moved, faster, pushed = jnp.split(change, [nv, 2 * nv], axis=-1)
        # Only the slope comes from `displace`, whose value may differ from qpos by a rounding.
        qpos = derivatives.with_tangent(state.qpos, run(displaced, (state.qpos, moved), system))
        after = one_step(state.replace(qpos=qpos, qvel=state.qvel + faster, ctrl=state.ctrl + pushed), system)
        moved = run(displacement, (lax.stop_gradient(after.qpos), after.qpos), system)
        return jnp.concatenate([moved, after.qvel], axis=-1)

    jacobian = jax.jacfwd(response)(jnp.zeros(2 * nv + system.nu, state.qpos.dtype))
    return jacobian[..., : 2 * nv], jacobian[..., 2 * nv :]


def _per_env(name: str, value: Any, batch: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> Array:
    """`value` for each environment, given for each or once for all."""
    if not (isinstance(value, jax.Array) and value.dtype == dtype):
        value = jnp.asarray(value, dtype)
    if value.shape == batch + shape:
        return value
    if value.shape != shape:
        either = f"{batch + shape}, or {shape} for all environments alike" if batch else str(shape)
        raise ValueError(f"{name} has shape {value.shape}, but this model and state need {either}")
    return jnp.broadcast_to(value, batch + shape)


def _checked(state: State, system: System) -> tuple[State, System]:
    """The arguments with every field of the state in full shape, in the precision of qpos."""
    if not (isinstance(state, State) and isinstance(system, System)):
        found = f"({type(state).__name__}, {type(system).__name__})"
        raise TypeError(f"expected (state, system), from rigid.make_state and rigid.load, but found {found}")
    qpos = jnp.asarray(state.qpos)
    batch, real = qpos.shape[:-1], jnp.promote_types(jnp.result_type(qpos, float), jnp.float32)
    fields = {
        name: _per_env(f"state.{name}", getattr(state, name), batch, shape, field_dtype(name, real))
        for name, shape in field_shapes(system).items()
    }
    leaves, shapes = jax.tree.leaves(system), system.topology.leaf_shapes
    if tuple(getattr(leaf, "shape", None) for leaf in leaves) != shapes:
        system = _checked_system(system, batch)
    return state.replace(**fields), system


def _checked_system(system: System, batch: tuple[int, ...]) -> System:
    # A list or a tuple, as in gravity=(0, 0, -1), stands for one array.
    leaves, structure = jax.tree.flatten_with_path(system, is_leaf=lambda x: isinstance(x, list | tuple))
    arrays = [jnp.asarray(leaf) for _, leaf in leaves]
    for (path, _), array, shape in zip(leaves, arrays, system.topology.leaf_shapes, strict=True):
        if array.shape not in (shape, batch + shape):
            each = f", or {batch + shape} for a value in each environment" if batch else ""
            raise ValueError(
                f"system{jax.tree_util.keystr(path)} has shape {array.shape}, but needs {shape}{each}"
            )
    return jax.tree.unflatten(structure, arrays)
