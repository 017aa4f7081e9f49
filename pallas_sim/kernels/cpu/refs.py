"""The CPU's form of a Pallas load and store, and the tracing of a flat kernel with it.

Pallas's general indexing takes about 0.7 ms to trace per access; these primitives take a twentieth of that,
and keep the constant offset apart so that the loads of one record can be merged.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Primitive

from pallas_sim.kernels import compat
from pallas_sim.kernels.flat import Dialect, FlatKernel
from pallas_sim.kernels.products import rounded_mul

read_p = Primitive("read")
read_p.def_abstract_eval(lambda ref, *_, offset, shape: compat.ShapedArray(shape, ref.dtype))
write_p = Primitive("write")
write_p.multiple_results = True
write_p.def_effectful_abstract_eval(lambda *_, **__: ([], {compat.KEEP}))
update_p = Primitive("update")
update_p.def_effectful_abstract_eval(lambda ref, index, value, *_, **__: (value, {compat.KEEP}))

_DIALECT = Dialect(
    lambda mask: jax.lax.reduce_or(mask, (0,)), np.dtype(bool), {"rounded_mul": rounded_mul}, pads_rows=True
)


class _Ref:
    def __init__(self, ref: Any) -> None:
        self.ref = ref

    def read(self, index: Any, offset: int = 0, shape: tuple[int, ...] = (), mask: Any = None) -> jax.Array:
        return read_p.bind(self.ref, index, *([] if mask is None else [mask]), offset=offset, shape=shape)

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        write_p.bind(
            self.ref,
            index,
            value,
            *([] if mask is None else [mask]),
            offset=offset,
            how="blend" if owned else "set",
        )

    def prefetch(self, index: Any, offset: int) -> None:
        write_p.bind(self.ref, index, index, offset=offset, how="prefetch")

    def add(self, index: Any, offset: int, value: jax.Array) -> None:
        write_p.bind(self.ref, index, value, offset=offset, how="add")

    def update(self, how: str, index: Any, value: jax.Array, mask: Any = None) -> jax.Array:
        """Atomic only in that a kernel with updates runs its programs one after another."""
        return update_p.bind(self.ref, index, value, *([] if mask is None else [mask]), offset=0, how=how)


def trace(kernel: FlatKernel, inputs: Sequence[Any]) -> compat.Jaxpr:
    """The kernel's jaxpr, whose arguments are the input, output and scratch refs."""
    first, second = len(inputs), len(inputs) + len(kernel.outputs)

    def body(*refs: Any) -> None:
        memories = [_Ref(ref) for ref in refs]
        kernel.body(_DIALECT, pl.program_id(0), memories[:first], memories[first:second], memories[second:])

    def flat(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((max(1, math.prod(x.shape)),), jnp.result_type(x.dtype))

    outputs = [flat(x) for x in (*kernel.outputs, *kernel.scratch)]
    return compat.kernel_jaxpr(body, [flat(x) for x in inputs], outputs, (kernel.programs,))
