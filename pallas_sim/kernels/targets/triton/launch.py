"""The back ends that Pallas itself provides: Triton, and the interpreter, which runs the same kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.flat import Dialect, FlatKernel
from pallas_sim.kernels.targets.exact_sums import launch_with_exact_sums
from pallas_sim.kernels.targets.scratch import scratch_outputs, with_resident_scratch
from pallas_sim.kernels.targets.triton.substitutes import SUBSTITUTES


def _any(mask: jax.Array) -> jax.Array:
    """Triton has no `any`, and crashes on a loop whose condition reads a boolean carry directly."""
    return jnp.max(mask.astype(jnp.int32)) > 0


def _pick(x: jax.Array, lane: Any) -> jax.Array:
    """Triton cannot index a value. A sum of integers keeps every bit, where one of floats would lose -0."""
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}") if x.dtype.kind == "f" else x.astype(int)
    own = lax.reduce_sum(jnp.where(lax.iota(jnp.int32, len(x)) == lane, bits, 0), (0,))
    return lax.bitcast_convert_type(own, x.dtype) if x.dtype.kind == "f" else own.astype(x.dtype)


def _dialect(platform: str | None) -> Dialect:
    if platform != "cuda":
        return Dialect(_any, _pick, np.dtype(np.int32), SUBSTITUTES)
    from pallas_sim.kernels.targets.triton import ptx  # which needs Triton, as the interpreter does not

    return Dialect(_any, _pick, np.dtype(np.int32), {**SUBSTITUTES, **ptx.EXACT})


class _Ref:
    def __init__(self, ref: Any, interpret: bool, origin: Any = None) -> None:
        self.ref, self.interpret, self.origin = ref, interpret, origin

    def _at(self, index: Any, offset: int, shape: tuple[int, ...], mask: Any) -> Any:
        start = index + (np.int32(offset) if self.origin is None else self.origin + np.int32(offset))
        if np.shape(index) or not shape:
            return start
        return pl.ds(start, shape[0]) if mask is None else lax.iota(jnp.int32, shape[0]) + start

    def _dropping(self, index: Any, mask: Any) -> Any:
        # The interpreter writes inactive elements back, over those of an active lane with the same index.
        return index if mask is None else jnp.where(mask, index, np.int32(self.ref.shape[0]))

    def read(self, index: Any, offset: int = 0, shape: tuple[int, ...] = (), mask: Any = None) -> jax.Array:
        at = self._at(index, offset, shape, mask)
        if mask is None:
            return self.ref[at]
        if self.interpret:  # which clamps the indices of inactive elements
            return jnp.where(mask, self.ref[at], self.ref.dtype.type(0))
        return compat.triton().load(self.ref.at[at], mask=mask)

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        at = self._at(index, offset, np.shape(value), mask)
        if mask is None:
            self.ref[at] = jnp.asarray(value)
        elif self.interpret:
            self.ref[self._dropping(jnp.atleast_1d(at), mask)] = jnp.atleast_1d(value)
        else:
            compat.triton().store(self.ref.at[at], jnp.asarray(value), mask=mask)

    def prefetch(self, index: Any, offset: int) -> None:
        """A GPU hides latency with its other warps."""

    def add(self, index: Any, offset: int, value: jax.Array) -> None:
        raise AssertionError("exact_sums stands in for every sum")

    def update(self, how: str, index: Any, value: jax.Array, mask: Any = None) -> jax.Array:
        at = self._at(index, 0, np.shape(value), mask)
        if not self.interpret:
            return getattr(compat.triton(), f"atomic_{how}")(self.ref, (at,), value, mask=mask)
        before = self.ref[...]  # the interpreter's own atomics take no mask and lose repeated indices
        self.ref[...] = getattr(before.at[self._dropping(at, mask)], how)(value, mode="drop")
        return before[at]

    def combine(self, how: str, index: Any, value: jax.Array, mask: Any) -> None:
        self.update("max" if how == "peak" else how, index, value, mask)


class _SharedRef(_Ref):
    """For a hand-written kernel, in which a thread may read what another has written, or will."""

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        compat.triton().debug_barrier()
        super().write(index, offset, value, mask)
        compat.triton().debug_barrier()

    def update(self, how: str, index: Any, value: jax.Array, mask: Any = None) -> jax.Array:
        compat.triton().debug_barrier()
        before = super().update(how, index, value, mask)
        compat.triton().debug_barrier()
        return before


class _WarpRef(_Ref):
    """For an NVIDIA GPU, where each lane is a thread."""

    def __init__(self, ref: Any, origin: Any, is_constant: bool) -> None:
        from pallas_sim.kernels.targets.triton import ptx  # which needs Triton, as the interpreter does not

        super().__init__(ref, False, origin)
        self.ptx, self.is_constant = ptx, is_constant

    def _start(self, index: Any) -> Any:
        return index if self.origin is None else lax.add(index, self.origin)

    def read(self, index: Any, offset: int = 0, shape: tuple[int, ...] = (), mask: Any = None) -> jax.Array:
        if not self.ptx.takes(self.ref.dtype, shape):
            return super().read(index, offset, shape, mask)
        return self.ptx.load(self.ref, self._start(index), offset, shape, mask, self.is_constant)

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        if not self.ptx.takes(self.ref.dtype, np.shape(value)):
            return super().write(index, offset, value, mask)
        self.ptx.store(self.ref, self._start(index), offset, value, mask)

    def combine(self, how: str, index: Any, value: jax.Array, mask: Any) -> None:
        if not np.shape(value) or self.ref.dtype.itemsize < 4:
            return super().combine(how, index, value, mask)
        self.ptx.combine(how, self.ref, self._start(index), value, mask)


def launch(kernel: FlatKernel, inputs: Sequence[Any], platform: str | None) -> list[jax.Array]:
    """Without a platform, in the interpreter."""
    return launch_with_exact_sums(functools.partial(_launch, platform=platform), kernel, inputs)


def _launch(kernel: FlatKernel, inputs: Sequence[Any], platform: str | None) -> list[jax.Array]:
    kernel = with_resident_scratch(kernel)
    sizes = [math.prod(scratch.shape) for scratch in kernel.scratch]
    first, second = len(inputs), len(inputs) + len(kernel.outputs)

    interpret = platform is None

    def memory(ref: Any, origin: Any = None, is_constant: bool = False) -> _Ref:
        if kernel.crosses_lanes and not interpret:
            return _SharedRef(ref, interpret, origin)
        if platform == "cuda":
            return _WarpRef(ref, origin, is_constant)
        return _Ref(ref, interpret, origin)

    def body(*refs: Any) -> None:
        program_id = pl.program_id(0)
        memories = [
            memory(ref, None, k < first and k not in kernel.aliases) for k, ref in enumerate(refs[:second])
        ]
        scratch = [memory(ref, program_id * np.int32(size)) for ref, size in zip(refs[second:], sizes)]
        kernel.body(_dialect(platform), program_id, memories[:first], memories[first:], scratch)

    shapes = [jax.ShapeDtypeStruct((math.prod(out.shape),), out.dtype) for out in kernel.outputs]
    # With one warp, a vote among the lanes needs no barrier, and a small batch spreads over more cores.
    warps = 4 if kernel.crosses_lanes else 1
    params = (
        None if interpret else kernel.compiler_params or compat.triton().CompilerParams(warps, num_stages=1)
    )
    results = pl.pallas_call(
        body,
        out_shape=shapes + scratch_outputs(kernel),
        grid=(kernel.programs,),
        input_output_aliases=dict(kernel.aliases),
        interpret=interpret,
        name=kernel.name,
        compiler_params=params,
    )(*(jnp.ravel(x) for x in inputs))
    return [result.reshape(out.shape) for result, out in zip(results, kernel.outputs)]
