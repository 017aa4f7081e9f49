"""Indexing in the form that the kernel compiler turns into plain loads and stores.

JAX wraps every traced index around in case it is negative, and makes a scatter of `x.at[i].set(v)`. Both cost
instructions and tracing time. An `indexed` array takes the same syntax and traces to one bare slice:

    x[i]    x[i, j]    x[i, ds(j, 4)]    x.at[i].set(v)    x.at[ds(i, 3)].add(v)

Its traced indices must not be negative. The loops of `control_flow` make their carries and results `indexed`.
Arithmetic and `jax.numpy` give plain arrays, on which the same syntax means the same at JAX's usual cost.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

Index = Any  # an int, or an int32 scalar
T = TypeVar("T")
Record = TypeVar("Record", bound=tuple)  # a NamedTuple of indices
_Run: Any = type(jax.ds(0, 1))  # a start, which may be traced, and a fixed size


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_position(part: Any) -> bool:
    if isinstance(part, int | np.integer):
        return bool(part >= 0)
    return isinstance(part, _Run) or (isinstance(part, Array) and not part.ndim)


def _is_block(key: tuple[Any, ...]) -> bool:
    """Whether the key is a position on each leading axis, of which the last may be a run."""
    return all(map(_is_position, key)) and not any(isinstance(part, _Run) for part in key[:-1])


def _is_dynamic_block(key: tuple[Any, ...]) -> bool:
    return any(isinstance(part, Array | _Run) for part in key) and _is_block(key)


def _corner(array: ArrayLike, key: tuple[Any, ...]) -> list[Index]:
    starts = [part.start if isinstance(part, _Run) else part for part in key]
    integer = next((start.dtype.type for start in starts if isinstance(start, Array)), np.int32)
    starts += [0] * (np.ndim(array) - len(key))
    return [start if isinstance(start, Array) else integer(start) for start in starts]


def _read(array: Array | np.ndarray, key: tuple[Any, ...]) -> Array:
    sizes = [part.size if isinstance(part, _Run) else 1 for part in key]
    sizes += array.shape[len(key) :]
    block = lax.dynamic_slice(array, _corner(array, key), sizes, allow_negative_indices=False)
    dropped = len(key) - isinstance(key[-1], _Run)
    return lax.squeeze(block, range(dropped)) if dropped else block


def _write(array: Array, key: tuple[Any, ...], value: ArrayLike) -> Array:
    run = (key[-1].size,) if isinstance(key[-1], _Run) else ()
    shape = (*run, *array.shape[len(key) :])
    value = jnp.asarray(_plain(value), array.dtype)
    if value.shape != shape:
        value = jnp.broadcast_to(value, shape)
    block = lax.expand_dims(value, range(array.ndim - value.ndim))
    return lax.dynamic_update_slice(array, block, _corner(array, key), allow_negative_indices=False)


class Table(np.ndarray):
    """A NumPy array that also takes traced indices. What NumPy computes from a table is a table."""

    @functools.cached_property
    def _constant(self) -> np.ndarray:
        """The same object for every lookup, so that a trace captures it once."""
        return np.asarray(self)

    def __getitem__(self, key: Any) -> Any:
        parts = _as_tuple(key)
        return _read(self._constant, parts) if _is_dynamic_block(parts) else super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(Table)


@jax.tree_util.register_pytree_node_class
class Records(Generic[Record]):
    """A constant table whose columns have names. `records[k]` is one row, as a NamedTuple of `kind`.

    It is stored row by row, so that a lookup with a traced `k` reads one run of memory.
    """

    def __init__(self, kind: type[Record], array: np.ndarray) -> None:
        self.kind = kind
        self.array = array.view(Table)

    @staticmethod
    def of(kind: type[Record], rows: Iterable[Record]) -> "Records[Record]":
        width = len(kind._fields)  # type: ignore[attr-defined]
        return Records(kind, np.array(list(rows), np.int32).reshape(-1, width))

    @staticmethod
    def from_columns(columns: Record, dtype: DTypeLike = np.int32) -> "Records[Record]":
        """From one record whose fields are whole columns, or numbers that all rows share."""
        return Records(type(columns), np.column_stack(np.broadcast_arrays(*columns)).astype(dtype))

    def tree_flatten(self) -> tuple[tuple[Table], type[Record]]:
        return (self.array,), self.kind

    @classmethod
    def tree_unflatten(cls, kind: type[Record], leaves: tuple[Table]) -> "Records[Record]":
        return cls(kind, *leaves)

    @property
    def columns(self) -> Record:
        """One record whose fields are whole columns."""
        return self.kind(*self.array.T)

    def select(self, which: np.ndarray) -> "Records[Record]":
        """The rows of a mask, or of an array of their numbers."""
        return Records(self.kind, self.array[which])

    def __add__(self, other: "Records[Record]") -> "Records[Record]":
        return Records(self.kind, np.concatenate([self.array, other.array]))

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Record]:
        return (self.kind(*values) for values in self.array.tolist())

    def __getitem__(self, k: Index) -> Record:
        return self.kind(*self.array[k])


@jax.tree_util.register_pytree_node_class
class _Indexed:
    """A JAX array with the indexing described above. All else is passed on to the array."""

    __slots__ = ("array",)
    __array_ufunc__ = None  # makes NumPy's operators defer to those below

    def __init__(self, array: Array) -> None:
        self.array = array

    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Array]) -> "_Indexed":
        return cls(*leaves)

    def __jax_array__(self) -> Array:
        return self.array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "aval":  # JAX must not take this for one of its own arrays
            raise AttributeError(name)
        return getattr(self.array, name)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.array)

    def __getitem__(self, key: Any) -> Array:
        parts = _as_tuple(key)
        return _read(self.array, parts) if _is_dynamic_block(parts) else self.array[plain(key)]

    @property
    def at(self) -> "_At":
        return _At(self.array)


def _pass_on(name: str) -> None:
    def method(self: _Indexed, *others: Any) -> Array:
        return getattr(self.array, name)(*map(_plain, others))

    setattr(_Indexed, name, method)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor"):
    _pass_on(f"__{_name}__")
    _pass_on(f"__r{_name}__")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "bool"):
    _pass_on(f"__{_name}__")


class _At:
    """`x.at`, and then `x.at[key]`."""

    def __init__(self, array: Array, key: tuple[Any, ...] = ()) -> None:
        self.array = array
        self.key = key

    def __getitem__(self, key: Any) -> Any:
        parts = _as_tuple(key)
        return _At(self.array, parts) if _is_block(parts) else self.array.at[plain(key)]

    def set(self, value: ArrayLike) -> _Indexed:
        return _Indexed(_write(self.array, self.key, value))

    def add(self, value: ArrayLike) -> _Indexed:
        return self.set(_read(self.array, self.key) + value)


def _is_indexed(x: Any) -> bool:
    return isinstance(x, _Indexed)


def _plain(x: Any) -> Any:
    return x.array if _is_indexed(x) else x


def _indexed(x: Any) -> Any:
    if isinstance(x, Array) and x.ndim:
        return _Indexed(x)
    return x.view(Table) if type(x) is np.ndarray else x


def indexed(arrays: T) -> T:
    """The pytree with all its arrays ready for traced indices. NumPy's become `Table`s."""
    return jax.tree.map(_indexed, arrays, is_leaf=_is_indexed)


def plain(arrays: T) -> T:
    """The pytree with JAX's own arrays again: for `jax.lax`, for users' functions, and to leave a kernel."""
    return jax.tree.map(_plain, arrays, is_leaf=_is_indexed)


def indexed_as(model: T, arrays: T) -> T:
    """`arrays`, which are plain, `indexed` wherever `model` is."""
    return jax.tree.map(lambda x, y: _Indexed(y) if _is_indexed(x) else y, model, arrays, is_leaf=_is_indexed)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An `indexed` array that nothing has written yet."""
    return indexed(lax.empty(shape, dtype))


def row(arrays: Any, index: Index) -> Any:
    """`x[index]` for every array `x` of a pytree."""
    return jax.tree.map(lambda x: _read(x, (index,)), plain(arrays))


def with_row(arrays: T, index: Index, values: Any) -> T:
    """`x.at[index].set(value)` for every array `x` of a pytree. Those that were `indexed` stay so."""
    return jax.tree.map(
        lambda x, value: x.at[index].set(value) if _is_indexed(x) else _write(x, (index,), value),
        arrays,
        values,
        is_leaf=_is_indexed,
    )
