"""`ps.neighbors` against a comparison of all pairs in float64."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from tests.kernels.gpu.compiling import compile_for_gpu
from tests.kernels.gpu.stand_ins import each_backend, on

N = 300


def cloud(dim, seed=0):
    return np.random.default_rng(seed).uniform(0, 1, (N, dim)).astype(np.float32)


def distances(r, box=None):
    r = np.asarray(r, float)
    with np.errstate(invalid="ignore"):
        offsets = r[:, None] - r[None]
    for axis, side in enumerate(box or ()):
        if side:
            offsets[..., axis] -= side * np.round(offsets[..., axis] / side)
    return np.linalg.norm(offsets, axis=2) + np.diag(np.full(len(r), np.inf))


def assert_found(found, r, cutoff, box=None):
    """Pairs within 1e-5 of the cutoff may go either way, as float32 rounds their distance."""
    index, n = np.asarray(found.index), len(r)
    np.testing.assert_array_equal(index < n, np.arange(index.shape[1]) < np.asarray(found.count)[:, None])
    listed = np.zeros((n, n + 1), int)
    np.add.at(listed, (np.arange(n)[:, None], index), 1)
    apart = distances(r, box)
    clear = ~(abs(apart - cutoff) < 1e-5 * cutoff)
    np.testing.assert_array_equal(listed[:, :n][clear], (apart < cutoff)[clear])
    assert listed[:, :n].any()


@pytest.mark.parametrize(
    "placed",
    [
        lambda r: r,
        lambda r: r + np.float32(1e5),
        lambda r: r * np.float32([1, 1, 0]) - np.float32(3e3),
        lambda r: np.concatenate([r[:150] / 2, r[150:] / 2 + np.float32(4e4)]),
        lambda r: np.concatenate([r[4:], np.float32([[1e30] * 3, [1e30] * 3, [-3e38, 0, 0], [3e38, 0, 0]])]),
        lambda r: np.concatenate([np.float32([[np.nan, 0, 0], [np.inf] * 3, [np.inf] * 3]), r[3:]]),
        lambda r: np.concatenate([r[:150], r[:150]]),
    ],
    ids=["plain", "far", "flat", "two clouds", "outliers", "not finite", "coincident"],
)
def test_points_anywhere(placed):
    r = placed(cloud(3))
    assert_found(ps.neighbors(r, 0.13, capacity=40), r, 0.13)


@pytest.mark.parametrize("box", [(1.0, 0.7), (0.25, 0.15), (None, 0.5)], ids=str)
def test_periodic_boxes_with_points_outside(box):
    r = 3 * cloud(2) - 1
    assert_found(ps.neighbors(r, 0.1, box, capacity=N), r, 0.1, box)


def test_the_default_capacity_fits_the_points():
    r = cloud(2)
    found = ps.neighbors(r, 0.4)
    ps.check(found)
    assert_found(found, r, 0.4)


def test_a_batch_under_jit_with_its_own_cutoffs_and_boxes():
    r, cutoffs, boxes = np.stack([cloud(3), cloud(3, 1)]), np.float32([0.2, 0.1]), np.float32([1, 0.8])
    found = jax.jit(jax.vmap(ps.neighbors))(r, cutoffs, boxes)
    ps.check(found)
    for k in range(2):
        assert_found(jax.tree.map(lambda x, k=k: x[k], found), r[k], cutoffs[k], [boxes[k]] * 3)


def test_overflow_is_reported_and_outlasts_an_update():
    r = cloud(3)
    found, most = ps.neighbors(r, 0.4, capacity=40), (distances(r) < 0.4).sum(1).max()
    assert found.count.max() == 40
    for result in (found, found.update(10 * r)):
        with pytest.raises(ps.SimulationError, match=rf"ps.neighbors\(..., capacity={most}\)"):
            ps.check(result)


@pytest.mark.parametrize(("scale", "shift"), [(1e-22, 0), (1e21, 0), (0.01, 1e5)])
def test_any_unit_of_length_and_float64_points_far_away(scale, shift):
    r = scale * cloud(3).astype(float) + shift
    assert_found(ps.neighbors(r, 0.13 * scale, capacity=40), r, 0.13 * scale)


def test_a_search_that_a_step_does_not_keep_warns_of_its_overflow():
    count = jax.jit(lambda r, cutoff: ps.neighbors(r, cutoff, capacity=40).count)
    with warnings.catch_warnings(action="error"):
        count(cloud(3), 0.13), jax.effects_barrier()
    with pytest.warns(RuntimeWarning, match="more than 40 neighbours"):
        count(cloud(3), 0.4), jax.effects_barrier()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a point has more than")
def test_a_rollout_keeps_the_overflow_of_a_search_made_afresh():
    def spread(state, _):
        return 3 * state[0], ps.neighbors(state[0], 0.4, capacity=40)

    def run(state):
        return ps.rollout(spread, state, None, steps=3, every=3)[0]

    start = jnp.asarray(cloud(3)), ps.neighbors(cloud(3), 0.13, capacity=40)
    with pytest.raises(ps.SimulationError, match="neighbours per point"):
        ps.check(jax.jit(run)(start))
    with pytest.raises(ValueError, match=r"call their update\(r\)"):
        run(start)


@pytest.mark.slow
def test_a_search_under_grad_of_vmap():
    def total(r):
        return (ps.neighbors(r, 0.13, capacity=40).count * r[:, 0]).sum()

    slope = jax.jit(jax.grad(lambda r: jax.vmap(total)(r).sum()))(cloud(3)[None])
    np.testing.assert_array_equal(slope[0, :, 0], (distances(cloud(3)) < 0.13).sum(1))


@pytest.mark.slow
def test_float64_far_from_the_origin(x64):
    r = 1e-3 * cloud(3).astype(float) + 1e7
    assert_found(ps.neighbors(r, 2e-4), r, 2e-4)


def gpu_program():
    return lambda r: ps.neighbors(r, 0.2, (1.0, None, 1.0), capacity=16), (cloud(3)[:70],)


@pytest.mark.slow
@each_backend
def test_on_a_gpu(backend):
    search, (r,) = gpu_program()
    with on(backend):
        assert_found(jax.jit(search)(r), r, 0.2, (1.0, None, 1.0))


@pytest.mark.slow
@pytest.mark.compiles
def test_it_compiles_for_a_gpu():
    assert compile_for_gpu(gpu_program)[0].spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("n", [0, 1])
def test_too_few_points_for_a_pair(n):
    found = ps.neighbors(jnp.zeros((n, 2)), 1.0)
    assert found.count.tolist() == [0] * n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((5, 4)), 1.0), r"\(n, 2\) or \(n, 3\)"),
        ((np.zeros((5, 2)), -1.0), "cutoff is -1.0"),
        ((np.zeros((5, 2)), np.ones(5)), "cutoff must be one number"),
        ((np.zeros((5, 2)), 1.0, (1.0, 0.0)), "None for an open axis"),
        ((np.zeros((5, 2)), 1.0, np.ones(3)), "3 entries"),
        ((np.zeros((5, 2)), 1.0, None, 2.5), "capacity is 2.5"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ps.neighbors(*arguments)
