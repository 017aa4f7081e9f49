"""A State as MuJoCo's MjData, and back."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pallas_sim.health import on_host
from pallas_sim.rigid.api import history_forms
from pallas_sim.rigid.api.states import make_state
from pallas_sim.rigid.loading.mjcf import read_model
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.state import Frame, State, field_shapes
from pallas_sim.rigid.model.system import System

if TYPE_CHECKING:
    from mujoco import MjData, MjModel, MjSpec

_MOTION = ("time", "qpos", "qvel", "act", "qacc_warmstart")
_FIELDS = (*_MOTION, "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active")


def to_mujoco(
    state: State | Frame, model: "str | os.PathLike[str] | MjModel | MjSpec"
) -> "MjData | list[MjData]":
    """A state as MuJoCo's own data, to render it or to go on with MuJoCo.

    Args:
        state: one environment or many, or a frame of a rollout. A state in float32 hands over the further
            digits that it keeps of `time` and `qpos`.
        model: the `mujoco.MjModel`, or whatever else `load` was given.

    Returns:
        A `mujoco.MjData` after `mj_forward`, or for a batch a list with one for each environment.
    """
    if isinstance(model, System):
        raise TypeError("to_mujoco needs a mujoco.MjModel, or what rigid.load was given, not the System")
    if not hasattr(state, "qpos"):
        raise TypeError(f"to_mujoco needs a State or a frame first, not {type(state).__name__}")
    model = read_model(model)
    import mujoco

    values = {name: on_host(getattr(state, name)) for name in _FIELDS if hasattr(state, name)}
    batch = values["qpos"].shape[:-1]
    if isinstance(state, State):
        for name, parts in (("time", state._time_parts), ("qpos", state._qpos_parts)):
            values[name] = digits.in_float64(values[name], on_host(parts))
        if state.history is not None:
            values["history"] = on_host(state.history)

    def filled(env: tuple[int, ...]) -> "MjData":
        data = mujoco.MjData(model)
        for name, value in values.items():
            shape = np.shape(getattr(data, name))
            if value.shape not in (shape, batch + shape):
                raise ValueError(f"state.{name} has shape {value.shape}, but this model's has {shape}")
            setattr(data, name, np.broadcast_to(value, batch + shape)[env])
        if "history" in values:
            data.history = history_forms.in_seconds(model, data.history, data.time, model.opt.timestep)
        mujoco.mj_forward(model, data)
        return data

    return [filled(env) for env in np.ndindex(batch)] if batch else filled(())


def from_mujoco(data: "MjData | Sequence[MjData]", system: System) -> State:
    """The state in MuJoCo's own data, with its controls, applied forces, mocap poses and warm start.

    Args:
        data: a `mujoco.MjData`, or a list of them for a batch.
        system: the same model, from `load`. The state takes its precision, but in float32 it still keeps
            the further digits of `time` and `qpos`.

    Returns:
        The state.
    """
    is_batch = isinstance(data, Sequence)
    each: list[Any] = list(data) if is_batch else [data]
    if not each or not all(hasattr(one, "qpos") for one in each):
        raise TypeError(
            f"from_mujoco needs a mujoco.MjData or a list of one or more, not {type(data).__name__}"
        )
    state = make_state(system, len(each) if is_batch else None)
    shapes = field_shapes(system.topology)
    exact = {}
    for name in _FIELDS:
        values = [getattr(one, name) for one in each]
        if wrong := {np.shape(value) for value in values} - {shapes[name]}:
            raise ValueError(f"data.{name} has shape {wrong.pop()}, but this system's has {shapes[name]}")
        exact[name] = np.array(values if is_batch else values[0])
    if state.history is not None:
        timesteps = np.broadcast_to(on_host(system.opt.timestep), len(each))
        histories = [
            history_forms.in_steps(system.topology.source, one.history, one.time, dt)
            for one, dt in zip(each, timesteps)
        ]
        exact["history"] = np.array(histories if is_batch else histories[0])
    rounded = {name: value.astype(getattr(state, name).dtype) for name, value in exact.items()}
    # The first replace leaves the remainders behind, and they hold for the rounded values of the second.
    return state.replace(time=exact["time"], qpos=exact["qpos"]).replace(**jax.device_put(rounded))
