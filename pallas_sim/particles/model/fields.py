"""Fields of the user's own, such as a temperature: from what a user gives to what records hold."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.shapes import Wall

Fields = dict[str, Array]
Digits = dict[str, Twofold]  # fields with their low parts

# Colours, columns of files and the keys of a scene would confuse a field of such a name with these.
_TAKEN = "r v a omega alpha rad mass frozen ID material active clump speed time x y z".split()  # noqa: SIM905


def _mapping(name: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} is {given!r:.60} but must be a dict, such as {{'temperature': 293.0}}")
    return given


def declared(given: Any) -> Fields | None:
    """A system's fields, each with the value that a grain has unless it is given another."""
    fields = {}
    for name, value in _mapping("fields", given).items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) or name in _TAKEN:
            raise ValueError(
                f"a field cannot be called {name!r}; use letters, digits and _, "
                f"and none of {', '.join(_TAKEN)}"
            )
        fields[name] = checks.quantity(f"fields[{name!r}]", value)
    return fields or None


def require_known(owner: str, given: Any, known: Mapping[str, Any] | None) -> None:
    for name in _mapping(owner, given):
        if name not in (known or ()):
            there = f"the fields are {', '.join(known)}" if known else "there are no fields"
            raise ValueError(f"{owner} has {name!r}, but {there}; give make_system fields={{{name!r}: ...}}")


def _for_each(name: str, value: Any, rows: tuple[int, ...], item: tuple[int, ...]) -> Twofold:
    name = f"fields[{name!r}]"
    checks.require_not_flags(name, value)
    number = in_two_parts(name, value)
    if number.high.shape in ((), item):
        number = jax.tree.map(lambda part: jnp.broadcast_to(part, (*rows, *item)), number)
    checks.require_shape(
        name, number.high, (*rows, *item), "it has one value for all grains, or one for each"
    )
    checks.require(name, number.high)
    return number


def for_grains(given: Any, defaults: Fields | None, count: int) -> Digits | None:
    """Every field for `count` new grains."""
    given = {} if given is None else given
    require_known("fields", given, defaults)
    if not defaults:
        return None
    return {name: _for_each(name, given.get(name, x), (count,), x.shape) for name, x in defaults.items()}


def changed(old: Digits | None, given: Any, rows: tuple[int, ...]) -> Digits:
    """With some fields set anew. An element that is given back as it was shown keeps its hidden digits."""
    if old is None:
        return {
            name: _for_each(name, x, rows, np.shape(x)[len(rows) :])
            for name, x in _mapping("fields", given).items()
        }
    require_known("fields", given, old)
    fields = dict(old)
    for name, value in given.items():
        before = old[name]
        new = _for_each(name, value, rows, before.high.shape[len(rows) :]).astype(before.high.dtype)
        if new.low is not None and before.low is not None:
            new = new.replace(low=jnp.where((new.high == before.high) & (new.low == 0), before.low, new.low))
        fields[name] = new
    return fields


def parts(fields: Digits | None) -> tuple[Fields | None, Fields | None]:
    """The high parts and the low ones."""
    if fields is None:
        return None, None
    lows = {name: x.low for name, x in fields.items() if x.low is not None}
    return {name: x.high for name, x in fields.items()}, lows or None


def whole(highs: Fields | None, lows: Fields | None) -> Digits | None:
    """Undoes `parts`."""
    if highs is None:
        return None
    return {name: Twofold(x, jax.lax.stop_gradient((lows or {}).get(name))) for name, x in highs.items()}


def of_walls(walls: Sequence[Wall], defaults: Fields | None) -> dict[str, tuple[Array, Array]] | None:
    """For each field that any wall holds: (walls,) which do, and (walls, ...) at what value."""
    tables = {}
    for name, default in (defaults or {}).items():
        values = [(wall.fields or {}).get(name) for wall in walls]
        if any(holds := [x is not None for x in values]):
            column = [default if x is None else jnp.broadcast_to(x, default.shape) for x in values]
            tables[name] = jnp.array(holds), jnp.stack(column)
    return tables or None


def check_shapes(defaults: Fields | None, walls: Sequence[Wall]) -> None:
    for name, default in (defaults or {}).items():
        if default.ndim > 1 or not default.size:
            raise ValueError(f"fields[{name!r}] has shape {default.shape} but must be a number or a vector")
    for k, wall in enumerate(walls):
        require_known(f"walls[{k}].fields", wall.fields or {}, defaults)
        for name, value in (wall.fields or {}).items():
            shape = defaults[name].shape if defaults and np.ndim(value) else ()
            checks.require_shape(f"walls[{k}].fields[{name!r}]", value, shape, "so has the system's field")


def check_fit(fields: Fields | None, defaults: Fields | None, count: int) -> None:
    if set(fields or ()) != set(defaults or ()):
        raise ValueError(
            f"the state has the fields {sorted(fields or ())} but the system has {sorted(defaults or ())}; "
            "make the state with this system, or give either the other's with replace(fields=...)"
        )
    for name, default in (defaults or {}).items():
        assert fields is not None
        reason = (
            f"in the system it has shape {default.shape}, which is that of one grain's value; "
            "values for each grain go to make_state"
        )
        checks.require_shape(f"state.fields[{name!r}]", fields[name], (count, *default.shape), reason)
