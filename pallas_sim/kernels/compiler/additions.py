"""Pass: `x + cond(p, y, zeros)` becomes `cond(p, x + y, x)`, for large arrays.

The cotangent of a row that is read in a branch is zeros with that row set. Inside the branch, adding it
changes one row in place. Outside, it would clear, fill and add a whole array at every trip of a loop.
"""

import collections

from pallas_sim.kernels.compiler.arrays import SMALL
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, is_zero, walk


def sink_additions(root: Graph) -> None:
    graphs = [root, *(body for node in walk(root) for body in node.bodies)]  # each before those inside it
    uses = collections.Counter(var for node in walk(root) for var in node.ins)
    uses.update(var for graph in graphs for var in graph.outs)
    for graph in graphs:
        place: dict[Node | None, int] = {}
        for k, node in enumerate(graph.nodes):
            if not (_is_large_sum(node) and _sank(node, place, uses)):
                place[node] = k
        graph.nodes = [node for node in graph.nodes if node in place]


def _is_large_sum(node: Node) -> bool:
    return node.name == "add" and node.outs[0].size > SMALL and node.ins[0].shape == node.ins[1].shape


def _is_often_zero(var: Var) -> bool:
    if var.node and var.node.name == "cond":
        slot = var.node.outs.index(var)
        return any(_is_often_zero(body.outs[slot]) for body in var.node.bodies)
    return is_zero(var)


def _sank(node: Node, place: dict[Node | None, int], uses: collections.Counter[Var]) -> bool:
    """The branch must be the later operand, so that the other is known inside it."""
    x, y = sorted(node.ins, key=lambda var: place.get(var.node, -1))
    branch, (total,) = y.node, node.outs
    if not branch or branch not in place or branch.name != "cond" or x.node is branch:
        return False
    if uses[y] > 1 or not _is_often_zero(y):
        return False
    slot = branch.outs.index(y)
    for body in branch.bodies:
        term, body.outs[slot] = body.outs[slot], x
        if not is_zero(term):
            out = body.outs[slot] = Var(total.shape, total.dtype)
            out.node = Node("add", [x, term], [out], node.params, node.source, node.primitive)
            body.nodes.append(out.node)
    uses[x] += len(branch.bodies)
    branch.outs[slot], total.node = total, branch
    return True
