"""Item functions that use every rule of the compiler, with arguments that reach their corners."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

COUNT = 37  # a prime: two whole blocks and a part on the widest CPU
CASES = {}


def floats(*shape, low=-2.0, high=2.0):
    return lambda rng: rng.uniform(low, high, (COUNT, *shape)), 0


def ints(low, high, *shape, dtype=np.int32):
    return lambda rng: rng.integers(low, high, (COUNT, *shape)).astype(dtype), 0


def among(*values, dtype=float):
    return lambda rng: rng.choice(np.array(values, dtype), COUNT), 0


def shared(*shape):
    return lambda rng: rng.uniform(-2, 2, shape), None


def case(*specs):
    def register(f):
        CASES[f.__name__] = f, tuple(axis for _, axis in specs), [make for make, _ in specs]
        return f

    return register


def build(name):
    f, in_axes, makers = CASES[name]
    rng = np.random.default_rng(list(name.encode()))
    return f, in_axes, [jnp.asarray(make(rng)) for make in makers]


@case(floats(3), floats(3), floats(3, 3), shared(3))
def small_algebra(a, b, m, g):
    frame = jnp.stack([a, jnp.cross(a, b), g])
    return (
        frame @ m.T,
        jnp.linalg.norm(m @ b),
        jnp.outer(a, g).trace(),
        jnp.concatenate([a, b[::-1]]),
        m.prod(0),
    )


@case(floats(5), floats(4, 20))
def extrema(x, y):
    with_nan = jnp.where(x > 1.5, jnp.nan, x)
    small = x.argmax(), x.min(), with_nan.argmin(), with_nan.max(), (x > 0).any(), (x > 0).argmax()
    return (
        small,
        y.argmin(1),
        y.max(0),
        (y > -1.9).all(1),
        jnp.maximum(with_nan, 0),
        jnp.minimum(x[0], with_nan),
    )


@case(floats(), floats(low=0.1, high=0.9))
def functions(x, u):
    one = [
        jnp.sin,
        jnp.cos,
        jnp.arctan,
        jnp.sinh,
        jnp.cosh,
        jnp.tanh,
        jnp.arcsinh,
        jnp.exp,
        jnp.exp2,
        jnp.expm1,
    ]
    two = [jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, lax.rsqrt]
    rest = jnp.arctan2(x, u), u**x, x**3, u**-2, jnp.cbrt(x), jnp.arccosh(1 + u), jnp.hypot(x, u), x % u
    return [f(x) for f in one], [f(u) for f in two], rest, jax.nn.sigmoid(x), jax.nn.softplus(x)


@case(among(-2.5, -1.5, -0.5, -0.0, 0.3, 0.5, 1.5, 2.5, 3e9, -3e9, np.inf, -np.inf, np.nan))
def rounding(x):
    whole = jnp.round(x), lax.round(x), jnp.floor(x), jnp.ceil(x), jnp.trunc(x), x.astype(jnp.int32)
    return (
        whole,
        jnp.sign(x),
        jnp.isfinite(x),
        jnp.isnan(x),
        jnp.clip(x, -1, 1),
        x.astype(bool),
        jnp.signbit(x),
    )


@case(
    among(-(2**31), -7, -1, 0, 3, 40, 2**31 - 1, dtype=np.int32), among(-1, 0, 1, 5, 31, 32, dtype=np.int32)
)
def integers(a, b):
    u = a.astype(jnp.uint32)
    division = a // b, a % b, lax.div(a, b), lax.rem(a, b), a // 3, u // b.astype(jnp.uint32)
    bits = a << b, a >> b, u >> 3, a & b, a ^ ~b, lax.population_count(a), lax.clz(a)
    return (
        division,
        bits,
        a * b + 1,
        abs(a),
        (a + 5) * 3 < a,
        u < 5,
        a.astype(jnp.int8),
        u.astype(jnp.float32),
    )


@case(ints(0, 2, 3, dtype=bool), ints(0, 2, dtype=bool))
def booleans(p, q):
    return p & q, p ^ q, ~p, p.sum(), p < q, p == q, jnp.where(p, 1.0, 2.0), p.max(), p[q.astype(int)]


@case(ints(-15, 15), ints(-15, 15, 4), shared(11, 3), shared(11))
def shared_lookup(j, js, table, column):
    filled = column.at[j].get(mode="fill", fill_value=7.0), jnp.take(table, js, axis=0)
    return table[j], table[js, j], column[js], filled, lax.dynamic_slice(table, (j, j), (4, 2)), table.T[1, j]


@case(floats(4), floats(7), floats(6, 5), ints(-9, 9), ints(-9, 9))
def own_lookup(x, y, m, i, j):
    return (2 * x)[i], (y + 1)[i], m[i, j], jnp.sin(m)[i], m[:, j], np.arange(20.0) ** 2 @ jnp.eye(20)[i]


@case(ints(2**30 - 3, 2**30 + 20), floats(18, 5), shared(18, 5))
def far_from_zero(i, own, table):
    row = jnp.clip(i, 2**30, 2**30 + 17) - 2**30
    return own[row], table[row], own.at[row].set(1.0)


@case(floats(3), floats(12), floats(10, 9), ints(-13, 13), ints(-4, 4, 5))
def updates(x, y, m, i, js):
    small = (
        x.at[i].set(9.0),
        x.at[js].add(1.0),
        y.at[i].mul(3.0),
        y.at[js].max(0.5),
        y.at[i].set(0.0, mode="clip"),
    )
    window = lax.dynamic_update_slice(m, jnp.ones((2, 3)), (i, js[0]))
    return small, window, m.at[i, :3].add(x), m.at[js, 2].min(y[:5]), m.at[1:9:3].set(0.0), m


@case(floats(8, 12), floats(12, 9), shared(9))
def large_arrays(a, b, c):
    product = a @ b
    shifted = jnp.pad(product, ((1, 2), (0, 1)), constant_values=3.0)
    spaced = lax.pad(a, 0.0, ((-1, 1, 1), (2, -3, 0)))
    return (
        product @ c,
        shifted,
        spaced,
        a.T.reshape(6, 16)[1:, ::3],
        jnp.concatenate([a.T, b], 1),
        jnp.tile(c, (3, 2)),
    )


@case(floats(2, 3, 4), floats(2, 4, 5))
def contractions(a, b):
    return a @ b, jnp.einsum("bij,bjk->ki", a, b), jnp.einsum("bij,cij->cb", a, a), a.mean((0, 2))


@case(floats(6), floats(30), ints(0, 3, 6))
def ordering(x, y, keys):
    running = jnp.cumsum(x), jnp.cumsum(y), lax.cummax(y, reverse=True), jnp.cumprod(x.reshape(2, 3), 1)
    return running, jnp.sort(y), jnp.argsort(keys), lax.top_k(x, 2), jnp.roll(x, keys[0]), jnp.median(x)


@case(floats(3), ints(-1, 5), shared())
def branches(x, k, s):
    nested = lambda: lax.cond(x[1] > 0, lambda: jnp.exp(x), lambda: x * x + 1)  # noqa: E731
    options = [lambda: x, lambda: -x, lambda: jnp.sin(x) * jnp.cos(x), lambda: jnp.zeros(3)]
    return (
        lax.cond(x[0] > 0, nested, lambda: x),
        lax.switch(k, options),
        lax.cond(s > 0, lambda: x, lambda: x + s),
    )


@case(floats(80), floats(80), ints(0, 80))
def branches_on_memory(a, b, i):
    swapped = lax.cond(i > 30, lambda: (b.at[i].set(1.0), a), lambda: (a, b.at[0].add(a[i])))
    return (
        swapped,
        lax.cond(i % 2 == 0, lambda: a * 2, lambda: a),
        lax.cond(i < 9, lambda: (b, b), lambda: (a, b)),
    )


@case(ints(1, 60))
def collatz(n):
    def step(state):
        n, steps = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))


@case(ints(-3, 6), ints(0, 14), floats(12), shared(9))
def ragged_loops(low, high, x, table):
    def outer(i, total):
        return lax.fori_loop(0, i, lambda j, t: t + x[j] * table[i], total)

    return lax.fori_loop(low, high, outer, 0.0), lax.fori_loop(0, high, lambda i, y: y.at[i].add(y[i - 1]), x)


@case(floats(3), floats(9, 2), shared(9))
def scans(x, xs, weights):
    def step(carry, row):
        return jnp.roll(carry, 1) * row[1] + row[0][0], (carry.sum(), row[0] * 2)

    run = functools.partial(lax.scan, step, x)
    rows = xs, weights
    return (
        run(rows),
        run(rows, reverse=True),
        run(rows, reverse=True, unroll=True),
        run((xs[:0], weights[:0])),
    )


@case(floats(70), floats(70), ints(0, 5))
def swapping_carries(a, b, n):
    rotate = lambda i, c: (c[1], c[0].at[i].add(1.0), c[2] + c[0], a)  # noqa: E731
    return lax.fori_loop(0, n, rotate, (a, b, a, b)), lax.fori_loop(0, 3, rotate, (b, b, b, b))


@case(floats(10, 10), floats(10))
def cholesky_solve(a, b):
    def column(j, m):
        m = m.at[:, j].set(m[:, j] / jnp.sqrt(m[j, j]))
        return lax.fori_loop(j + 1, 10, lambda k, m: m.at[:, k].add(-m[:, j] * m[k, j]), m)

    factor = jnp.tril(lax.fori_loop(0, 10, column, a @ a.T + 10 * jnp.eye(10)))
    return lax.fori_loop(
        0, 10, lambda i, y: y.at[i].set((b[i] - factor[i] @ y) / factor[i, i]), jnp.zeros(10)
    )


@case(floats(), shared(25))
def compaction(limit, values):
    def keep(j, state):
        found, count = state
        hit = values[j] < limit
        return lax.cond(hit, lambda: found.at[count].set(j), lambda: found), count + hit

    return lax.fori_loop(0, 25, keep, (jnp.full(12, -1), 0))


@case(floats(), ints(0, 2), shared())
def loops_of_one_trip_at_most(x, own, common):
    def once(go, x):
        return lax.while_loop(lambda now: now[0], lambda now: (False, now[1] * 2 + x), (go, x))[1]

    return once(own > 0, x), once(common > -9, x)


@case(floats(30), ints(0, 30), floats())
def rows_read_in_branches(table, j, x):
    def total(table):
        def term(k):
            inner = lambda: lax.cond(x > 0, lambda: table[j] * table[k], lambda: table[k] ** 2)  # noqa: E731
            return lax.cond(table[k] > 0, inner, lambda: 0 * x)

        return lax.fori_loop(0, 30, lambda k, total: total + term(k), 0 * x)

    return (
        jax.grad(total)(table),
        table + lax.cond(x > 1, lambda: table[::-1], lambda: jnp.zeros_like(table)),
        table,
    )


@case(ints(-3, 4), ints(0, 5))
def division_by_a_carry_that_starts_at_zero(step, trips):
    def trip(_, carry):
        total, divisor = carry
        return total + lax.div(divisor * 0 + 7, divisor) + lax.rem(step * 0 + 5, divisor), divisor + step

    return lax.fori_loop(0, trips, trip, (0 * step, 0 * step))


@jax.custom_jvp
def _softened(x):
    return jnp.sqrt(x * x + 1)


_softened.defjvp(lambda primals, tangents: (_softened(*primals), 2 * tangents[0]))


@case(floats(3), shared(3, 3))
def transformations(x, m):
    energy = jax.jit(lambda x: jax.checkpoint(_softened)(m @ x).sum() + jax.nn.relu(x).sum())
    return energy(x), jax.grad(energy)(x), jax.vmap(jnp.dot, (0, None))(m, x), lax.stop_gradient(x)


@case(ints(0, 300), floats(), shared(300), shared(3, 3))
def heavy_shared_work(j, x, table, m):
    ordered = jnp.sort(table)
    return (
        table.max() * x,
        (table * 2)[j],
        ordered[j],
        jnp.searchsorted(ordered, x),
        jnp.linalg.eigvalsh(m + m.T) * x,
    )


@case(floats(0), floats(2), shared(0))
def empty_arrays(none, x, nothing):
    return none.sum() + nothing.sum(), none, jnp.concatenate([none, x]), 1.5, jnp.arange(40)
