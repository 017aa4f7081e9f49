"""Sums over items that do not depend on the order of their terms, for back ends whose programs race.

Float atomics would round differently from run to run. Here a first launch finds each sum's largest term and
counts its terms. A second one cuts every term into fixed-point digits, which integer atomics add exactly.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base.flat import Dialect, FlatKernel, Memory

Launch = Callable[[FlatKernel, Sequence[Any]], list[Array]]

_DIGITS = 3  # of 28 - log2(terms) bits each in float32: all 24 bits of the largest term, up to 10^6 terms
_HEADROOM = 4  # bits: the sign, and terms beyond the range of the scale


def _integer(dtype: Any) -> np.dtype:
    return np.dtype(f"i{np.dtype(dtype).itemsize}")


@dataclasses.dataclass
class _Survey:
    peak: Memory
    terms: Memory

    def add(self, index: Any, offset: int, value: Array) -> None:
        size, index = jnp.where(value == value, abs(value), np.inf), index + np.int32(offset)
        self.peak.combine("peak", index, size, value != 0)
        self.terms.combine("add", index, jnp.ones(value.shape, _integer(value.dtype)), value != 0)


@dataclasses.dataclass
class _Digits:
    scale: Memory
    radix: Memory
    digits: Sequence[Memory]

    def add(self, index: Any, offset: int, value: Array) -> None:
        rest, radix = (
            value * self.scale.read(index, offset, value.shape),
            self.radix.read(index, offset, value.shape),
        )
        for place in self.digits:
            rest = rest * radix
            digit = rest.astype(_integer(value.dtype))
            place.combine("add", index + np.int32(offset), digit, digit != 0)
            rest = rest - digit.astype(value.dtype)


@dataclasses.dataclass
class _Whole:
    """A sum of integers is exact as it is."""

    total: Memory

    def add(self, index: Any, offset: int, value: Array) -> None:
        self.total.combine("add", index + np.int32(offset), value, value != 0)


def _with_atomic_integers(kernel: FlatKernel) -> FlatKernel:
    """The kernel with only its float sums left to see to."""
    floats = [k for k in kernel.sums if kernel.outputs[k].dtype.kind == "f"]

    def body(dialect: Dialect, program_id: Any, ins: Any, outs: Sequence[Memory], scratch: Any) -> None:
        sinks: Any = [_Whole(x) if k in kernel.sums and k not in floats else x for k, x in enumerate(outs)]
        kernel.body(dialect, program_id, ins, sinks, scratch)

    return dataclasses.replace(kernel, body=body, sums=floats)


def _redirected(
    launch: Launch,
    kernel: FlatKernel,
    inputs: Sequence[Any],
    given: Sequence[Sequence[Array]],
    kinds: str,
    sink: Any,
) -> tuple[list[Array], list[list[Array]]]:
    """Runs the kernel with `sink(arrays given for a sum, its counters)` in the place of each sum.

    `kinds` has a letter for each counter: "f" for floats and "i" for integers, as wide as the sum's.
    """
    sums, width = [kernel.outputs[k] for k in kernel.sums], len(kinds)
    zeros = [jnp.zeros(x.shape, f"{kind}{x.dtype.itemsize}") for x in sums for kind in kinds]
    own, extra = len(kernel.outputs), [x for arrays in given for x in arrays]
    each = len(given[0])

    def body(
        dialect: Dialect, program_id: Any, ins: Sequence[Memory], outs: Sequence[Memory], scratch: Any
    ) -> None:
        sinks = {
            k: sink(ins[len(inputs) + place * each :][:each], outs[own + place * width :][:width])
            for place, k in enumerate(kernel.sums)
        }
        kernel.body(
            dialect, program_id, ins[: len(inputs)], [sinks.get(k, outs[k]) for k in range(own)], scratch
        )

    aliases = {**kernel.aliases, **{len(inputs) + len(extra) + k: own + k for k in range(len(zeros))}}
    outputs = [*kernel.outputs, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in zeros)]
    found = launch(
        dataclasses.replace(kernel, body=body, outputs=outputs, aliases=aliases), [*inputs, *extra, *zeros]
    )
    return found[:own], [found[start : start + width] for start in range(own, len(found), width)]


def _units(peak: Array, terms: Array) -> tuple[Array, Array]:
    """Powers of two: one that scales the largest term to about 1, and the base of the digits."""
    info = np.finfo(peak.dtype)
    exponent = jnp.clip(jnp.frexp(peak)[1], info.minexp + 1, info.maxexp - 3)
    bits = jnp.maximum(lax.clz(terms) - _HEADROOM, 1)
    return _power_of_two(-exponent, peak.dtype), _power_of_two(bits, peak.dtype)


def _power_of_two(exponent: Array, dtype: Any) -> Array:
    """From its bits: `ldexp` goes through `pow`, which need not be exact on a GPU."""
    info = np.finfo(dtype)
    return lax.bitcast_convert_type((exponent.astype(_integer(dtype)) + info.maxexp - 1) << info.nmant, dtype)


def launch_with_exact_sums(launch: Launch, kernel: FlatKernel, inputs: Sequence[Any]) -> list[Array]:
    kernel = _with_atomic_integers(kernel)
    if not kernel.sums:
        return launch(kernel, inputs)
    _, surveys = _redirected(launch, kernel, inputs, [[]], "fi", lambda _, counters: _Survey(*counters))
    units = [_units(peak, terms) for peak, terms in surveys]
    results, sums = _redirected(
        launch, kernel, inputs, units, "i" * _DIGITS, lambda x, digits: _Digits(x[0], x[1], digits)
    )
    for k, (peak, _), (scale, radix), digits in zip(kernel.sums, surveys, units, sums):
        total = jnp.zeros_like(peak)
        for digit in reversed(digits):
            total = (total + digit.astype(peak.dtype)) / radix
        results[k] = jnp.where(jnp.isfinite(peak), total / scale, jnp.nan)
    return results
