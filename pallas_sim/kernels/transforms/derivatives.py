"""Derivatives of a kernel. Each is JAX's derivative of the item function, run as a kernel of its own.

The tangent of a kernel is a primitive that is linear in the input tangents and remembers the item function,
so that its transpose can be that function's vjp. Nothing is saved but the inputs: both recompute the rest.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.primitive import call, kernel_p
from pallas_sim.kernels.items.repeated_values import with_values_apart
from pallas_sim.kernels.targets.backends import Options
from pallas_sim.kernels.transforms.reverse_loops import reversible
from pallas_sim.kernels.transforms.shared_work import with_shared_work_outside


@dataclasses.dataclass(frozen=True)
class _Linearised:
    """A kernel, the inputs that have tangents, and the outputs that get them."""

    item: Item
    signature: Signature
    options: Options
    moved: tuple[int, ...]
    results: tuple[int, ...]

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(args[: len(self.signature.inputs)]), list(args[len(self.signature.inputs) :])

    def partial(self, f: Any, primals: Sequence[Any], results: Sequence[int]) -> Any:
        """`f` as a function from the moved inputs to some results."""

        def narrowed(*values: Any) -> list[Any]:
            given = dict(zip(self.moved, values))
            outs = f(*(given.get(k, x) for k, x in enumerate(primals)))
            return [outs[k] for k in results]

        return narrowed

    def launch(
        self, f: Any, how: tuple[Any, ...], extra: Sequence[tuple[Any, Any, Any]], outputs: Any, primals: Any
    ) -> Any:
        """Runs `f(primals, extra)` as a kernel. Each extra operand is (array, item type, layout).

        `how` tells `f` from the item's other derivatives, and starts with a suffix for its name.
        """
        arrays, types, layouts = zip(*extra)
        donated = (False,) * len(primals) + (True,) * len(extra)
        signature = Signature(self.signature.count, self.signature.inputs + layouts, tuple(outputs), donated)
        options = dataclasses.replace(self.options, name=f"{self.options.name}_{how[0]}")
        item = self.item.derive(
            options.name, how, lambda: (jax.make_jaxpr(f)(self.item.in_avals, types), None)
        )
        return call(item, signature, options, [*primals, *arrays])


tangent_p = Primitive("pallas_sim_kernel_tangent")
tangent_p.multiple_results = True


def sparse_jvp(f: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    moved = {k: t for k, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)}

    def narrowed(given: dict[int, Any]) -> Any:
        return f(*(given.get(k, x) for k, x in enumerate(primals)))

    return jax.jvp(narrowed, ({k: primals[k] for k in moved},), (moved,))


def _kernel_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    moved = tuple(k for k, t in enumerate(tangents) if type(t) is not ad.Zero)
    if in_two_steps := with_shared_work_outside(moved, **params):
        return sparse_jvp(in_two_steps, primals, tangents)
    outs = kernel_p.bind(*primals, **params)
    results = tuple(k for k, x in enumerate(outs) if jnp.issubdtype(x.dtype, jnp.inexact))
    of = _Linearised(**params, moved=moved, results=results)
    found = tangent_p.bind(*primals, *(tangents[k] for k in moved), of=of) if moved and results else []
    by_result = dict(zip(results, found))
    return outs, [by_result.get(k, ad.Zero(jax.typeof(x).to_tangent_aval())) for k, x in enumerate(outs)]


@tangent_p.def_abstract_eval
def _abstract(*args: Any, of: _Linearised) -> list[Any]:
    avals, _ = kernel_p.abstract_eval(
        *of.split(args)[0], item=of.item, signature=of.signature, options=of.options
    )
    return [avals[k] for k in of.results]


def forward(*args: Any, of: _Linearised) -> list[Any]:
    def item(primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        whole = functools.partial(compat.evaluate, with_values_apart(of.item.jaxpr))
        f = of.partial(whole, primals, of.results)
        return jax.jvp(f, [primals[k] for k in of.moved], list(tangents))[1]

    primals, tangents = of.split(args)
    extra = [(t, of.item.in_avals[k], of.signature.inputs[k]) for k, t in zip(of.moved, tangents)]
    return of.launch(
        item, ("jvp", of.moved, of.results), extra, [of.signature.outputs[k] for k in of.results], primals
    )


def _transpose(cotangents: Sequence[Any], *args: Any, of: _Linearised) -> list[Any]:
    """A shared input's cotangent is a sum over the items, and the cotangent of a sum is shared."""
    primals, tangents = of.split(args)
    given = {k: x for k, x in zip(of.results, cotangents) if type(x) is not ad.Zero}
    asked = tuple(k for k, t in zip(of.moved, tangents) if ad.is_undefined_primal(t))
    if not (results := list(given)):
        return [None] * len(args)

    def item(primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        whole = reversible(with_values_apart(of.item.jaxpr))
        f = dataclasses.replace(of, moved=asked).partial(whole, primals, results)
        return jax.vjp(f, *(primals[k] for k in asked))[1](list(cotangents))

    layouts = [None if layout == SUMMED else layout for layout in of.signature.outputs]
    extra = [(x, of.item.out_avals[k], layouts[k]) for k, x in given.items()]
    found = dict(
        zip(
            asked,
            of.launch(
                item,
                ("vjp", asked, results),
                extra,
                [of.signature.inputs[k] or SUMMED for k in asked],
                primals,
            ),
        )
    )
    return [None] * len(primals) + [found.get(k) for k in of.moved]


def _kernel_transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
    """A kernel that is linear in some inputs is its own derivative by them."""
    moved = tuple(k for k, x in enumerate(args) if ad.is_undefined_primal(x))
    primals = [jnp.zeros(x.aval.shape, x.aval.dtype) if k in moved else x for k, x in enumerate(args)]
    of = _Linearised(**params, moved=moved, results=tuple(range(len(cotangents))))
    found = dict(zip(moved, _transpose(cotangents, *primals, *(args[k] for k in moved), of=of)[len(args) :]))
    return [found.get(k) for k in range(len(args))]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, of: _Linearised) -> tuple[Any, Any]:
    return tangent_p.bind(*primals, of=of), sparse_jvp(functools.partial(forward, of=of), primals, tangents)[
        1
    ]


def _tangent_batched(size: int, args: Sequence[Any], dims: Sequence[Any], *, of: _Linearised) -> Any:
    """As the tangent of the batched kernel, so that the result can still be transposed."""
    (primals, tangents), (axes, tangent_axes) = of.split(args), of.split(dims)
    for place, k in enumerate(of.moved):
        if axes[k] is not None or tangent_axes[place] is not None:
            leading = jax.vmap(lambda *pair: pair, (axes[k], tangent_axes[place]))
            (primals[k], tangents[place]), axes[k] = leading(primals[k], tangents[place]), 0

    def run(*values: Any) -> list[Any]:
        return kernel_p.bind(*values, item=of.item, signature=of.signature, options=of.options)

    f = of.partial(jax.vmap(run, tuple(axes)), primals, of.results)
    return jax.jvp(f, [primals[k] for k in of.moved], tangents)[1], [0] * len(of.results)


ad.primitive_jvps[kernel_p] = _kernel_jvp
ad.primitive_transposes[kernel_p] = _kernel_transpose
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _transpose
compat.register_batching(tangent_p, _tangent_batched)
compat.lower_by_platform(tangent_p, lambda _, *args, of: forward(*args, of=of))
tangent_p.def_impl(forward)
REWRITES[tangent_p.name] = forward
