"""Which fields of an MjModel are leaves of a Model, and the static part that holds all the others."""

import copy
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_sim import rigid
from pallas_sim.kernels import outside_traces
from pallas_sim.mjx.enums import mujoco
from pallas_sim.rigid.model.system import System, declared_leaves

_EMPTY = mujoco.MjModel.from_xml_string("<mujoco/>")


def _fields(owner: object, kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(owner) if name[0] != "_" and isinstance(getattr(owner, name), kind))


_ARRAYS = _fields(_EMPTY, np.ndarray)
_REALS = {name for name in _ARRAYS if getattr(_EMPTY, name).dtype.kind == "f"}

# The leaves that a System has too. MJX keeps keyframes and the size of a height field in NumPy.
SIMULATED = tuple(
    name
    for name in declared_leaves(System)
    if name in _REALS and not name.startswith(("key_", "hfield_size"))
)
# MJX's other leaves: constants that MuJoCo's compiler has derived, cameras, and looks.
_OTHERS = """
    body_invweight0 dof_invweight0 tendon_invweight0 tendon_length0 body_subtreemass dof_M0 geom_aabb
    geom_rbound geom_fluid tendon_armature actuator_cranklength actuator_acc0 actuator_lengthrange
    cam_poscom0 cam_pos0 cam_mat0 cam_fovy cam_sensorsize cam_intrinsic
    geom_matid geom_rgba mat_rgba mat_texid mat_emission mat_specular mat_shininess
    light_type light_active light_castshadow light_pos light_dir light_poscom0 light_pos0 light_dir0
    light_cutoff light_ambient light_attenuation light_diffuse light_exponent light_specular
"""
LEAVES = tuple(dict.fromkeys([*SIMULATED, *_OTHERS.split()]))

# These follow from leaves, so they would keep models that differ only in their leaves from being stacked.
_UNLISTED = ("bvh_", "dof_length", "actuator_length0", "nbuffer", "narena")
STATIC = frozenset(
    name
    for name in (*_ARRAYS, *_fields(_EMPTY, int | bytes))
    if name not in LEAVES and not name.startswith(_UNLISTED)
)

Choices = tuple[tuple[str, float], ...]  # the static options, by name


class Structure:
    """The static fields of a Model, as a private copy of the MjModel. Equal contents share compiled code."""

    def __init__(self, model: Any) -> None:
        self._model = copy.copy(model)
        self._signature = model.signature
        self._systems: dict[Choices, System] = {}

    def field(self, name: str) -> Any:
        """An array is read-only, since a change in place would not reach code that is already compiled."""
        value = self._signature if name == "signature" else getattr(self._model, name)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
        return value

    def with_fields(self, changes: Mapping[str, Any]) -> "Structure":
        changed = Structure(self._model)
        changed._signature = self._signature
        for name, value in changes.items():
            old = getattr(changed._model, name)
            if not isinstance(old, np.ndarray):
                raise ValueError(f"{name} cannot be replaced; change the MjModel, and call put_model again")
            if isinstance(value, jax.core.Tracer) or np.shape(value) != old.shape:
                raise ValueError(
                    f"{name} is static, as in MJX, so it takes a NumPy array of shape {old.shape} and cannot "
                    f"be traced or batched, but this is a {type(value).__name__} of shape {np.shape(value)}"
                )
            old[...] = value
        return changed

    def system(self, choices: Choices = ()) -> System:
        """The System as it was loaded, on the host, with these static options."""
        choices = tuple((name, value) for name, value in choices if value != getattr(self._model.opt, name))
        if choices not in self._systems:
            model = copy.copy(self._model) if choices else self._model
            for name, value in choices:
                setattr(model.opt, name, value)
            with outside_traces(), jax.enable_x64(True):
                self._systems[choices] = jax.device_get(rigid.load(model))
        return self._systems[choices]

    def state_size(self, spec: int) -> int:
        return mujoco.mj_stateSize(self._model, spec)

    def name_of(self, kind: int, number: int) -> str | None:
        return mujoco.mj_id2name(self._model, kind, number)

    def number_of(self, kind: int, name: str) -> int:
        return mujoco.mj_name2id(self._model, kind, name)

    @functools.cached_property
    def _digest(self) -> bytes:
        system = self.system()
        digest = hashlib.sha256(system.topology._cache_key() + bytes([system.opt.float64]))
        for name in sorted(STATIC):
            value = self.field(name)
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
        return digest.digest()

    def _cache_key(self) -> bytes:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._digest == other._digest)

    def __repr__(self) -> str:
        return f"Structure(nq={self._model.nq}, nbody={self._model.nbody}, digest={self._digest.hex()[:8]})"
