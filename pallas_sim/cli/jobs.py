"""What `run` and `show` can be given, a robot or a granular scene, in one form."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps  # which imports `rigid` only when a robot needs it
from pallas_sim import particles
from pallas_sim.io import formats
from pallas_sim.scenes import read_scene
from pallas_sim.scenes.scene import Stage

if TYPE_CHECKING:
    from pallas_sim import rigid

ROBOT_SETTINGS: dict[str, Any] = {"envs": 1024, "keyframe": None, "control": "random", "seed": 0}
_ROBOT_STEPS = 500
_NEVER = 2**31 - 1


def _nothing(_: Any) -> tuple[()]:
    return ()


@dataclasses.dataclass(frozen=True)
class Job:
    """The frames of its rollout are tuples that, unless they are empty, lead with a frame of the state."""

    step: Callable[..., Any]
    state: Any
    system: Any
    steps: int
    every: int
    description: str
    items: int  # that a step advances
    unit: str  # their name
    float64: bool
    control: Any = None
    record: Callable[[Any], Any] = _nothing
    scene: Any = None


def is_scene(source: str) -> bool:
    return source.lower().endswith(".toml")


def is_particle_file(source: str) -> bool:
    """By its name. `data.chute` is one, but `data.xml` is a robot."""
    return bool(formats.named(source)) and not source.lower().endswith((".toml", ".xml", ".urdf", ".mjcf"))


def job_of(source: str, settings: dict[str, Any], robot: rigid.System | None = None) -> Job:
    """`robot` takes the place of the one that `source` describes."""
    if is_particle_file(source):
        raise ValueError(
            f"{source} holds grains but no law or time step; run a scene.toml that names it as the "
            "`file` of its [[grains]]"
        )
    with jax.enable_x64(bool(settings.get("float64")) or jax.config.read("jax_enable_x64")):
        if is_scene(source):
            return _scene(source, settings)
        return _robots(robot or ps.rigid.load(source), ROBOT_SETTINGS | settings)


def _with_frames(stage: Stage, every: int) -> Stage:
    """A stage that writes no series is free to stop for any frame."""
    is_free = not any(output.every for output in stage.outputs)
    return dataclasses.replace(stage, every=every) if is_free and every % stage.every else stage


def _scene(path: str, settings: dict[str, Any]) -> Job:
    scene = read_scene(path)
    if settings.get("steps"):
        scene.steps = settings["steps"]
    if every := settings.get("every"):
        scene.stages = [_with_frames(stage, every) for stage in scene.stages]
    if (settings.get("every") or 0) % (every := math.lcm(*(stage.every for stage in scene.stages))):
        raise ValueError(f"--every must be a multiple of {every}, the steps between the scene's outputs")
    if settings.get("every") and any(stage.bonding for stage in scene.stages):
        raise ValueError("--every keeps frames of one form, but a stage adds bonds; use [[outputs]] instead")
    state = scene.state
    length = f"{len(scene.stages)} stages in" if len(scene.stages) > 1 else f"{scene.steps:,}"
    rows = f" with rows for {len(state.r):,}" if getattr(state, "sources", None) else ""
    description = (
        f"{state._headline().rpartition(' at ')[0]}{rows}, {length} steps of {scene.system.dt:.3g} s"
    )
    return Job(
        step=scene.step,
        state=state,
        system=scene.system,
        steps=scene.steps,
        every=scene.every,
        description=description,
        items=len(state.r),
        unit=_unit(state),
        float64=scene.float64,
        record=scene.record,
        scene=scene,
    )


def _unit(state: Any) -> str:
    if not isinstance(state, particles.State):
        return "particle"
    return "grain" if state.active is None else "row"  # some rows may be empty


def _robots(system: rigid.System, settings: dict[str, Any]) -> Job:
    envs = settings["envs"]
    state = ps.rigid.make_state(system, envs, _keyframe(settings["keyframe"], system))
    control = None
    if settings["control"] == "random":
        control = jax.tree_util.Partial(_random, jax.random.key(settings["seed"]), system.actuator_ctrlrange)
    return Job(
        step=ps.rigid.step,
        state=state,
        system=system,
        steps=settings.get("steps") or _ROBOT_STEPS,
        every=settings.get("every") or _NEVER,
        description=f"{system.nv} DoFs, {system.nu} actuators, {envs:,} environments",
        items=envs,
        unit="environment",
        float64=state.qpos.dtype == np.float64,
        control=control,
        record=_frame if settings.get("every") else _nothing,
    )


def _frame(state: rigid.State) -> tuple[Any, ...]:
    return (state._frame(),)


def _keyframe(text: str | None, system: rigid.System) -> str | int | None:
    names = system.names("key")
    if text is None:
        return 0 if names else None
    return int(text) if text.isdecimal() and text not in names else text


def _random(key: jax.Array, ranges: jax.Array, state: rigid.State, t: jax.Array) -> jax.Array:
    low, high = ranges.T[:, None]
    low, high = jnp.where(low < high, low, -1), jnp.where(low < high, high, 1)
    return jax.random.uniform(jax.random.fold_in(key, t), state.ctrl.shape, state.ctrl.dtype, low, high)
