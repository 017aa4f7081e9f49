"""The parts that a user's solver is built from: a scatter, the neighbour search and small decompositions."""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import pallas_sim as ps
from bench import common

STENCIL = np.array(list(itertools.product(range(3), repeat=3)), np.int32)


def compare(what, ours, peer, theirs):
    """A row of the table. Both have run once already."""
    timings = common.interleave({"ours": ours, "theirs": theirs}, rounds=7)
    milliseconds = [1e3 * timing.seconds for timing in timings.values()]
    return [what, milliseconds[0], peer, milliseconds[1], timings["ours"].speedup(timings["theirs"])]


def scatter(count=100_000, side=32):
    """Particles give mass and momentum to the 27 nodes around them."""

    def terms(r, v):
        corner = jnp.floor(r - 0.5).astype(jnp.int32)
        part = r - corner
        x, y, z = jnp.stack([0.5 * (1.5 - part) ** 2, 0.75 - (part - 1) ** 2, 0.5 * (part - 0.5) ** 2], 1)
        strides = np.int32([side * side, side, 1])
        weights = (x[:, None, None] * y[None, :, None] * z[None, None, :]).ravel()
        return corner @ strides + STENCIL @ strides, jnp.outer(weights, jnp.append(v, 1))

    def onto_grid(nodes, values):
        return jnp.zeros((side**3, 4)).at[nodes].add(values)

    rng = np.random.default_rng(0)
    args = jnp.array(rng.uniform(1, side - 2, (count, 3))), jnp.array(rng.normal(size=(count, 3)))
    ours = jax.jit(ps.kernel(lambda r, v: onto_grid(*terms(r, v)), out_axes="sum"))
    theirs = jax.jit(lambda r, v: onto_grid(*jax.vmap(terms)(r, v)))
    np.testing.assert_allclose(ours(*args), theirs(*args), atol=1e-4)
    what = f"{count:,} particles to a grid of {side}³"
    yield compare(what, lambda: ours(*args), "XLA's scatter", lambda: theirs(*args))


def search(count=100_000, each=30):
    """Random points in a periodic box. SciPy lists each pair once, and gives no rows."""
    for dim, ball in ((2, np.pi), (3, 4 / 3 * np.pi)):
        r = np.random.default_rng(0).random((count, dim), np.float32)
        cutoff = (each / count / ball) ** (1 / dim)
        ours = functools.partial(jax.jit(lambda r, c=cutoff: ps.neighbors(r, c, 1.0, 64)), jnp.array(r))

        def theirs(r=r, cutoff=cutoff):
            return KDTree(r, boxsize=1.0, balanced_tree=False).query_pairs(cutoff, output_type="ndarray")

        ps.check(ours())
        common.require_close("Pairs", int(ours().count.sum()) // 2, len(theirs()), tolerance=10)
        yield compare(f"neighbours of {count:,} points in {dim}D", ours, "SciPy's KDTree", theirs)


def decompositions(count=20_000):
    """Of random matrices, which take the most rotations."""
    a = jnp.array(np.random.default_rng(0).normal(size=(count, 3, 3)))
    for f, values in ((jnp.linalg.svd, 1), (jnp.linalg.eigh, 0), (jnp.linalg.qr, 1)):
        ours, theirs = (functools.partial(jax.jit(g), a) for g in (ps.kernel(f), jax.vmap(f)))
        np.testing.assert_allclose(ours()[values], theirs()[values], atol=1e-4)
        yield compare(f"{f.__name__} of {count:,} 3 x 3 matrices", ours, "jax.vmap", theirs)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (scatter, search, decompositions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(common.hardware())
    rows = [row for name, part in parts.items() if only in (None, name) for row in part()]
    common.print_table(["", "ms", "Peer", "ms", "Speed-up"], rows)
