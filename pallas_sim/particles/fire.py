"""FIRE: relaxation to rest by dynamics that steer downhill (Bitzek et al. 2006)."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim import checks, kernels
from pallas_sim.geometry.vectors import ratio, root
from pallas_sim.loops import checkpointed_scan, differentiated_as
from pallas_sim.particles.integrate.consistency import check_kinds
from pallas_sim.particles.laws import BuiltIn
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.measurement.contact_list import contacts
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.stepping import step
from pallas_sim.pytree import Struct

_PATIENCE, _GROWTH, _SHRINKAGE, _STEERING, _FADING = 5, 1.1, 0.5, 0.1, 0.99
_LONGEST, _SHORTEST = 10, 0.02  # time steps, in units of the system's
_RETREAT, _RECOVERY = 0.7, 1.0002  # of the longest step
_DEFAULT_TOLERANCE = 1e-5  # of the largest force at the start
_WEIGHT_TOLERANCE = (
    1e-3  # of the mean weight, or stiff grains that overlap at the start would stop in mid-air
)
# Rounding can keep grains from the default tolerance. So these misses are no fault:
_DEFAULT_SLACK = 100  # times the tolerance
_BALANCE = 1e-3  # of the mean force in a contact


class _Descent(Struct):
    state: State
    pace: Array  # the time step, in units of the system's
    longest: Array  # the limit of the pace
    steering: Array
    streak: Array  # steps since the last one uphill
    settled: Array


def minimize(state: State, system: System, steps: int = 10_000, tolerance: ArrayLike | None = None) -> State:
    """The state at rest in a nearby equilibrium, or as near to one as `steps` steps come.

    Walls, the box, fields and time stand still meanwhile, and the thermostat is off.

    Args:
        state: the grains.
        system: their `System`. Its `dt` must be one at which `step` is stable.
        steps: the most to take.
        tolerance: it stops when no grain or clump has a net force, or a torque over its radius, above this,
            in N; by default 1e-5 of the largest at the start, and under gravity at most 1e-3 of the mean
            weight of a grain or clump.

    Returns:
        The state, with all velocities zero. Outside `jit`, a warning says if it is not at rest.
    """
    check_kinds(state, system)
    checks.require_count("steps", steps, 0)
    checks.require_steps("steps", steps)
    if tolerance is not None:
        checks.require_shape("tolerance", tolerance, (), "it is one force")
        checks.require("tolerance", checks.quantity("tolerance", tolerance), *checks.NOT_NEGATIVE)
    if not kernels.is_tracing():
        state, force, goal = _minimized(state, system, tolerance, steps)
        if 0 < goal < force and not (tolerance is None and _is_rounding(force, goal, state, system)):
            warnings.warn(
                f"the grains are not at rest after {steps:,} steps: a force of {force:.3g} is left, and the "
                f"tolerance is {goal:.3g}; give more steps or a wider tolerance, or tolerance=0 for none",
                stacklevel=2,
            )
        return state
    twin = functools.partial(_minimized_reversibly, steps=steps)
    return differentiated_as(twin, lambda *given: _minimized(*given, steps)[0])(state, system, tolerance)


def _is_rounding(force: Array, goal: Array, state: State, system: System) -> bool:
    if force <= _DEFAULT_SLACK * goal:
        return True
    borne = np.linalg.norm(contacts(state, _stilled(system)).force, axis=1)
    return bool(len(borne) and force <= _BALANCE * borne.mean())


def _stilled(system: System) -> System:
    return system.replace(
        walls=[wall._at_rest() for wall in system.walls],
        law=system.law._undamped() if isinstance(system.law, BuiltIn) else system.law,
        shear_rate=jax.tree.map(jnp.zeros_like, system.shear_rate),
        strain_rate=None,
        stress=None,
        max_strain_rate=None,
        thermostat=None,
        bond=system.bond and system.bond.replace(damping=0),
    )


class _Bodies(NamedTuple):
    """A row for each grain, and then for each clump. Spin counts as a speed at the radius of gyration."""

    mass: Array  # zero for what does not move by itself
    v: Array
    a: Array


def _joined(linear: Array, angular: Array, length: Array) -> Array:
    return jnp.concatenate([linear, length[:, None] * angular.reshape(len(linear), -1)], 1)


def _bodies(state: State) -> _Bodies:
    free = ~state.frozen if state.active is None else ~state.frozen & state.active
    if state.clumps:
        free &= state.clumps.of < 0
    gyration = INERTIA[state.r.shape[1]] ** 0.5 * state.rad
    grains = _Bodies(
        mass=jnp.where(free, state.mass, 0)[:, None],
        v=_joined(state.v, state.omega, gyration),
        a=_joined(state.a, state.alpha, gyration),
    )
    if not (clumps := state.clumps):
        return grains
    mobility = clumps.inverse_inertia
    if mobility.ndim > 1:
        mobility = jnp.trace(mobility, axis1=1, axis2=2) / 3
    scale = root(mobility * clumps.inverse_mass)
    more = _Bodies(
        mass=ratio(1, clumps.inverse_mass)[:, None],
        v=_joined(clumps.v, clumps.angular_momentum, scale),
        a=_joined(clumps.a, clumps.torque, scale),
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), grains, more)


def _largest_force(state: State) -> Array:
    bodies = _bodies(lax.stop_gradient(state))
    return jnp.abs(bodies.mass * bodies.a).max(initial=0)


def _default_tolerance(state: State, system: System) -> Array:
    mass = _bodies(state).mass
    weight = lax.stop_gradient(ratio(mass.sum(), (mass > 0).sum()) * root((system.gravity**2).sum()))
    most = jnp.where(weight > 0, _WEIGHT_TOLERANCE * weight, jnp.inf)
    return jnp.minimum(_DEFAULT_TOLERANCE * _largest_force(state), most)


def _steered(state: State, keep: Array | float, add: Array | float) -> State:
    """With velocities of `keep` times the old ones plus `add` times the accelerations."""
    clumps = state.clumps and state.clumps.replace(
        v=keep * state.clumps.v + add * state.clumps.a,
        angular_momentum=keep * state.clumps.angular_momentum + add * state.clumps.torque,
    )
    v, omega = keep * state.v + add * state.a, keep * state.omega + add * state.alpha
    return state.replace(v=v, omega=omega, clumps=clumps, stale=state.stale)


def _descended(descent: _Descent, system: System, tolerance: ArrayLike) -> _Descent:
    state = step(descent.state, system.replace(dt=descent.pace * system.dt))
    state = state.replace(clock=descent.state.clock)._carrying(descent.state._carried())
    mass, v, a = _bodies(state)
    # At an unstable pace the forces reverse and grow in each step, and the motion still seems downhill.
    before = _bodies(descent.state).a
    unstable = (mass * before * (a + before)).sum() < 0
    downhill = ((mass * v * a).sum() > 0) & ~unstable
    longest = jnp.where(unstable, _RETREAT * descent.pace, _RECOVERY * descent.longest).clip(1, _LONGEST)
    time = ratio(root((mass * v * v).sum()), root((mass * a * a).sum()))
    keep = jnp.where(downhill, 1 - descent.steering, 0)
    state = _steered(state, keep, add=jnp.where(downhill, descent.steering * time, 0))

    streak = jnp.where(downhill, descent.streak + 1, 0)
    bold = streak > _PATIENCE
    pace = descent.pace * jnp.where(downhill, jnp.where(bold, _GROWTH, 1), _SHRINKAGE)
    return _Descent(
        state=state,
        pace=jnp.clip(pace, _SHORTEST, longest),
        longest=longest,
        steering=jnp.where(downhill, descent.steering * jnp.where(bold, _FADING, 1), _STEERING),
        streak=streak,
        settled=~(_largest_force(state) > tolerance),
    )


def _begun(state: State, system: System, tolerance: ArrayLike | None) -> tuple[_Descent, System, ArrayLike]:
    system = _stilled(system)
    state = step(_at_rest(state), system, 0)
    force = _largest_force(state)
    tolerance = _default_tolerance(state, system) if tolerance is None else tolerance
    one = jnp.ones((), state.r.dtype)
    descent = _Descent(
        state=state,
        pace=one,
        longest=_LONGEST * one,
        steering=_STEERING * one,
        streak=jnp.int32(0),
        settled=~(force > tolerance),
    )
    return descent, system, tolerance


def _at_rest(state: State) -> State:
    return _steered(state, 0, 0).replace(stale=jnp.ones((), bool))


@jax.jit
def _minimized(
    state: State, system: System, tolerance: ArrayLike | None, steps: int
) -> tuple[State, Array, Array]:
    """The state, the largest force that is left, and the tolerance."""
    descent, system, tolerance = _begun(state, system, tolerance)

    def trip(carry: tuple[int, _Descent]) -> tuple[int, _Descent]:
        return carry[0] + 1, _descended(carry[1], system, tolerance)

    state = lax.while_loop(lambda c: (c[0] < steps) & ~c[1].settled, trip, (0, descent))[1].state
    return _at_rest(state), _largest_force(state), jnp.asarray(tolerance)


def _minimized_reversibly(state: State, system: System, tolerance: ArrayLike | None, steps: int) -> State:
    descent, system, tolerance = _begun(state, system, tolerance)

    def trip(descent: _Descent, _: Array) -> tuple[_Descent, None]:
        after = lax.cond(descent.settled, lambda: descent, lambda: _descended(descent, system, tolerance))
        return after, None

    return _at_rest(checkpointed_scan(jax.checkpoint(trip, prevent_cse=False), descent, steps)[0].state)
