"""Pass: gives every array a buffer, and turns loads and stores into reads and writes of buffers.

All versions of an updated array share one buffer. Where it can be, that is the output's own memory.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from pallas_sim.kernels.compiler.scalar.ir import Buffer, Op, Region, Value, walk
from pallas_sim.kernels.compiler.scalar.prune import keep_slots

_STAGED = 4096  # elements: a batch-first input up to this size is transposed once if it is indexed in loops


@dataclasses.dataclass
class Allocation:
    scratch: dict[np.dtype, int]  # elements per item
    aliases: dict[Buffer, Buffer]  # the output that shares each input's memory


def allocate(program: Region, donated: Collection[Buffer] = ()) -> Allocation:
    placer = _Placer()
    placer.visit(program)
    placer.rename(program)
    aliases = _place_ends(program, placer)
    placer.rename(program)
    _alias_donated(program, donated, aliases)
    return Allocation(_pack_scratch(program), aliases)


def buffers_of(op: Op) -> tuple[Buffer, ...]:
    """The buffers that an operation touches itself, the one that it writes first."""
    return (
        op.attr
        if op.name == "move"
        else op.attr[:1]
        if op.name in ("read", "write", "put", "accumulate")
        else ()
    )


def _touched(op: Op) -> Iterator[Buffer]:
    yield from buffers_of(op)
    for region in op.regions:
        for inner in walk(region):
            yield from buffers_of(inner)


class _Placer:
    def __init__(self) -> None:
        self.place: dict[Value, Buffer] = {}
        self.merged: dict[Buffer, Buffer] = {}
        self.count = 0

    def find(self, buffer: Buffer) -> Buffer:
        while buffer in self.merged:
            buffer = self.merged[buffer]
        return buffer

    def of(self, array: Value) -> Buffer:
        return self.find(self.place[array])

    def fresh(self, like: Value | Buffer, scope: Region) -> Buffer:
        self.count += 1
        return Buffer("scratch", self.count, like.dtype, like.size or 0, "scratch", scope=scope)

    def rename(self, program: Region) -> None:
        for op in walk(program):
            if buffers := buffers_of(op):
                op.attr = (*map(self.find, buffers), *op.attr[len(buffers) :])

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if op.name in ("input", "alloc", "copy"):
                buffer = self.place[op.results[0]] = op.attr or self.fresh(op.results[0], region)
                region.ops += [Op("move", [], [], (buffer, self.of(source))) for source in op.args]
                continue
            if op.name == "load":
                op.name, op.attr = "read", (self.of(op.args.pop(0)), op.attr)
            elif op.name == "store":
                buffer = self.place[op.results.pop()] = self.of(op.args.pop(0))
                op.name, op.attr = "write", (buffer, op.attr)
            elif op.name == "put_all":
                op.name, op.attr = "move", (op.attr, self.of(op.args.pop()))
            elif op.regions:
                (self._loop if op.name == "loop" else self._branch)(op, region)
                keep_slots(op, [result.size is None for result in op.results])
            region.ops.append(op)

    def _loop(self, op: Op, region: Region) -> None:
        (body,) = op.regions
        for init, param, result in zip(op.args[1:], body.params[1:], op.results):
            if init.size is not None:
                self.place[param] = self.place[result] = self.of(init)
        self.visit(body)
        self._deliver(body, op.results, body.results[1:])

    def _branch(self, op: Op, region: Region) -> None:
        for branch in op.regions:
            self.visit(branch)
        taken: set[Buffer] = set()
        for result, *yielded in zip(op.results, *(branch.results for branch in op.regions)):
            if result.size is not None:
                outer = [b for b in map(self.of, yielded) if b.scope not in op.regions and b not in taken]
                self.place[result] = outer[0] if outer else self.fresh(result, region)
                taken.add(self.place[result])
        for branch in op.regions:
            self._deliver(branch, op.results, branch.results)

    def _deliver(self, region: Region, results: list[Value], yielded: list[Value]) -> None:
        """Makes the arrays that a region yields end up in the buffers of `results`."""
        moves = {
            self.of(result): self.of(array)
            for result, array in zip(results, yielded)
            if array.size is not None
        }
        moves = {target: source for target, source in moves.items() if target is not source}
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        for place, op in enumerate(region.ops if moves else ()):
            for buffer in map(self.find, _touched(op)):
                first.setdefault(buffer, place)
                last[buffer] = place
        sources, late = set(moves.values()), []
        for target, source in moves.items():
            free = target not in sources and last.get(target, -1) < first.get(source, len(region.ops))
            if source.scope is region and free:
                self.merged[source] = target
                continue
            if source in moves:  # about to be overwritten by another move
                spare = self.fresh(source, region)
                region.ops.append(Op("move", [], [], (spare, source)))
                source = spare
            late.append(Op("move", [], [], (target, source)))
        region.ops += late


def _side_by_side(buffer: Buffer) -> bool:
    """Whether the lanes' copies of an element are neighbours in memory, so that indexing is cheap."""
    return buffer.layout in ("batch_last", "blocks")


def _place_ends(program: Region, placer: _Placer) -> dict[Buffer, Buffer]:
    """Computes results in their outputs, and moves inputs to scratch memory where they must or should be."""
    written = {op.attr[0] for op in walk(program) if op.name in ("write", "move")}
    indexed = {op.attr[0] for op in walk(program) if op.name == "read" and op.args[0].region is not None}
    aliases = {}
    for op in [op for op in program.ops if op.name == "move" and op.attr[0].kind == "output"]:
        output, source = op.attr
        in_place = source in written and source.layout == output.layout
        if _side_by_side(output) and (source.kind == "scratch" or in_place):
            placer.merged[source] = output
            program.ops.remove(op)
            if source.kind == "input":
                aliases[source] = output
    inputs = dict.fromkeys(
        b for op in walk(program) for b in buffers_of(op) if b.kind == "input" and b.layout
    )
    for buffer in inputs:
        transposed = buffer in indexed and not _side_by_side(buffer) and buffer.size <= _STAGED
        if buffer not in aliases and (buffer in written or transposed):
            placer.merged[buffer] = placer.fresh(buffer, program)
    placer.rename(program)
    staged = [(placer.merged.pop(b), b) for b in inputs if b in placer.merged and b not in aliases]
    program.ops[:0] = [Op("move", [], [], pair) for pair in staged]
    return aliases


def _alias_donated(program: Region, donated: Collection[Buffer], aliases: dict[Buffer, Buffer]) -> None:
    """Pairs donated inputs with outputs of their form that are first written after the input's last read."""
    last_read: dict[Buffer, int] = {}
    first_write: dict[Buffer, int] = {}
    for place, op in enumerate(program.ops):
        for buffer in _touched(op):
            last_read[buffer] = place
            if buffer.kind == "output":
                first_write.setdefault(buffer, place)
    for output, place in sorted(first_write.items(), key=lambda item: item[0].number):
        for buffer in donated:
            alike = (buffer.dtype, buffer.size, buffer.layout) == (output.dtype, output.size, output.layout)
            if (
                alike
                and buffer not in aliases
                and output not in aliases.values()
                and last_read.get(buffer, place) < place
            ):
                aliases[buffer] = output


def _lifetimes(program: Region) -> dict[Buffer, list[int]]:
    """The first and last place of each scratch buffer, widened to the loops that it outlives."""
    spans: dict[Buffer, list[int]] = {}
    clock = 0

    def visit(region: Region) -> set[Buffer]:
        nonlocal clock
        seen: set[Buffer] = set()
        for op in region.ops:
            start = clock = clock + 1
            inner = set().union(*map(visit, op.regions))
            for buffer in [b for b in buffers_of(op) if b.kind == "scratch"] + list(
                inner if op.name == "loop" else ()
            ):
                span = spans.setdefault(buffer, [start, clock])
                span[:] = min(span[0], start), clock
                seen.add(buffer)
            seen |= inner
        return {buffer for buffer in seen if buffer.scope is not region}

    visit(program)
    return spans


def _pack_scratch(program: Region) -> dict[np.dtype, int]:
    """Lets buffers that are never alive together share memory: first fit, largest first."""
    sizes: dict[np.dtype, int] = {}
    placed: dict[np.dtype, list[Buffer]] = collections.defaultdict(list)
    spans = _lifetimes(program)
    for buffer in sorted(spans, key=lambda b: (-b.size, b.number)):
        start, end = spans[buffer]
        rivals = [
            other for other in placed[buffer.dtype] if spans[other][0] <= end and start <= spans[other][1]
        ]
        for other in sorted(rivals, key=lambda b: b.start):
            if other.start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, other.start + other.size)
        placed[buffer.dtype].append(buffer)
        sizes[buffer.dtype] = max(sizes.get(buffer.dtype, 1), buffer.start + buffer.size)
    return sizes
