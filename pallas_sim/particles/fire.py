"""FIRE: relaxation to rest by dynamics that steer downhill (Bitzek et al. 2006)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry.vectors import ratio, root
from pallas_sim.loops import checkpointed_scan, differentiated_as
from pallas_sim.particles import checks
from pallas_sim.particles.laws import BuiltIn
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.stepping import step
from pallas_sim.pytree import Struct

_PATIENCE, _GROWTH, _SHRINKAGE, _STEERING, _FADING = 5, 1.1, 0.5, 0.1, 0.99
_LONGEST, _SHORTEST = 10, 0.02  # time steps, in units of the system's
_DEFAULT_TOLERANCE = 1e-5  # of the largest force at the start


class _Descent(Struct):
    state: State
    pace: Array  # the time step, in units of the system's
    steering: Array
    streak: Array  # steps since the last one uphill
    settled: Array


def minimize(state: State, system: System, steps: int = 10_000, tolerance: Any = None) -> State:
    """The state at rest in a nearby equilibrium, or as near to one as `steps` steps come.

    It stops when no grain or clump has a net force, or a torque over its radius, above `tolerance`: by
    default 1e-5 of the largest at the start. Walls, the box and time stand still, and the thermostat is off.
    """
    checks.require_count("steps", steps, 0)
    if tolerance is not None:
        checks.require("tolerance", jnp.asarray(tolerance, float), *checks.NOT_NEGATIVE)
    if not kernels.is_tracing():
        return _minimized(state, system, tolerance, steps)
    twin = functools.partial(_minimized_reversibly, steps=steps)
    return differentiated_as(twin, functools.partial(_minimized, steps=steps))(state, system, tolerance)


def _stilled(system: System) -> System:
    walls = [wall.replace(velocity=None, omega=None) for wall in system.walls]
    law = system.law._undamped() if isinstance(system.law, BuiltIn) else system.law
    shear_rate, bond = (
        jax.tree.map(jnp.zeros_like, system.shear_rate),
        system.bond and system.bond.replace(damping=0),
    )
    return system.replace(
        walls=walls, law=law, shear_rate=shear_rate, strain_rate=None, thermostat=None, bond=bond
    )


def _motion(state: State) -> tuple[Any, Any, Any]:
    """Masses, velocities and accelerations of grains, then clumps. Spin counts at the radius of gyration."""

    def joined(linear: Array, angular: Array, length: Array) -> Array:
        return jnp.concatenate([linear, length[:, None] * angular.reshape(len(linear), -1)], 1)

    free, length = (
        ~state.frozen if state.active is None else ~state.frozen & state.active,
        INERTIA[state.r.shape[1]] ** 0.5 * state.rad,
    )
    mass, v, a = state.mass, joined(state.v, state.omega, length), joined(state.a, state.alpha, length)
    if clumps := state.clumps:
        free &= clumps.of < 0
        mobility = (
            clumps.inverse_inertia
            if clumps.omega.ndim == 1
            else jnp.trace(clumps.inverse_inertia, axis1=1, axis2=2) / 3
        )
        scale = root(mobility * clumps.inverse_mass)
        v = jnp.concatenate([v, joined(clumps.v, clumps.angular_momentum, scale)])
        a = jnp.concatenate([a, joined(clumps.a, clumps.torque, scale)])
    mass = jnp.where(free, mass, 0)
    return (jnp.concatenate([mass, ratio(1, clumps.inverse_mass)]) if clumps else mass)[:, None], v, a


def _largest_force(state: State) -> Array:
    mass, _, a = _motion(lax.stop_gradient(state))
    return jnp.abs(mass * a).max(initial=0)


def _steered(state: State, keep: Any, add: Any) -> State:
    """With velocities of `keep` times the old ones plus `add` times the accelerations."""
    clumps = state.clumps and state.clumps.replace(
        v=keep * state.clumps.v + add * state.clumps.a,
        angular_momentum=keep * state.clumps.angular_momentum + add * state.clumps.torque,
    )
    v, omega = keep * state.v + add * state.a, keep * state.omega + add * state.alpha
    return state.replace(v=v, omega=omega, clumps=clumps, stale=state.stale)


def _descended(descent: _Descent, system: System, tolerance: Array) -> _Descent:
    state = step(descent.state, system.replace(dt=descent.pace * system.dt)).replace(
        clock=descent.state.clock
    )
    mass, v, a = _motion(state)
    downhill = (mass * v * a).sum() > 0
    streak = jnp.where(downhill, descent.streak + 1, 0)
    time = ratio(root((mass * v * v).sum()), root((mass * a * a).sum()))
    state = _steered(
        state, jnp.where(downhill, 1 - descent.steering, 0), jnp.where(downhill, descent.steering * time, 0)
    )
    bold = streak > _PATIENCE
    pace = descent.pace * jnp.where(downhill, jnp.where(bold, _GROWTH, 1), _SHRINKAGE)
    steering = jnp.where(downhill, descent.steering * jnp.where(bold, _FADING, 1), _STEERING)
    return _Descent(
        state, jnp.clip(pace, _SHORTEST, _LONGEST), steering, streak, ~(_largest_force(state) > tolerance)
    )


def _begun(state: State, system: System, tolerance: Any) -> tuple[_Descent, System, Array]:
    system, one = _stilled(system), jnp.ones((), state.r.dtype)
    state = step(_steered(state, 0, 0).replace(stale=jnp.ones((), bool)), system, 0)
    force = _largest_force(state)
    tolerance = _DEFAULT_TOLERANCE * force if tolerance is None else tolerance
    return _Descent(state, one, _STEERING * one, jnp.int32(0), ~(force > tolerance)), system, tolerance


def _at_rest(state: State) -> State:
    return _steered(state, 0, 0).replace(stale=jnp.ones((), bool))


@jax.jit
def _minimized(state: State, system: System, tolerance: Any, steps: Any) -> State:
    descent, system, tolerance = _begun(state, system, tolerance)

    def trip(carry: Any) -> Any:
        return carry[0] + 1, _descended(carry[1], system, tolerance)

    return _at_rest(lax.while_loop(lambda c: (c[0] < steps) & ~c[1].settled, trip, (0, descent))[1].state)


def _minimized_reversibly(state: State, system: System, tolerance: Any, steps: int) -> State:
    descent, system, tolerance = _begun(state, system, tolerance)

    def trip(descent: _Descent, _: Array) -> Any:
        return lax.cond(
            descent.settled, lambda: descent, lambda: _descended(descent, system, tolerance)
        ), None

    return _at_rest(checkpointed_scan(jax.checkpoint(trip, prevent_cse=False), descent, steps)[0].state)
