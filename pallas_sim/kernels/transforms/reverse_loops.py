"""Reverse mode for the control flow of an item function. JAX has none for `while_loop`, which has no bound.

A loop's backward pass recomputes the carries, a tape's length at a time. What the derivative does not
read of this is dead code: a loop that only counts and sums keeps no tape and is not run again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.interpreting import interpret
from pallas_sim.kernels.lanes import lowest_in_block

_TAPE = 32  # carries; a loop of T trips is recomputed for about T^2 / 64


def reversible(jaxpr: compat.Jaxpr) -> Callable[..., list[Array]]:
    """The jaxpr as a function that `jax.vjp` can go through."""
    return functools.partial(_evaluate, jaxpr)


def _contains(equation: compat.Equation, *names: str) -> bool:
    if equation.primitive.name in names:
        return True
    inner = (
        compat.inner_jaxprs(equation) if equation.primitive.name in ("cond", "jit", "remat2", "scan") else []
    )
    return any(_contains(other, *names) for jaxpr in inner for other in jaxpr.eqns)


def _evaluate(jaxpr: compat.Jaxpr, *args: Any) -> list[Array]:
    return list(map(jnp.asarray, interpret(jaxpr, args, _apply)))


def _apply(equation: compat.Equation, args: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, dict(equation.params)
    if not _contains(equation, "while", "cond") or (name == "remat2" and not _contains(equation, "while")):
        return compat.rebind(equation.primitive, params, args)
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        return _evaluate(jax.make_jaxpr(functools.partial(_while_any, params))(*args), *args)
    if name == "while":
        return _While(params)(*map(jnp.asarray, args))
    if name == "cond":
        return _switch(params["branches"], args[0], list(map(jnp.asarray, args[1:])))
    if name == "scan":
        params["jaxpr"] = jax.make_jaxpr(reversible(params["jaxpr"]))(*params["jaxpr"].in_avals)
        return compat.rebind(equation.primitive, params, args)
    return _evaluate(params["jaxpr"], *args)


def _while_any(params: dict[str, Any], *args: Array) -> list[Array]:
    """A loop that `vmap` has given a condition for each item, as one with a single condition."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def going(carries: list[Array]) -> Array:
        return compat.evaluate(params["cond_jaxpr"], *args[:first], *carries)[0]

    def trip(carries: list[Array]) -> list[Array]:
        after, go = compat.evaluate(params["body_jaxpr"], *args[first:second], *carries), going(carries)
        masks = [lax.broadcast_in_dim(go, x.shape, range(go.ndim)) for x in carries]
        return list(map(lax.select, masks, after, carries))

    return lax.while_loop(lambda carries: going(carries).any(), trip, list(args[second:]))


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _switch(branches: Sequence[compat.Jaxpr], index: Array, operands: list[Array]) -> list[Array]:
    """A branch whose derivative recomputes it. JAX's own would copy out what it needs, whole tables too."""

    def plain(index: Array, operands: list[Array]) -> list[Array]:
        return lax.switch(
            index, [functools.partial(compat.evaluate, branch) for branch in branches], *operands
        )

    def backward(saved: tuple[Array, list[Array]], cotangents: list[Array]) -> tuple[None, list[Any]]:
        index, operands = saved
        outs = [k for k, aval in enumerate(branches[0].out_avals) if _is_float(aval)]
        pulls = [functools.partial(_pull_back, branch, operands, outs) for branch in branches]
        found = lax.switch(index, pulls, [cotangents[k] for k in outs])
        return None, [found.get(k) for k in range(len(operands))]

    run = jax.custom_vjp(plain)
    run.defvjp(lambda *args: (plain(*args), args), backward)
    return run(index, operands)


def _pull_back(
    jaxpr: compat.Jaxpr, args: Sequence[Array], outs: Sequence[int], cotangents: list[Array]
) -> dict[int, Array]:
    """The cotangent of each float argument, from those of the results `outs`."""

    def narrowed(floats: dict[int, Array]) -> list[Array]:
        results = _evaluate(jaxpr, *(floats.get(k, x) for k, x in enumerate(args)))
        return [results[k] for k in outs]

    return jax.vjp(narrowed, {k: x for k, x in enumerate(args) if _is_float(x)})[1](cotangents)[0]


def _strides(body: compat.Jaxpr, consts: int) -> list[int | None]:
    """For each carry, how much it grows per trip: 0 if it never changes, None if that is not known."""
    bare = compat.opened(body)[0]
    makers = {equation.outvars[0]: equation for equation in bare.eqns if equation.primitive.name == "add"}

    def stride(before: Any, after: Any) -> int | None:
        if after is before:
            return 0
        maker = None if isinstance(after, Literal) or _is_float(after.aval) else makers.get(after)
        counts = maker and maker.invars[0] is before and isinstance(maker.invars[1], Literal)
        return int(maker.invars[1].val) if maker and counts else None

    return list(map(stride, bare.invars[consts:], bare.outvars))


class _While:
    def __init__(self, params: dict[str, Any]) -> None:
        self.test, self.body = params["cond_jaxpr"], params["body_jaxpr"]
        self.first, self.second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        self.strides = _strides(self.body, params["body_nconsts"])

    def __call__(self, *args: Array) -> list[Array]:
        run = jax.custom_vjp(lambda *args: self._forward(*args)[0])
        run.defvjp(self._forward, self._backward)
        return run(*args)

    def _forward(self, *args: Array) -> tuple[list[Array], Any]:
        tested, consts, start = args[: self.first], args[self.first : self.second], args[self.second :]
        trips, end = lax.while_loop(
            lambda state: compat.evaluate(self.test, *tested, *state[1])[0],
            lambda state: (state[0] + 1, compat.evaluate(self.body, *consts, *state[1])),
            (np.int32(0), list(start)),
        )
        return end, (trips, list(consts), list(start))

    def _taped(self, consts: list[Array], start: list[Array], tape: dict[int, Array], last: Array) -> Any:
        """The tape with the carries before trip `last` and before those that share its stretch."""

        def trip(t: Array, state: Any) -> Any:
            carries, tape = state
            tape = {
                k: lax.dynamic_update_index_in_dim(x, carries[k], t & (_TAPE - 1), 0) for k, x in tape.items()
            }
            return compat.evaluate(self.body, *consts, *carries), tape

        return lax.fori_loop(np.int32(0), last + 1, trip, (start, tape))[1]

    def _backward(self, saved: Any, cotangents: list[Array]) -> tuple[Any, ...]:
        trips, consts, start = saved
        wanted = [k for k, x in enumerate(consts + start) if _is_float(x)]
        carried = [k for k, x in enumerate(start) if _is_float(x)]

        def undo(t: Array, state: Any) -> Any:
            tape, sums = state
            refill = (t == trips - 1) | (t & (_TAPE - 1) == _TAPE - 1)
            tape = lax.cond(refill, lambda: self._taped(consts, start, tape, t), lambda: tape)
            before = consts + [
                tape[k][t & (_TAPE - 1)]
                if stride is None
                else x + t.astype(x.dtype) * stride
                if stride
                else x
                for k, (x, stride) in enumerate(zip(start, self.strides))
            ]
            found = _pull_back(self.body, before, carried, [sums[len(consts) + k] for k in carried])
            return tape, {k: sums[k] + x if k < len(consts) else x for k, x in found.items()}

        def step(back: Array, state: Any) -> Any:
            return lax.cond(-1 - back < trips, lambda: undo(-1 - back, state), lambda: state)

        tape = {
            k: lax.empty((_TAPE, *x.shape), x.dtype) for k, x in enumerate(start) if self.strides[k] is None
        }
        sums = {
            k: jnp.zeros_like(consts[k]) if k < len(consts) else cotangents[k - len(consts)] for k in wanted
        }
        # All lanes count down from the block's longest loop, so that they index by one counter.
        _, sums = lax.fori_loop(lowest_in_block(-trips), np.int32(0), step, (tape, sums))
        return (None,) * self.first + tuple(sums.get(k) for k in range(len(consts) + len(start)))
