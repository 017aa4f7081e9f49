"""Runs an item function as several kernels: one lane for each item between its marks, and a warp at them.

A loop that holds a mark becomes a loop of XLA's, which runs while any item is active. What passes from
one kernel to the next has the "blocks" layout, as a kernel's own scratch memory has.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.items.cooperative.loops import with_plain_loops
from pallas_sim.kernels.items.cooperative.marks import Method, has_mark, method_of
from pallas_sim.kernels.items.cooperative.warp import kernel_of
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.targets import backends
from pallas_sim.kernels.targets.backends import Options

_BETWEEN = "blocks"


@dataclasses.dataclass(eq=False)
class _Term:
    """A constant, an array, or a result of an equation that no kernel has computed yet."""

    aval: Any
    is_shared: bool
    constant: Any = None
    array: Any = None
    layout: str | None = None
    source: "_Pending | None" = None


class _Pending(NamedTuple):
    order: int
    equation: compat.Equation
    ins: list[_Term]
    outs: list[_Term]


def _stored(aval: Any, array: Any, layout: str | None = _BETWEEN) -> _Term:
    return _Term(aval, layout is None, array=array, layout=layout)


def _is_used(var: Any) -> bool:
    return type(var).__name__ != "DropVar"


def is_splittable(item: Item) -> bool:
    return any(map(has_mark, compat.opened(item.jaxpr)[0].eqns))


def run_split(
    call: Callable[..., list[Any]],
    platform: str,
    item: Item,
    signature: Signature,
    options: Options,
    args: Any,
) -> list[Any]:
    """`call(item, signature, options, args)`, with a warp for each item at the marks."""
    splitter = _Splitter(call, platform, item, signature, dataclasses.replace(options, cooperates=False))
    terms = list(map(_stored, item.in_avals, args, signature.inputs))
    results = splitter.run(with_plain_loops(item.jaxpr), terms, None)
    return splitter.launch(results, None, outputs=signature.outputs)


class _Splitter:
    def __init__(
        self,
        call: Callable[..., list[Any]],
        platform: str,
        item: Item,
        signature: Signature,
        options: Options,
    ) -> None:
        self.call, self.platform, self.item, self.signature, self.options = (
            call,
            platform,
            item,
            signature,
            options,
        )
        self.clock, self.pieces = itertools.count(), itertools.count()

    def run(self, jaxpr: compat.Jaxpr, args: Sequence[_Term], active: _Term | None) -> list[_Term]:
        """Launches what the marks need, and leaves the rest pending."""
        bare, consts = compat.opened(jaxpr)
        env = dict(zip(bare.invars, args))
        env |= {var: _Term(var.aval, True, constant=x) for var, x in zip(bare.constvars, consts)}

        def read(var: Any) -> _Term:
            return _Term(var.aval, True, constant=var.val) if isinstance(var, Literal) else env[var]

        for place, equation in enumerate(bare.eqns):
            ins = [read(var) for var in equation.invars]
            if has_mark(equation):
                needed = [*(var for other in bare.eqns[place + 1 :] for var in other.invars), *bare.outvars]
                live = [env[var] for var in needed if not isinstance(var, Literal) and var in env]
                method = method_of(equation)
                outs = (
                    self.solve(method, ins, live, active)
                    if method
                    else self.loop(equation, ins, live, active)
                )
            else:
                outs = [_Term(var.aval, all(x.is_shared for x in ins)) for var in equation.outvars]
                pending = _Pending(next(self.clock), equation, ins, outs)
                for term in outs:
                    term.source = pending
            env.update(zip(equation.outvars, outs))
        return [read(var) for var in bare.outvars]

    def settle(self, terms: Sequence[_Term], live: Sequence[_Term], active: _Term | None) -> list[Any]:
        """The arrays of `terms`. The same kernel computes what is `live`; shared work is done again."""
        live = [x for x in dict.fromkeys(live) if x.source and not x.is_shared]
        arrays = self.launch([*terms, *live], active)
        for term, array in zip(live, arrays[len(terms) :]):
            term.array, term.layout, term.source = array, _BETWEEN, None
        return arrays[: len(terms)]

    def solve(self, method: Method, ins: list[_Term], live: list[_Term], active: _Term | None) -> list[_Term]:
        count, name = self.signature.count, f"{self.options.name}_{type(method).__name__}"
        operands = self.settle(ins, live, active)
        flags = active.array if active else layouts.store(jnp.ones(count, bool), _BETWEEN)
        kernel, inputs = kernel_of(name, method, count, operands, flags)
        found = backends.run(
            self.options, self.platform, lambda on: backends.launch(on, self.platform, kernel, inputs)
        )
        assert found is not None
        return [_stored(ins[-1].aval, found[0])]

    def loop(
        self, equation: compat.Equation, ins: list[_Term], live: list[_Term], active: _Term | None
    ) -> list[_Term]:
        params, avals = equation.params, [var.aval for var in equation.outvars]
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def test(carries: Sequence[_Term]) -> _Term:
            return self.run(params["cond_jaxpr"], [*ins[:first], *carries], None)[0]

        def trip(now: list[Any]) -> list[Any]:
            going, *before = map(_stored, [go.aval, *avals], now)
            after = self.run(params["body_jaxpr"], [*ins[first:second], *before], going)
            kept = [x if _is_used(var) else None for x, var in zip(before, equation.outvars)]
            return self.launch([test(after), *after], going, [None, *kept])

        go = test(ins[second:])
        start = self.settle([go, *ins[second:]], [*live, *ins[:second]], active)
        return list(map(_stored, avals, lax.while_loop(lambda now: now[0].any(), trip, start)[1:]))

    def launch(
        self,
        wanted: Sequence[_Term],
        active: _Term | None,
        otherwise: Sequence[_Term | None] = (),
        outputs: Sequence[str] = (),
    ) -> list[Any]:
        """One kernel for these terms. An inactive item gets its `otherwise`, or false, or nothing at all."""
        others = dict(enumerate(otherwise))
        outputs = outputs or [_BETWEEN] * len(wanted)
        places = [
            k
            for k, x in enumerate(wanted)
            if x.layout != outputs[k] or others.get(k) not in (None, x) or (active and _is_flag(x))
        ]
        chosen, idle = [wanted[k] for k in places], [others.get(k) for k in places]
        leaves, steps = _needs([*chosen, *filter(None, [*idle, active])])
        piece = _Piece(leaves, steps, chosen, idle, active)
        how = "piece", next(self.pieces), self.signature.inputs, self.signature.outputs
        options = dataclasses.replace(self.options, name=f"{self.options.name}_{how[1]}")
        item = self.item.derive(
            options.name, how, lambda: (jax.make_jaxpr(piece)(*(x.aval for x in leaves)), None)
        )
        inputs = tuple(x.layout for x in leaves)
        signature = Signature(
            self.signature.count, inputs, tuple(outputs[k] for k in places), (False,) * len(leaves)
        )
        found = dict(zip(places, self.call(item, signature, options, [x.array for x in leaves])))
        return [found.get(k, x.array) for k, x in enumerate(wanted)]


def _is_flag(term: _Term) -> bool:
    return term.aval.dtype == bool and not term.aval.shape


def _needs(terms: Sequence[_Term]) -> tuple[list[_Term], list[_Pending]]:
    """The arrays that the terms are made from, and the equations that make them, in order."""
    seen, steps, stack = dict[_Term, None](), {}, list(terms)
    while stack:
        if (term := stack.pop()) not in seen:
            seen[term] = None
            if term.source:
                steps[term.source.order] = term.source
                stack += term.source.ins
    return [term for term in seen if term.array is not None], [steps[order] for order in sorted(steps)]


@dataclasses.dataclass(eq=False, repr=False)  # JAX asks for a name, and the repr would take for ever
class _Piece:
    """The function of one item that a launch runs."""

    leaves: list[_Term]
    steps: list[_Pending]
    wanted: list[_Term]
    otherwise: list[_Term | None]
    active: _Term | None

    def __call__(self, *values: Any) -> list[Any]:
        env = dict(zip(self.leaves, values))

        def work() -> list[Any]:
            known = dict(env)
            for _, equation, ins, outs in self.steps:
                args = [known.get(x, x.constant) for x in ins]
                known.update(zip(outs, compat.rebind(equation.primitive, equation.params, args)))
            return [jnp.asarray(known.get(x, x.constant), x.aval.dtype) for x in self.wanted]

        def rest() -> list[Any]:
            return [
                env[other] if other else False if _is_flag(x) else lax.empty(x.aval.shape, x.aval.dtype)
                for x, other in zip(self.wanted, self.otherwise)
            ]

        return lax.cond(env[self.active], work, rest) if self.active else work()
