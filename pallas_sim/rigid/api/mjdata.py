"""A State as MuJoCo's MjData, and back."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim.health import on_host
from pallas_sim.rigid.loading.mjcf import read_model
from pallas_sim.rigid.model.state import State, field_shapes, make_state
from pallas_sim.rigid.model.system import System

_MOTION = ("time", "qpos", "qvel", "act", "qacc_warmstart")
_FIELDS = (*_MOTION, "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active")


def to_mujoco(state: State, model: Any) -> Any:
    """A `mujoco.MjData` after `mj_forward`, or a list with one for each environment.

    `model` is anything that `rigid.load` takes, such as a `mujoco.MjModel`. `state` may be a frame.
    """
    if isinstance(model, System):
        raise TypeError("to_mujoco needs a mujoco.MjModel, or what rigid.load was given, not the System")
    model = read_model(model)
    import mujoco

    batch = np.shape(state.qpos)[:-1]
    values = {name: on_host(getattr(state, name)) for name in _FIELDS if hasattr(state, name)}

    def filled(env: tuple[int, ...]) -> Any:
        data = mujoco.MjData(model)
        for name, value in values.items():
            shape = np.shape(getattr(data, name))
            if value.shape not in (shape, batch + shape):
                raise ValueError(f"state.{name} has shape {value.shape}, but this model's has {shape}")
            setattr(data, name, np.broadcast_to(value, batch + shape)[env])
        mujoco.mj_forward(model, data)
        return data

    return [filled(env) for env in np.ndindex(batch)] if batch else filled(())


def from_mujoco(data: Any, system: System) -> State:
    """The state in a `mujoco.MjData`, or a batch from a list of them."""
    is_batch = isinstance(data, Sequence)
    state = make_state(system, len(data) if is_batch else None)
    shapes, fields = field_shapes(system), {}
    for name in _FIELDS:
        values = [getattr(one, name) for one in (data if is_batch else [data])]
        if wrong := {np.shape(value) for value in values} - {shapes[name]}:
            raise ValueError(f"data.{name} has shape {wrong.pop()}, but this system's has {shapes[name]}")
        fields[name] = np.array(values if is_batch else values[0], getattr(state, name).dtype)
    return state.replace(**jax.device_put(fields))
