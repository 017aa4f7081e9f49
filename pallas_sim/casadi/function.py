"""`from_casadi`: a CasADi function as a batched, differentiable kernel."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.casadi import files, foreign, ports
from pallas_sim.casadi.evaluate import differentiable
from pallas_sim.casadi.expand import expand
from pallas_sim.casadi.library import casadi
from pallas_sim.casadi.manifest import Manifest
from pallas_sim.kernels import builtin_kernel

Inputs = int | str | Iterable[int | str] | None
Names = bool | str | Iterable[str]


def from_casadi(source: Any, batch_inputs: Inputs = None, *, nonzeros: Names = False) -> "Function":
    """A CasADi function that runs on many items at once, and that JAX and PyTorch can differentiate.

    Args:
        source: the path of a .casadi file, or a `casadi.Function`.
        batch_inputs: the positions or names of the inputs that differ between items. All items share the
            others. None batches every input.
        nonzeros: the names of the inputs and outputs that are passed as their nonzeros alone, in CasADi's
            order, or True for all. The others are dense.

    Returns:
        A `Function`, which is compiled when it is first called.

    Raises:
        ValueError: the file is damaged or could run code, or the function holds a solver or another node
            that has no fixed list of operations. The message names the node.
    """
    return Function(opened(source), batch_inputs, nonzeros)


def opened(source: Any) -> Any:
    """The `casadi.Function` that a source stands for."""
    ca = casadi()
    if isinstance(source, str | os.PathLike):
        return files.load(source)
    if not isinstance(source, ca.Function) or source.is_null():
        hint = ""
        if isinstance(source, list | tuple):
            hint = "; for several, use pallas_sim.casadi.Registry"
        elif isinstance(source, ca.SX | ca.MX):
            hint = "; wrap the expression in casadi.Function(name, inputs, outputs)"
        raise TypeError(f"expected the path of a .casadi file or a casadi.Function, not {source!r:.80}{hint}")
    return source


class Function:
    """Called by position or by name, it returns one array, or a tuple for several outputs.

    A column vector is (N, n) and a matrix (N, rows, columns). Shared inputs lack the axis N. If all inputs
    lack it, as inside `jax.vmap` or `ps.kernel`, the call is for one item and the outputs lack it too.

    Attributes:
        manifest: the names, shapes and sparsity of its inputs and outputs.
    """

    manifest: Manifest

    def __init__(self, function: Any, batch_inputs: Inputs = None, nonzeros: Names = False) -> None:
        name, ins, outs = function.name(), function.name_in(), function.name_out()
        batched = ports.chosen_inputs(batch_inputs, ins, name)
        packed = ports.chosen_names(nonzeros, [*ins, *outs], name)
        self._program = expand(function)
        self.manifest = Manifest(
            name=name,
            inputs=tuple(
                ports.describe(x, function.sparsity_in(k), k in batched, x in packed)
                for k, x in enumerate(ins)
            ),
            outputs=tuple(
                ports.describe(y, function.sparsity_out(k), bool(batched), y in packed)
                for k, y in enumerate(outs)
            ),
            operations=sum(node.op != "stop" for node in self._program.steps),
        )
        self.__name__ = name
        self._compiled = jax.jit(self._on_arrays)
        # Under a jit of its own, the long trace is made once for all batch sizes and transformations.
        self._item = jax.jit(self._on_item, static_argnums=0)
        self._bridge = foreign.Bridge(self._compiled)

    def _cache_key(self) -> Any:
        return self._program, self.manifest

    def __repr__(self) -> str:
        ins, outs = (
            ", ".join(p.name for p in side) for side in (self.manifest.inputs, self.manifest.outputs)
        )
        return f"<CasADi kernel {self.manifest.name}({ins}) -> {outs}>"

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        values = ports.bind(self.manifest, args, named)
        values = [self._array(port.name, x) for port, x in zip(self.manifest.inputs, values)]
        results = (self._bridge if any(map(foreign.library_of, values)) else self._compiled)(*values)
        return results[0] if len(results) == 1 else tuple(results)

    def _array(self, name: str, x: Any) -> Any:
        if x is None or isinstance(x, jax.Array | float | int) or foreign.library_of(x):
            return x
        if np.ma.is_masked(x):
            raise TypeError(f"{self.manifest.name}: the input {name!r} has masked entries; use its filled()")
        try:
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
                return jnp.asarray(x)
            array = np.asarray(x.toarray() if hasattr(x, "toarray") else x)  # casadi.DM, or SciPy's sparse
            if array.dtype.kind not in "biufc":
                raise TypeError(f"it holds {array.dtype}")
        except Exception as error:  # CasADi raises a bare Exception for a symbol
            raise TypeError(
                f"{self.manifest.name}: the input {name!r} must be an array of numbers, not {x!r:.60}"
            ) from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def _on_arrays(self, *values: Any) -> tuple[jax.Array, ...]:
        inputs, outputs = self.manifest.inputs, self.manifest.outputs
        count = ports.count_items(self.manifest, [None if x is None else x.shape for x in values])
        dtype = self._precision(values)
        self._warn_of_lost_constants(dtype)
        items = 1 if count is None else count
        arrays = [
            None if x is None else ports.entering(port, x.astype(dtype), (items,) * port.batched)
            for port, x in zip(inputs, values)
        ]
        item = functools.partial(self._item, dtype)
        run = builtin_kernel(_named(item, self.__name__), (0, [0 if p.batched else None for p in inputs]))
        results = run(np.empty((items, 0), dtype), arrays)  # the first says how many, even with no inputs
        return tuple(
            ports.leaving(port, y, () if count is None else (count,)) for port, y in zip(outputs, results)
        )

    def _precision(self, values: Sequence[Any]) -> np.dtype:
        for port, x in zip(self.manifest.inputs, values):
            if x is not None and jnp.iscomplexobj(x):
                raise TypeError(f"{self.manifest.name}: the input {port.name!r} is complex, but must be real")
        floats = [x for x in values if x is not None and jnp.issubdtype(x.dtype, jnp.floating)]
        sizes = [x.dtype.itemsize for x in floats if not jax.typeof(x).weak_type]
        return np.dtype(f"f{max(4, *sizes)}" if sizes else jnp.result_type(float))

    def _on_item(self, dtype: np.dtype, arrays: Sequence[Any]) -> list[jax.Array]:
        nonzeros = [
            x for port, array in zip(self.manifest.inputs, arrays) for x in ports.scalars(port, array)
        ]
        results = iter(differentiable(self._program, dtype)(*nonzeros))
        return [
            ports.stacked(p, list(itertools.islice(results, p.nnz)), dtype) for p in self.manifest.outputs
        ]

    def _warn_of_lost_constants(self, dtype: np.dtype) -> None:
        sizes, limits = np.abs([node.value for node in self._program.constants]), np.finfo(dtype)
        lost = sizes[(sizes > 0) & (sizes < np.inf) & ((sizes < limits.tiny) | (sizes > limits.max))]
        if lost.size and dtype == np.float32:
            warnings.warn(
                f"{self.manifest.name} holds the constant {lost[0]:g}, which is beyond the range of float32; "
                "for CasADi's results, pass float64 arrays with jax_enable_x64 on",
                RuntimeWarning,
                stacklevel=1,
            )


def _named(item: Any, name: str) -> Any:
    """The item function as the kernel calls it, under the name that profiles and messages show."""

    def run(_: jax.Array, arrays: Sequence[Any]) -> Any:
        return item(arrays)

    run.__name__ = name
    return run
