"""A linear function with a transpose of its own. Unlike a `custom_vjp`, it keeps forward mode."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.targets import backends
from pallas_sim.kernels.transforms.derivatives import sparse_jvp

Linear = Callable[
    [list[Array], list[Array]], list[Array]
]  # of known arrays, and of those that it is linear in


@dataclasses.dataclass(frozen=True, eq=False)
class _Pair:
    apply: Linear
    transpose: Linear
    known: int
    like: tuple[int, ...]

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(args[: self.known]), list(args[self.known :])


def with_transpose(
    apply: Linear, transpose: Linear, known: Sequence[Array], tangents: Sequence[Array], like: Sequence[int]
) -> list[Array]:
    """`apply(known, tangents)`, for which reverse mode calls `transpose(known, cotangents)`.

    Only the one that is needed is ever traced, so neither may close over a traced value. The results have
    the types of the known arrays at the places `like`.
    """
    pair = _Pair(_as_now(apply), _as_now(transpose), len(known), (*like,))
    return _pair_p.bind(*known, *tangents, pair=pair)


def _as_now(f: Linear) -> Linear:
    """It is traced later, when the caller's `with` blocks may have ended."""
    backend, width, x64 = backends.requested("auto"), backends.width.value, jax.config.read("jax_enable_x64")

    def traced(known: list[Array], linear: list[Array]) -> list[Array]:
        with backends.backend(backend), backends.width(width), jax.enable_x64(x64):
            return f(known, linear)

    return traced


def _applied(*args: Array, pair: _Pair) -> list[Array]:
    return pair.apply(*pair.split(args))


def _transposed(cotangents: Sequence[Any], *args: Any, pair: _Pair) -> list[Array | None]:
    known, tangents = pair.split(args)
    found = pair.transpose(known, list(map(ad.instantiate_zeros, cotangents)))
    return [None] * len(known) + [x if ad.is_undefined_primal(t) else None for x, t in zip(found, tangents)]


def _differentiated(primals: Sequence[Any], tangents: Sequence[Any], *, pair: _Pair) -> tuple[Any, Any]:
    return sparse_jvp(lambda *args: _applied(*args, pair=pair), primals, tangents)


def _batched(size: int, args: Sequence[Any], dims: Sequence[int | None], *, pair: _Pair) -> Any:
    """A tangent that all members share is repeated for each, so that the transpose of that adds them up."""
    axes = [0 if dim is not None or k in pair.like or k >= pair.known else None for k, dim in enumerate(dims)]
    leading = jax.vmap(lambda *xs: list(xs), tuple(dims), axes)(*args)
    apply, transpose = (jax.vmap(f, (axes[: pair.known], 0)) for f in (pair.apply, pair.transpose))
    results = _pair_p.bind(*leading, pair=dataclasses.replace(pair, apply=apply, transpose=transpose))
    return results, [0] * len(results)


_pair_p = Primitive("pallas_sim_with_transpose")
_pair_p.multiple_results = True
_pair_p.def_impl(_applied)
_pair_p.def_abstract_eval(lambda *args, pair: [args[k].to_tangent_aval() for k in pair.like])
ad.primitive_jvps[_pair_p] = _differentiated
ad.primitive_transposes[_pair_p] = _transposed
compat.register_batching(_pair_p, _batched)
mlir.register_lowering(_pair_p, mlir.lower_fun(_applied, multiple_results=True))
