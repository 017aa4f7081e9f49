"""MuJoCo's muscle: force = -peak (activation active(length) by_speed(velocity) + passive(length)).

Lengths are in units of the muscle's optimal length, and the tendon does not stretch. The activation's time
constants follow Millard et al., "Flexing computational muscle", 2013.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY
from pallas_sim.kernels import Index
from pallas_sim.rigid.model.system import System


class _Muscle(NamedTuple):
    """A row of `actuator_gainprm` or of `actuator_biasprm`, with the names of MJCF's attributes."""

    shortest: Array  # the two ends of `range`
    longest: Array
    force: Array  # the peak, or negative to have it follow from `scale`
    scale: Array
    lmin: Array
    lmax: Array
    vmax: Array
    fpmax: Array
    fvmax: Array


def _over(x: Array, y: Array) -> Array:
    """The divisors are those of a muscle, unless this half of the actuator's law is not used."""
    return x / jnp.where(y > TINY, y, 1)


def _scales(system: System, actuator: Index, muscle: _Muscle, length: Array) -> tuple[Array, Array, Array]:
    """The peak force, the optimal length, and the length in units of that."""
    assert system.actuator_acc0 is not None and system.actuator_lengthrange is not None
    is_scaled = muscle.force < 0
    scaled = _over(muscle.scale, jnp.where(is_scaled, system.actuator_acc0[actuator], 1))
    low, high = system.actuator_lengthrange[actuator]
    optimal = _over(high - low, muscle.longest - muscle.shortest)
    return jnp.where(is_scaled, scaled, muscle.force), optimal, muscle.shortest + _over(length - low, optimal)


def muscle_gain(system: System, actuator: Index, length: Array, velocity: Array) -> tuple[Array, Array]:
    """The force of a full activation, and its slope in the velocity."""
    muscle = _Muscle(*system.actuator_gainprm[actuator])
    peak, optimal, stretch = _scales(system, actuator, muscle, length)
    # Two parabolas on each side of the optimal length, which meet halfway to where the force ends.
    away = _over(abs(stretch - 1), jnp.where(stretch < 1, 1 - muscle.lmin, muscle.lmax - 1))
    active = -peak * jnp.where(away < 0.5, 1 - 2 * away**2, 2 * (1 - jnp.minimum(away, 1)) ** 2)

    fastest = optimal * muscle.vmax
    speed = _over(velocity, fastest)
    shortening = jnp.maximum(speed + 1, 0)
    to_plateau = jnp.maximum(muscle.fvmax - 1 - speed, 0)
    share = _over(to_plateau, muscle.fvmax - 1)
    by_speed = jnp.where(speed <= 0, shortening**2, muscle.fvmax - share * to_plateau)
    slope = 2 * jnp.where(speed <= 0, shortening, share)
    return active * by_speed, active * _over(slope, fastest)


def muscle_bias(system: System, actuator: Index, length: Array) -> Array:
    """The passive force grows as a parabola from the optimal length, and from halfway to `lmax` as a line."""
    muscle = _Muscle(*system.actuator_biasprm[actuator])
    peak, _, stretch = _scales(system, actuator, muscle, length)
    past = _over(jnp.maximum(stretch - 1, 0), (muscle.lmax - 1) / 2)
    return -peak * muscle.fpmax * jnp.where(past <= 1, past**2 / 2, past - 0.5)


def _in_unit_range(x: Array) -> Array:
    # A muscle at rest is on a bound, where jnp.clip's slope would be half of that from within.
    return jnp.where(x < 0, 0, jnp.where(x > 1, 1, x))


def activation_rate(system: System, actuator: Index, ctrl: Array, act: Array) -> Array:
    rising, falling, width = system.actuator_dynprm[actuator]
    excess = _in_unit_range(ctrl) - act
    level = 0.5 + 1.5 * _in_unit_range(act)
    is_smooth = width >= TINY
    x = _in_unit_range(excess / jnp.where(is_smooth, width, 1) + 0.5)
    blend = jnp.where(is_smooth, x**3 * (10 + x * (6 * x - 15)), (excess > 0).astype(x.dtype))
    return excess / jnp.maximum(blend * rising * level + (1 - blend) * falling / level, TINY)
