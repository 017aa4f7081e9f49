"""The table from a primitive's name to the rule that scalarises it.

A rule is called as `rule(scalariser, node, *operands)` and returns one array for each of the node's results.
"""

from collections.abc import Callable
from typing import Any

from pallas_sim.kernels.compiler.rules import control, elementwise, indexing, reductions, refs, shapes, sums

RULES: dict[str, Callable[..., Any]] = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,  # after the elementwise rules, whose `add` it extends
    **reductions.RULES,
    **refs.RULES,
    **shapes.RULES,
    **sums.RULES,
}
