"""Pass: finds the values that differ between the lanes of a block. All others stay scalars.

Inside a loop only the lanes still running count, so a counter is uniform even where trip counts differ.
"""

from pallas_sim.kernels.compiler.ir import Op, Region, Value, walk


def find_varying(program: Region) -> set[Value]:
    dependents: dict[Value, list[Value]] = {}
    pending: list[Value] = []
    for op in walk(program):
        if op.name == "read" and op.attr[0].layout is not None:
            pending += op.results
        for source, targets in _flows(op):
            dependents.setdefault(source, []).extend(targets)
    varying: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in varying:
            varying.add(value)
            pending += dependents.get(value, ())
    return varying


def _flows(op: Op) -> list[tuple[Value, list[Value]]]:
    """Pairs of a value and the values that vary if it does."""
    if op.name == "lowest_in_block":
        return []
    if not op.regions:
        return [(arg, op.results) for arg in op.args]
    flows = [(op.args[0], op.results)]
    if op.name == "if":
        return flows + [(value, [result]) for r in op.regions for value, result in zip(r.results, op.results)]
    (body,) = op.regions
    for init, param, yielded, result in zip(op.args[1:], body.params[1:], body.results[1:], op.results):
        flows += [(init, [param]), (yielded, [param]), (param, [result])]
    return [*flows, (body.results[0], op.results)]
