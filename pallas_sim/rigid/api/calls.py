"""The public calls: each checks its arguments, and runs a function of one environment as a kernel."""

import functools
import warnings
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.dispatching.steps import StepDispatcher, for_gpu
from pallas_sim.kernels import with_tangent
from pallas_sim.loops import differentiated_as
from pallas_sim.rigid.api.arguments import checked, per_env, step_count
from pallas_sim.rigid.api.launch import computing_dtype, run, run_with_twin, weighed
from pallas_sim.rigid.api.step_forms import checked_steps, one_step, steps
from pallas_sim.rigid.model.state import State, is_sane
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import derivatives
from pallas_sim.rigid.pipeline.data import Data, inverse_dynamics, observe
from pallas_sim.rigid.pipeline.integrators import difference, displace
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.invweight import with_actuator_shares
from pallas_sim.running import repeats


@repeats
@steps.serves
def step(state: State, system: System, n: int | Array = 1) -> State:
    """Advances every environment by `n` time steps, as MuJoCo's mj_step does.

    Controls, applied forces and mocap poses are held meanwhile. The call works inside `jit`, `scan` and
    `vmap`, and has first derivatives by the state and by every leaf of the system.

    Args:
        state: one environment or many, from `make_state`.
        system: the model, from `load`. One step lasts `system.opt.timestep` seconds.
        n: the number of steps, from 0 to 2**31 - 1. It may be traced, except for reverse-mode gradients,
            which need a Python integer.

    Returns:
        The state `n` steps later, in the same shapes and precision.
    """
    count = step_count(n)
    return checked_steps(state, system, count).into(state)


@steps.serves
def step_with_data(state: State, system: System, n: int | Array = 1) -> tuple[State, Data]:
    """`step`, which also reports the poses, sensors and contacts that its last step has solved for.

    As after MuJoCo's mj_step, the data is one step behind the state: it is what `forward` gives for the
    state at the start of the last step. That holds for RK4 too. It costs no second solve, and under `jit`
    the fields that nothing reads are not computed. Both results have first derivatives.

    Args:
        state: one environment or many.
        system: the model.
        n: the number of steps, as for `step`. For 0, the data is that of `state`.

    Returns:
        The state `n` steps later, and the `Data` of the state `n - 1` steps later.
    """
    count = step_count(n)
    stepped, data = checked_steps(state, system, count, "start")
    return stepped.into(state), data


def forward(state: State, system: System) -> Data:
    """Computes poses, forces, contacts, sensors and accelerations, as MuJoCo's mj_forward does.

    The state does not move. Under `jit`, fields that nothing reads are not computed.

    Args:
        state: one environment or many.
        system: the model.

    Returns:
        The `Data` of each environment.
    """
    return solved(*checked(state, system))


def inverse(state: State, system: System, qacc: ArrayLike) -> Array:
    """The applied and actuator force that gives an acceleration, as MuJoCo's mj_inverse finds it.

    Contacts, limits and equalities push as they would at that acceleration.

    Args:
        state: one environment or many.
        system: the model.
        qacc: (nv,) the acceleration in m/s^2 or rad/s^2, for each environment or once for all.

    Returns:
        MuJoCo's `qfrc_inverse`, (nv,) for each environment, in N or N m. It is NaN for an environment that
        has more contacts than `state.max_contacts`.
    """
    state, system = checked(state, system)
    qacc = per_env("qacc", qacc, state.qpos.shape[:-1], (system.nv,), state.qpos.dtype)
    return inverted(state.replace(qacc_warmstart=qacc), system)


def mass_matrix(state: State, system: System) -> Array:
    """The joint-space inertia M, armature included.

    Args:
        state: one environment or many. Only `qpos` matters.
        system: the model.

    Returns:
        A dense matrix (nv, nv) for each environment, in kg between DoFs that slide and in kg m^2 between
        DoFs that turn.
    """
    state, system = checked(state, system)
    return _mass_matrix(state.qpos, system)


def _fused_solve(state: State, system: System, b: Array) -> Array:
    return _solve_mass(state.qpos, system, b)


def _warp_can_solve(state: State, system: System) -> bool:
    return inertia.warp_solve(system.topology).applies(computing_dtype(state.qpos, system))


def _solve_geometry(state: State, system: System) -> dict[str, Hashable]:
    return {
        "model": system.topology,
        "qpos": state.qpos.shape,
        "in": computing_dtype(state.qpos, system).name,
    }


_mass_solves = StepDispatcher(
    "rigid.solve_mass",
    {"fused": _fused_solve, **for_gpu("cooperative", _fused_solve, _warp_can_solve)},
    _solve_geometry,
    lambda run, state, system: run(state, system, jnp.ones_like(state.qvel)),
)


@_mass_solves.serves
def solve_mass(state: State, system: System, b: ArrayLike) -> Array:
    """Solves M x = b through the sparse factorisation of the mass matrix, which is never formed densely.

    Args:
        state: one environment or many. Only `qpos` matters.
        system: the model.
        b: (nv,) a generalised force in N or N m, for each environment or once for all.

    Returns:
        The acceleration x, (nv,) for each environment, in m/s^2 or rad/s^2.
    """
    state, system = checked(state, system)
    b = per_env("b", b, state.qpos.shape[:-1], (system.nv,), state.qpos.dtype)
    return _mass_solves.run(state, system, b)


def linearize(state: State, system: System) -> tuple[Array, Array]:
    """The Jacobians of one step, laid out as by MuJoCo's mjd_transitionFD, but exact.

    A change of state has n = 2 nv + na entries: a displacement along each DoF, then a change of `qvel`,
    and then one of `act`.

    Args:
        state: one environment or many, with the controls to linearise about.
        system: the model.

    Returns:
        A, (n, n), and B, (n, nu), for each environment. A small change dx of the state and du of the
        controls changes the next state by A dx + B du.
    """
    state, system = checked(state, system)
    if system.topology.history is not None and len(system.topology.history.actuators):
        warnings.warn(
            "A and B leave out the controls that are on their way, so a delayed actuator's column is zero; "
            "linearise the model without its delays, or differentiate several steps with jax.jacfwd",
            stacklevel=2,
        )
    return _linearize(state, system)


@jax.jit
def solved(state: State, system: System) -> Data:
    """`forward`, for arguments that are checked already."""

    def with_solution(state: State, data: Data) -> State:
        return state.replace(qacc_warmstart=data.qacc, diverged=~is_sane(data.qacc))

    return run_with_twin(observe, state, weighed(system), twin=derivatives.observe, twin_items=with_solution)


@jax.jit
def inverted(state: State, system: System) -> Array:
    """`inverse` of the acceleration in `qacc_warmstart`, for arguments that are checked already."""
    return run(inverse_dynamics, state, weighed(system))


@jax.jit
def _mass_matrix(qpos: Array, system: System) -> Array:
    def dense_mass(qpos: Array, system: System) -> Array:
        return inertia.to_dense(system.topology, inertia.mass_of(system, qpos))

    twin = functools.partial(run, derivatives.dense_mass)
    call = differentiated_as(twin, functools.partial(run, dense_mass), keep=True)
    return call(qpos, with_actuator_shares(system))


@jax.jit
def _solve_mass(qpos: Array, system: System, b: Array) -> Array:
    def mass_solve(item: tuple[Array, Array], system: System) -> Array:
        qpos, b = item
        factor = inertia.factorize(system.topology, inertia.mass_of(system, qpos))
        return inertia.back_solve_together(system.topology, factor, b)

    def with_solution(items: tuple[Array, Array], x: Array) -> tuple[Array, Array, Array]:
        return *items, x

    system = with_actuator_shares(system)
    return run_with_twin(mass_solve, (qpos, b), system, twin=derivatives.mass_solve, twin_items=with_solution)


@jax.jit
def _linearize(state: State, system: System) -> tuple[Array, Array]:
    nv = system.nv
    n = 2 * nv + system.topology.na
    system = weighed(system)

    def displaced(item: tuple[Array, Array], system: System) -> Array:
        return displace(system, *item)

    def displacement(item: tuple[Array, Array], system: System) -> Array:
        return difference(system, *item)

    def response(change: Array) -> Array:
        change = jnp.broadcast_to(change, (*state.time.shape, len(change)))
        dq, dqvel, dact, dctrl = jnp.split(change, [nv, 2 * nv, n], axis=-1)
        changed = state.replace(
            # Only the slope comes from `displace`, whose value may differ from qpos by a rounding.
            qpos=with_tangent(state.qpos, run(displaced, (state.qpos, dq), system)),
            qvel=state.qvel + dqvel,
            act=state.act + dact,
            ctrl=state.ctrl + dctrl,
        )
        after = one_step(changed, system)
        dq_after = run(displacement, (lax.stop_gradient(after.qpos), after.qpos), system)
        return jnp.concatenate([dq_after, after.qvel, after.act], axis=-1)

    jacobian = jax.jacfwd(response)(jnp.zeros(n + system.nu, state.qpos.dtype))
    return jacobian[..., :n], jacobian[..., n:]
