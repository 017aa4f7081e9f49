"""Resistive ground that stands in for a bed of grains or a continuum, from the force on a plate."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from pallas_sim import checks, health, rigid
from pallas_sim.coupling.ground.law import resistance
from pallas_sim.coupling.ground.soil import RFT
from pallas_sim.coupling.setup import make_state, make_system
from pallas_sim.coupling.stepping import step

_FROUDE = 0.25  # the probe's speed over sqrt(g depth): inertia then adds about a hundredth to the force
_READINGS = 200  # steps of the probe over its depth
_THICKNESS = 0.25  # of a plate, over its width
_RINGS = 64  # of a ball
_LEAST_PARTICLES = 4  # across the probe
_MOST_MISFIT = 0.3  # of the force, in root mean square
_MASS = 1e6  # times that of the bed, so that nothing slows the probe

_PROBE = """
<mujoco>
  <option gravity="0 0 0" timestep="{dt}"/>
  <worldbody>
    <body pos="{pos}">
      <joint type="slide" axis="0 0 -1"/>
      <geom type="{kind}" size="{size}" mass="{mass}" friction="{friction}"/>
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
    shape: str
    width: float
    depth: float
    friction: float
    speed: float


def _surveyed(state: Any) -> _Bed:
    """A level bed is twice as thick as its centre of mass is high, which a few stray grains do not change."""
    active = getattr(state, "active", None)
    present = slice(None) if active is None else np.asarray(active)
    r = state._precise("r").on_host()[present]
    if not len(r):
        raise ValueError("fit_ground needs a bed, but this state is empty; let its sources pour one first")
    rad, mass = (np.asarray(x, float)[present] for x in (state.rad, state.mass))
    low, high = (r - rad[:, None]).min(axis=0), (r + rad[:, None]).max(axis=0)
    middle, span = (low + high)[:2] / 2, (high - low)[:2].min()
    below = (np.abs(r[:, :2] - middle[None]) < span / 3).all(axis=1)
    if not below.any():
        raise ValueError("fit_ground pushes into the middle of a level bed, but nothing lies there")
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


def _model(bed: _Bed, push: _Push) -> rigid.System:
    """Just above the bed, on a slide that counts downwards."""
    (x, y), radius = bed.middle, push.width / 2
    kind, half = ("sphere", radius) if push.shape == "ball" else ("cylinder", _THICKNESS * radius)
    text = _PROBE.format(
        dt=push.depth / _READINGS / push.speed,
        pos=f"{x} {y} {bed.top + half}",
        kind=kind,
        size=f"{radius} {half}",
        mass=_MASS * bed.mass,
        friction=push.friction,
    )
    return rigid.load(mujoco.MjModel.from_xml_string(text))


def _pushed(medium: Any, bed_state: Any, bed: _Bed, push: _Push) -> tuple[np.ndarray, np.ndarray]:
    """The depth of the probe and the mean force on it, in each step that it takes below the surface."""
    probe, stride, gap = _model(bed, push), push.depth / _READINGS, bed.top - bed.level
    system = make_system(probe, medium)
    state = make_state(system, rigid.make_state(probe).replace(qvel=jnp.array([push.speed])), bed_state)
    state = step(state, system, jnp.int32(max(round(gap / stride), 0)))
    depths, forces = [], []
    for _ in range(_READINGS):
        depths.append(float(state.robot.qpos[0]) - gap)  # where the bed sees it in the middle of the step
        state = step(state, system, jnp.int32(1))
        forces.append(float(state.load[1, 2]))
    health.check(state)
    return np.maximum(depths, 0), np.array(forces)


def _in_theory(depths: np.ndarray, push: _Push) -> np.ndarray:
    """The force on the probe in ground of unit stiffness. A ball's lower half is cut into equal rings."""
    radius = push.width / 2
    if push.shape == "ball":
        cosine = (np.arange(_RINGS) + 0.5) / _RINGS
        heights, area = radius * (1 - cosine), 2 * np.pi * radius**2 / _RINGS
    else:
        cosine, heights, area = np.ones(1), np.zeros(1), np.pi * radius**2
    normals = jnp.asarray(np.column_stack([np.sqrt(1 - cosine**2), 0 * cosine, -cosine]))
    down, friction = jnp.array([0.0, 0.0, -1.0]), jnp.asarray(push.friction)
    lift = jax.vmap(resistance, (0, None, None))(normals, down, friction)[:, 2]
    return area * np.maximum(depths[:, None] - heights[None], 0) @ np.asarray(lift)


def _scale(theory: np.ndarray, forces: np.ndarray) -> float:
    """The factor that makes the first fit the second best. It warns if none does well."""
    scale = theory @ forces / (theory @ theory)
    means = np.array([part.mean() for part in np.array_split(forces - scale * theory, 8)])
    if not np.mean(means**2) <= _MOST_MISFIT**2 * np.mean(forces**2) or not scale > 0:
        warnings.warn(
            "the force on the probe does not grow with depth as in resistive ground, so the fit is poor; the "
            "bed must be level, at rest, without cohesion, and much deeper than the probe goes",
            stacklevel=3,
        )
    return float(scale)


def _check_sizes(width: float, depth: float, bed: _Bed) -> None:
    if width > bed.span / 2 or depth > bed.thickness * 2 / 3:
        raise ValueError(
            f"a probe {width:g} m wide and {depth:g} m deep would feel the walls of a bed {bed.span:.3g} m "
            f"wide and {bed.thickness:.3g} m deep; keep within half its width and two thirds of its depth"
        )
    if width < _LEAST_PARTICLES * bed.particle:
        warnings.warn(
            f"the probe is only {width / bed.particle:.1f} particles wide, so the fit is rough; give a "
            "larger width, or a wider or finer bed",
            stacklevel=3,
        )


def fit_ground(
    medium: Any,
    state: Any,
    probe: str,
    *,
    width: float | None = None,
    depth: float | None = None,
    friction: float | None = None,
) -> RFT:
    """The resistive ground that resists as a level bed does, found by pushing a probe into its middle.

    The probe sinks slowly, for about a quarter of a second of the bed's time. Call it outside `jit`.

    Args:
        medium: a `particles.System` or an `mpm.System`, with gravity down z.
        state: its state, settled. It is not changed.
        probe: "plate" for a robot with flat soles, or "ball" for one with round feet. A plate finds ground
            that is up to twice as stiff, because it drives a cone of sand ahead, which the theory leaves out.
        width: the probe's diameter, in m; by default a quarter of the bed's width.
        depth: how far its bottom goes below the surface, in m; by default its width, or a third of the
            bed's depth if that is less.
        friction: Coulomb's coefficient on the robot's surfaces, which the result takes over. By default it is
            that of the grains' law, or for a continuum 1, as on a geom that sets none.

    Returns:
        Ground with the fitted `stiffness`, and the bed's surface as its `height`.
    """
    if probe not in ("plate", "ball"):
        raise ValueError(f"probe is {probe!r}, but must be 'plate' for flat soles or 'ball' for round feet")
    gravity, bed = _gravity(medium, state), _surveyed(state)
    width = bed.span / 4 if width is None else width
    checks.require_positive_number("width", width)
    depth = min(width, bed.thickness / 3) if depth is None else depth
    checks.require_positive_number("depth", depth)
    friction = _friction(medium) if friction is None else friction
    checks.require("friction", np.asarray(friction, float), *checks.NOT_NEGATIVE)
    _check_sizes(width, depth, bed)
    speed = _FROUDE * (gravity * depth) ** 0.5
    push = _Push(shape=probe, width=width, depth=depth, friction=friction, speed=speed)
    depths, forces = _pushed(medium, state, bed, push)
    return RFT(stiffness=_scale(_in_theory(depths, push), forces), friction=friction, height=float(bed.level))
