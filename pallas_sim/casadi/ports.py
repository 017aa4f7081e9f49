"""From the arrays of a call to the nonzeros of CasADi's matrices, and back."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.casadi.manifest import Manifest, Port, shape_text

_SPARE = 1024  # entries: a dense array with more structural zeros than this is handled outside the kernel


def describe(name: str, sparsity: Any, batched: bool, nonzeros: bool) -> Port:
    size = sparsity.size1(), sparsity.size2()
    shape = (sparsity.nnz(),) if nonzeros else size[:1] if size[1] == 1 else size
    rows, columns = sparsity.get_triplet()
    return Port(
        name=name,
        shape=shape,
        size=size,
        nnz=sparsity.nnz(),
        batched=batched,
        rows=tuple(rows),
        columns=tuple(columns),
    )


def chosen_inputs(choice: Any, names: Sequence[str], owner: str) -> set[int]:
    """The positions that `batch_inputs` means."""
    if choice is None:
        return set(range(len(names)))
    found = set()
    for entry in _listed(choice):
        whole = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if not (-len(names) <= entry < len(names) if whole else isinstance(entry, str) and entry in names):
            known = ", ".join(f"{k} or {name!r}" for k, name in enumerate(names)) or "none"
            raise ValueError(f"batch_inputs holds {entry!r}, but the inputs of {owner} are: {known}")
        found.add(operator.index(entry) % len(names) if whole else names.index(entry))
    return found


def chosen_names(choice: Any, names: Sequence[str], owner: str) -> set[str]:
    """The inputs and outputs that `nonzeros` means."""
    if isinstance(choice, bool):
        return set(names) if choice else set()
    for entry in (entries := _listed(choice)):
        if entry not in names:
            raise ValueError(
                f"nonzeros holds {entry!r}, but the inputs and outputs of {owner} are {', '.join(names)}"
            )
    return set(entries)


def _listed(choice: Any) -> list[Any]:
    return list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]


def bind(manifest: Manifest, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One value for each input. Those without nonzeros may be left out, and are then None."""
    names = [port.name for port in manifest.inputs]
    call = f"{manifest.name}({', '.join(names)})"
    if len(args) > len(names):
        raise TypeError(f"{call} takes {len(names)} inputs but got {len(args)}")
    for name in named:
        if name not in names[len(args) :]:
            problem = "got the input {!r} twice" if name in names else "has no input {!r}"
            raise TypeError(f"{call} {problem.format(name)}")
    values = [*args, *(named.get(name) for name in names[len(args) :])]
    if missing := [port.name for port, x in zip(manifest.inputs, values) if x is None and port.nnz]:
        raise TypeError(f"{call} is missing {', '.join(map(repr, missing))}")
    return values


def _spellings(port: Port) -> list[tuple[int, ...]]:
    """The shapes that one item may have: a vector may keep or drop its axis of one, and a scalar both."""
    if port.shape not in (port.size, port.size[:1]) or 1 not in port.size:
        return [port.shape]
    length = math.prod(port.size)
    return [port.shape, (length,), port.size, *([()] if length == 1 else [])]


def count_items(manifest: Manifest, shapes: Sequence[tuple[int, ...] | None]) -> int | None:
    """Checks the shapes of a call. None means one item, given without a leading axis."""
    given = [(port, shape) for port, shape in zip(manifest.inputs, shapes) if shape is not None]
    single = all(shape in _spellings(port) for port, shape in given if port.batched)
    # (1, 1) fits one scalar, but is also the documented form of a batch of one.
    single &= not any(port.batched and shape == (1, *port.shape) for port, shape in given)
    counts: dict[int, str] = {}
    for port, shape in given:
        leads = port.batched and not single
        if shape[leads:] not in _spellings(port) or (leads and not shape):
            raise ValueError(_wrong_shape(manifest, port, shape))
        if leads:
            counts.setdefault(shape[0], port.name)
    if len(counts) > 1:
        (first, one), (second, other), *_ = counts.items()
        raise ValueError(
            f"{manifest.name}: the input {one!r} has {first} items but {other!r} has {second}; "
            "give every batched input the same number"
        )
    return next(iter(counts), None)


def _wrong_shape(manifest: Manifest, port: Port, shape: tuple[int, ...]) -> str:
    hint = ""
    if port.batched and shape in _spellings(port):
        hint = "; to share it between all items, leave it out of batch_inputs"
    elif not port.batched and shape[1:] in _spellings(port):
        hint = "; to give each item its own, add it to batch_inputs"
    elif port.batched and shape[:-1] == port.shape:
        hint = "; items go along the first axis, so transpose it"
    elif port.nnz != math.prod(port.shape) and shape[port.batched :] == (port.nnz,):
        hint = f"; to pass only its nonzeros, import with nonzeros=[{port.name!r}]"
    expected = shape_text(port.shape, port.batched)
    return f"{manifest.name}: the input {port.name!r} has shape {shape}, but {expected} is expected{hint}"


def _places(port: Port) -> np.ndarray:
    """Where each nonzero is in the flattened array of one item."""
    if port.shape == (port.nnz,):
        return np.arange(port.nnz)
    return np.array(port.rows, int) * port.size[1] + np.array(port.columns, int)


def _mostly_empty(port: Port) -> bool:
    """The kernel's code grows with every entry, so it leaves a large sparse matrix to XLA."""
    return math.prod(port.shape) - port.nnz > _SPARE


def entering(port: Port, x: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """An input as the kernel takes it: flat for each item."""
    x = x.reshape(*leading, math.prod(port.shape))
    return x[..., _places(port)] if _mostly_empty(port) else x


def scalars(port: Port, x: jax.Array) -> Sequence[jax.Array]:
    """The nonzeros of one item's input."""
    entries = lax.unstack(x) if port.nnz else ()
    return entries if _mostly_empty(port) else [entries[k] for k in _places(port)]


def stacked(port: Port, nonzeros: Sequence[Any], dtype: np.dtype) -> jax.Array:
    """One item's output, flat."""
    entries = list(nonzeros)
    if not _mostly_empty(port):
        entries = [dtype.type(0)] * math.prod(port.shape)
        for place, value in zip(_places(port), nonzeros):
            entries[place] = value
    return lax.stack(entries) if entries else jnp.zeros(0, dtype)


def leaving(port: Port, y: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """An output of the kernel as the caller gets it."""
    if _mostly_empty(port):
        dense = jnp.zeros((len(y), math.prod(port.shape)), y.dtype)
        y = dense.at[:, _places(port)].set(y, unique_indices=True)
    return y.reshape(*leading, *port.shape)
