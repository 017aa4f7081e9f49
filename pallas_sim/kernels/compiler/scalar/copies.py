"""Pass: copies each array that is overwritten while still needed. Every other update can then be in place."""

from pallas_sim.kernels.compiler.scalar.ir import Op, Region, Value, walk


def insert_copies(program: Region) -> None:
    shared = {op.results[0] for op in program.ops if op.name == "input" and op.attr.layout is None}
    for region in [program, *(inner for op in walk(program) for inner in op.regions)]:
        _load_before_stores(region)
    _visit(program, shared)


def _load_before_stores(region: Region) -> None:
    """Moves a load ahead of the store that would overwrite its array, where its index is known by then."""
    place: dict[Value, float] = {}
    overwritten: dict[Value, int] = {}
    order: dict[Op, float] = {}
    for k, op in enumerate(region.ops):
        order[op] = k
        if op.name == "store":
            overwritten.setdefault(op.args[0], k)
        elif op.name == "load" and place.get(op.args[1], -1) < overwritten.get(op.args[0], -1):
            order[op] = overwritten[op.args[0]] - 0.5
        place.update(dict.fromkeys(op.results, order[op]))
    region.ops.sort(key=order.__getitem__)


def _visit(region: Region, live: set[Value]) -> set[Value]:
    """Takes the arrays needed after the region, and returns those needed before it."""
    backwards: list[Op] = []

    def consume(values: list[Value], count: int | None = None) -> None:
        for k, array in enumerate(values[:count]):
            if array.size is not None and array in live:
                values[k] = Value(array.dtype, region, array.size)
                backwards.append(Op("copy", [array], [values[k]]))
            elif array.size is not None:
                live.add(array)

    consume(region.results)
    for op in reversed(region.ops):
        backwards.append(op)
        if op.name == "load":
            live.add(op.args[0])
        elif op.name in ("store", "put_all"):
            consume(op.args, 1)
        elif op.name == "if":
            live.update(*[_visit(branch, set(live)) for branch in op.regions])
        elif op.name == "loop":
            live |= _captured(op.regions[0])  # the next trip needs them again
            _visit(op.regions[0], set(live))
            consume(op.args)
    region.ops = backwards[::-1]
    return live


def _captured(body: Region) -> set[Value]:
    regions = [body, *(inner for op in walk(body) for inner in op.regions)]
    used = [value for op in walk(body) for value in op.args] + [
        v for region in regions for v in region.results
    ]
    return {
        value for value in used if value.size is not None and value.region and value.region.depth < body.depth
    }
