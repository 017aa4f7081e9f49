"""One item's arrays during scalarisation: held in registers, held in memory, or still a formula."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Index, Value

Shape = tuple[int, ...]
Position = tuple[Index, ...]

SMALL = 16  # elements: operations on so few are unrolled
REGISTERS = 64  # elements: so many stay unrolled if they already are
_LOOP_BODY = 8  # elements: trailing axes are unrolled inside a loop up to this
_SELECTS = 4  # a dynamic index chooses among so many registers without going through memory


def positions(shape: Shape) -> list[Position]:
    return list(itertools.product(*map(range, shape)))


def flat(position: Position, shape: Shape) -> Index:
    index: Index = 0
    for i, size in zip(position, shape):
        index = index * size + i
    return index


def sweep(
    b: Builder,
    shape: Shape,
    carry: Sequence[Value],
    body: Callable[..., Sequence[Value]],
    unroll: int = SMALL,
) -> list[Value]:
    """Folds `body(position, *carry)` over `shape`, in loops unless there are at most `unroll` positions."""

    def nest(outer: Position, now: Sequence[Value]) -> list[Value]:
        rest = shape[len(outer) :]
        if math.prod(rest) <= (min(unroll, _LOOP_BODY) if outer else unroll):
            for inner in positions(rest):
                now = body(outer + inner, *now)
            return list(now)
        if rest[0] == 1:
            return nest((*outer, 0), now)
        return b.loop(rest[0], now, lambda i, *values: nest((*outer, i), values))

    return nest((), carry)


class Array:
    cost = 0  # operations to compute one element
    reads: frozenset[Value] = frozenset()  # the memory that computing an element loads from

    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype) -> None:
        self.b, self.shape, self.dtype = b, shape, dtype
        self.size = math.prod(shape)
        self.home = b.region
        self._memory: Value | None = None

    def at(self, position: Position) -> Value:
        """The element at a position that is in range in every lane."""
        raise NotImplementedError

    def scalars(self) -> list[Value]:
        return [self.at(position) for position in positions(self.shape)]

    def memory(self) -> Value:
        """The contents as a flat array, written once, where this array was made."""
        if self._memory is None:
            with self.b.inside(self.home):
                self._memory = self.written()
        return self._memory

    def written(self) -> Value:
        """The contents as a flat array that may be overwritten."""

        def write(position: Position, array: Value) -> list[Value]:
            return [self.b.store(array, flat(position, self.shape), self.at(position))]

        unroll = self.size if isinstance(self, Registers) else SMALL
        return sweep(self.b, self.shape, [self.b.alloc(self.dtype, self.size)], write, max(unroll, 1))[0]


class Registers(Array):
    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype, values: Sequence[Value]) -> None:
        super().__init__(b, shape, dtype)
        self.values = list(values)

    def scalars(self) -> list[Value]:
        return list(self.values)

    def at(self, position: Position) -> Value:
        index = flat(position, self.shape) if all(type(i) is int for i in position) else None
        if isinstance(index, int):
            return self.values[index]
        choices = self.choices(position)
        if choices is None:
            return self.b.load(self.memory(), flat(position, self.shape))
        result = self.values[choices[0][0]]
        for slot, chosen in choices[1:]:
            result = self.b.op("select", chosen, self.values[slot], result)
        return result

    def choices(self, position: Position) -> list[tuple[int, Value]] | None:
        """Each register that a position may mean, with the condition for it; None if they are too many."""
        options = [range(size) if isinstance(i, Value) else (i,) for i, size in zip(position, self.shape)]
        # A spill pays off only where it is made once and read many times.
        if math.prod(map(len, options)) > (_SELECTS if self.home is not self.b.region else 2 * _SELECTS):
            return None
        choices = []
        for option in itertools.product(*options):
            chosen = self.b.true
            for i, k in zip(position, option):
                chosen = self.b.op("and", chosen, self.b.compare("eq", i, k))
            choices.append((int(np.ravel_multi_index(option, self.shape)) if option else 0, chosen))
        return choices

    def memory(self) -> Value:
        if all(value.region is None for value in self.values):
            return self.b.table(np.array([value.const for value in self.values], self.dtype))
        return super().memory()


class Stored(Array):
    def __init__(self, b: Builder, shape: Shape, array: Value) -> None:
        super().__init__(b, shape, array.dtype)
        self.array = self._memory = array
        self.reads = frozenset([array])

    def at(self, position: Position) -> Value:
        return self.b.load(self.array, flat(position, self.shape))

    def written(self) -> Value:
        return self.array


class Formula(Array):
    """Elements are computed where they are used, which fuses chains of operations into one loop."""

    def __init__(
        self,
        b: Builder,
        shape: Shape,
        dtype: np.dtype,
        element: Callable[[Position], Value],
        operands: Sequence[Array] = (),
        cost: int = 0,
    ) -> None:
        super().__init__(b, shape, dtype)
        self.element = element
        self.cost = cost + sum(operand.cost for operand in operands)
        self.reads = frozenset().union(*(operand.reads for operand in operands))

    def at(self, position: Position) -> Value:
        if self._memory is None:
            return self.element(position)
        return self.b.load(self._memory, flat(position, self.shape))

    def settle(self) -> None:
        """Computes every element now, so that later uses load it."""
        self.cost, self.reads = 0, frozenset([self.memory()])

    def written(self) -> Value:
        return self._memory or super().written()


class Undefined(Array):
    """Contents that the program promises to overwrite before it reads them."""

    def at(self, position: Position) -> Value:
        return self.b.const(0, self.dtype)

    def written(self) -> Value:
        return self.b.alloc(self.dtype, self.size)


def _is_shared_view(x: Array) -> bool:
    shared = all(memory.op and memory.op.name == "input" and not memory.op.attr.layout for memory in x.reads)
    return bool(x.reads) and shared and not x.cost


def computed(
    b: Builder,
    shape: Shape,
    dtype: np.dtype,
    element: Callable[[Position], Value],
    operands: Sequence[Array] = (),
    cost: int = 0,
) -> Array:
    """An array given element by element: unrolled if it is small or its operands are, else a formula."""
    size = math.prod(shape)
    held = max((x.size for x in operands if isinstance(x, Registers)), default=0)
    if size > _SELECTS and not cost and operands and all(map(_is_shared_view, operands)):
        return Formula(
            b, shape, dtype, element, operands
        )  # a later index then costs one load, not all of them
    if size <= SMALL or (held > 1 and size <= REGISTERS) or (not cost and size <= held):
        return Registers(b, shape, dtype, [element(position) for position in positions(shape)])
    return Formula(b, shape, dtype, element, operands, cost)


def reusable(x: Array, cost: int = 4) -> Array:
    """`x`, made cheap to read many times over."""
    if isinstance(x, Formula) and x.cost > cost:
        x.settle()
    return x
