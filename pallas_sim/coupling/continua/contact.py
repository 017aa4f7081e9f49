"""How a continuum's particles meet a robot's geoms. `docs/internals/coupled-step.md` has the reasons.

Each particle is a sphere on a spring that is as stiff as one substep allows, with Coulomb's friction. The
step of the continuum then spreads the impulse over the grid.
Masses are relative to a typical particle's, and six numbers are linear and then angular, in world axes.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.coupling.geoms import Geoms, nearest
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import cross, dot, matvec, outer, ratio, root, vecmat
from pallas_sim.kernels import row
from pallas_sim.mpm.grid import Grid
from pallas_sim.mpm.transfer import Body, Kinematics
from pallas_sim.toolkit import Struct, builtin_kernel

T = TypeVar("T")

_SHARE = 0.75  # of a particle's overlap that one substep takes back; a lone particle is stable up to 4/3
_SKIN = 0.2  # of a particle's radius: how near its centre may come to a surface
_TRAVEL = 0.5  # cells: the most that a particle moves in a substep
UNSEEN = 1e9  # m: the `Touch.sunk` of a particle that has not yet looked for geoms


class Touch(Struct):
    """What a particle remembers of the geoms."""

    stretch: Array  # (3,) of the spring along the surface
    sunk: Array  # how far it lay in a geom at the start and has since. That overlap gives no force.


class Obstacles(Struct):
    """The geoms during one substep. Places are measured from `origin`, and so need only one part."""

    geoms: Geoms
    friction: Array  # (G,)
    origin: Twofold
    center: Array  # (G, 3)
    axes: Array  # (G, 3, 3)
    velocity: Array  # (G, 6)
    belt: Array | None  # (G, 6) of their surfaces alone
    grid: Grid
    dt: Array


class Drag(NamedTuple):
    """The impulse on each geom, which is `impulse - inertia @ kick` if its velocity changes by `kick`."""

    impulse: Array  # (G, 6)
    inertia: Array  # (G, 6, 6)


class _Near(NamedTuple):
    """A geom, seen from a particle."""

    geom: Array
    arm: Array  # from its centre
    normal: Array
    distance: Array


class _Spring(NamedTuple):
    """A contact's law for one substep, which is linear once it is known whether the particle slides."""

    depth: Array  # the overlap at the end, if no velocity changes; 0 if there is none
    stretch: Array  # likewise
    holds: Array  # (3, 3) the share of a further motion that it resists


def _over_geoms(
    obstacles: Obstacles, r: Twofold, radius: Array, visit: Callable[[_Near, T], T], carry: T
) -> T:
    """Runs `carry = visit(near, carry)` for each geom that a particle may touch in this substep."""
    geoms, grid = obstacles.geoms, obstacles.grid
    x, reach = grid.replace(anchor=obstacles.origin).local(r), radius + _TRAVEL * grid.cell
    is_periodic = np.array(grid.period) > 0

    def attempt(carry: T, k: Array) -> tuple[T, None]:
        arm = x - row(obstacles.center, k)
        if is_periodic.any():
            arm -= jnp.where(is_periodic, grid.length.high * jnp.floor(arm / grid.length.high + 0.5), 0)

        def measured() -> T:
            axes = row(obstacles.axes, k)
            normal, distance = nearest(geoms, k, vecmat(arm, axes), lax.stop_gradient(reach))
            near = _Near(geom=k, arm=arm, normal=matvec(axes, normal), distance=distance)
            return lax.cond(distance < reach, lambda: visit(near, carry), lambda: carry)

        return lax.cond(dot(arm, arm) < (row(geoms.radius, k) + reach) ** 2, measured, lambda: carry), None

    lower = (obstacles.center - geoms.radius[:, None]).min(0)
    upper = (obstacles.center + geoms.radius[:, None]).max(0)
    is_near = (is_periodic | ((x > lower - reach) & (x < upper + reach))).all()
    numbers = jnp.arange(len(geoms), dtype=np.int32)
    return lax.cond(is_near, lambda: lax.scan(attempt, carry, numbers)[0], lambda: carry)


def _velocity_at(velocities: Array, near: _Near) -> Array:
    own = row(velocities, near.geom)
    return own[:3] + cross(own[3:], near.arm)


def _spring(obstacles: Obstacles, near: _Near, velocity: Array, radius: Array, touch: Touch) -> _Spring:
    """Backward Euler, which damps the contact and makes its force continuous."""
    normal, travel = near.normal, obstacles.dt * (velocity - _velocity_at(obstacles.velocity, near))
    depth = jnp.maximum(radius - touch.sunk - near.distance - dot(travel, normal), 0)
    trial = touch.stretch + travel
    if obstacles.belt is not None:
        trial -= obstacles.dt * _velocity_at(obstacles.belt, near)
    trial -= dot(trial, normal) * normal
    length, most = root(dot(trial, trial)), row(obstacles.friction, near.geom) * depth
    sticks = jnp.where(length > most, ratio(most, length), most > 0)
    along_normal = outer(normal, normal)
    holds = along_normal + sticks * (np.eye(3, dtype=normal.dtype) - along_normal)
    return _Spring(depth=depth, stretch=sticks * trial, holds=jnp.where(depth > 0, holds, 0))


def _recoil(spring: _Spring, near: _Near, dt: Array) -> Array:
    """What a spring adds to its particle's velocity."""
    return (spring.depth * near.normal - spring.stretch) * (_SHARE / dt)


def _drag(particle: Kinematics, touch: Touch, body: Body, obstacles: Obstacles) -> Drag:
    """A particle meets one geom after another, so that those that overlap do not push it twice."""

    def add(near: _Near, carry: tuple[Array, Drag]) -> tuple[Array, Drag]:
        velocity, total = carry
        spring = _spring(obstacles, near, velocity, body.radius, touch)
        recoil = _recoil(spring, near, obstacles.dt)

        def about_center(force: Array) -> Array:
            return jnp.concatenate([force, cross(near.arm, force)])

        linear = jnp.stack([about_center(_SHARE * body.weight * x) for x in spring.holds], 1)
        return velocity + recoil, Drag(
            impulse=total.impulse.at[near.geom].add(about_center(-body.weight * recoil)),
            inertia=total.inertia.at[near.geom].add(jnp.stack([about_center(x) for x in linear])),
        )

    count, dtype = len(obstacles.geoms), body.weight.dtype
    none = Drag(impulse=jnp.zeros((count, 6), dtype), inertia=jnp.zeros((count, 6, 6), dtype))
    return _over_geoms(obstacles, particle.r, body.radius, add, (particle.v.high, none))[1]


class _Sums(NamedTuple):
    """Over the geoms that a particle has met so far."""

    recoil: Array  # as `_drag` found it
    dragged: Array  # what the geoms' kicks add to that
    stretch: Array  # each times its depth
    depth: Array
    overlap: Array  # the largest
    shift: Array  # that keeps it out


def _met(
    particle: Kinematics, touch: Touch, body: Body, obstacles: Obstacles, kick: Array
) -> tuple[Kinematics, Touch, Array]:
    """The particle kept outside the geoms, what it remembers, and their impulse on it over its mass."""
    dt, velocity = obstacles.dt, particle.v.high
    skin = jnp.minimum(_SKIN * body.radius, body.radius - touch.sunk)

    def add(near: _Near, sums: _Sums) -> _Sums:
        spring = _spring(obstacles, near, velocity + sums.recoil, body.radius, touch)
        normal, further = near.normal, _velocity_at(kick, near)
        held = matvec(spring.holds, further)
        stretch = spring.stretch - dt * (held - dot(held, normal) * normal)
        travel = sums.shift + dt * (velocity - _velocity_at(obstacles.velocity, near) - further)
        return _Sums(
            recoil=sums.recoil + _recoil(spring, near, dt),
            dragged=sums.dragged + _SHARE * held,
            stretch=sums.stretch + spring.depth * stretch,
            depth=sums.depth + spring.depth,
            overlap=jnp.maximum(sums.overlap, body.radius - near.distance),
            shift=sums.shift + jnp.maximum(skin - near.distance - dot(travel, normal), 0) * normal,
        )

    zeros, zero = jnp.zeros_like(velocity), jnp.zeros_like(body.radius)
    none = _Sums(recoil=zeros, dragged=zeros, stretch=zeros, depth=zero, overlap=zero, shift=zeros)
    sums = _over_geoms(obstacles, particle.r, body.radius, add, none)
    depth = jnp.where(sums.depth > 1e-9 * body.radius, sums.depth, 0)  # or the quotient's slope overflows
    after = Touch(stretch=sums.stretch * ratio(1, depth), sunk=jnp.minimum(touch.sunk, sums.overlap))
    return particle.replace(r=particle.r.plus_small(sums.shift)), after, sums.recoil + sums.dragged


def _is_buried(r: Twofold, radius: Array, obstacles: Obstacles) -> Array:
    def add(near: _Near, is_buried: Array) -> Array:
        return is_buried | (near.distance < -radius)

    return _over_geoms(obstacles, r, radius, add, jnp.zeros((), bool))


drag = builtin_kernel(_drag, (0, 0, 0, None), out_axes="sum")
met = builtin_kernel(_met, (0, 0, 0, None, None), out_layout=("blocks",) * 3, donate=(0, 1))
are_buried = builtin_kernel(_is_buried, (0, 0, None))
