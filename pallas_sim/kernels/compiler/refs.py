"""The loads and stores of the back ends that translate a kernel themselves, and the tracing with them.

Pallas's general indexing takes about 0.7 ms to trace per access; these primitives take a twentieth of that,
and keep the constant offset apart so that the loads of one record can be merged.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from pallas_sim.kernels.base import compat, stages
from pallas_sim.kernels.base.flat import Dialect, FlatKernel
from pallas_sim.kernels.compiler.graph import Graph, Node, Var
from pallas_sim.kernels.compiler.inline import inline

read_p = Primitive("read")
read_p.def_abstract_eval(lambda ref, *_, offset, shape: compat.ShapedArray(shape, ref.dtype))
write_p = Primitive("write")
write_p.multiple_results = True
write_p.def_effectful_abstract_eval(lambda *_, **__: ([], {compat.KEEP}))
update_p = Primitive("update")
update_p.def_effectful_abstract_eval(lambda ref, index, value, *_, **__: (value, {compat.KEEP}))

_pick_p = Primitive("pick")
_pick_p.def_abstract_eval(lambda x, lane: compat.ShapedArray((), x.dtype))


def pick(x: jax.Array, lane: Any) -> jax.Array:
    return _pick_p.bind(x, lane)


def values_of(node: Node) -> list[Var]:
    """Its operands and results, but for a ref."""
    return node.ins[node.name in ("read", "write", "update") :] + node.outs


class _Ref:
    def __init__(self, ref: Any, origin: Any = None) -> None:
        self.ref, self.origin = ref, origin

    def _operands(self, index: Any, *rest: Any) -> list[Any]:
        start = index if self.origin is None else jax.lax.add(index, self.origin)
        return [self.ref, start, *(x for x in rest if x is not None)]

    def read(self, index: Any, offset: int = 0, shape: tuple[int, ...] = (), mask: Any = None) -> jax.Array:
        return read_p.bind(*self._operands(index, mask), offset=offset, shape=shape)

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        write_p.bind(*self._operands(index, value, mask), offset=offset, how="blend" if owned else "set")

    def prefetch(self, index: Any, offset: int) -> None:
        write_p.bind(*self._operands(index, index), offset=offset, how="prefetch")

    def add(self, index: Any, offset: int, value: jax.Array) -> None:
        write_p.bind(*self._operands(index, value), offset=offset, how="add")

    def update(self, how: str, index: Any, value: jax.Array, mask: Any = None) -> jax.Array:
        """On a CPU, atomic only in that a kernel with updates runs its programs one after another."""
        return update_p.bind(*self._operands(index, value, mask), offset=0, how=how)

    def combine(self, how: str, index: Any, value: jax.Array, mask: Any) -> None:
        if how == "peak":  # such floats compare as their bits do, and only integers have an instruction
            how, value = "max", jax.lax.bitcast_convert_type(value, f"i{value.dtype.itemsize}")
        self.update(how, index, value, mask)


def graph_of(
    kernel: FlatKernel, inputs: Sequence[Any], dialect: Dialect, platform: str, shares_scratch: bool = False
) -> Graph:
    """The kernel's graph, whose arguments are the input, output and scratch refs.

    With `shares_scratch`, a scratch ref holds the memory of all programs, one after another.
    """
    from jax.experimental import pallas as pl  # which a warm start does without

    first, second = len(inputs), len(inputs) + len(kernel.outputs)

    def body(*refs: Any) -> None:
        program_id, memories = pl.program_id(0), [_Ref(ref) for ref in refs[:second]]
        scratch = [
            _Ref(ref, program_id * np.int32(ref.size) if shares_scratch else None) for ref in refs[second:]
        ]
        kernel.body(dialect, program_id, memories[:first], memories[first:], scratch)

    def flat(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((max(1, math.prod(x.shape)),), jnp.result_type(x.dtype))

    outputs = [flat(x) for x in (*kernel.outputs, *kernel.scratch)]
    jaxpr = compat.kernel_jaxpr(body, [flat(x) for x in inputs], outputs, (kernel.programs,))
    stages.report(kernel.name, "vectorise", lambda: jaxpr)
    return inline(jaxpr, platform)
