"""Reduces a `casadi.Function`, with everything that it calls, to one scalar program."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_sim import kernels
from pallas_sim.casadi import integrators, matrix_nodes, tables
from pallas_sim.casadi.graph import ZERO, Node, Program, apply, const, select, total
from pallas_sim.casadi.library import casadi
from pallas_sim.casadi.operations import VALUES
from pallas_sim.casadi.stream import Fields

MAX_OPERATIONS = 1_000_000

Matrices = Sequence[Sequence[Node]]  # the nonzeros of each input or output

_PASS_THROUGH = ("assign", "printme", "lift")
_SMALL_DETERMINANT = 4  # rows: up to here CasADi's expansion by minors is the shorter one
_ROOT_FINDERS = ("Newton", "FastNewton", "KinsolInterface", "ImplicitToNlp", "Bisection")


@kernels.gc_paused()
def expand(function: Any) -> Program:
    """From the nonzeros of all inputs to those of all outputs. ValueError says why there is none."""
    if function.has_free():
        raise ValueError(
            f"{function.name()} has the free variables {', '.join(function.get_free())}; make them inputs"
        )
    return _Expander().traced(function, _Expander.call)


@functools.cache
def _operation_names() -> dict[int, str]:
    ca = casadi()
    return {getattr(ca, name): name[3:].lower() for name in dir(ca) if name.startswith("OP_")}


def _split(values: Sequence[Node], sizes: Sequence[int]) -> Matrices:
    edges = [0, *itertools.accumulate(sizes)]
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _flat(matrices: Matrices) -> list[Node]:
    return [node for matrix in matrices for node in matrix]


def input_sizes(f: Any) -> list[int]:
    return [f.nnz_in(k) for k in range(f.n_in())]


def output_sizes(f: Any) -> list[int]:
    return [f.nnz_out(k) for k in range(f.n_out())]


def _projected(nonzeros: Sequence[Node], source: Any, target: Any) -> Sequence[Node]:
    known = dict(zip(source.find(), nonzeros))
    return [known.get(place, ZERO) for place in target.find()]


def _stopped(matrices: Matrices, differentiable: Sequence[bool]) -> Matrices:
    return [
        matrix if flag else [x if x.op == "const" else apply("stop", x) for x in matrix]
        for matrix, flag in zip(matrices, differentiable)
    ]


class _Expander:
    def __init__(self) -> None:
        self.programs: dict[int, tuple[Any, Program]] = {}  # by address, which the function keeps taken
        self.path: list[str] = []
        self.spent = 0  # operations in the program being built

    def traced(self, f: Any, body: Callable[["_Expander", Any, Matrices], Matrices]) -> Program:
        inputs = [Node("input") for _ in range(f.nnz_in())]
        outer, self.spent = self.spent, 0
        program = Program.of(inputs, _flat(body(self, f, _split(inputs, input_sizes(f)))))
        self.spent = outer
        return program

    def spend(self, operations: int) -> None:
        self.afford(operations)
        self.spent += operations

    def afford(self, operations: int) -> None:
        if self.spent + operations > MAX_OPERATIONS:
            raise ValueError(
                f"{self.path[0]} expands to more than {MAX_OPERATIONS:,} scalar operations, the limit; "
                "import a smaller part, such as one step of a map or mapaccum, and batch or roll out that"
            )

    def refusal(self, what: str) -> ValueError:
        where = f" (by way of {' > '.join(self.path[1:-1])})" if len(self.path) > 2 else ""
        subject = f"it calls {self.path[-1]!r}{where}, which" if len(self.path) > 1 else "it"
        return ValueError(f"{self.path[0]} cannot become a kernel: {subject} {what}")

    @contextlib.contextmanager
    def inside(self, f: Any) -> Iterator[None]:
        self.path.append(f.name())
        yield
        self.path.pop()

    def call(self, f: Any, args: Matrices) -> Matrices:
        with self.inside(f):
            rule = _FUNCTIONS.get(f.class_name())
            if rule is None:
                raise self.refusal(f"is {_describe(f)}")
            return _stopped(rule(self, f, _stopped(args, f.is_diff_in())), f.is_diff_out())

    def expressions(self, f: Any, args: Matrices) -> Matrices:
        """A called function is read once, however often it is called."""
        body = _Expander.scalar_code if f.class_name() == "SXFunction" else _Expander.matrix_code
        if len(self.path) == 1:
            return body(self, f, args)
        if hash(f) not in self.programs:
            self.programs[hash(f)] = f, self.traced(f, body)
        program = self.programs[hash(f)][1]
        self.spend(len(program.steps))
        return _split(program.inline(_flat(args)), output_sizes(f))

    def scalar_code(self, f: Any, args: Matrices) -> Matrices:
        self.spend(max(0, f.n_instructions() - f.nnz_in() - f.nnz_out()))
        names, expressions = _operation_names(), None
        work: dict[int, Node] = {}
        outputs = [[ZERO] * size for size in output_sizes(f)]
        for k in range(f.n_instructions()):
            op, sources, targets = names[f.instruction_id(k)], f.instruction_input(k), f.instruction_output(k)
            if op == "input":
                work[targets[0]] = args[sources[0]][sources[1]]
            elif op == "output":
                outputs[targets[0]][targets[1]] = work[sources[0]]
            elif op == "const":
                work[targets[0]] = const(f.instruction_constant(k))
            elif op == "call":
                expressions = f.instructions_sx() if expressions is None else expressions
                callee = expressions[k].which_function()
                results = self.call(callee, _split([work[i] for i in sources], input_sizes(callee)))
                work.update(zip(targets, _flat(results)))
            else:
                work[targets[0]] = self.scalar(op, tuple([work[i] for i in sources]))
        return outputs

    def scalar(self, op: str, args: tuple[Node, ...]) -> Node:
        if op in VALUES:
            return Node(op, args)
        if op == "if_else_zero":
            return select(args[0], args[1], ZERO)
        if op in _PASS_THROUGH:
            return args[0]
        raise self.refusal("has free variables" if op == "parameter" else f"uses the operation {op!r}")

    def matrix_code(self, f: Any, args: Matrices) -> Matrices:
        ops = [_operation_names()[f.instruction_id(k)] for k in range(f.n_instructions())]
        self.afford(sum(matrix_nodes.cost(op, f.instruction_MX(k)) for k, op in enumerate(ops)))
        if not any(op == "call" or op in matrix_nodes.RULES for op in ops):
            with contextlib.suppress(RuntimeError):  # going node by node will name the cause
                return self.scalar_code(_expanded(f), args)
        work: dict[int, Sequence[Node]] = {}
        outputs = [[ZERO] * size for size in output_sizes(f)]
        for k, op in enumerate(ops):
            node, sources, targets = f.instruction_MX(k), f.instruction_input(k), f.instruction_output(k)
            if op in ("input", "output"):
                index, start = node.info()["ind"], node.info()["offset"]
                if op == "input":
                    work[targets[0]] = args[index][start : start + node.nnz()]
                else:
                    outputs[index][start : start + len(work[sources[0]])] = work[sources[0]]
            else:
                operands = [work[i] if i >= 0 else [ZERO] * node.dep(n).nnz() for n, i in enumerate(sources)]
                work.update(zip(targets, self.matrix(op, node, operands)))
        return outputs

    def matrix(self, op: str, node: Any, args: Matrices) -> Matrices:
        if op == "call":
            return self.call(node.which_function(), args)
        if op == "const":
            return [[const(x) for x in node.to_DM().nonzeros()]]
        if op in ("horzcat", "vertcat", "reshape"):
            return [_flat(args)]
        if op in VALUES and all(node.dep(k).sparsity() == node.sparsity() for k in range(len(args))):
            self.spend(node.nnz())
            return [[Node(op, operands) for operands in zip(*args)]]
        if op == "parameter":
            raise self.refusal(f"has the free variable {node}")
        if op not in matrix_nodes.RULES or _casadi_expands(op, node):
            with contextlib.suppress(RuntimeError):
                return self.scalar_code(_expanded(matrix_nodes.isolated(node)), args)
        if op not in matrix_nodes.RULES:
            raise self.refusal(f"uses the operation {op!r}")
        self.spend(matrix_nodes.cost(op, node))
        return [matrix_nodes.RULES[op](node, *args)]

    def mapped(self, f: Any, args: Matrices) -> Matrices:
        """A map, in which any input may be shared and any output summed."""
        summing = f.class_name() == "MapSum"
        if summing and not f.find_functions(0):  # CasADi 3.7 does not show the body
            with contextlib.suppress(RuntimeError):
                return self.scalar_code(_expanded(f), args)
            raise self.refusal("is a summing map that needs CasADi 3.8 or later")
        body = f.find_functions(0)[0] if summing else f.info()["f"]
        count = Fields(f).integer("MapSum::n", last=True) if summing else f.info()["n"]
        columns = []
        for k in range(count):
            own = [x if len(x) == n else x[k * n : (k + 1) * n] for x, n in zip(args, input_sizes(body))]
            before = self.spent
            columns.append(self.call(body, own))
            if k == 0:  # all are alike, so a map that is too long is refused at once
                self.afford(max(1, self.spent - before) * (count - 1))
        return [
            _flat(parts) if size > len(parts[0]) else [total(terms) for terms in zip(*parts)]
            for size, parts in zip(output_sizes(f), zip(*columns))
        ]

    def switched(self, f: Any, args: Matrices) -> Matrices:
        """Every case is computed, and the index selects one."""

        def case(g: Any) -> Matrices:
            if g.is_null():
                return [[ZERO] * size for size in output_sizes(f)]
            own = [_projected(x, f.sparsity_in(k + 1), g.sparsity_in(k)) for k, x in enumerate(args[1:])]
            return [
                _projected(y, g.sparsity_out(k), f.sparsity_out(k)) for k, y in enumerate(self.call(g, own))
            ]

        index, results = tables.truncated(args[0][0]), _flat(case(f.info()["f_def"]))
        for k, g in enumerate(f.info()["f"]):
            chosen = apply("eq", index, k)
            results = [select(chosen, new, old) for new, old in zip(_flat(case(g)), results)]
        return _split(results, output_sizes(f))

    def integrated(self, f: Any, args: Matrices) -> Matrices:
        if Fields(f).integer("Integrator::ne", last=True):
            raise self.refusal("is an integrator with events, so its steps are not fixed; leave out 'zero'")
        # One step is tried first, to name what it cannot hold, and to refuse too many of them at once.
        step = f.get_function("step")
        cost = len(self.traced(step, _Expander.call).steps)
        steps = integrators.RungeKutta(f, self.call)
        self.afford(max(1, cost) * sum(steps.counts))
        return steps.unrolled(args)

    def linear_interpolant(self, f: Any, args: Matrices) -> Matrices:
        fields = Fields(f)
        coordinates, *variable = args
        offsets, count = fields.vector("Interpolant::offset", int), fields.integer("Interpolant::m")
        grid, values = (
            table if table.size else tables.as_table(variable.pop(0))
            for table in (fields.vector(f"Interpolant::{name}", float) for name in ("grid", "values"))
        )
        grids = [grid[start:stop] for start, stop in itertools.pairwise(offsets)]
        slopes = f.class_name() == "LinearInterpolantJac"
        points = _split(coordinates, [len(grids)] * (len(coordinates) // len(grids)))
        results = _flat([tables.linear(grids, values, count, point, slopes) for point in points])
        self.spend(len(results) * 2 ** len(grids) * (4 if isinstance(values, np.ndarray) else len(values)))
        return _split(results, output_sizes(f))

    def bspline_interpolant(self, f: Any, args: Matrices) -> Matrices:
        return self.call(f.find_functions(0)[0], args)


_FUNCTIONS: dict[str, Callable[[_Expander, Any, Matrices], Matrices]] = {
    **dict.fromkeys(("SXFunction", "MXFunction"), _Expander.expressions),
    **dict.fromkeys(("Map", "OmpMap", "ThreadMap", "MapSum"), _Expander.mapped),
    **dict.fromkeys(("LinearInterpolant", "LinearInterpolantJac"), _Expander.linear_interpolant),
    "BSplineInterpolant": _Expander.bspline_interpolant,
    "RungeKutta": _Expander.integrated,
    "Switch": _Expander.switched,
}


def _expanded(f: Any) -> Any:
    """Like `f.expand()`, but without f's options. Raises RuntimeError if f may not be inlined."""
    ca, symbols = casadi(), f.sx_in()
    return ca.Function("expanded", symbols, [ca.SX(y) for y in f.call(symbols, True, False)])


def _casadi_expands(op: str, node: Any) -> bool:
    """Triangular solves may have a unit diagonal that is not stored, which only CasADi knows."""
    if op == "solve":
        return bool(node.dep(1).is_triu() or node.dep(1).is_tril())
    return op == "determinant" and node.dep(0).size1() <= _SMALL_DETERMINANT


def _describe(f: Any) -> str:
    kind = f.class_name()
    if f.is_a("Nlpsol") or f.is_a("Conic"):
        return f"{'an NLP' if f.is_a('Nlpsol') else 'a QP'} solver ({kind})"
    if {"xf", "qf"} <= set(f.name_out()):
        return f"an integrator plugin ({kind}); use the plugin 'rk', which takes fixed steps"
    if kind in _ROOT_FINDERS:
        return f"a root finder ({kind}); write a fixed number of Newton steps as expressions"
    if "External" in kind:
        return "an external function in a native library"
    return "a callback" if "Callback" in kind else f"of the class {kind}, which has no scalar form"
