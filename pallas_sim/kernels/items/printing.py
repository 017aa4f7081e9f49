"""`jax.debug.print` and `jax.debug.callback` in a kernel, whose machine code cannot call Python.

Each item writes what it would print into logs, which are further results. The host then prints them, item by
item, in the order in which they were written.
"""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.interpreting import interpret
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.items.item import Item

_PRINTS = ("debug_print", "debug_callback")
_MOST_NUMBERS = 2**23  # in one statement's logs, over all items
_MOST_LINES = 4096  # that one item keeps of one statement


class _Log(NamedTuple):
    """Of one print statement. Its last row takes the lines for which there is no room."""

    lines: Array  # how many, with those that found no room
    times: Array  # for each line, how many the item had printed before it, by any statement
    values: list[Array]


Logs = list[_Log]


def with_prints(
    run: Callable[[Item, Signature], list[Any]], item: Item, signature: Signature
) -> list[Any] | None:
    """The results of a kernel that prints, or None if it has other side effects too."""
    statements = list({id(x): x for x in compat.all_equations(item.jaxpr) if _is_print(x)}.values())
    if not statements:
        return None
    most = _most_lines(item.jaxpr)
    rooms = [_room(x, most[id(x)], signature.count) for x in statements]

    def logging(*args: Any) -> list[Any]:
        writer = _Writer(statements, list(map(_empty_log, statements, rooms)))
        return [*interpret(item.jaxpr, args, writer.apply), *jax.tree.leaves(writer.logs)]

    logged = item.derive(item.name, ("logs", rooms), lambda: (jax.make_jaxpr(logging)(*item.in_avals), None))
    if logged.effect:
        return None
    own, extra = len(signature.outputs), len(logged.out_avals) - len(signature.outputs)
    results = run(
        logged, dataclasses.replace(signature, outputs=signature.outputs + ("batch_first",) * extra)
    )
    leaves = iter(lax.stop_gradient(results[own:]))
    logs = [_Log(next(leaves), next(leaves), [next(leaves) for _ in x.invars]) for x in statements]
    is_ordered = any(x.params.get("ordered") for x in statements)
    jax.debug.callback(functools.partial(_replay, statements), logs, ordered=is_ordered)
    return results[:own]


def _is_print(equation: compat.Equation) -> bool:
    return equation.primitive.name in _PRINTS


def _most_lines(jaxpr: compat.Jaxpr) -> dict[int, float]:
    """How often each statement, by its `id`, can run for one item."""
    found: dict[int, float] = collections.defaultdict(float)
    for equation in compat.opened(jaxpr)[0].eqns:
        if _is_print(equation):
            found[id(equation)] += 1
        trips = {"while": math.inf, "scan": equation.params.get("length")}.get(equation.primitive.name, 1)
        for inner in compat.inner_jaxprs(equation) if equation.effects and trips else ():
            for statement, lines in _most_lines(inner).items():
                found[statement] += trips * lines
    return found


def _room(statement: compat.Equation, most: float, items: int) -> int:
    numbers = items * (1 + sum(var.aval.size for var in statement.invars))
    return max(1, int(min(most, _MOST_LINES, _MOST_NUMBERS // max(numbers, 1))))


def _empty_log(statement: compat.Equation, room: int) -> _Log:
    values = [jnp.zeros((room + 1, *var.aval.shape), var.aval.dtype) for var in statement.invars]
    return _Log(lines=jnp.int32(0), times=jnp.zeros(room + 1, jnp.int32), values=values)


class _Writer:
    """Runs equations, and carries the logs through the loops and branches that print."""

    def __init__(self, statements: Sequence[compat.Equation], logs: Logs) -> None:
        self.statements, self.logs = statements, logs

    def apply(self, equation: compat.Equation, args: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if _is_print(equation):
            self._write(next(k for k, x in enumerate(self.statements) if x is equation), args)
            return []
        if equation.effects and name in ("jit", "remat2"):
            return interpret(params["jaxpr"], args, self.apply)
        if equation.effects and name in ("cond", "scan", "while"):
            results, self.logs = getattr(self, f"_{name}")(params, args)
            return results
        return compat.rebind(equation.primitive, dict(params), args)

    def _write(self, number: int, values: list[Any]) -> None:
        log, time = self.logs[number], sum(log.lines for log in self.logs)
        row = jnp.minimum(log.lines, len(log.times) - 1)

        def put(rows: Array, x: Any) -> Array:
            return lax.dynamic_update_index_in_dim(
                rows, lax.stop_gradient(jnp.asarray(x, rows.dtype)), row, 0
            )

        log = _Log(lines=log.lines + 1, times=put(log.times, time), values=list(map(put, log.values, values)))
        self.logs = [log if k == number else other for k, other in enumerate(self.logs)]

    def _within(self, jaxpr: compat.Jaxpr, logs: Logs, *args: Any) -> tuple[list[Any], Logs]:
        inner = _Writer(self.statements, logs)
        return interpret(jaxpr, args, inner.apply), inner.logs

    def _cond(self, params: dict[str, Any], args: list[Any]) -> tuple[list[Any], Logs]:
        branches = [functools.partial(self._within, branch) for branch in params["branches"]]
        return lax.switch(args[0], branches, self.logs, *args[1:])

    def _scan(self, params: dict[str, Any], args: list[Any]) -> tuple[list[Any], Logs]:
        consts, carries = compat.scan_arity(params)

        def trip(state: tuple[list[Any], Logs], rows: list[Any]) -> Any:
            results, logs = self._within(params["jaxpr"], state[1], *args[:consts], *state[0], *rows)
            return (results[:carries], logs), results[carries:]

        start, xs = (args[consts : consts + carries], self.logs), args[consts + carries :]
        (end, logs), stacks = lax.scan(trip, start, xs, params["length"], params["reverse"])
        return end + stacks, logs

    def _while(self, params: dict[str, Any], args: list[Any]) -> tuple[list[Any], Logs]:
        """The condition may print too, so it is tested in the body."""
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(carries: list[Any], logs: Logs) -> tuple[Any, list[Any], Logs]:
            (going,), logs = self._within(params["cond_jaxpr"], logs, *args[:first], *carries)
            return going, carries, logs

        def trip(state: tuple[Any, list[Any], Logs]) -> tuple[Any, list[Any], Logs]:
            return tested(*self._within(params["body_jaxpr"], state[2], *args[first:second], *state[1]))

        return lax.while_loop(lambda state: state[0], trip, tested(args[second:], self.logs))[1:]


def _replay(statements: Sequence[compat.Equation], logs: Logs) -> None:
    logs, lines = jax.tree.map(np.asarray, logs), []
    for number, log in enumerate(logs):
        room = log.times.shape[1] - 1
        kept = np.argwhere(np.arange(room) < log.lines[:, None])
        lines += [(item, log.times[item, row], number, row) for item, row in kept]
        if (most := log.lines.max(initial=0)) > room:
            line = compat.source_line(statements[number].source_info)
            warnings.warn(
                f"the print at {line} ran {most:,} times for one item, and only each item's first {room:,} "
                "lines are shown; print under a lax.cond, or try fewer items",
                stacklevel=1,
            )
    for item, _, number, row in sorted(lines):
        statement = statements[number]
        statement.primitive.impl(*(x[item, row] for x in logs[number].values), **statement.params)
