"""Random item functions, whose arithmetic is exact so that any difference from vmap is a bug.

Integers wrap, and floats hold small whole numbers. A function is drawn while it is traced, from a pool of
the values made so far; each body has a seed of its own, so that tracing it again gives the same program.
"""

import dataclasses
import math
import random

import jax.numpy as jnp
import numpy as np
from jax import lax

# On both sides of the compiler's thresholds of 8, 16 and 64 elements.
_SHAPES = [
    *[(1,), (2,), (3,), (4,), (5,), (8,), (9,), (16,), (17,), (33,), (64,), (65,), (90,)],
    *[(2, 2), (3, 3), (4, 2), (4, 4), (1, 18), (6, 3), (8, 8), (5, 13), (20, 4), (2, 3, 4), (3, 5, 5)],
]
_DTYPES = ["int32"] * 4 + ["float32"] * 4 + ["bool", "int8", "uint8", "int16", "uint32"]
_WIDE_DTYPES = ["float64", "float64", "int64", "uint64"]
_LAYOUTS = ["batch_first", "batch_first", "batch_last", "blocks", "records"]
_FLOAT_LIMIT = 100


@dataclasses.dataclass
class Program:
    seed: int
    x64: bool
    types: list  # the (shape, dtype) pairs that most values have
    args: list
    in_axes: tuple
    in_layouts: list
    out_layouts: tuple
    donate: tuple

    def f(self, *args):
        scope = _Scope(self.seed, self.types, args, depth=0)
        scope.grow(scope.rng.randint(3, 9))
        return tuple(scope.digest() if k == 0 else scope.pick() for k in range(len(self.out_layouts)))


def draw(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    x64, count = rng.random() < 0.25, rng.choice([1, 3, 16, 17, 32, 37, 37, 70, 131])
    dtypes = rng.sample(_DTYPES + _WIDE_DTYPES * 2 * x64, 2)
    types = [(rng.choice(_SHAPES), rng.choice(dtypes)) for _ in range(rng.randint(1, 3))]
    kinds = [(((), "int32"), 0), (((), "int32"), rng.choice([0, None])), (types[0], 0)]
    kinds += [(rng.choice(types), rng.choice([0, 0, None])) for _ in range(rng.randint(1, 3))]
    return Program(
        seed,
        x64,
        types,
        [
            _numbers(values, shape if axis is None else (count, *shape), dtype)
            for (shape, dtype), axis in kinds
        ],
        tuple(axis for _, axis in kinds),
        [rng.choice(_LAYOUTS) if axis == 0 else "batch_first" for _, axis in kinds],
        tuple(rng.choice(_LAYOUTS) for _ in range(rng.randint(2, 5))),
        tuple(k for k in range(len(kinds)) if rng.random() < 0.5),
    )


def _numbers(rng, shape, dtype):
    numbers = np.where(rng.random(shape) < 0.7, rng.integers(-4, 10, shape), rng.integers(-99, 99, shape))
    if np.dtype(dtype).kind in "iu":
        extremes = rng.choice([2**31 - 1, -(2**31), 2**30, 2**32 + 1, -(2**16), 2**63 - 1], shape)
        numbers = np.where(rng.random(shape) < 0.1, extremes, numbers)
    return np.asarray(numbers > 2 if dtype == "bool" else numbers.astype(dtype))


def _tamed(x):
    return jnp.clip(x, -_FLOAT_LIMIT, _FLOAT_LIMIT) if x.dtype.kind == "f" else x


def _cast(x, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f" and x.dtype.kind in "iu":
        x = lax.rem(x, x.dtype.type(_FLOAT_LIMIT))
    return x > 2 if dtype.kind == "b" and x.dtype != dtype else x.astype(dtype)


class _Scope:
    """The values that one body can see. Each method whose name starts with `make` returns new ones."""

    def __init__(self, seed, types, values, depth):
        self.rng, self.types, self.values, self.depth = random.Random(seed), types, list(values), depth
        self.inherited = len(self.values)

    def grow(self, steps):
        makers = [self.make_arithmetic, self.make_lookup, self.make_update, self.make_update]
        if len(self.types) > 1:  # with one type, the program is about arrays that share memory
            makers = [*makers, *makers, self.make_view, self.make_reduction, self.make_product]
        if self.depth < 3:
            makers += [self.make_branch, self.make_loop, self.make_scan] * (1 if self.depth else 2)
        if len(self.types) == 1 and self.depth:
            steps = min(steps, 2)
        for _ in range(steps):
            self.values += self.rng.choice(makers)()

    def pick(self, wanted=lambda x: True):
        """Mostly a recent value, so that old versions of an array are sometimes used again."""
        found = [x for x in self.values if wanted(x)]
        return found[-1 - int(self.rng.expovariate(0.5)) % len(found)] if found else None

    def array(self):
        x = self.pick(lambda x: x.ndim)
        return self.typed(*self.rng.choice(self.types)) if x.size > 150 else x

    def typed(self, shape, dtype):
        x = self.pick(lambda x: (x.shape, x.dtype) == (shape, dtype))
        if x is not None and self.rng.random() < 0.8:
            return x
        if self.rng.random() < 0.15:
            table = _numbers(np.random.default_rng(self.rng.getrandbits(32)), shape, dtype)
            return jnp.asarray(table) if self.rng.random() < 0.5 else jnp.full(shape, table.flat[0])
        x, size = _cast(self.pick(), dtype), math.prod(shape)
        if x.size == 1:
            return jnp.broadcast_to(x.reshape(()), shape)
        flat = jnp.tile(x.ravel(), -(-size // x.size))
        start = self.rng.randint(0, flat.size - size)
        return flat[start : start + size].reshape(shape)

    def digest(self):
        """Keeps some more values alive, at the cost of one result."""
        chosen = [x for x in self.values[self.inherited :] if self.rng.random() < 0.4] or [self.pick()]
        weighted = (x.astype(np.int32).ravel() * np.arange(1, x.size + 1, dtype=np.int32) for x in chosen)
        return jnp.stack([x.sum(dtype=np.int32) for x in weighted])

    def index(self, size, shape=()):
        """An integer that is in range, nearly so or far out, by steps whose ranges the compiler tracks."""
        rng, i = self.rng, self.typed(shape, "int32")
        for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
            k, near = rng.randint(-3, 3), max(1, size + rng.randint(-1, 1))
            i = self._index_step(i, k, near).astype(np.int32)
        return i.astype(rng.choice(["int32"] * 6 + ["uint32", "int16", int]))

    def _index_step(self, i, k, near):
        """abs never gets the least integer, because XLA assumes that its result is not negative."""
        steps = [
            *(lambda: i % near, lambda: lax.rem(i, np.int32(near)), lambda: jnp.clip(i, min(k, near), near)),
            *(lambda: i + k, lambda: k - i, lambda: i * k, lambda: i // (abs(k) + 1), lambda: abs(i | 1)),
            *(lambda: i & near, lambda: i.astype(np.int8), lambda: i.astype(np.uint8), lambda: i * 2**30),
            *(lambda: jnp.minimum(i, near), lambda: jnp.maximum(i, k), lambda: jnp.where(i < near, i, k)),
            *(lambda: i + self.typed(i.shape, "int32"), lambda: lax.div(i, np.int32(abs(k) + 1))),
        ]
        return self.rng.choice(steps)()

    def condition(self):
        if self.rng.random() < 0.3:
            return self.typed((), "bool")
        compare = self.rng.choice([jnp.less, jnp.less_equal, jnp.greater, jnp.not_equal])
        return compare(self.index(4).astype(np.int32), self.rng.randint(0, 4))

    def make_arithmetic(self):
        x = self.pick()
        y = self.typed(self.rng.choice([x.shape, x.shape, ()]), x.dtype)
        options = [jnp.add, jnp.add, jnp.multiply, jnp.maximum, jnp.minimum, jnp.less]
        options += [lambda x, y: jnp.where(self.condition(), x, y), lambda x, y: jnp.where(x > y, y, x + x)]
        options += [jnp.subtract] * (x.dtype.kind != "b") + [jnp.bitwise_xor] * (x.dtype.kind != "f")
        if x.dtype.kind in "iu":  # XLA's compiler can crash on a divisor that it knows to be 0
            options += [lambda x, y: lax.rem(x, y | 1), lambda x, y: lax.div(x, y | 1), jnp.right_shift]
        return [_tamed(self.rng.choice(options)(x, y))]

    def make_view(self):
        rng, x = self.rng, self.array()
        axis = rng.randrange(x.ndim)
        start, edges = rng.randrange(x.shape[axis]), [(rng.randint(0, 2), 1, rng.randint(0, 1))] * x.ndim
        options = [
            *(lambda: x.T, lambda: jnp.flip(x, axis), lambda: x.reshape(x.shape[::-1]), x.ravel),
            lambda: lax.slice_in_dim(x, start, None, rng.randint(1, 3), axis),
            lambda: jnp.concatenate([x, self.typed(x.shape, x.dtype)], axis),
            lambda: lax.pad(x, self.typed((), x.dtype), edges),
            lambda: jnp.roll(x, rng.choice([start, self.typed((), "int32") % 7]), axis),
            lambda: jnp.sort(x, axis),
        ]
        return [rng.choice(options)()]

    def make_reduction(self):
        x = self.array()
        reduce = self.rng.choice([jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.cumsum, jnp.any])
        return [_tamed(reduce(x, self.rng.choice([None, *range(x.ndim)])))]

    def make_product(self):
        x = self.array()
        x = x.astype(np.int32) if x.dtype.itemsize < 4 else x
        y = self.typed((x.shape[-1], *self.rng.choice([(), (2,), (7,)])), x.dtype)
        return [_tamed(x @ y)]

    def _place(self, x, many):
        """An index into x: for each axis a number, a range or everything; for one of them maybe an array."""
        rng = self.rng
        place = [rng.choice([self.index(n), self.index(n), slice(None), rng.randrange(n)]) for n in x.shape]
        axis = rng.randrange(x.ndim)
        if rng.random() < 0.3:
            several = self.index(x.shape[axis], (rng.choice([2, 5, 18]),))
            place[axis] = several if many else slice(rng.randrange(x.shape[axis]), None, 2)
        return tuple(place)

    def _window(self, x):
        return [self.index(n).astype(np.int32) for n in x.shape], [self.rng.randint(1, n) for n in x.shape]

    def make_lookup(self):
        x = self.array()
        if self.rng.random() < 0.25:
            return [lax.dynamic_slice(x, *self._window(x))]
        options = self.rng.choice([{}, {"mode": "clip"}, {"mode": "fill", "fill_value": 1}])
        return [x.at[self._place(x, True)].get(wrap_negative_indices=self.rng.random() < 0.7, **options)]

    def make_update(self, x=None):
        x = self.array() if x is None else x
        if self.rng.random() < 0.25:
            starts, sizes = self._window(x)
            return [lax.dynamic_update_slice(x, self.typed(tuple(sizes), x.dtype), starts)]
        how = self.rng.choice(["set", "set", "max"] + ["add"] * 2 * (x.dtype != bool))
        place = self._place(x, how != "set")  # which of two writes to one element wins is not defined
        shape = np.empty(x.shape)[
            tuple(np.zeros(i.shape, int) if hasattr(i, "shape") else i for i in place)
        ].shape
        result = getattr(x.at[place], how)(self.typed(shape, x.dtype), mode=self.rng.choice(["drop", "clip"]))
        return [_tamed(result) if how == "add" and self.depth else result]

    def _body(self, like):
        """A function from some values to successors of `like`: updated, exchanged, replaced or the same."""
        seed, outer = self.rng.getrandbits(32), list(self.values)

        def body(carries, *others):
            scope = _Scope(seed, self.types, [*outer, *others, *carries], self.depth + 1)
            scope.grow(scope.rng.randint(0, 3))
            results = []
            for x in carries:
                chance = scope.rng.random()
                if chance < 0.5 and x.ndim:
                    x = scope.make_update(x)[0]
                    scope.values.append(x)
                elif chance < 0.25 and x.dtype.kind == "i":
                    x = x + scope.rng.choice([1, 1, -1, 3])
                elif chance < 0.9:
                    x = scope.typed(x.shape, x.dtype)
                results.append(x)
            return results, [scope.typed(shape, dtype) for shape, dtype in like]

        return body

    def _carries(self):
        kinds = [*self.types, *self.types, ((), "int32")]
        return [self.typed(*self.rng.choice(kinds)) for _ in range(self.rng.randint(1, 3))]

    def make_branch(self):
        carries, bodies = self._carries(), [self._body([]) for _ in range(self.rng.choice([2, 2, 3]))]
        if len(bodies) == 3:
            return lax.switch(self.index(3).astype(np.int32), bodies, carries)[0]
        return lax.cond(self.condition(), *bodies, carries)[0]

    def _bound(self, low, high):
        """A constant, or a value that differs between items or does not."""
        if self.rng.random() < 0.3:
            return np.int32(self.rng.randint(low, high))
        i = self.typed((), "int32")
        return self.rng.choice([jnp.clip(i, low, high), i % (high - low + 1) + low])

    def make_loop(self):
        carries, body = self._carries(), self._body([])
        low, high = self._bound(-2, 2), self._bound(0, self.rng.choice([3, 6, 12]) if not self.depth else 4)
        if self.rng.random() < 0.6:
            return lax.fori_loop(low, high, lambda i, now: body(now, i)[0], carries)
        stride, stop = self.rng.choice([1, 1, 2]), self.rng.choice([None, 0, 3])

        def go(state):
            return state[0] < high if stop is None else (state[0] < high) & (state[1][0].ravel()[0] != stop)

        i, results = lax.while_loop(go, lambda s: (s[0] + stride, body(s[1], s[0])[0]), (low, carries))
        return [i, *results]

    def make_scan(self):
        rng, carries, length = self.rng, self._carries(), self.rng.choice([1, 2, 3, 5])
        body = self._body([rng.choice([*self.types, ((), "int32")])])
        rows = self.typed((length, *rng.choice([(), (3,), (9,)])), rng.choice(self.types)[1])
        unroll = length < 3 and rng.random() < 0.5
        results, stacked = lax.scan(body, carries, rows, reverse=rng.random() < 0.3, unroll=unroll)
        return [*stacked, *results]
