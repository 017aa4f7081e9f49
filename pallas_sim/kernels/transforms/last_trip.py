"""Spares a `scan` the results that only its last trip has to compute.

A loop of steps often carries results that the next trip overwrites without reading them. If they are used
after the loop, JAX computes them in every trip. With the last trip taken out of the loop, its own removal of
dead code drops them from all the others, down into the kernels.
"""

import math
from collections.abc import Sequence

from pallas_sim.kernels.base import compat

_names: set[str] = set()


def report_only_in_last_trip(name: str) -> None:
    """Applies to each scan without `xs` and `ys` whose own body calls a jitted function of this name."""
    if not _names:
        compat.rewrite_scans_before_dce(_rewritten)
    _names.add(name)


def _rewritten(used_outputs: Sequence[bool], scan: compat.Equation) -> compat.Equation:
    body, _ = compat.opened(scan.params["jaxpr"])
    is_chosen = any(x.primitive.name == "jit" and x.params["name"] in _names for x in body.eqns)
    if is_chosen and scan.params["length"] > 1 and _only_carries(scan, body) and _pays(used_outputs, scan):
        return compat.with_last_trip_apart(scan)
    return scan


def _only_carries(scan: compat.Equation, body: compat.Jaxpr) -> bool:
    """What is scanned over or stacked has one more axis outside the body."""
    pairs = zip([*scan.invars, *scan.outvars], [*body.invars, *body.outvars], strict=True)
    return all(type(x.aval) is compat.ShapedArray and x.aval.shape == y.aval.shape for x, y in pairs)


def _pays(used_outputs: Sequence[bool], scan: compat.Equation) -> bool:
    """The body is compiled twice, so the results that are never read again must outweigh those that are."""
    _, used_inputs = compat.without_dead_code(scan.params["jaxpr"], used_outputs)
    sizes = [math.prod(x.aval.shape) for x in scan.outvars]
    is_read = used_inputs[len(used_inputs) - len(sizes) :]
    unread = sum(size for size, used, read in zip(sizes, used_outputs, is_read) if used and not read)
    return unread > sum(size for size, read in zip(sizes, is_read) if read)
