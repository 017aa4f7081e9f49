"""Pass: jaxpr to graph. Inlines calls, applies rewrites and gives scan, while and cond two plain forms."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, constant
from pallas_sim.kernels.compiler.hoist import Hoister
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.compiler.rewrites.keys import on_key_data

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_IDENTITIES = {
    *("copy", "device_put", "multiple_of", "name", "optimization_barrier", "pvary", "reshard"),
    *("sharding_constraint", "stage", "stop_gradient", "random_clone", "random_unwrap", "random_wrap"),
}
_CONTROL = ("cond", "while", "scan")
HANDLED = {*CALLS, *_IDENTITIES, *_CONTROL, "platform_index"}  # the primitives that this pass does away with


def inline(
    jaxpr: compat.Jaxpr, platform: str, hoister: Hoister | None = None, keep: Collection[str] = ()
) -> Graph:
    """The graph of `jaxpr`. `hoister` may claim equations; primitives named in `keep` are not rewritten."""
    ins = [_like(var) for var in compat.opened(jaxpr)[0].invars]
    if hoister:
        hoister.start(ins)
    inliner = _Inliner(platform, hoister, keep)
    return Graph(ins, inliner.nodes, inliner.call(jaxpr, ins))


def _like(var: Any) -> Var:
    aval = getattr(var, "aval", var)
    if compat.is_key(aval.dtype):
        return Var((*aval.shape, *compat.key_generator(aval.dtype).key_shape), np.dtype(np.uint32))
    return Var(tuple(aval.shape), aval.dtype)


def _constant(value: Any, aval: Any) -> Var:
    if not compat.is_key(aval.dtype):
        return constant(value, aval.dtype)
    with jax.ensure_compile_time_eval():
        return constant(jax.random.key_data(value))


@functools.lru_cache(maxsize=4096)
def _trace(
    f: Callable[..., Any], types: tuple[Any, ...], params: tuple[Any, ...], settings: Any
) -> compat.Jaxpr:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(functools.partial(f, **dict(params)))(
            *(jax.ShapeDtypeStruct(*t) for t in types)
        )


def _row(xs: jax.Array, t: jax.Array, *, reverse: bool) -> jax.Array:
    t = len(xs) - 1 - t if reverse else t
    return lax.dynamic_index_in_dim(xs, t, keepdims=False, allow_negative_indices=False)


def _with_row(ys: jax.Array, y: jax.Array, t: jax.Array, *, reverse: bool) -> jax.Array:
    t = len(ys) - 1 - t if reverse else t
    return lax.dynamic_update_index_in_dim(ys, y, t, 0, allow_negative_indices=False)


class _Inliner:
    def __init__(self, platform: str, hoister: Hoister | None, keep: Collection[str]) -> None:
        self.platform, self.hoister, self.keep = platform, hoister, keep
        self.nodes: list[Node] = []
        self.depth = 0
        self.source: Any = None
        self.in_library = False

    def call(self, jaxpr: compat.Jaxpr, args: Sequence[Var], library: bool = False) -> list[Var]:
        bare, consts = compat.opened(jaxpr)
        env: dict[Any, Var] = dict(zip(bare.invars, args, strict=True))
        env.update((var, _constant(value, var.aval)) for var, value in zip(bare.constvars, consts))

        def read(var: Any) -> Var:
            return _constant(var.val, var.aval) if isinstance(var, Literal) else env[var]

        outer = self.source, self.in_library
        self.in_library |= library
        for equation in bare.eqns:
            if not self.in_library:
                self.source = equation.source_info
            env.update(zip(equation.outvars, self.equation(equation, [read(v) for v in equation.invars])))
        self.source, self.in_library = outer
        return [read(var) for var in bare.outvars]

    def apply(self, f: Callable[..., Any], args: Sequence[Var], **params: Any) -> list[Var]:
        key = f, tuple((a.shape, a.dtype) for a in args), tuple(params.items()), compat.trace_settings()
        return self.call(_trace(*key), args, library=True)

    def equation(self, equation: compat.Equation, ins: list[Var]) -> list[Var]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            callee = params[CALLS[name]]
            return self.call(callee, ins, library=compat.is_library_code(callee))
        if name in _IDENTITIES or (name == "convert_element_type" and ins[0].dtype == params["new_dtype"]):
            return ins
        if name == "platform_index":
            choices = params["platforms"]
            return [constant(next(i for i, p in enumerate(choices) if not p or self.platform in p), np.int32)]
        dtypes = tuple(var.aval.dtype for var in (*equation.invars, *equation.outvars))
        has_keys = any(map(compat.is_key, dtypes))
        if has_keys and name not in _CONTROL:
            given = tuple(params.items())
            return self.apply(on_key_data, ins, primitive=equation.primitive, dtypes=dtypes, params=given)
        node = Node(name, ins, [_like(v) for v in equation.outvars], params, self.source, equation.primitive)
        if self.hoister and not has_keys and self.hoister.claims(node, self.depth):
            return node.outs
        if name in _CONTROL:
            return getattr(self, f"_{name}")(node)
        if name in REWRITES and name not in self.keep:
            return self.apply(REWRITES[name], ins, **params)
        return self.add(node)

    def add(self, node: Node) -> list[Var]:
        self.nodes.append(node)
        for out in node.outs:
            out.node = node
        return node.outs

    def body(self, ins: list[Var], build: Callable[[], list[Var]]) -> Graph:
        outer, self.nodes = self.nodes, []
        self.depth += 1
        outs = build()
        self.depth -= 1
        graph, self.nodes = Graph(ins, self.nodes, outs), outer
        return graph

    def _cond(self, node: Node) -> list[Var]:
        index, *operands = node.ins
        branches = node.params["branches"]
        if index.value is not None:
            return self.call(branches[int(index.value)], operands)
        bodies = tuple(self.body([], functools.partial(self.call, branch, operands)) for branch in branches)
        return self.add(Node("cond", [index], [_like(v) for v in node.outs], {}, self.source, bodies=bodies))

    def _loop(
        self, inits: list[Var], step: Callable[..., list[Var]], trips: int | None, *test: Graph
    ) -> list[Var]:
        ins = [Var((), np.dtype(np.int32)), *map(_like, inits)]
        bodies = (self.body(ins, lambda: step(*ins)), *test)
        return self.add(
            Node("loop", inits, [_like(v) for v in inits], {"trips": trips}, self.source, None, bodies)
        )

    def _while(self, node: Node) -> list[Var]:
        params = node.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test_consts, body_consts, inits = node.ins[:first], node.ins[first:second], node.ins[second:]
        tested = [_like(v) for v in inits]
        test = self.body(tested, lambda: self.call(params["cond_jaxpr"], test_consts + tested))
        return self._loop(
            inits, lambda _, *now: self.call(params["body_jaxpr"], [*body_consts, *now]), None, test
        )

    def _scan(self, node: Node) -> list[Var]:
        n_consts, n_carry = compat.scan_arity(node.params)
        length, reverse, unroll = node.params["length"], node.params["reverse"], node.params["unroll"]
        consts, rest = node.ins[:n_consts], node.ins[n_consts:]
        carry, xs = rest[:n_carry], rest[n_carry:]

        def advance(t: Var, now: Sequence[Var]) -> tuple[list[Var], list[Var]]:
            rows = [self.apply(_row, [x, t], reverse=reverse)[0] for x in xs]
            outs = self.call(node.params["jaxpr"], [*consts, *now, *rows])
            return outs[:n_carry], outs[n_carry:]

        def step(t: Var, *now: Var) -> list[Var]:
            after, rows = advance(t, now[:n_carry])
            stacks = zip(now[n_carry:], rows)
            return after + [self.apply(_with_row, [ys, y, t], reverse=reverse)[0] for ys, y in stacks]

        if length and (length <= unroll or not unroll):
            history = []
            for t in range(length):
                carry, rows = advance(constant(t, np.int32), carry)
                history.append(rows)
            columns = zip(*(history[::-1] if reverse else history))
            return carry + [self.apply(REWRITES["stack"], column, axis=0)[0] for column in columns]
        stacks = [self.add(Node("empty", [], [_like(v)], {}, self.source))[0] for v in node.outs[n_carry:]]
        return self._loop(carry + stacks, step, length) if length else carry + stacks
