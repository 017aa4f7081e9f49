"""Checks of input. Values are checked wherever they are known; under jit only shapes are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

POSITIVE = (lambda x: x > 0, "positive")
NOT_NEGATIVE = (lambda x: x >= 0, "zero or more")


def numbers(name: str, value: Any, dtype: Any) -> jax.Array:
    if value is None:
        raise ValueError(f"{name} is None but must be given; `read` leaves out what a file has no column for")
    try:
        with np.errstate(over="ignore"):
            return jnp.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def known(value: Any) -> np.ndarray | None:
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _first(name: str, values: np.ndarray, bad: np.ndarray) -> str:
    place = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
    return f"{name}{list(place) if place else ''} is {values[place]:g}"


def require_shape(name: str, value: Any, shape: tuple[int, ...], reason: str) -> None:
    if np.shape(value) != shape:
        raise ValueError(f"{name} has shape {np.shape(value)} but must have shape {shape}: {reason}")


def require(name: str, value: Any, accept: Any = None, rule: str = "") -> None:
    """Refuses values that are not finite, or that `accept` rejects."""
    if (values := known(value)) is None:
        return
    if (bad := ~np.isfinite(values)).any():
        raise ValueError(f"{_first(name, values, bad)}; every value must be finite in {values.dtype}")
    if accept and (bad := ~accept(values)).any():
        raise ValueError(f"{_first(name, values, bad)} but must be {rule}")


def require_direction(name: str, value: Any, where: str) -> None:
    if value is not None and (values := known(value)) is not None and not values.any():
        raise ValueError(f"{name} is zero; it must point {where}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | np.integer) and value >= least):
        raise ValueError(f"{name} is {value!r} but must be a whole number, at least {least}")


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
