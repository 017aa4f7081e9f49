"""Pass: a block kernel over shaped refs to a flat kernel. Inputs are loaded only where they are used."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.base.flat import Dialect
from pallas_sim.kernels.blocks.windows import Window
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, walk
from pallas_sim.kernels.compiler.vectorise import repeat

_CORRECTLY_ROUNDED = ("div", "sqrt", "rsqrt")  # on every back end, though Triton's own are not


class Flattener:
    """Traces a graph again, with windows for its refs. A value read from a `fixed` ref stays a window."""

    def __init__(
        self, graph: Graph, fixed: Collection[Var], ids: Sequence[Any], grid: Sequence[int], dialect: Dialect
    ) -> None:
        self.fixed, self.ids, self.grid, self.dialect = fixed, ids, grid, dialect
        self.env: dict[Var, Any] = {}
        bodies = [body for node in walk(graph) for body in node.bodies]
        self.used = {var for node in walk(graph) for var in node.ins} | {
            v for body in bodies for v in body.outs
        }

    def value(self, var: Var) -> Any:
        if var.value is not None:
            return _constant(var.value)
        held = self.env[var]
        return held.read() if isinstance(held, Window) else held() if callable(held) else held

    def run(self, graph: Graph, args: Sequence[Any] = ()) -> list[Any]:
        self.env.update(zip(graph.ins, args))
        for node in graph.nodes:
            try:
                self.env.update(zip(node.outs, self._node(node)))
            except Unsupported as error:
                raise Unsupported(error.what, error.line or compat.source_line(node.source)) from None
        return [self.value(var) for var in graph.outs]

    def _bind(self, node: Node) -> list[Any]:
        with compat.at_source(node.source):
            operands = [self.value(var) for var in node.ins]
            if node.name in _CORRECTLY_ROUNDED and node.name in self.dialect.substitutes:
                return [self.dialect.substitutes[node.name](*operands)]
            if node.name == "integer_pow" and node.params["y"] < 0 and "div" in self.dialect.substitutes:
                power = lax.integer_pow(operands[0], -node.params["y"])
                return [self.dialect.substitutes["div"](power.dtype.type(1), power)]
            return compat.rebind(node.primitive, node.params, operands)

    def _node(self, node: Node) -> Sequence[Any]:
        if node.name in compat.ACCESSES:
            return self._access(node)
        if node.name in ("program_id", "num_programs"):
            axis = node.params["axis"]
            return [self.ids[axis] if node.name == "program_id" else np.int32(self.grid[axis])]
        if node.name in ("cond", "loop", "empty"):
            return getattr(self, f"_{node.name}")(node)
        if node.name in ("broadcast_in_dim", "concatenate"):
            return [lambda: self._bind(node)[0]]  # often only the indices of a gather, and then never needed
        window = self.env.get(node.ins[0]) if node.ins else None
        if isinstance(window, Window) and node.ins[0].node is None:
            raise Unsupported(f"the primitive '{node.name}' on a ref")
        if isinstance(window, Window) and window.lookup is None and hasattr(self, f"_view_{node.name}"):
            return [getattr(self, f"_view_{node.name}")(node, window)]
        return self._bind(node)

    def _access(self, node: Node) -> list[Any]:
        window = self.env[node.ins[0]]
        access = compat.access(node.name, node.params, [None, *map(self.value, node.ins[1:])])
        for indexer in access.indexers:
            if (indices := compat.indices(indexer)) is None:
                raise Unsupported(f"the ref view {type(indexer).__name__}")
            window = window.indexed(indices)
        if node.name == "get" and node.ins[0] in self.fixed:
            return [window]
        if node.name in ("get", "masked_load"):
            return [window.read(access.mask, access.value)]
        if node.ins[0] in self.fixed:
            raise ValueError(
                f"the kernel writes to an input, at {compat.source_line(node.source)}; write to an output"
            )
        if node.name in ("addupdate", "atomic_rmw"):
            how = node.params["atomic_type"].name.lower() if node.name == "atomic_rmw" else "add"
            if how not in ("add", "max", "min"):
                raise Unsupported(f"the primitive 'atomic_{how}'")
            return [window.write(access.value, access.mask, how)]
        old = window.read(access.mask, access.value) if node.outs[0] in self.used else None
        window.write(access.value, access.mask)
        return [old]

    def _view_slice(self, node: Node, window: Window) -> Window:
        steps = node.params["strides"] or (1,) * len(window.shape)
        return window.indexed(
            list(map(compat.Slice, node.params["start_indices"], node.outs[0].shape, steps))
        )

    def _view_dynamic_slice(self, node: Node, window: Window) -> Window:
        sizes = node.outs[0].shape
        starts = (
            jnp.clip(self.value(var), 0, n - size) for var, n, size in zip(node.ins[1:], window.shape, sizes)
        )
        return window.indexed(list(map(compat.Slice, starts, sizes)), inside=True)

    def _view_squeeze(self, node: Node, window: Window) -> Window:
        dropped = node.params["dimensions"]
        return window.indexed([0 if k in dropped else compat.Slice(0, n) for k, n in enumerate(window.shape)])

    def _view_gather(self, node: Node, window: Window) -> Any:
        window_axes, dropped, indexed, batched, _ = node.params["dimension_numbers"]
        shape, sizes = node.outs[0].shape, node.params["slice_sizes"]
        if batched or not set(indexed) <= set(dropped) or not node.outs[0].size:
            return self._bind(node)[0]
        columns = {axis: self._column(node.ins[1], k) for k, axis in enumerate(indexed)}
        indices = [
            columns.get(k, 0) if k in dropped else compat.Slice(0, size) for k, size in enumerate(sizes)
        ]
        picked = window.indexed(indices, wrap=False)
        slices = [axis for k, axis in enumerate(picked.axes) if k not in picked.lookup_axes]
        batch = [picked.axes[k] for k in picked.lookup_axes]
        axes = tuple((slices if k in window_axes else batch).pop(0) for k in range(len(shape)))
        lookup_axes = tuple(k for k in range(len(shape)) if k not in window_axes)
        picked = dataclasses.replace(picked, axes=axes, lookup_axes=lookup_axes)
        if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or picked.in_range is None:
            return picked
        return picked.read(
            lax.broadcast_in_dim(picked.in_range, shape, lookup_axes), node.params["fill_value"]
        )

    def _column(self, var: Var, k: int) -> Any:
        """`var[..., k]`, without forming `var`, whose shape Triton would refuse."""
        node = var.node
        if (
            node
            and node.name == "concatenate"
            and len(node.ins) == var.shape[-1]
            and node.ins[0].shape[-1] == 1
        ):
            return self._column(node.ins[k], 0)
        if (
            node
            and node.name == "broadcast_in_dim"
            and len(var.shape) - 1 not in node.params["broadcast_dimensions"]
        ):
            return lax.broadcast_in_dim(
                self.value(node.ins[0]), var.shape[:-1], node.params["broadcast_dimensions"]
            )
        return self.value(var)[..., k]

    def _empty(self, node: Node) -> list[Any]:
        return [jnp.zeros(node.outs[0].shape, node.outs[0].dtype)]

    def _typed(self, graph: Graph, args: Sequence[Any] = ()) -> list[Any]:
        return [jnp.asarray(x, var.dtype) for x, var in zip(self.run(graph, args), graph.outs)]

    def _cond(self, node: Node) -> list[Any]:
        return lax.switch(
            self.value(node.ins[0]), [functools.partial(self._typed, body) for body in node.bodies]
        )

    def _loop(self, node: Node) -> list[Any]:
        inits = [jnp.asarray(self.value(var), var.dtype) for var in node.ins]

        def step(counter: Any, carries: list[Any]) -> list[Any]:
            return self._typed(node.bodies[0], [counter, *carries])

        if node.params["trips"] is not None:
            return repeat(node.params["trips"], step, inits)
        return lax.while_loop(
            lambda now: self.run(node.bodies[1], now)[0], functools.partial(step, None), inits
        )


def _constant(value: np.ndarray) -> Any:
    """A Pallas kernel cannot capture an array, so a constant is spelt out element by element."""
    if not value.ndim:
        return value[()]
    result = jnp.full(value.shape, value.flat[0] if value.size else 0, value.dtype)
    for position in np.argwhere(value != value.flat[0]) if value.size else ():
        axes = (
            lax.broadcasted_iota(jnp.int32, value.shape, k) == np.int32(i) for k, i in enumerate(position)
        )
        result = jnp.where(functools.reduce(jnp.logical_and, axes), value[*position], result)
    return result
