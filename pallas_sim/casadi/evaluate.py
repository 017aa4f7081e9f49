"""Runs a program on JAX scalars, with CasADi's derivatives to any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_sim import kernels
from pallas_sim.casadi.graph import Node, Program, Term
from pallas_sim.casadi.operations import BRANCHES, GIVE_TRUTH, PARTIALS, TAKE_TRUTH, TAME, VALUES
from pallas_sim.kernels import absorbing_mul, rounded_mul

Slopes = dict[Node, list[tuple[Node, Term]]]  # for an operation, each argument that moves it and how much

# A fused multiply-add rounds otherwise than CasADi, and an ill-conditioned function magnifies the difference.
_AS_CASADI_ROUNDS: dict[str, Any] = {**VALUES, "mul": rounded_mul, "sq": lambda x: rounded_mul(x, x)}


def differentiable(program: Program, dtype: np.dtype, in_branch: bool = False) -> Callable[..., list[Any]]:
    """The program as a function of scalars. `in_branch` says that any part of it may belong to a branch."""
    f = jax.custom_jvp(lambda *inputs: _values(program, dtype, inputs))
    f.defjvp(functools.partial(_tangents, program, dtype, in_branch), symbolic_zeros=True)
    return f


@kernels.gc_paused()
def _values(program: Program, dtype: np.dtype, inputs: Sequence[Any]) -> list[Any]:
    zero, operations = dtype.type(0), _AS_CASADI_ROUNDS if dtype == np.float64 else VALUES
    numbers = _Converting(lambda node: lax.convert_element_type(truths[node], dtype))
    truths: _Converting = _Converting(lambda node: lax.ne_p.bind(numbers[node], zero))
    numbers.update(zip(program.inputs, inputs))
    with np.errstate(over="ignore"):
        numbers.update((node, dtype.type(node.value)) for node in program.constants)
        tables = {id(node.value): node.value for node in program.steps if node.op == "lookup"}
        tables = {key: table.astype(dtype) for key, table in tables.items()}
    for node in program.steps:
        tests = TAKE_TRUTH.get(node.op, 0)
        args = [truths[arg] if k < tests else numbers[arg] for k, arg in enumerate(node.args)]
        if node.op == "lookup":
            numbers[node] = _entry(tables[id(node.value)], *args)
        else:
            (truths if node.op in GIVE_TRUTH else numbers)[node] = operations[node.op](*args)
    return [numbers[node] for node in program.outputs]


class _Converting(dict[Node, Any]):
    def __init__(self, convert: Callable[[Node], Any]) -> None:
        self.convert = convert

    def __missing__(self, node: Node) -> Any:
        return self.setdefault(node, self.convert(node))


def _entry(table: np.ndarray, index: Any) -> jax.Array:
    position = lax.convert_element_type(index, np.int32)
    return lax.dynamic_index_in_dim(table, position, keepdims=False, allow_negative_indices=False)


@kernels.gc_paused()
def _tangents(
    program: Program, dtype: np.dtype, in_branch: bool, inputs: Sequence[Any], seeds: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Evaluates the outputs and all slopes as one larger program, then chains the slopes."""
    tangents = {node: seed for node, seed in zip(program.inputs, seeds) if type(seed) is not SymbolicZero}
    slopes = _slopes(program, set(tangents))
    branched = set(program.steps) if in_branch else _within_branches(program)
    computed = [slope for pairs in slopes.values() for _, slope in pairs if isinstance(slope, Node)]
    wanted = list(dict.fromkeys([*program.outputs, *computed]))
    larger = differentiable(Program.of(program.inputs, wanted), dtype, bool(branched))
    values = dict(zip(wanted, larger(*inputs)))

    for node, pairs in slopes.items():
        # A branch not taken gets zeros for its derivatives, and they must win over its NaN slopes.
        multiply = lax.mul if node.op in TAME and node not in branched else absorbing_mul
        result = None
        for arg, slope in pairs:
            term, negative = tangents[arg], slope == -1
            if isinstance(slope, Node):
                term = multiply(values[slope], term)
            elif abs(slope) != 1:
                term = lax.mul(dtype.type(slope), term)
            if result is None:
                result = lax.neg_p.bind(term) if negative else term
            else:
                result = (lax.sub_p if negative else lax.add_p).bind(result, term)
        tangents[node] = result
    still = SymbolicZero(jax.core.ShapedArray((), dtype))
    return [values[node] for node in program.outputs], [tangents.get(node, still) for node in program.outputs]


def _slopes(program: Program, moving: set[Node]) -> Slopes:
    """The slopes of the operations that lie between the `moving` inputs and the outputs."""
    slopes: Slopes = {}
    for node in program.steps:
        if node.op in PARTIALS and not moving.isdisjoint(node.args):
            partials = zip(node.args, PARTIALS[node.op](node, *node.args))
            if pairs := [(arg, slope) for arg, slope in partials if slope is not None and arg in moving]:
                slopes[node] = pairs
                moving.add(node)
    needed = set(program.outputs)
    for node in reversed(slopes):
        if node in needed:
            needed.update(arg for arg, _ in slopes[node])
    return {node: pairs for node, pairs in slopes.items() if node in needed}


def _within_branches(program: Program) -> set[Node]:
    """Every value that some branch depends on."""
    found: set[Node] = set()
    for node in reversed(program.steps):
        if node.op in BRANCHES or node in found:
            found.update(node.args[node.op == "select" :])
    return found
