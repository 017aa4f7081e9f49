"""The public calls: each checks its arguments, and runs a function of one environment as a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.dispatching.steps import StepDispatcher, for_gpu
from pallas_sim.kernels import with_tangent
from pallas_sim.loops import differentiated_as
from pallas_sim.rigid.api.arguments import checked, per_env
from pallas_sim.rigid.api.launch import run, run_implicit, weighed
from pallas_sim.rigid.api.step_forms import one_step, steps
from pallas_sim.rigid.model.state import State, is_sane
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import derivatives
from pallas_sim.rigid.pipeline.data import Data, inverse_dynamics, observe
from pallas_sim.rigid.pipeline.integrators import difference, displace
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.inertia import mass_of
from pallas_sim.rigid.smooth.invweight import with_actuator_shares
from pallas_sim.running import repeats

Array = jax.Array


@repeats
@steps.serves
def step(state: State, system: System, n: int | Array = 1) -> State:
    """Advances every environment by `n` time steps, with the controls and applied forces held."""
    is_whole = isinstance(n, int | np.integer | jax.Array) and jnp.issubdtype(jnp.result_type(n), jnp.integer)
    if not is_whole or jnp.ndim(n) or (not isinstance(n, jax.core.Tracer) and n < 0):
        raise ValueError(f"n is a number of steps, so it must be a whole number, 0 or more, but is {n!r}")
    stepped = steps.run(*checked(state, system), n if isinstance(n, jax.Array) else int(n))
    return state.replace(**stepped._asdict())


def forward(state: State, system: System) -> Data:
    """Poses, forces, contacts and accelerations at the current state, as MuJoCo's mj_forward."""
    return _forward(*checked(state, system))


def inverse(state: State, system: System, qacc: Array) -> Array:
    """The applied and actuator force that gives the acceleration `qacc`, as MuJoCo's qfrc_inverse.

    Contacts, limits and equalities push as they would at that acceleration.
    """
    state, system = checked(state, system)
    qacc = per_env("qacc", qacc, state.qpos.shape[:-1], (system.nv,), state.qpos.dtype)
    return _inverse(state.replace(qacc_warmstart=qacc), system)


def mass_matrix(state: State, system: System) -> Array:
    """The dense joint-space inertia, (nv, nv) for each environment, armature included."""
    state, system = checked(state, system)
    return _mass_matrix(state.qpos, system)


def _fused_solve(state: State, system: System, b: Array) -> Array:
    return _solve_mass((state.qpos, b), system)


def _warp_can_solve(state: State, system: System) -> bool:
    return inertia.warp_solve(system.topology).applies(state.qpos.dtype)


_mass_solves = StepDispatcher(
    "rigid.solve_mass",
    {"fused": _fused_solve, **for_gpu("cooperative", _fused_solve, _warp_can_solve)},
    lambda state, system: {"model": system.topology, "qpos": state.qpos.shape, "in": state.qpos.dtype.name},
    lambda run, state, system: run(state, system, jnp.ones_like(state.qvel)),
)


@_mass_solves.serves
def solve_mass(state: State, system: System, b: Array) -> Array:
    """Solves M x = b through the sparse factorisation. `b` is (nv,), or (nv,) for each environment."""
    state, system = checked(state, system)
    b = per_env("b", b, state.qpos.shape[:-1], (system.nv,), state.qpos.dtype)
    return _mass_solves.run(state, system, b)


def linearize(state: State, system: System) -> tuple[Array, Array]:
    """The Jacobians of one step, A (n, n) and B (n, nu), as MuJoCo's mjd_transitionFD lays them out.

    A change of state has n = 2 nv + na entries: a displacement along each DoF, a change of qvel, one of act.
    """
    return _linearize(*checked(state, system))


@jax.jit
def _forward(state: State, system: System) -> Data:
    def solved(data: Data, state: State) -> State:
        return state.replace(qacc_warmstart=data.qacc, diverged=~is_sane(data.qacc))

    return run_implicit(observe, derivatives.observe, solved, state, weighed(system))


@jax.jit
def _inverse(state: State, system: System) -> Array:
    return run(inverse_dynamics, state, weighed(system))


@jax.jit
def _mass_matrix(qpos: Array, system: System) -> Array:
    def dense_mass(qpos: Array, system: System) -> Array:
        return inertia.to_dense(system.topology, mass_of(system, qpos))

    twin = functools.partial(run, derivatives.dense_mass)
    return differentiated_as(twin, functools.partial(run, dense_mass), keep=True)(
        qpos, with_actuator_shares(system)
    )


@jax.jit
def _solve_mass(items: tuple[Array, Array], system: System) -> Array:
    def mass_solve(item: tuple[Array, Array], system: System) -> Array:
        factor = inertia.factorize(system.topology, mass_of(system, item[0]))
        return inertia.back_solve_together(system.topology, factor, item[1])

    system = with_actuator_shares(system)
    return run_implicit(mass_solve, derivatives.mass_solve, lambda x, items: (*items, x), items, system)


@jax.jit
def _linearize(state: State, system: System) -> tuple[Array, Array]:
    nv, n, system = system.nv, 2 * system.nv + system.topology.na, weighed(system)

    def displaced(item: tuple[Array, Array], system: System) -> Array:
        return displace(system, *item)

    def displacement(item: tuple[Array, Array], system: System) -> Array:
        return difference(system, *item)

    def response(change: Array) -> Array:
        change = jnp.broadcast_to(change, (*state.time.shape, len(change)))
        moved, faster, stronger, pushed = jnp.split(change, [nv, 2 * nv, n], axis=-1)
        # Only the slope comes from `displace`, whose value may differ from qpos by a rounding.
        qpos = with_tangent(state.qpos, run(displaced, (state.qpos, moved), system))
        changed = state.replace(qpos=qpos, qvel=state.qvel + faster, act=state.act + stronger)
        after = one_step(changed.replace(ctrl=state.ctrl + pushed), system)
        moved = run(displacement, (lax.stop_gradient(after.qpos), after.qpos), system)
        return jnp.concatenate([moved, after.qvel, after.act], axis=-1)

    jacobian = jax.jacfwd(response)(jnp.zeros(n + system.nu, state.qpos.dtype))
    return jacobian[..., :n], jacobian[..., n:]
