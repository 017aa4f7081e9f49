"""`kernel`: a function of one item, run over many items as one block-vectorised Pallas kernel."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.base.layouts import Packed, is_packed
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.items import arguments, primitive, printing
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.tracing import Call, item_of
from pallas_sim.kernels.targets import backends


def kernel(
    f: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    backend: str = "auto",
    out_layout: Any = "batch_first",
    donate: int | Sequence[int] = (),
) -> Any:
    """Runs a function of one item for many items, as `jax.vmap(f, in_axes)` does, in one compiled kernel.

    Args:
        f: The computation for one item, in plain `jax.numpy`, on any pytrees. Leave it out to get a
            decorator, as in `@kernel(in_axes=(0, None))`.
        in_axes: For each positional argument, the axis that counts the items, or None if all items share
            the argument. `f` may index shared data, as in `state.r[j]`. An entry may also be a pytree of
            entries, and one entry may stand for all arguments. Keyword arguments are per item, on axis 0.
        out_axes: For each result, the axis that will count the items, or "sum" to add it over them, as
            `jax.vmap(f)(...).sum(0)` does. A sum of `zeros.at[j].add(v)` costs only the entries touched.
            One entry may stand for all results, or for any part of them.
        backend: "auto", "cpu", "triton", "mosaic_gpu", "interpret" or "xla". Where `f` cannot be compiled,
            "auto" falls back to XLA with a warning, and the others raise.
        out_layout: The memory layout of the results, by a name that `pack` takes, or a pytree prefix of
            the result made of such names.
        donate: The positions, counted from 0, of arguments whose per-item arrays may share memory with
            results of the same form. It changes no value, and saves a copy where a loop feeds results
            back in.

    Returns:
        A function that takes the arguments for all items. Each array of its result has a leading axis
        for the items, unless `out_axes` or `out_layout` says otherwise.
    """
    if f is None:
        return functools.partial(
            kernel, in_axes=in_axes, out_axes=out_axes, backend=backend, out_layout=out_layout, donate=donate
        )
    return _Kernel(f, in_axes, out_axes, backend, out_layout, donate, may_fall_back=True).as_function()


def builtin_kernel(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    out_layout: Any = "batch_first",
    donate: int | Sequence[int] = (),
) -> Any:
    """`ps.kernel` as the library's own steps use it: it raises an error where that would fall back to XLA.

    Work on a whole shared array is not moved out of it before it is differentiated, so do that beforehand.

    Args:
        f: the computation for one item.
        in_axes: as for `ps.kernel`.
        out_axes: as for `ps.kernel`.
        out_layout: as for `ps.kernel`.
        donate: as for `ps.kernel`.
    """
    return _Kernel(f, in_axes, out_axes, "auto", out_layout, donate, may_fall_back=False).as_function()


def name_of(f: Any) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    return re.sub(r"\W", "", getattr(f, "__name__", type(f).__name__), flags=re.ASCII).lstrip("_") or "kernel"


def _checked_out_axes(out_axes: Any) -> tuple[Any, tuple[int | str, ...]]:
    """Its structure and its entries."""
    entries, structure = compat.flatten(out_axes, is_leaf=lambda entry: entry is None)
    for entry in entries:
        is_axis = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if not (is_axis or (isinstance(entry, str) and entry == "sum")):
            raise ValueError(f'out_axes has the entry {entry!r}; give an axis number or "sum"')
    return structure, tuple(entry if isinstance(entry, str) else int(entry) for entry in entries)


class _Kernel:
    def __init__(
        self,
        f: Any,
        in_axes: Any,
        out_axes: Any,
        backend: str,
        out_layout: Any,
        donate: Any,
        may_fall_back: bool,
    ) -> None:
        if not callable(f):
            raise TypeError(
                f"kernel needs a function but got {f!r}; as a decorator, write @kernel(in_axes=...)"
            )
        backends.check_backend(backend)
        for layout in jax.tree.leaves(out_layout) or [out_layout]:
            layouts.check_layout(layout)
        self.f, self.in_axes, self.backend, self.out_layout = f, in_axes, backend, out_layout
        self.out_axes = _checked_out_axes(out_axes)
        self.donate = tuple(donate) if isinstance(donate, Iterable) else (donate,)
        if not all(map(arguments.is_size, self.donate)):
            raise ValueError(f"donate must hold positions of arguments, counted from 0, not {donate!r}")
        self.may_fall_back = may_fall_back
        self.compiled = jax.jit(self._on_arrays, static_argnums=(0, 1))

    def as_function(self) -> Callable[..., Any]:
        @functools.wraps(self.f, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            leaves, tree = compat.flatten((args, kwargs), is_leaf=is_packed)
            if compat.is_tracing() or not all(map(arguments.is_array, leaves)):
                return self._on_leaves(tree, leaves)
            # As under vmap, Python's integers and booleans stay usable as sizes and flags.
            fixed = tuple((k, type(x), x) for k, x in enumerate(leaves) if isinstance(x, int))
            try:
                return self.compiled(tree, fixed, [None if isinstance(x, int) else x for x in leaves])
            except _NEEDS_VALUES:
                return self._on_leaves(tree, leaves)

        return run

    def _on_arrays(self, tree: Any, fixed: tuple[tuple[int, type, int], ...], leaves: list[Any]) -> Any:
        for position, _, value in fixed:
            leaves[position] = value
        return self._on_leaves(tree, leaves)

    def _names(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[str], list[bool]]:
        """Each leaf's name for messages, and whether it is donated."""
        try:
            parameters = inspect.signature(self.f).parameters.values()
        except (TypeError, ValueError):
            parameters = {}.values()  # type: ignore[assignment]
        known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if max(self.donate, default=-1) >= (count := max(len(args), len(known))):
            raise ValueError(f"donate is {self.donate}, but the function has {count} positional arguments")
        roots = [
            (known[k] if k < len(known) else f"args[{k}]", x, k in self.donate) for k, x in enumerate(args)
        ]
        roots += [(name, kwargs[name], False) for name in sorted(kwargs)]
        paths = [
            (root, path, donated)
            for root, x, donated in roots
            for path, _ in jax.tree.leaves_with_path(x, is_packed)
        ]
        return [root + keystr(path) for root, path, _ in paths], [donated for *_, donated in paths]

    def _on_leaves(self, tree: Any, leaves: list[Any]) -> Any:
        args, kwargs = tree.unflatten(leaves)
        axes = arguments.broadcast_prefix(self.in_axes, args, "in_axes")
        axes += [0] * (len(leaves) - len(axes))
        names, donated = self._names(args, kwargs)
        fixed = [
            axis is None and (isinstance(x, int) or not arguments.is_array(x))
            for x, axis in zip(leaves, axes)
        ]
        concrete = [axis is None and not isinstance(x, jax.Array | Packed) for x, axis in zip(leaves, axes)]
        try:
            return self._call(tree, arguments.gather(leaves, axes, names, fixed), donated)
        except _NEEDS_VALUES:
            if concrete == fixed:
                raise
        # `f` needs the value of a shared float or NumPy array, which vmap would have left as it is.
        return self._call(tree, arguments.gather(leaves, axes, names, concrete), donated)

    def _call(self, tree: Any, given: arguments.Arguments, donated: list[bool]) -> Any:
        form = backends.width.value, backends.cooperates.value
        options = backends.Options(
            name_of(self.f), backends.requested(self.backend), self.may_fall_back, *form
        )
        names, prefix = compat.flatten(self.out_layout)
        packs = set(names) != {"batch_first"}
        call = Call(
            tree,
            given.static(),
            prefix,
            tuple(names),
            given.count if packs else 0,
            self.out_axes,
            tuple(x is None for x in given.layouts),
        )
        item = item_of(self.f, call, given.item_types(), options)
        (template, out_layouts, axes, bases, captured), item.notes = item.notes, None
        inputs = (None,) * len(captured) + tuple(given.layouts)
        donations = (False,) * len(captured) + tuple(donated[owner] for owner in given.owners)
        signature = Signature(given.count, inputs, tuple(out_layouts), donations)
        arrays = [*captured, *map(jnp.asarray, given.arrays)]
        results = self._run(item, signature, options, arrays)
        for result, argument in bases:
            results[result] = results[result] + given.count * arrays[argument]
        return template.unflatten([jnp.moveaxis(x, 0, axis) if axis else x for x, axis in zip(results, axes)])

    def _run(
        self, item: Item, signature: Signature, options: backends.Options, arrays: list[Any]
    ) -> list[Any]:
        if options.backend != "xla" and item.effect:
            run = functools.partial(primitive.call, options=options, args=arrays)
            if (results := printing.with_prints(run, item, signature)) is not None:
                return results
            backends.refuse_or_warn(Unsupported(*item.effect), options, options.backend)
        elif options.backend != "xla" or (self._needs_own_derivatives(item) and not item.effect):
            return primitive.call(item, signature, options, arrays)
        return primitive.with_vmap(*arrays, item=item, signature=signature)

    def _needs_own_derivatives(self, item: Item) -> bool:
        """Even under XLA. JAX's are not finite at a repeated singular value or eigenvalue."""
        return self._hides_float64(item) or compat.has_primitive(item.jaxpr, "svd", "eigh")

    def _hides_float64(self, item: Item) -> bool:
        """A built-in kernel that is float64 only inside. Inlined, JAX would transpose it with x64 off."""
        has_float32_results = any(aval.dtype == jnp.float32 for aval in item.out_avals)
        return not self.may_fall_back and compat.has_x64(item.settings) and has_float32_results


_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
