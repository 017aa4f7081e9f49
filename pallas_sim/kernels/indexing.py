"""Indexing and loops in the forms that the kernel compiler turns into plain loads, stores and branches.

JAX wraps every traced index around in case it is negative, and makes a scatter of `x.at[i].set(v)`. Both cost
instructions and tracing time. An `indexed` array takes the same syntax and traces to one bare slice:

    x[i]    x[i, j]    x[i, ds(j, 4)]    x.at[i].set(v)    x.at[ds(i, 3)].add(v)

Its traced indices must not be negative. The loops here make their carries and results `indexed`. Arithmetic
and `jax.numpy` give plain arrays, on which the same syntax means the same thing at JAX's usual cost.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_sim.kernels.lanes import ragged_loop

Index = Any  # an int, or an int32 scalar
T = TypeVar("T")
_Run: Any = type(jax.ds(0, 1))  # a start, which may be traced, and a fixed size


def _int32(index: Index) -> Index:
    return np.int32(index) if isinstance(index, int | np.integer) else index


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


def _indexed_as(model: T, arrays: T) -> T:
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


def get(array: Any, *index: Index, size: int | None = None) -> Array:
    key = index if size is None else (*index[:-1], jax.ds(index[-1], size))
    return _read(plain(array), key)


def put(array: Array, value: Any, *index: Index) -> Array:
    is_run = jnp.ndim(value) > array.ndim - len(index)
    return _write(plain(array), (*index[:-1], jax.ds(index[-1], len(value))) if is_run else index, value)


def add(array: Array, value: Array, *index: Index) -> Array:
    is_run = value.ndim > array.ndim - len(index)
    return put(array, get(array, *index, size=len(value) if is_run else None) + value, *index)


get_all = row


def put_all(arrays: T, values: Any, index: Index) -> T:
    return jax.tree.map(lambda array, value: put(array, value, index), plain(arrays), plain(values))


def _on_plain(function: Callable[..., T]) -> Callable[..., T]:
    """For `jax.lax` to call. The last argument is a carry, which the function gets `indexed`."""
    return lambda *args: plain(function(*args[:-1], indexed(args[-1])))


def loop(start: Index, stop: Index, body: Callable[[Index, T], T], carry: T) -> T:
    """A counted loop. Keep `start` the same for all environments, so that the counter is too."""
    start, stop = _int32(start), _int32(stop)
    trip = _on_plain(body)
    if not (isinstance(start, np.integer) and isinstance(stop, np.integer)):
        return indexed(lax.fori_loop(start, stop, trip, plain(carry)))

    # fori_loop would count in int64 under x64.
    def counted(state: tuple[Index, T], _: None) -> tuple[tuple[Index, T], None]:
        return (state[0] + 1, trip(*state)), None

    (_, carry), _ = lax.scan(counted, (start, plain(carry)), length=int(stop - start))
    return indexed(carry)


def loop_used(used: Index, slots: int, body: Callable[[Index, T], T], carry: T) -> T:
    """A loop over the slots in use, which reverse mode can follow on every back end."""
    if isinstance(used, int):
        return loop(0, used, body, carry)
    return indexed(ragged_loop(used, slots, _on_plain(body), plain(carry)))


def loop_down(count: Index, body: Callable[[Index, T], T], carry: T) -> T:
    return loop(0, count, lambda i, carry: body(count - 1 - i, carry), carry)


def loop_while(going: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    return indexed(lax.while_loop(_on_plain(going), _on_plain(body), plain(carry)))


def over(table: np.ndarray, body: Callable[..., T], carry: T) -> T:
    """Runs `carry = body(*row, carry)` for each row of a constant table of indices."""
    if not len(table):
        return indexed(carry)
    rows = indexed(table.reshape(len(table), -1))
    return loop(0, len(rows), lambda i, carry: body(*rows[i], carry), carry)


def numbered(table: np.ndarray) -> np.ndarray:
    """The table with each row's number in front."""
    return np.column_stack([np.arange(len(table), dtype=np.int32), table])


def when(condition: Array, update: Callable[[T], T], carry: T) -> T:
    """A conditional update, which costs nothing if no environment of the block needs it."""
    return indexed(lax.cond(condition, _on_plain(update), lambda carry: carry, plain(carry)))


def choose(condition: Array, a: T, b: T) -> T:
    """`a` if the condition holds, or else `b`, for whole pytrees."""
    return _indexed_as(b, jax.tree.map(lambda x, y: jnp.where(condition, x, y), plain(a), plain(b)))


@jax.custom_jvp
def _with_tangent(value: T, like: T) -> T:
    return value


_with_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def with_tangent(value: T, like: T) -> T:
    """`value`, with the derivative of `like`."""
    return _indexed_as(value, _with_tangent(plain(value), plain(like)))
