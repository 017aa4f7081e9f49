"""Pass: moves heavy work on shared data out of the kernel, where every block would repeat it.

`jax.vmap` computes `state.rad.max()` once, not once per item, and so must a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.graph import Node, Var

_HEAVY = 64  # elements
_HEAVY_CONSTANT = 512  # below this the kernel compiler is better off seeing the values
_VIEWS = {"broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
_LOOKUPS = {"dynamic_slice", "gather"}


def is_heavy(name: str, ins: list[int], outs: list[int]) -> bool:
    """Whether an operation, with operands and results of these sizes, goes through a whole large array."""
    return name not in _VIEWS and any(size > _HEAVY for size in (outs if name in _LOOKUPS else ins + outs))


class Hoister:
    """Watches the inliner's equations and claims those that XLA should run before the kernel."""

    def __init__(self, shared: Sequence[bool], supported: Callable[[Node], bool]) -> None:
        self._is_shared, self._supported = shared, supported
        self._shared: set[Var] = set()  # computable from shared arguments and constants
        self._constant: set[Var] = set()  # computable from constants alone
        self._nodes: list[Node] = []
        self.hoisted: list[Var] = []

    def start(self, ins: list[Var]) -> None:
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
        if node.name in _VIEWS or node.name in ("empty", "iota"):
            return False
        if constant:
            return any(var.size > _HEAVY_CONSTANT for var in node.outs)
        return is_heavy(node.name, [var.size for var in node.ins], [var.size for var in node.outs])

    def evaluate(self, wanted: Sequence[Var], shared: dict[Var, Any]) -> list[Any]:
        """The values of hoisted variables, from those of the shared arguments, computed with ordinary JAX."""
        needed, nodes = set(wanted), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outs):
                needed.update(node.ins)
                nodes.append(node)
        env = dict(shared)
        for node in reversed(nodes):
            ins = [env.get(var, var.value) for var in node.ins]
            env.update(zip(node.outs, compat.rebind(node.primitive, node.params, ins)))
        return [env.get(var, var.value) for var in wanted]
