"""Pass: moves heavy work on shared data out of the kernel, where every block would repeat it.

`jax.vmap` computes `state.rad.max()` once, not once per item, and so must a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pallas_sim.kernels import compat
from pallas_sim.kernels.compiler.graph import Node, Var

_HEAVY = 64  # elements
_VIEWS = {"broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
_LOOKUPS = {"dynamic_slice", "gather"}


class Hoister:
    """Watches the inliner's equations and claims those that XLA should run before the kernel."""

    def __init__(self, shared: Sequence[bool], supported: Callable[[Node], bool]) -> None:
        self._is_shared, self._supported = shared, supported
        self._ins: list[Var] = []
        self._shared: set[Var] = set()  # computable from shared arguments and constants
        self._constant: set[Var] = set()  # computable from constants alone
        self._nodes: list[Node] = []
        self.hoisted: list[Var] = []

    def start(self, ins: list[Var]) -> None:
        self._ins = ins
        self._shared.update(var for var, shared in zip(ins, self._is_shared) if shared)

    def claims(self, node: Node, depth: int) -> bool:
        variables = [var for var in node.ins if var.value is None]
        if not self._shared.issuperset(variables):
            return False
        constant = self._constant.issuperset(variables)
        self._shared.update(node.outs)
        self._nodes.append(node)
        if not self._should_hoist(node, depth, constant):
            self._constant.update(node.outs if constant else ())
            return False
        self.hoisted += node.outs
        return True

    def _should_hoist(self, node: Node, depth: int, constant: bool) -> bool:
        if node.name in ("while", "scan", "cond"):
            # Inside a branch, a loop may end only because of the branch's condition.
            return depth == 0 and not constant and node.name != "cond"
        if not self._supported(node):
            return True
        if constant or node.name in _VIEWS:
            return False
        return any(
            var.size > _HEAVY for var in (node.outs if node.name in _LOOKUPS else node.ins + node.outs)
        )

    def evaluate(self, wanted: Sequence[Var], args: Sequence[Any]) -> list[Any]:
        """The values of arguments, constants and hoisted variables, computed with ordinary JAX."""
        needed, nodes = set(wanted), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outs):
                needed.update(node.ins)
                nodes.append(node)
        env = dict(zip(self._ins, args))
        for node in reversed(nodes):
            ins = [env.get(var, var.value) for var in node.ins]
            env.update(zip(node.outs, compat.rebind(node.primitive, node.params, ins)))
        return [env.get(var, var.value) for var in wanted]
