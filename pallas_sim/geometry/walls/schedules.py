"""Motions that a wall can follow. Each gives its travel: a shift, and then an angle, in one vector."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.digits import Lows, Precise, in_two_parts
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.geometry.walls.formulas import evaluate
from pallas_sim.pytree import Struct, static


def travel_size(dim: int) -> int:
    return 6 if dim == 3 else 3


def _travel(shift: Array | None, angle: Array | None, dim: int, like: Array) -> Array:
    shift = jnp.zeros(dim) if shift is None else shift
    angle = jnp.zeros(spin_shape(dim)) if angle is None else angle
    return jnp.concatenate([shift.astype(like.dtype), angle.astype(like.dtype).reshape(-1)])


class Schedule(Struct):
    def _at(self, time: Twofold, dim: int) -> tuple[Array, Array]:
        """The travel at a time, and its rate."""
        raise NotImplementedError

    def _as_arrays(self) -> Self:
        raise NotImplementedError

    def _check_shapes(self, name: str, dim: int) -> None:
        raise NotImplementedError

    def _check_values(self, name: str) -> None:
        """Refuses what describes no motion."""

    def _fastest(self, dim: int) -> np.ndarray:
        """The greatest rate of each part of the travel, as far as is known in advance."""
        raise NotImplementedError


class _Function(Schedule):
    """One that is worked out from the time."""

    def _shift_and_angle(self, time: Array) -> tuple[Array | None, Array | None]:
        raise NotImplementedError

    def _at(self, time: Twofold, dim: int) -> tuple[Array, Array]:
        def travel(t: Array) -> Array:
            return _travel(*self._shift_and_angle(t), dim, t)

        return jax.jvp(travel, (time.high,), (jnp.ones_like(time.high),))

    def _as_arrays(self) -> Self:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self)

    def _check_shapes(self, name: str, dim: int) -> None:
        found = jax.eval_shape(type(self)._shift_and_angle, self, jnp.zeros(()))
        shift, angle = (getattr(x, "shape", None) for x in found)
        if shift not in ((dim,), None) or angle not in (spin_shape(dim), None) or shift is angle is None:
            raise ValueError(
                f"{name} gives shape {shift if angle is None else (shift, angle)} but must give a shift of "
                f"shape {(dim,)}, or that and an angle of shape {spin_shape(dim)}"
            )

    def _fastest(self, dim: int) -> np.ndarray:
        return np.nan_to_num(np.abs(self._at(Twofold(jnp.zeros(())), dim)[1]), posinf=0)


class Motion(_Function):
    """A wall's motion as any function of time. The wall moves by as much as the result changes.

    Attributes:
        function: `function(time, params)`, or `function(time)` without `params`, in `jax.numpy`. It returns
            the (dim,) shift in m, or that and the angle turned about the pivot: a (3,) rotation vector, or a
            number in 2D, in rad.
        params: any pytree of numbers. They can be changed without compiling, and differentiated.
    """

    function: Callable[..., Any] = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"motion.function is {self.function!r:.60} but must be a function of time")

    def _shift_and_angle(self, time: Array) -> tuple[Array | None, Array | None]:
        result = self.function(time) if self.params is None else self.function(time, self.params)
        is_pair = isinstance(result, tuple) and len(result) == 2
        is_pair = is_pair and (result[0] is None or jnp.asarray(result[0]).ndim > 0)
        shift, angle = (
            None if x is None else jnp.asarray(x) for x in (result if is_pair else (result, None))
        )
        return shift, angle


class Formulas(_Function):
    """A motion that a scene file gives as text, with a formula for each component."""

    shift: tuple[str, ...] | None = static()
    angle: tuple[str, ...] | str | None = static()

    def _shift_and_angle(self, time: Array) -> tuple[Array | None, Array | None]:
        def value(texts: Any) -> Array | None:
            return None if texts is None else jnp.asarray(jax.tree.map(lambda x: evaluate(x, time), texts))

        return value(self.shift), value(self.angle)


class _Numeric(Schedule, Precise):
    """One that consists of numbers."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        kept = {name: low for name, low in (self._low or {}).items() if name not in changes}
        return super().replace(**changes, _low=kept or None)._as_arrays()

    def _precise_fields(self) -> tuple[str, ...]:
        return tuple(name for name, x in vars(self).items() if x is not None and name != "_low")

    def _as_arrays(self) -> Self:
        given = {name: self._as_given(name) for name in self._precise_fields()}
        return self._with_precise(
            **{
                name: in_two_parts(f"motion.{name}", x.high if x.low is None else x)
                for name, x in given.items()
            }
        )

    def _require_shapes(self, name: str, shapes: dict[str, tuple[int, ...]], reason: str) -> None:
        for field in self._precise_fields():
            checks.require_shape(f"{name}.{field}", getattr(self, field), shapes[field], reason)


class Oscillation(_Numeric):
    """A wall's motion as sin(2 pi frequency time + phase), from where the wall is described.

    Attributes:
        frequency: in Hz.
        amplitude: (dim,) of the shift, in m.
        angle: (3,), or a number in 2D: the amplitude of the turn about the pivot, in rad.
        phase: in rad. With 0 the wall starts at full speed in the middle of its swing, and with -pi/2 at
            rest at one end.
    """

    frequency: Any
    amplitude: Any = None
    angle: Any = None
    phase: Any = 0.0
    _low: Lows | None = None

    def _at(self, time: Twofold, dim: int) -> tuple[Array, Array]:
        cycles = time * self._as_given("frequency").astype(time.high.dtype)
        phase = 2 * np.pi * (cycles - jnp.round(cycles.high)).high + self.phase
        size = _travel(self.amplitude, self.angle, dim, time.high)
        return size * jnp.sin(phase), size * (2 * np.pi * self.frequency * jnp.cos(phase))

    def _check_shapes(self, name: str, dim: int) -> None:
        if self.amplitude is None and self.angle is None:
            raise ValueError(f"{name} needs an amplitude, an angle or both")
        shapes = {"frequency": (), "amplitude": (dim,), "angle": spin_shape(dim), "phase": ()}
        self._require_shapes(name, shapes, f"the simulation is in {dim}D")

    def _check_values(self, name: str) -> None:
        checks.require(f"{name}.frequency", self.frequency, *checks.NOT_NEGATIVE)

    def _fastest(self, dim: int) -> np.ndarray:
        return np.abs(2 * np.pi * self.frequency * _travel(self.amplitude, self.angle, dim, self.frequency))


class Trajectory(_Numeric):
    """A wall's motion as a table. It moves evenly from each row to the next, and rests before and after.

    Attributes:
        times: (rows,) increasing, in s.
        shift: (rows, dim) in m. Only the changes count, so they may also be the places of any of its points.
        angle: (rows, 3) rotation vectors about the pivot, or (rows,) in 2D, in rad.
    """

    times: Any
    shift: Any = None
    angle: Any = None
    _low: Lows | None = None

    def _at(self, time: Twofold, dim: int) -> tuple[Array, Array]:
        column = {name: self._as_given(name).astype(time.high.dtype) for name in self._precise_fields()}
        times = column.pop("times")
        k = jnp.searchsorted(times.high[1:-1], time.high, side="right", method="scan_unrolled")
        since, span = (time - times[k]).high, (times[k + 1] - times[k]).high

        def change(first: Array | int, last: Array) -> Array:
            parts = {name: (x[last] - x[first]).high for name, x in column.items()}
            return _travel(parts.get("shift"), parts.get("angle"), dim, time.high)

        rate = change(k, k + 1) / span
        is_under_way = (since >= 0) & (since < span)
        return change(0, k) + rate * jnp.clip(since, 0, span), jnp.where(is_under_way, rate, 0)

    def _check_shapes(self, name: str, dim: int) -> None:
        if self.shift is None and self.angle is None:
            raise ValueError(f"{name} needs a shift, an angle or both")
        if np.ndim(self.times) != 1 or (rows := len(self.times)) < 2:
            raise ValueError(f"{name}.times must be a list of two or more times")
        shapes = {"times": (rows,), "shift": (rows, dim), "angle": (rows, *spin_shape(dim))}
        self._require_shapes(name, shapes, f"there are {rows} times, and the simulation is in {dim}D")

    def _check_values(self, name: str) -> None:
        if not checks.is_traced(self.times) and (back := np.diff(self.times) <= 0).any():
            k = int(back.argmax()) + 1
            raise ValueError(
                f"{name}.times[{k}] is {np.asarray(self.times)[k]:g} but must be later than the one before"
            )

    def _fastest(self, dim: int) -> np.ndarray:
        def steepest(x: Array | None) -> Any:
            return None if x is None else np.abs(np.diff(x, axis=0).T / np.diff(self.times)).max(-1)

        return np.asarray(_travel(steepest(self.shift), steepest(self.angle), dim, self.times))


def as_schedules(given: Any) -> Schedule | tuple[Schedule, ...]:
    """What a user gave as a wall's motion."""
    if isinstance(given, list | tuple) and given and not any(isinstance(x, list | tuple) for x in given):
        return tuple(map(_as_schedule, given))
    return _as_schedule(given)


def _as_schedule(given: Any) -> Schedule:
    if not isinstance(given, Schedule) and (not callable(given) or isinstance(given, type)):
        raise TypeError(
            f"motion is {given!r:.60} but must be a function of time, a particles.Motion, Oscillation or "
            "Trajectory, or a list of those"
        )
    return (given if isinstance(given, Schedule) else Motion(given))._as_arrays()
