"""The state of one environment or of many, and how to make and reset it."""

import dataclasses
import enum
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.health import Buffer, Monitored, on_host
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.topology import Topology

BLOWN_UP = 1e10  # MuJoCo's mjMAXVAL
FARTHEST = 100.0  # m from the anchor, where float32 rounds positions to about 10 micrometres

_INTERNAL = ("_time_parts", "_qpos_parts", "_precision_loss")
# The fields of Data, which those who know mjData look for in a State.
_REPORTED = ("qacc", "act_dot", "sensordata", "contact", "cinert", "cvel", "cdof", "cdof_dot", "solver_niter")
_REPORTED_PREFIXES = ("x", "geom_x", "site_x", "subtree_", "ten_", "actuator_", "qfrc_", "qacc_")
_USE_FLOAT64 = "compute in float64, with system.replace(opt=system.opt.replace(float64=True))"


class PrecisionLoss(enum.IntEnum):
    """The bits of `State._precision_loss`: ways in which float32 has fallen short in some step."""

    MASS_MATRIX = 1
    DISTANCE = 2


def is_sane(vector: Array) -> Array:
    return jnp.all(jnp.abs(vector) < BLOWN_UP, axis=-1)


class Frame(Struct):
    """What `ps.rollout` records of a `State` by default. Each field leads with the frames.

    Attributes:
        time: as in the state.
        qpos: as in the state.
        qvel: as in the state.
        act: as in the state.
        ctrl: as in the state.
        mocap_pos: as in the state.
        mocap_quat: as in the state.
        ncon: as in the state.
        diverged: as in the state.
    """

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    ctrl: Array
    mocap_pos: Array
    mocap_quat: Array
    ncon: Array
    diverged: Array


class State(Struct, Monitored):
    """All that changes as a robot moves, from `make_state`. The fields mean what those of mjData do.

    Shapes are those of one environment; with `n_envs`, every field leads with that axis. A field other than
    `qpos` may also be given once for all environments. Controls, applied forces and mocap poses stay as they
    are until they are replaced.

    In float32 the state also keeps the digits of `time` and `qpos` that their arrays have no room for, so
    that no step is too small to count.

    Attributes:
        time: () the clock, in s.
        qpos: (nq,) the joints' positions: m for a slide, rad for a hinge, a quaternion (w, x, y, z) for a
            ball joint, and a position in m followed by a quaternion for a free joint.
        qvel: (nv,) the joints' velocities, in m/s or rad/s. A free joint has its linear velocity along the
            world's axes, and then its angular velocity along the body's.
        act: (na,) the activations of actuators with dynamics, in the units of their controls.
        ctrl: (nu,) the controls. Each actuator's gain sets the unit.
        qfrc_applied: (nv,) an extra force on each DoF, in N or N m.
        xfrc_applied: (nbody, 6) an extra force in N and torque in N m on each body, along the world's axes,
            at its centre of mass.
        mocap_pos: (nmocap, 3) the positions of the mocap bodies, in m.
        mocap_quat: (nmocap, 4) their orientations, as (w, x, y, z).
        eq_active: (neq,) bool, whether each equality constraint acts.
        qacc_warmstart: (nv,) the last step's acceleration, from which the next solve starts.
        ncon: () int32, the number of contacts in the last step.
        contacts_needed: () int32, the most contacts in any step so far. If it is above `max_contacts`, some
            were dropped, and `ps.check` says so.
        diverged: () bool, set once a position, velocity, activation or acceleration is NaN or beyond 1e10.
            It stays set until `reset`.
        max_contacts: the room for contacts in each environment. It is static, so a change recompiles.
        history: (nhistory,) the samples that delayed sensors and actuators keep, or None if the model has no
            such. Its times count in steps from now; `to_mujoco` gives it in MuJoCo's form.
    """

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    ctrl: Array
    qfrc_applied: Array
    xfrc_applied: Array
    mocap_pos: Array
    mocap_quat: Array
    eq_active: Array
    qacc_warmstart: Array
    ncon: Array
    contacts_needed: Array
    diverged: Array
    max_contacts: int = static()
    history: Array | None = dataclasses.field(default=None, kw_only=True)
    # If these are not given, `__post_init__` makes them.
    _time_parts: Array = None  # type: ignore[assignment]  # (2,) see `digits`
    _qpos_parts: Array = None  # type: ignore[assignment]  # (nq, 2)
    _precision_loss: Array = None  # type: ignore[assignment]  # () int32, the bits of PrecisionLoss

    def __post_init__(self) -> None:
        if self._time_parts is None and self._qpos_parts is None and self._precision_loss is None:
            vars(self).update(_fresh_internals(self.qpos, self.diverged))

    if not TYPE_CHECKING:  # or else type checkers would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            message = f"a State has no {name}"
            if name in _REPORTED or name.startswith(_REPORTED_PREFIXES):
                message += (
                    ". Poses, forces, contacts and sensors are in a Data: get one with "
                    "state, data = rigid.step_with_data(state, system), or rigid.forward(state, system)"
                )
            raise AttributeError(message, name=name, obj=self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: new values by field name. A `time` or a `qpos` in float64, as a NumPy array or as
                Python numbers, keeps its digits even if the state is float32.

        Returns:
            The new state.
        """
        batch = getattr(changes.get("diverged"), "shape", ())
        if batch and batch != getattr(self.diverged, "shape", batch):  # the caller is making another batch
            changes = _fresh_internals(changes.get("qpos", self.qpos), changes["diverged"]) | changes
        for name in changes.keys() & {"time", "qpos"}:
            key = f"_{name}_parts"
            changes[key] = digits.with_digits_of(changes[name], changes.get(key, getattr(self, key)))
        return super().replace(**changes)

    @property
    def _whole_time(self) -> Twofold:
        return digits.joined(self.time, self._time_parts)

    @property
    def _whole_qpos(self) -> Twofold:
        return digits.joined(self.qpos, self._qpos_parts)

    @property
    def _mocap(self) -> tuple[Array, Array]:
        return self.mocap_pos, self.mocap_quat

    def _headline(self) -> str:
        batch = " x ".join(f"{size:,}" for size in self.qpos.shape[:-1])
        return f"{batch} environments" if batch else f"one environment at {float(self.time):g} s"

    def _buffers(self) -> list[Buffer]:
        return [Buffer("contacts per environment", "max_contacts", self.max_contacts, self.contacts_needed)]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        # Spare room costs little and each new capacity costs a compile, so grow generously.
        wanted = max(64, 2 * needed["max_contacts"]) if "max_contacts" in needed else 0
        return self.replace(max_contacts=max(self.max_contacts, wanted))

    def _must_be_finite(self) -> Self:
        # What is not finite in the parts either shows in the fields too, or no longer counts.
        return self.replace(_time_parts=None, _qpos_parts=None)

    def _faults(self) -> list[str]:
        diverged, loss = np.broadcast_arrays(on_host(self.diverged), on_host(self._precision_loss))
        is_ill = (loss & PrecisionLoss.MASS_MATRIX) != 0
        is_far = (loss & PrecisionLoss.DISTANCE) != 0
        doubts = {
            "the mass matrix is too ill-conditioned for float32, so accelerations are inexact": is_ill,
            f"bodies are over {FARTHEST:g} m apart, too far for float32 to place them all exactly": is_far,
        }
        for doubt, holds in doubts.items():
            if (sound := holds & ~diverged).any():
                warnings.warn(f"in {_which(sound)} {doubt}; {_USE_FLOAT64}", RuntimeWarning, stacklevel=3)
        if not diverged.any():
            return []
        advice = "check the controls and forces, shorten system.opt.timestep, or start again with rigid.reset"
        if (is_ill & diverged).any():
            advice = (
                "the mass matrix is too ill-conditioned for float32, which no shorter time step cures; "
                f"{_USE_FLOAT64}, or give the joints some armature"
            )
        return [f"{_which(diverged)} blew up (see state.diverged); {advice}"]

    def _for_policy(self) -> Self:
        """A healthy environment stands in for any that blew up, whose NaN would reach every weight."""
        if jnp.ndim(self.qpos) != 2 or jnp.ndim(self.qvel) != 2:
            return self
        sick = ~(is_sane(self.qpos) & is_sane(self.qvel))

        def healed(x: Array) -> Array:
            stand_in = jax.lax.stop_gradient(jnp.asarray(x)[jnp.argmin(sick)])
            return jnp.where(sick[:, None], stand_in[None], x)

        fields = {name: getattr(self, name) for name in ("qpos", "qvel", "act", "qacc_warmstart")}
        return self.replace(**{name: healed(x) for name, x in fields.items() if jnp.ndim(x) == 2})

    def _frame(self) -> Frame:
        return Frame(**{name: getattr(self, name) for name in Frame.__annotations__})


class Stepped(Struct):
    """The fields of a State that a step changes."""

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    qacc_warmstart: Array
    ncon: Array
    contacts_needed: Array
    diverged: Array
    _time_parts: Array
    _qpos_parts: Array
    _precision_loss: Array
    history: Array | None

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(**{name: getattr(state, name) for name in cls.__annotations__})

    def into(self, state: State) -> State:
        if getattr(state.diverged, "shape", ()) != getattr(self.diverged, "shape", None):
            return state.replace(**vars(self))
        after = object.__new__(type(state))  # `replace` would take longer than a small robot's step
        vars(after).update(vars(state), **vars(self))
        return after


def _which(mask: np.ndarray) -> str:
    if not mask.ndim:
        return "the simulation"
    return f"{mask.sum()} of {mask.size} environments, first {np.flatnonzero(mask)[:5].tolist()},"


def _fresh_internals(qpos: Any, diverged: Any) -> dict[str, Any]:
    """Zeros, batched and sharded like `diverged`. In a State of other leaves, such as axes, they copy it."""
    if not all(isinstance(x, Array | np.ndarray | np.generic) for x in (qpos, diverged)):
        return dict.fromkeys(_INTERNAL, diverged)
    xp = jnp if isinstance(diverged, Array) else np

    def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        each = xp.zeros_like(diverged, jax.dtypes.canonicalize_dtype(dtype) if xp is jnp else dtype)
        return xp.broadcast_to(each[(..., *[None] * len(shape))], diverged.shape + shape)

    return {
        "_time_parts": zeros((2,), qpos.dtype),
        "_qpos_parts": zeros((*qpos.shape[-1:], 2), qpos.dtype),
        "_precision_loss": zeros((), np.int32),
    }


def field_shapes(tree: Topology) -> dict[str, tuple[int, ...]]:
    """The shape of each public field for one environment."""
    nmocap = len(tree.mocap_bodies)
    return {
        "qpos": (tree.nq,),
        "qvel": (tree.nv,),
        "act": (tree.na,),
        "ctrl": (tree.nu,),
        "qacc_warmstart": (tree.nv,),
        "mocap_pos": (nmocap, 3),
        "mocap_quat": (nmocap, 4),
        "eq_active": tree.eq_active0.shape,
        "qfrc_applied": (tree.nv,),
        "xfrc_applied": (tree.nbody, 6),
        **dict.fromkeys(("time", "ncon", "contacts_needed", "diverged"), ()),
        **({} if tree.history is None else {"history": (len(tree.history.entries),)}),
    }


def field_dtype(name: str, real: DTypeLike) -> DTypeLike:
    if name in ("diverged", "eq_active"):
        return jnp.bool
    return jnp.int32 if name in ("ncon", "contacts_needed") else real
