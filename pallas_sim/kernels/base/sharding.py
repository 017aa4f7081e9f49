"""Keeps a batch that is sharded over devices where it is: each device runs its own items.

On an explicit mesh an array's type tells its sharding, and `shard_map` applies it. On an automatic one only
XLA knows, so it calls back while it compiles. Inside a `shard_map` only the types need care.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive
from jax.sharding import NamedSharding

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.layouts import TILE

SUMMED = "summed"  # in place of an output's layout: the sum of all the items' results

Local = Callable[..., Sequence[Any]]  # from a number of items and their arrays to their results


@dataclasses.dataclass(frozen=True)
class Batch:
    """The layout of each argument and result. A shared argument has none."""

    count: int
    inputs: Sequence[str | None]
    outputs: Sequence[str]

    @property
    def unit(self) -> int:
        """A device's share is a multiple of so many items."""
        return TILE if "blocks" in (*self.inputs, *self.outputs) else 1

    def axes(self, mesh: Any, specs: Sequence[Any]) -> tuple[str, ...]:
        """The mesh axes that the first sharded items have, if they split the batch evenly."""
        for spec, layout in zip(specs, (*self.inputs, *self.outputs)):
            if layout not in (None, SUMMED) and len(spec) and (entry := spec[_axis(layout)]):
                names = entry if isinstance(entry, tuple) else (entry,)
                if self.count % (self.unit * _size(mesh, names)) == 0:
                    return names
        return ()

    def on_shard(self, local: Local, mesh: Any, names: tuple[str, ...]) -> Callable[..., list[Any]]:
        def run(*args: Any) -> list[Any]:
            results = local(self.count // _size(mesh, names), *args)
            return [lax.psum(x, names) if how == SUMMED else x for x, how in zip(results, self.outputs)]

        return run


def _axis(layout: str) -> int:
    return -1 if layout == "batch_last" else 0


def _size(mesh: Any, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _specs(arrays: Sequence[Any], layouts: Sequence[str | None], names: tuple[str, ...]) -> list[Any]:
    def spec(rank: int, layout: str | None) -> Any:
        entries: list[Any] = [None] * rank
        if names and layout and layout != SUMMED:
            entries[_axis(layout)] = names
        return jax.P(*entries)

    return [spec(len(getattr(x, "shape", ())), layout) for x, layout in zip(arrays, layouts)]


def by_types(bind: Local, batch: Batch, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """`bind`, on arguments that are alike in their types' sharding. `results` has each one's shape."""
    shardings = [jax.typeof(x).sharding for x in args]
    if not (sharded := [sharding for sharding in shardings if any(sharding.spec)]):
        return list(bind(batch.count, *compat.varying_alike(args)))
    mesh = sharded[0].mesh
    names = batch.axes(mesh, [sharding.spec for sharding in shardings])
    ins, outs = _specs(args, batch.inputs, names), _specs(results, batch.outputs, names)
    with compat.under_mesh(mesh):
        args = [jax.reshard(x, spec) for x, spec in zip(args, ins)]
        run = batch.on_shard(lambda count, *xs: bind(count, *compat.varying_alike(xs)), mesh, names)
        return _shard_map(run, mesh, args, ins, results, outs) if names else run(*args)


def _shard_map(run: Any, mesh: Any, args: Any, ins: list[Any], results: Any, outs: list[Any]) -> list[Any]:
    """Under JAX 0.11, XLA crashes on an empty array that passes into or out of a `shard_map`."""

    def filled(arrays: Any, like: Any) -> list[Any]:
        return [x if math.prod(getattr(y, "shape", ())) else None for x, y in zip(arrays, like)]

    def local(given: list[Any]) -> list[Any]:
        made = [
            jax.numpy.zeros(NamedSharding(mesh, spec).shard_shape(like.shape), like.dtype) if x is None else x
            for x, like, spec in zip(given, args, ins)
        ]
        return filled(run(*made), results)

    found = jax.shard_map(local, in_specs=(filled(ins, args),), out_specs=filled(outs, results))(
        filled(args, args)
    )
    return [
        jax.numpy.zeros(like.shape, like.dtype, out_sharding=spec) if x is None else x
        for x, like, spec in zip(found, results, outs)
    ]


def by_callback(local: Local, batch: Batch, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """`local`, on whatever shards XLA's partitioner finds the items in."""
    settings = compat.settings_now()  # the callback may come after a context has ended

    def partition(mesh: Any, ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        shardings = [(x.sharding, len(x.shape)) for x in (*ins, *outs)]
        names = batch.axes(mesh, [(*x.spec, *[None] * rank)[:rank] for x, rank in shardings])

        def run(*args: Any) -> list[Any]:
            with compat.with_settings(settings):
                return batch.on_shard(local, mesh, names)(*args)

        given, found = (
            [NamedSharding(mesh, spec) for spec in _specs(arrays, layouts, names)]
            for arrays, layouts in ((ins, batch.inputs), (outs, batch.outputs))
        )
        return mesh, run, found, tuple(given)

    whole = custom_partitioning(lambda *args: list(local(batch.count, *args)))
    whole.def_partition(partition, sharding_rule=_rule(batch, args, results))
    return whole(*args)


def _rule(batch: Batch, args: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
    """Only the item axes have anything to do with each other."""
    in_tiles = batch.unit > 1 and batch.count % batch.unit == 0 and batch.count > batch.unit
    mappings, sizes = [], {}
    for k, (x, layout) in enumerate(zip((*args, *results), (*batch.inputs, *batch.outputs))):
        factors: list[Any] = [f"own_{k}_{axis}" for axis in range(len(x.shape))]
        if layout in ("batch_first", "batch_last") and in_tiles:
            factors[_axis(layout)], sizes = CompoundFactor("items", "tile"), {"tile": TILE}
        elif layout not in (None, SUMMED) and (layout != "blocks" or in_tiles):
            factors[_axis(layout)] = "items"
        mappings.append(ArrayMapping(*factors))
    return SdyShardingRule(tuple(mappings[: len(args)]), tuple(mappings[len(args) :]), **sizes)  # type: ignore[arg-type]


def independent(f: Callable[..., Any], in_turn: bool = False) -> Callable[..., Any]:
    """`f`, whose `vmap` over a sharded axis runs on each device by itself. It has no derivative.

    Under plain `vmap`, a loop would ask all devices at every trip whether any member is still going.

    Args:
        f: a function of pytrees of arrays. `differentiated_as` can lend the result a derivative.
        in_turn: whether a CPU runs one member after another. That pays if one member fills the lanes: its
            data then keeps its layout, and it takes its own branches.
    """

    def run(*args: Any) -> Any:
        leaves, tree = compat.flatten(args)
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in map(jax.typeof, leaves)
        ]
        with compat.without_mesh():
            jaxpr, results = jax.make_jaxpr(f, return_shape=True)(*tree.unflatten(types))
        # JAX cannot look inside the call, so kernels would keep computing results that nothing reads.
        jaxpr, used = compat.without_dead_code(jaxpr, [True] * len(jaxpr.out_avals))

        def evaluate(_: str, *xs: Any) -> list[Any]:
            return compat.evaluate(jaxpr, *itertools.compress(xs, used))

        call = _Call(evaluate, tuple(jaxpr.out_avals), None, in_turn)
        return compat.flatten(results)[1].unflatten(_whole_p.bind(*compat.varying_alike(leaves), call=call))

    return run


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., list[Any]]  # of a platform's name and arrays, for any number of members
    results: tuple[Any, ...]  # of one member
    batch: Batch | None
    in_turn: bool

    def __repr__(self) -> str:
        return f"members={self.batch and self.batch.count}"

    def avals(self) -> list[Any]:
        leading = (self.batch.count,) if self.batch else ()
        return [compat.ShapedArray((*leading, *x.shape), x.dtype, x.weak_type) for x in self.results]


def _batched(
    size: int, args: Sequence[Any], dims: Sequence[int | None], *, call: _Call
) -> tuple[Any, list[int]]:
    args = [x if dim is None else jax.numpy.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    axes = tuple(None if dim is None else 0 for dim in dims)

    def function(platform: str, *xs: Any) -> list[Any]:
        member = functools.partial(call.function, platform)
        if not (call.in_turn and platform == "cpu"):
            return jax.vmap(member, axes)(*xs)
        mapped = {k: x for k, x in enumerate(xs) if axes[k] is not None}
        return lax.map(lambda own: member(*(own.get(k, x) for k, x in enumerate(xs))), mapped)

    batch = Batch(
        size, [None if dim is None else "batch_first" for dim in dims], ["batch_first"] * len(call.results)
    )

    def of(count: int) -> _Call:
        return _Call(function, tuple(call.avals()), dataclasses.replace(batch, count=count), call.in_turn)

    results = by_types(lambda count, *xs: _whole_p.bind(*xs, call=of(count)), batch, args, of(size).avals())
    return results, [0] * len(results)


def _spread(*args: Any, call: _Call) -> Sequence[Any]:
    function = functools.partial(call.function, jax.default_backend())  # which decides only the speed
    if call.batch is None:
        return function(*args)
    # JAX refuses to partition a function with constant arrays, unless a `jit` holds them.
    return by_callback(lambda _, *xs: jax.jit(function)(*xs), call.batch, args, call.avals())


_whole_p = Primitive("pallas_sim_independent")
_whole_p.multiple_results = True
_whole_p.def_abstract_eval(lambda *args, call: compat.varying_as(args, call.avals()))
compat.register_batching(_whole_p, _batched)
compat.lower_by_platform(_whole_p, lambda platform, *args, call: call.function(platform, *args), _spread)
