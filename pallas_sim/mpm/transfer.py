"""The two transfers of MLS-MPM: from the particles to the grid, and back.

After Hu and others (2018), A moving least squares material point method with displacement discontinuity and
two-way rigid body coupling. Velocities on the grid are relative to a moving frame, and masses to a typical
one.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.mpm import contact
from pallas_sim.mpm.grid import Grid, Layout, placed, window
from pallas_sim.mpm.materials import Base, Motion, Response
from pallas_sim.mpm.surfaces import Colliders
from pallas_sim.toolkit import Struct, builtin_kernel

_WIDTH = 4  # of a node's record, which then is one 128-bit load
NEAR_WALL = 2  # after a node's velocity. Other nodes have 1 there, or 0 if they have no mass.


class Setting(Struct):
    """What all particles and nodes share during one step."""

    dt: Array
    gravity: Array
    grid: Grid
    materials: tuple[tuple[Base, Any], ...]  # each with its constants
    colliders: Colliders | None
    layout: Layout = None  # type: ignore[assignment]  # the last two are set for each step
    frame: Array = None  # type: ignore[assignment]  # (d,) its velocity


class Body(Struct):
    """What never changes of one particle."""

    weight: Array  # its mass over a typical one
    density: Array
    radius: Array
    material: Array | None


class Kinematics(Struct):
    """The motion of one particle."""

    r: Twofold
    v: Twofold
    gradient: Array  # (d, d) of the velocity


class Spread(NamedTuple):
    """The results of `to_grid`."""

    memory: Any  # of each particle
    courant: Array  # of each particle: the time step over the longest stable one
    momentum: Array  # (nodes, 4) and then the mass
    closeness: Array | None  # (nodes, channels) of the particles that each node is nearest to


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _weights(offset: Array) -> Array:
    """(d, 3) quadratic B-splines of the nodes before, at and after the nearest one."""
    return jnp.stack([0.5 * (0.5 - offset) ** 2, 0.75 - offset**2, 0.5 * (0.5 + offset) ** 2], 1)


def record(vector: Array, last: Array) -> Array:
    """In 2D the last number stands twice, since three of four would be slower to move."""
    return jnp.concatenate([vector, jnp.stack([last] * (_WIDTH - len(vector)))])


def response(setting: Setting, body: Body, memory: Array, gradient: Array) -> Response:
    """That of the particle's own material. A memory has room for the largest."""
    motion = Motion(gradient=gradient, dt=setting.dt, density=body.density, cell=setting.grid.cell)

    def of(material: Base, constants: Any) -> Response:
        size = material._memory_size(len(gradient))
        found = material._respond(constants, memory[:size], motion)
        found = found._replace(memory=jnp.concatenate([found.memory, memory[size:]]))
        return Response(*(jnp.asarray(x, memory.dtype) for x in found))

    branches = [functools.partial(of, *pair) for pair in setting.materials]
    return branches[0]() if body.material is None else lax.switch(body.material, branches)


def courant(found: Response, body: Body, velocity: Array, dt: Array, cell: Array) -> Array:
    """A lone particle vibrates fastest. That bounds the step, and so does a travel of half a cell."""
    sound, diffusion = jnp.sqrt(found.stiffness / body.density), 4 * found.viscosity / (body.density * cell)
    return lax.stop_gradient((sound + diffusion + 2 * jnp.sqrt(velocity @ velocity)) * (dt / cell))


def _to_grid(particle: Kinematics, memory: Array, body: Body, push: Array | None, setting: Setting) -> Spread:
    """`push` is an impulse from outside, over the mass. The grid shares it out, so it is no true speed."""
    grid, layout, dt = setting.grid, setting.layout, setting.dt
    place, nodes = grid.place(particle.r), layout.room.nodes
    found = response(setting, body, memory, particle.gradient)
    velocity = particle.v.high - setting.frame
    if particle.v.low is not None:
        velocity += particle.v.low
    if push is not None:
        velocity += push

    # The momentum that a node gets is its weight times a linear function of its place, in cells.
    weight = jnp.where(place.inside, body.weight, 0)
    slope = weight * (grid.cell * particle.gradient - 4 * dt / grid.cell / body.density * found.stress)
    middle = record(weight * velocity - slope @ place.offset, weight)
    slopes, weights = [record(column, jnp.zeros_like(weight)) for column in slope.T], _weights(place.offset)

    def around(value: Array, axis: int) -> Array:
        return jnp.stack([value - slopes[axis], value, value + slopes[axis]])

    def run(shift: tuple[int, ...], start: Array) -> Array:
        value, share = middle, jnp.ones_like(weight)
        for axis, k in zip(grid.across, shift):
            value, share = around(value, axis)[k], share * weights[axis, k]
        return placed((share * weights[grid.along])[:, None] * around(value, grid.along), start, nodes)

    closeness = None
    if setting.colliders:
        close = contact.closeness(setting.colliders, grid.local(particle.r), body.radius, grid.cell)
        closeness = lax.cond(
            place.inside & (close > 0).any(),
            lambda: placed(close[None], layout.index(grid, place.node), nodes),
            lambda: jnp.zeros((nodes, len(close)), close.dtype),
        )
    return Spread(
        memory=jnp.where(place.inside, found.memory, memory),
        courant=jnp.where(place.inside, courant(found, body, particle.v.high, dt, grid.cell), 0),
        momentum=total(run(*pair) for pair in layout.runs(grid, place.node).items()),
        closeness=closeness,
    )


def _to_particles(
    particle: Kinematics, body: Body, velocities: Array, setting: Setting
) -> tuple[Kinematics, Array]:
    """The particle's new motion, and whether it has strayed from the layout."""
    grid, layout, dt, r = setting.grid, setting.layout, setting.dt, particle.r
    place, dim = grid.place(r), len(r.high)
    weights = _weights(place.offset)
    moments = weights * (np.arange(-1, 2, dtype=r.high.dtype)[None] - place.offset[:, None])
    starts = layout.runs(grid, place.node)

    def summed(shift: tuple[int, ...]) -> Any:
        """Over the axes that `shift` has not fixed: the velocity, and its moment along each."""
        if len(shift) == dim - 1:
            parts: Iterable[Any]
            axis, parts = grid.along, ((node[:dim], {}) for node in window(velocities, [starts[shift]], (3,)))
        else:
            axis, parts = grid.across[len(shift)], (summed((*shift, k)) for k in range(3))
        sums = None
        for k, (value, inner) in enumerate(parts):  # each is added as it is loaded, which spares registers
            value_term, slopes = jax.tree.map(lambda x, k=k: weights[axis, k] * x, (value, inner))
            term = value_term, slopes | {axis: moments[axis, k] * value}
            sums = term if sums is None else jax.tree.map(operator.add, sums, term)
        return sums

    relative, slopes = summed(())
    gradient = jnp.where(
        place.inside, jnp.stack([slopes[axis] for axis in range(dim)], 1) * (4 / grid.cell), 0
    )
    v = exactly(jnp.where(place.inside, relative, 0)) + jnp.where(place.inside, setting.frame, 0)
    travel = dt * v.high
    if colliders := setting.colliders:
        travel = lax.cond(
            place.inside & (window(velocities, [starts[(1,) * (dim - 1)]], (3,))[1, -1] == NEAR_WALL),
            lambda: contact.kept_out(colliders, grid.local(r), travel, body.radius, grid.cell, dt),
            lambda: travel,
        )
    r = grid.wrapped(r.plus_small(travel))
    return Kinematics(r=r, v=v, gradient=gradient), ~layout.holds(grid, grid.place(r))


to_grid = builtin_kernel(
    _to_grid,
    (0, 0, 0, 0, None),
    out_axes=Spread(memory=0, courant=0, momentum="sum", closeness="sum"),  # type: ignore[arg-type]
    out_layout=Spread(
        **dict.fromkeys(("courant", "momentum", "closeness"), cast(Any, "batch_first")), memory="blocks"
    ),
    donate=1,
)
to_particles = builtin_kernel(
    _to_particles, (0, 0, None, None), out_layout=("blocks", "batch_first"), donate=0
)
