"""Pass: finds the values that differ between the lanes of a block. All others stay scalars.

Inside a loop only the lanes still running count, so a counter is uniform even where trip counts differ.
"""

from collections.abc import Iterator

from pallas_sim.kernels.compiler.scalar.ir import INDEX, Buffer, Op, Region, Value, walk


def find_varying(program: Region) -> set[Value]:
    dependents: dict[Value | Buffer, list[Value | Buffer]] = {}
    pending: list[Value | Buffer] = []
    for op in walk(program):
        if op.name in ("read", "move"):
            source, targets = (op.attr[0], op.results) if op.name == "read" else (op.attr[1], op.attr[:1])
            dependents.setdefault(source, []).extend(targets)
            pending += [source] if source.layout and not _may_be_uniform(source) else []
        pending += op.results if op.name == "plus_lane" else []
        for value, results in _flows(op):
            dependents.setdefault(value, []).extend(results)
    for value, buffer in _writes(program, ()):
        dependents.setdefault(value, []).append(buffer)
    varying: set[Value | Buffer] = set()
    while pending:
        item = pending.pop()
        if item not in varying:
            varying.add(item)
            pending += dependents.get(item, ())
    return {item for item in varying if isinstance(item, Value)}


def _may_be_uniform(buffer: Buffer) -> bool:
    """Reverse mode saves a loop's indices in arrays. Read back as scalars, they need no gathers."""
    return buffer.kind == "scratch" and buffer.dtype == INDEX


def _writes(region: Region, guards: tuple[tuple[Value, int], ...]) -> Iterator[tuple[Value, Buffer]]:
    """The values that decide a buffer's contents. Each guard is a condition, and the depth that it guards."""
    for op in region.ops:
        if op.name in ("write", "move") and _may_be_uniform(buffer := op.attr[0]):
            conditions = [value for value, depth in guards if depth > buffer.scope.depth]
            yield from ((value, buffer) for value in (*op.args, *conditions))
        for inner in op.regions:
            tests = [op.args[0], *inner.results[: inner.is_loop]]
            yield from _writes(inner, (*guards, *((test, inner.depth) for test in tests)))


def _flows(op: Op) -> list[tuple[Value, list[Value]]]:
    """Pairs of a value and the values that vary if it does."""
    if op.name == "lowest_in_block":
        return []
    if op.name == "from_lane":
        return [(op.args[1], op.results)]
    if not op.regions:
        return [(arg, op.results) for arg in op.args]
    flows = [(op.args[0], op.results)]
    if op.name == "if":
        return flows + [(value, [result]) for r in op.regions for value, result in zip(r.results, op.results)]
    (body,) = op.regions
    for init, param, yielded, result in zip(op.args[1:], body.params[1:], body.results[1:], op.results):
        flows += [(init, [param]), (yielded, [param]), (param, [result])]
    return [*flows, (body.results[0], op.results)]
