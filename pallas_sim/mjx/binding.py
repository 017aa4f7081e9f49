"""`Model.bind` and `Data.bind`: the rows of the arrays that belong to some elements of an MjSpec."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_sim.mjx.enums import JointType, mujoco

# The kinds of element, by the class that has them in an MjSpec, with the prefix of their fields in a model.
_PREFIXES = {
    "MjsBody": "body",
    "MjsJoint": "jnt",
    "MjsGeom": "geom",
    "MjsSite": "site",
    "MjsLight": "light",
    "MjsCamera": "cam",
    "MjsMesh": "mesh",
    "MjsHField": "hfield",
    "MjsPair": "pair",
    "MjsTendon": "tendon",
    "MjsActuator": "actuator",
    "MjsSensor": "sensor",
    "MjsNumeric": "numeric",
    "MjsText": "text",
    "MjsTuple": "tuple",
    "MjsKey": "key",
    "MjsEquality": "eq",
    "MjsExclude": "exclude",
    "MjsSkin": "skin",
    "MjsMaterial": "mat",
}
# The fields of Data that have one row for each element, but not its prefix.
_UNPREFIXED = {
    "body": (
        *("xpos", "xquat", "xmat", "xipos", "ximat", "xfrc_applied", "cvel", "cacc", "cinert"),
        *("subtree_com", "subtree_linvel", "subtree_angmom", "cfrc_int", "cfrc_ext"),
    ),
    "jnt": ("xanchor", "xaxis"),
    "actuator": ("ctrl",),
}


class _Bound:
    def __init__(self, model: Any, elements: Any) -> None:
        specs = [elements] if isinstance(elements, mujoco.MjStruct) else list(elements)
        kinds = {type(spec).__name__ for spec in specs}
        if len(kinds) != 1 or not kinds <= _PREFIXES.keys():
            raise ValueError(f"bind needs elements of an MjSpec, all of one kind, but got {sorted(kinds)}")
        if any(spec.signature != model.signature for spec in specs):
            raise ValueError("the signature of this MjSpec is not the model's; compile and put it again")
        if any(spec.id < 0 for spec in specs):
            raise KeyError("an element has no id, so the MjSpec has not been compiled since it was added")
        self._model = model
        self._kind = _PREFIXES[kinds.pop()]
        self._ids = np.array([spec.id for spec in specs])

    def _rows(self, rows: np.ndarray, batch_rank: int) -> tuple[Any, ...]:
        """An index that, for a single element with a single row, drops the axis."""
        is_single = len(self._ids) == len(rows) == 1
        return (*[slice(None)] * batch_rank, int(rows[0]) if is_single else rows)


class BoundModel(_Bound):
    """Its attributes are the model's fields for some elements, without the prefix of their kind."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        field = f"{self._kind}_{name}"
        array = getattr(self._model, field)
        rank = 3 if field == "cam_mat0" else self._model._structure.field(field).ndim
        return array[self._rows(self._ids, array.ndim - rank)]


class BoundData(_Bound):
    """Its attributes are the data's fields for some elements, without the prefix of their kind."""

    def __init__(self, data: Any, model: Any, elements: Any) -> None:
        super().__init__(model, elements)
        self._data = data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        field, index = self._located(name)
        return getattr(self._data, field)[index]

    def set(self, name: str, value: ArrayLike) -> Any:
        """The Data, with these elements' entries of one field replaced.

        Args:
            name: the field, without the prefix of the elements' kind.
            value: the new entries.

        Returns:
            The new Data.
        """
        if name == "sensordata":
            raise AttributeError("sensordata is read-only")
        field, index = self._located(name)
        array, value = jnp.asarray(getattr(self._data, field)), jnp.asarray(value)
        part = array[index]
        value = value.reshape(part.shape) if value.size == part.size else jnp.broadcast_to(value, part.shape)
        return self._data.replace(**{field: array.at[index].set(value)})

    def _located(self, name: str) -> tuple[str, tuple[Any, ...]]:
        field, rows = self._field_and_rows(name)
        return field, self._rows(rows, self._data.qpos.ndim - 1)

    def _field_and_rows(self, name: str) -> tuple[str, np.ndarray]:
        model, kind, ids = self._model, self._kind, self._ids
        if kind == "sensor" and name == "sensordata":
            return name, _runs(model.sensor_adr[ids], model.sensor_dim[ids])
        if kind == "jnt" and name == "qpos":
            return name, _runs(
                model.jnt_qposadr[ids], [JointType(x).qpos_width() for x in model.jnt_type[ids]]
            )
        if kind == "jnt" and name.startswith(("qvel", "qacc", "qfrc_", "cdof")):
            return name, _runs(model.jnt_dofadr[ids], [JointType(x).dof_width() for x in model.jnt_type[ids]])
        if kind == "body" and name in ("mocap_pos", "mocap_quat"):
            if (model.body_mocapid[ids] < 0).any():
                raise AttributeError(f"{name} is only for mocap bodies")
            return name, model.body_mocapid[ids]
        if name in _UNPREFIXED.get(kind, ()):
            return name, ids
        return f"{'ten' if kind == 'tendon' else kind}_{name}", ids


def _runs(starts: np.ndarray, lengths: Any) -> np.ndarray:
    return np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths)])
