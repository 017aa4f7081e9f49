"""Pass: removes every operation, loop carry and branch result that no output depends on."""

from pallas_sim.kernels.compiler.scalar.ir import EFFECTS, Op, Region, Value, walk


def prune(program: Region) -> None:
    _sweep(program, _mark(program))


def _mark(program: Region) -> set[Op | Value]:
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending: list[Op | Value] = []
    for op in walk(program):
        needs.setdefault(op, []).extend(op.args[:1] if op.regions else op.args)
        needs.update((result, [op]) for result in op.results)
        pending += [op] if op.name in EFFECTS else []
        for region in op.regions:
            needs.update((inner, [op]) for inner in region.ops)
            for result, yielded in zip(op.results, region.results[region.is_loop :]):
                needs[result].append(yielded)
            if region.is_loop:
                needs[op].append(region.results[0])
                for result, param, init, yielded in zip(
                    op.results, region.params[1:], op.args[1:], region.results[1:]
                ):
                    needs[result].append(param)
                    needs[param] = [init, yielded]
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live


def _sweep(region: Region, live: set[Op | Value]) -> None:
    region.ops = [op for op in region.ops if op in live]
    for op in region.ops:
        if op.regions:
            slots = op.regions[0].params[1:] if op.name == "loop" else op.results
            keep_slots(op, [value in live for value in slots])
        for inner in op.regions:
            _sweep(inner, live)


def keep_slots(op: Op, kept: list[bool]) -> None:
    """Drops the other results of a branch, or the other carries of a loop."""

    def chosen(values: list[Value], fixed: int) -> list[Value]:
        return values[:fixed] + [value for value, keep in zip(values[fixed:], kept) if keep]

    op.args, op.results = chosen(op.args, 1), chosen(op.results, 0)
    for region in op.regions:
        region.params, region.results = chosen(region.params, 1), chosen(region.results, region.is_loop)
