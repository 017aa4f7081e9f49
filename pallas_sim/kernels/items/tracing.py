"""From a function and the form of a call to an `Item`, whose trace is skipped where that is safe."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.base.layouts import Packed
from pallas_sim.kernels.base.sharding import SUMMED
from pallas_sim.kernels.cache import codec, entries
from pallas_sim.kernels.cache.snapshot import Snapshot
from pallas_sim.kernels.cache.trust import Unkeyable
from pallas_sim.kernels.indexing import plain
from pallas_sim.kernels.items import scatters
from pallas_sim.kernels.items.arguments import Static, broadcast_prefix
from pallas_sim.kernels.items.item import Item, LazyItem
from pallas_sim.kernels.items.repeated_values import with_finite_inner_derivatives
from pallas_sim.kernels.targets import backends


class Call(NamedTuple):
    """What a trace depends on, besides the function and the types of its arrays."""

    tree: Any  # of (args, kwargs)
    arguments: Static
    out_prefix: Any  # the structure of `out_layout`
    out_layouts: tuple[str, ...]
    items: int  # how many there are if a result is packed, and otherwise 0
    out_axes: tuple[Any, tuple[int | str, ...]]  # its structure and its entries
    shared: tuple[bool, ...]  # for each array


def item_of(f: Callable[..., Any], call: Call, types: Sequence[Any], options: backends.Options) -> Item:
    """Its notes are the results' structure, layouts, axes and `scatters.Bases`, and what `f` captured."""
    if options.backend != "xla":
        try:
            return _lazy_item(f, call, types, options)
        except Unkeyable as problem:
            entries.traced[options.name] = f"it {problem}"
    return Item(options.name, functools.partial(_trace, f, call, types), compat.settings_now())


def _lazy_item(f: Callable[..., Any], call: Call, types: Sequence[Any], options: backends.Options) -> Item:
    snapshot, parts, is_builtin = Snapshot(), {}, not options.may_fall_back
    f, parts["code or captured values"] = snapshot.take(f, is_builtin)
    call, parts["static arguments"] = snapshot.take(call, is_builtin)
    with backends.width(1):  # which no trace depends on
        parts["settings"] = entries.settings()
    parts |= {"argument types": repr(types), "library versions": entries.versions()}
    ambient = backends.requested("auto")

    def trace() -> tuple[compat.Jaxpr, Any]:
        with backends.backend(ambient), backends.cooperates(options.cooperates):
            jaxpr, (template, *others) = _trace(f, call, types)
        # A static field that is handed back must be the caller's own object, not its copy.
        return jaxpr, (codec.decode(codec.encode(template, snapshot.copies), snapshot.originals), *others)

    explain = functools.partial(entries.what_changed, options.name, parts)
    return LazyItem(
        options.name, trace, entries.key_of(parts), compat.settings_now(), snapshot.originals, explain
    )


def _trace(f: Callable[..., Any], call: Call, types: Sequence[Any]) -> tuple[compat.Jaxpr, Any]:
    results = _Results(call)

    def flat(*values: jax.Array) -> list[jax.Array]:
        args, kwargs = call.tree.unflatten(call.arguments.item_leaves(values))
        return results.flatten(plain(f(*args, **kwargs)))

    jaxpr, captured = compat.lift_constants(jax.make_jaxpr(flat)(*types))
    jaxpr = with_finite_inner_derivatives(jaxpr)
    sums = [k for k, layout in enumerate(results.layouts) if layout == SUMMED]
    jaxpr, bases = scatters.without_shared_bases(jaxpr, sums, (True,) * len(captured) + call.shared)
    return jaxpr, (results.template, results.layouts, results.axes, bases, captured)


class _Results:
    """Takes an item's result apart into arrays with layouts, and puts the arrays of all items together."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.layouts: list[str] = []
        self.axes: list[int] = []
        self.template: Any = None

    def flatten(self, result: Any) -> list[jax.Array]:
        names, prefix = self.call.out_layouts, self.call.out_prefix
        try:
            parts = prefix.flatten_up_to(result)
        except ValueError as error:
            raise ValueError(f"out_layout must be a pytree prefix of the kernel's result: {error}") from None
        structure, entries = self.call.out_axes
        axes = iter(broadcast_prefix(structure.unflatten(entries), result, "out_axes"))
        stored = [self._stored(part, layout, axes) for part, layout in zip(parts, names)]
        arrays, self.template = compat.flatten(prefix.unflatten(stored))
        return arrays

    def _stored(self, part: Any, layout: str, remaining: Iterator[int | str]) -> Any:
        leaves, tree = compat.flatten(part)
        nodes = jax.tree.leaves(part, is_leaf=layouts.is_packed)
        axes = [axis for node, axis in zip(nodes, remaining) for _ in jax.tree.leaves(node)]
        if layout == "batch_first" or set(axes) <= {"sum"}:
            return tree.unflatten(map(self._plain, leaves, axes))
        if any(axes):
            raise ValueError(
                f"out_layout packs a part of the result as {layout!r}, so its out_axes must be 0, not {axes}"
            )
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        items = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        leaves = layouts.join_records(leaves, 0) if layout == "records" else leaves
        self.layouts += ["batch_first" if layout == "records" else layout] * len(leaves)
        self.axes += [0] * len(leaves)
        return Packed(leaves, layout, self.call.items, tree, items)

    def _plain(self, leaf: Any, axis: int | str) -> Any:
        if isinstance(axis, str):
            self.layouts.append(SUMMED)
            self.axes.append(0)
            leaf = jnp.asarray(leaf)
            dtype = jax.eval_shape(jnp.sum, leaf).dtype  # booleans are counted, and short integers widened
            return leaf if leaf.dtype == dtype else leaf.astype(dtype)
        if axis and not -jnp.ndim(leaf) - 1 <= axis <= jnp.ndim(leaf):
            raise ValueError(f"out_axes has the axis {axis} for a result of the shape {jnp.shape(leaf)}")
        self.layouts.append("batch_first")
        self.axes.append(axis)
        return leaf
