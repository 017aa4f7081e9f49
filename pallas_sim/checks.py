"""Checks of input. Values are checked wherever they are known; under jit only shapes are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

MOST_STEPS = 2**31 - 1
POSITIVE = (lambda x: x > 0, "positive")
NOT_NEGATIVE = (lambda x: x >= 0, "zero or more")
_CURES = {
    "particles.Slabs": "; particles.join makes one state of slabs",
    "rigid.Frame": "; to keep whole states, give the rollout record=lambda state: state",
}


def _unfit(value: Any) -> str | None:
    """What a value holds that a cast would silently turn into other numbers."""
    if isinstance(value, list | tuple):
        return next(filter(None, (_unfit(x) for x in value if type(x) not in (float, int))), None)
    if np.ma.is_masked(value):
        return "masked entries; fill them in or leave those rows out"
    if isinstance(value, jax.Array):
        kind = "c" if jnp.iscomplexobj(value) else "f"
    else:
        value = np.asarray(value)
        kind = value.dtype.kind
    if kind == "O":
        return _unfit([x for x in value.ravel() if isinstance(x, str | bytes | complex)])
    kinds = {"U": "text", "S": "text", "c": "complex numbers", "m": "durations", "M": "dates"}
    return f"{kinds[kind]}; give plain numbers" if kind in kinds else None


def require_real(name: str, value: Any) -> None:
    if problem := _unfit(value):
        raise ValueError(f"{name} holds {problem}")


def numbers(name: str, value: Any, dtype: DTypeLike) -> jax.Array:
    """The array that `value` means. A cast to integers or flags must change nothing."""
    if value is None:
        raise ValueError(f"{name} is None but must be given; `read` leaves out what a file has no column for")
    require_real(name, value)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            result = jnp.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    is_cast = result.dtype.kind != "f" and getattr(value, "dtype", None) != result.dtype
    if is_cast and not is_traced(value):
        rule = "True or False" if result.dtype == bool else f"a whole number that fits {result.dtype}"
        with np.errstate(invalid="ignore"):
            require(name, np.asarray(value, float), lambda x: x == x.astype(result.dtype), rule)
    return result


def quantity(name: str, value: Any, dtype: DTypeLike = float) -> jax.Array:
    """As `numbers`, for an amount of something, which True and False are not."""
    result = numbers(name, value, dtype)
    require_not_flags(name, value)
    return result


def require_not_flags(name: str, value: Any) -> None:
    if isinstance(value, bool) or getattr(value, "dtype", None) == np.dtype(bool):
        raise TypeError(f"{name} is True or False but must be a number")


def flags(name: str, value: Any) -> np.ndarray:
    """Static ones. Any text would count as true, "False" too."""
    given = np.asarray(value)
    if given.dtype.kind not in "biuf" or not np.isin(given, (0, 1)).all():
        raise TypeError(f"{name} is {value!r} but must be True or False")
    return given.astype(bool)


def flag(name: str, value: Any) -> bool:
    require_shape(name, value, (), "it is True or False")
    return bool(flags(name, value))


def known(value: Any) -> np.ndarray | None:
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _first(name: str, values: np.ndarray, bad: np.ndarray) -> str:
    place = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
    return f"{name}{list(place) if place else ''} is {values[place]:g}"


def require_shape(name: str, value: Any, shape: tuple[int, ...], reason: str) -> None:
    if np.shape(value) != shape:
        raise ValueError(f"{name} has shape {np.shape(value)} but must have shape {shape}: {reason}")


def require(
    name: str, value: Any, accept: Callable[[np.ndarray], np.ndarray] | None = None, rule: str = ""
) -> None:
    """Refuses values that are not finite, or that `accept` rejects."""
    if (values := known(value)) is None:
        return
    if (bad := ~np.isfinite(values)).any():
        raise ValueError(f"{_first(name, values, bad)}; every value must be finite in {values.dtype}")
    if accept and (bad := ~accept(values)).any():
        raise ValueError(f"{_first(name, values, bad)} but must be {rule}")


def require_positive_number(name: str, value: Any) -> None:
    """One that is known on the host."""
    require_real(name, value)
    require_not_flags(name, value)
    require_shape(name, value, (), "it is one number")
    require(name, float(value), *POSITIVE)


def require_direction(name: str, value: Any, where: str) -> None:
    if value is not None and (values := known(value)) is not None and not values.any():
        raise ValueError(f"{name} is zero; it must point {where}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | np.integer) and value >= least):
        raise ValueError(f"{name} is {value!r} but must be a whole number, at least {least}")


def require_steps(name: str, value: Any) -> None:
    """A number of steps, which may be traced. It is counted in int32."""
    is_whole = isinstance(value, int) or np.issubdtype(getattr(value, "dtype", float), np.integer)
    if isinstance(value, bool) or not is_whole or np.ndim(value):
        raise ValueError(f"{name} is {value!r} but must be a whole number of steps, 0 or more")
    if not is_traced(value) and not 0 <= int(value) <= MOST_STEPS:
        raise ValueError(
            f"{name} is {int(value)} but must be a whole number of steps, from 0 to {MOST_STEPS:,}"
        )


def kind_of(thing: object) -> str:
    """As users write it, such as "mpm.System"."""
    root, package, *_ = f"{type(thing).__module__}.".split(".")
    return f"{package}.{type(thing).__name__}" if root == "pallas_sim" else type(thing).__name__


def wrong_pair(package: str, state: object, system: object) -> TypeError:
    """Several packages have a State and a System, so the message tells them apart."""
    found = kind_of(state), kind_of(system)
    message = f"expected (state, system), {package}.State and {package}.System, but got {', '.join(found)}"
    if package != "coupling" and {"coupling.State", "coupling.System"} & set(found):
        part = "robot" if package == "rigid" else "medium"
        return TypeError(f"{message}; use coupling's own call, or pass state.{part} and system.{part}")
    return TypeError(message + _CURES.get(found[0], ""))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_host(what: str, *trees: Any) -> None:
    if is_traced(*trees):
        raise TypeError(f"{what} reads values on the host; call it outside jit, grad and vmap")


def not_positive(name: str, value: Any) -> str | None:
    values = known(value)
    if values is None or not (values <= 0).any():
        return None
    return f"{_first(name, values, values <= 0)} but must be positive"


def box_too_small(period: Any, rad: Any) -> str | None:
    """Two grains must not be able to touch on both sides at once, nor one grain to touch itself."""
    periods, radii = known(period), known(rad)
    if periods is None or radii is None or not radii.size:
        return None
    least = 2 * np.sort(radii, axis=-1)[..., -2:].sum(axis=-1, keepdims=True)
    if not (bad := (periods > 0) & (periods < least)).any():
        return None
    return (
        f"{_first('box_length', periods, bad)}, too small for these grains: a periodic axis must be at least "
        f"{least.max():g} long, the two largest diameters together; enlarge the box or make that axis open"
    )
