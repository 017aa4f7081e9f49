"""Resistive ground that stands in for a bed of grains or a continuum, from the force on a plate."""

import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import mujoco
import numpy as np

from pallas_sim import checks, health, rigid
from pallas_sim.coupling.ground.law import uncapped
from pallas_sim.coupling.ground.soil import RFT
from pallas_sim.coupling.setup import make_state, make_system
from pallas_sim.coupling.stepping import step

_FROUDE = 0.25  # the plate's speed over sqrt(g depth): inertia then adds about a hundredth to the force
_READINGS = 200  # steps of the plate over its depth
_THICKNESS = 0.25  # of its width
_LEAST_PARTICLES = 4  # across it
_MOST_MISFIT = 0.3  # of the force, in root mean square
_MASS = 1e6  # times that of the bed, so that nothing slows the plate

_PLATE = """
<mujoco>
  <option gravity="0 0 0" timestep="{dt}"/>
  <worldbody>
    <body pos="{x} {y} {z}">
      <joint type="slide" axis="0 0 -1"/>
      <geom type="cylinder" size="{radius} {half}" mass="{mass}" friction="{friction}"/>
    </body>
  </worldbody>
</mujoco>
"""


class _Bed(NamedTuple):
    middle: np.ndarray  # (2,)
    span: float  # the lesser of its widths
    level: float
    thickness: float
    top: float  # of its highest particle
    particle: float  # the mean diameter
    mass: float


class _Push(NamedTuple):
    width: float
    depth: float
    friction: float
    speed: float


def _surveyed(state: Any) -> _Bed:
    """A level bed is twice as thick as its centre of mass is high, which a few stray grains do not change."""
    active = getattr(state, "active", None)
    present = slice(None) if active is None else np.asarray(active)
    r = state._precise("r").on_host()[present]
    rad, mass = (np.asarray(x, float)[present] for x in (state.rad, state.mass))
    low, high = (r - rad[:, None]).min(axis=0), (r + rad[:, None]).max(axis=0)
    middle, span = (low + high)[:2] / 2, (high - low)[:2].min()
    below = (np.abs(r[:, :2] - middle[None]) < span / 3).all(axis=1)
    if not below.any():
        raise ValueError("fit_ground pushes a plate into the middle of a level bed, but nothing lies there")
    bottom = (r[:, 2] - rad)[below].min()
    thickness = 2 * (np.average(r[below, 2], weights=mass[below]) - bottom)
    return _Bed(
        middle=middle,
        span=span,
        level=bottom + thickness,
        thickness=thickness,
        top=(r[:, 2] + rad)[below].max(),
        particle=2 * rad.mean(),
        mass=mass.sum(),
    )


def _gravity(medium: Any, state: Any) -> float:
    if not (hasattr(medium, "gravity") and hasattr(state, "r")):
        raise TypeError("fit_ground takes a particles.System or an mpm.System, and then its state")
    checks.on_host("fit_ground", medium, state)
    if np.ndim(state.r) != 2 or np.shape(state.r)[1] != 3:
        raise ValueError(f"fit_ground needs one bed in 3D, but state.r has shape {np.shape(state.r)}")
    x, y, z = np.asarray(medium.gravity)
    if x or y or not z < 0:
        raise ValueError(f"the bed's gravity is {medium.gravity}, but must point down z, as in [0, 0, -9.81]")
    return -float(z)


def _friction(medium: Any) -> float:
    if not hasattr(medium, "law"):
        return 1.0
    if not hasattr(medium.law, "friction"):
        raise ValueError("the grains' law has no coefficient of friction to take over; give friction=")
    return float(np.ravel(medium.law.friction)[0])


def _plate(bed: _Bed, width: float, friction: float, dt: float) -> rigid.System:
    """Just above the bed, on a slide that counts downwards."""
    (x, y), half = bed.middle, _THICKNESS * width / 2
    text = _PLATE.format(
        dt=dt,
        x=x,
        y=y,
        z=bed.top + half,
        radius=width / 2,
        half=half,
        mass=_MASS * bed.mass,
        friction=friction,
    )
    return rigid.load(mujoco.MjModel.from_xml_string(text))


def _pushed(medium: Any, bed_state: Any, bed: _Bed, push: _Push) -> tuple[np.ndarray, np.ndarray]:
    """The depth of the plate and the mean force on it, in each step that it takes below the surface."""
    stride = push.depth / _READINGS
    plate = _plate(bed, push.width, push.friction, stride / push.speed)
    system = make_system(plate, medium)
    state = make_state(system, rigid.make_state(plate).replace(qvel=jnp.array([push.speed])), bed_state)
    state = step(state, system, jnp.int32(max(round((bed.top - bed.level) / stride), 0)))
    depths, forces = [], []
    for _ in range(_READINGS):
        state = step(state, system, jnp.int32(1))
        depths.append(
            float(state.robot.qpos[0]) - stride - (bed.top - bed.level)
        )  # in the middle of the step
        forces.append(float(state.load[1, 2]))
    health.check(state)
    return np.maximum(depths, 0), np.array(forces)


def _slope(depths: np.ndarray, forces: np.ndarray) -> float:
    """Of the line through the origin that fits best. It warns if the forces are not near any."""
    slope = depths @ forces / (depths @ depths)
    means = np.array([part.mean() for part in np.array_split(forces - slope * depths, 8)])
    if (misfit := np.sqrt(np.mean(means**2) / np.mean(forces**2))) > _MOST_MISFIT:
        warnings.warn(
            f"the force on the plate is {misfit:.0%} off a line through the surface, so resistive ground is "
            "a poor model of this bed; it must be level, at rest, without cohesion, and much deeper than "
            "the plate goes",
            stacklevel=3,
        )
    return slope


def fit_ground(
    medium: Any,
    state: Any,
    *,
    width: float | None = None,
    depth: float | None = None,
    friction: float | None = None,
) -> RFT:
    """The resistive ground that resists as a level bed does, found by pushing a round plate into its middle.

    The plate sinks slowly, and the force on it is fitted by a line through the bed's surface. It takes
    about as long as a third of a second of the bed's own motion, and cannot be called inside `jit`.

    Args:
        medium: a `particles.System` or an `mpm.System`, with gravity down z.
        state: its state, settled. It is not changed.
        width: the plate's diameter, in m; by default a quarter of the bed's width. Among coarse grains
            the result depends on it, so give about that of the robot's foot.
        depth: how far the plate goes below the surface, in m; by default its width, or a third of the bed's
            depth if that is less.
        friction: Coulomb's coefficient on the robot's surfaces, which the result takes over. By default it is
            that of the grains' law, or for a continuum 1, as on a geom that sets none.

    Returns:
        Ground with the fitted `stiffness`, and the bed's surface as its `height`.
    """
    gravity, bed = _gravity(medium, state), _surveyed(state)
    width = bed.span / 4 if width is None else width
    checks.require_positive_number("width", width)
    depth = min(width, bed.thickness / 3) if depth is None else depth
    checks.require_positive_number("depth", depth)
    friction = _friction(medium) if friction is None else friction
    checks.require("friction", np.asarray(friction, float), *checks.NOT_NEGATIVE)
    if width > bed.span / 2 or depth > bed.thickness * 2 / 3:
        raise ValueError(
            f"a plate {width:g} m wide and {depth:g} m deep would feel the walls of a bed {bed.span:.3g} m "
            f"wide and {bed.thickness:.3g} m deep; keep within half its width and two thirds of its depth"
        )
    if width < _LEAST_PARTICLES * bed.particle:
        warnings.warn(
            f"the plate is only {width / bed.particle:.1f} particles wide, so the fit is rough; give a "
            "larger width, or a wider or finer bed",
            stacklevel=2,
        )
    push = _Push(width=width, depth=depth, friction=friction, speed=_FROUDE * (gravity * depth) ** 0.5)
    depths, forces = _pushed(medium, state, bed, push)
    down = jnp.array([0.0, 0.0, -1.0])
    stiffness = _slope(depths, forces) / (np.pi * width**2 / 4 * float(uncapped(down, down)[2]))
    return RFT(stiffness=float(stiffness), friction=friction, height=float(bed.level))
