"""`kernel`: a function of one item, run over many items as one block-vectorised Pallas kernel."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.base.layouts import Packed, is_packed
from pallas_sim.kernels.cache import entries
from pallas_sim.kernels.cache import scope as cache_scope
from pallas_sim.kernels.cache.trust import Unkeyable
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.items import arguments, primitive
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.targets import backends


def kernel(
    f: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    *,
    backend: str = "auto",
    out_layout: Any = "batch_first",
    donate: int | Sequence[int] = (),
) -> Any:
    """`jax.vmap(f, in_axes)`, as one Pallas kernel. Without `f`, a decorator.

    Args:
        f: the computation for one item, in plain jax.numpy, on any pytrees.
        in_axes: a pytree prefix of the arguments: 0 (or another axis) for per-item data and None for shared
            data, which `f` may index, as in `state.r[j]`. Keyword arguments are per item.
        backend: "auto", "cpu", "triton", "interpret" or "xla". Only "auto" falls back to XLA, with a warning.
        out_layout: a pytree prefix of the result, of layout names as for `pack`.
        donate: the positions of arguments whose per-item arrays may share memory with results of the same
            form. It changes no value, and saves a copy where a loop feeds results back in.
    """
    if f is None:
        return functools.partial(
            kernel, in_axes=in_axes, backend=backend, out_layout=out_layout, donate=donate
        )
    return _Kernel(f, in_axes, backend, out_layout, donate, may_fall_back=True).as_function()


def builtin_kernel(
    f: Callable[..., Any],
    in_axes: Any = 0,
    *,
    out_layout: Any = "batch_first",
    donate: int | Sequence[int] = (),
) -> Any:
    """`kernel` for the library's own steps, which raise where a user's kernel would fall back to XLA."""
    return _Kernel(f, in_axes, "auto", out_layout, donate, may_fall_back=False).as_function()


def name_of(f: Any) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    return re.sub(r"\W", "", getattr(f, "__name__", type(f).__name__), flags=re.ASCII).lstrip("_") or "kernel"


class _Kernel:
    def __init__(
        self, f: Any, in_axes: Any, backend: str, out_layout: Any, donate: Any, may_fall_back: bool
    ) -> None:
        if not callable(f):
            raise TypeError(
                f"kernel needs a function but got {f!r}; as a decorator, write @kernel(in_axes=...)"
            )
        backends.check_backend(backend)
        for layout in jax.tree.leaves(out_layout) or [out_layout]:
            layouts.check_layout(layout)
        self.f, self.in_axes, self.backend, self.out_layout = f, in_axes, backend, out_layout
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
        packs = set(jax.tree.leaves(self.out_layout)) != {"batch_first"}
        result = self.out_layout, given.count if packs else 0
        item = _item(options, self.f, tree, given.without_arrays(), given.item_types(), result)
        (template, out_layouts, captured), item.notes = item.notes, None
        inputs = (None,) * len(captured) + tuple(given.layouts)
        donations = (False,) * len(captured) + tuple(donated[owner] for owner in given.owners)
        signature = Signature(given.count, inputs, tuple(out_layouts), donations)
        arrays = [*captured, *map(jnp.asarray, given.arrays)]
        if options.backend != "xla" and not item.key and (effect := compat.first_effect(item.jaxpr)):
            backends.refuse_or_warn(Unsupported(*effect), options, options.backend)
        elif options.backend != "xla":
            return template.unflatten(primitive.call(item, signature, options, arrays))
        return template.unflatten(primitive.with_vmap(*arrays, item=item, signature=signature))


def _item(
    options: backends.Options, f: Any, tree: Any, given: arguments.Arguments, types: Any, result: Any
) -> Item:
    """Its notes are the structure of the results, their layouts, and the arrays that `f` captured."""

    def trace() -> tuple[compat.Jaxpr, Any]:
        results = _Results(*result)

        def flat(*values: jax.Array) -> list[jax.Array]:
            args, kwargs = tree.unflatten(given.item_leaves(values))
            return results.flatten(f(*args, **kwargs))

        with backends.backend(ambient):
            jaxpr, captured = compat.lift_constants(jax.make_jaxpr(flat)(*types))
        return jaxpr, (results.template, results.layouts, captured)

    ambient = backends.requested("auto")
    try:
        if options.backend == "xla":
            raise Unkeyable("runs under XLA, which needs its trace")
        with backends.width(1):  # which no trace depends on
            settings, scope = cache_scope.settings(), cache_scope.Scope(f, (tree, given, result))
    except Unkeyable as problem:
        return Item(options.name, None, None, trace, f"it {problem}".__str__)
    parts = dict(zip(("code or captured values", "static arguments"), scope.fingerprint.digests))
    parts |= {"argument types": repr(types), "settings": settings, "library versions": entries.versions()}
    return Item(
        options.name, entries.key_of(parts), scope, trace, lambda: entries.what_changed(options.name, parts)
    )


_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _Results:
    """Takes an item's result apart into arrays with layouts, and puts the arrays of all items together."""

    def __init__(self, out_layout: Any, count: int) -> None:
        self.out_layout, self.count = out_layout, count
        self.layouts: list[str] = []
        self.template: Any = None

    def flatten(self, result: Any) -> list[jax.Array]:
        names, prefix = compat.flatten(self.out_layout)
        try:
            parts = prefix.flatten_up_to(result)
        except ValueError as error:
            raise ValueError(f"out_layout must be a pytree prefix of the kernel's result: {error}") from None
        stored = [self._stored(part, layout) for part, layout in zip(parts, names)]
        arrays, self.template = compat.flatten(prefix.unflatten(stored))
        return arrays

    def _stored(self, part: Any, layout: str) -> Any:
        leaves, tree = compat.flatten(part)
        if layout != "batch_first" and leaves:
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            items = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            leaves = layouts.join_records(leaves, 0) if layout == "records" else leaves
            part = Packed(leaves, layout, self.count, tree, items)
        self.layouts += ["batch_first" if layout == "records" else layout] * len(leaves)
        return part
