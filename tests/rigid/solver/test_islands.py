"""A crowd that is solved island by island, against MuJoCo in float64."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.oracle import (
    assert_data_matches,
    converged,
    pick,
    state_of,
    trajectory,
)
from tests.rigid.scenes import FLOOR, model_of, numbers

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


def crowd(solver):
    """Balls and jointed pairs of capsules, which fall into heaps that merge and part."""
    rng, bodies = np.random.default_rng(0), ""
    leg = '<body><joint range="-20 20" frictionloss="0.01"/>'
    leg += '<geom type="capsule" size="0.03" fromto="0 0 0 .1 0 0"/>'
    for k in range(12):
        place = [k % 3 / 3, 0, 0.06 + k // 3 / 8] + rng.normal(size=3) * [0.03, 0.03, 0]
        limb = f"{leg}</body>" if k % 4 == 1 else ""
        bodies += f'<body name="b{k}" pos="{numbers(place)}"><freejoint/><geom size="0.05"/>{limb}</body>'
    tie = '<equality><connect body1="b0" body2="b11" anchor="0 0 0"/></equality>'
    return model_of(FLOOR + bodies, tie, f'<option solver="{solver}"/>')


@pytest.mark.parametrize("solver", ["Newton", pytest.param("CG", marks=slow)])
def test_islands_that_differ_from_lane_to_lane(solver):
    model, system = converged(crowd("Newton")), rigid.load(converged(crowd(solver)))
    snapshots = trajectory(model, count=32, every=10, push=0.2)
    assert system.topology.islands
    assert len({now.nisland for now in snapshots}) > 3
    state = state_of(system, snapshots)
    results = jax.device_get(rigid.forward(state, system))
    for k, now in enumerate(snapshots):
        mujoco.mj_forward(model, now)
        assert_data_matches(model, now, pick(results, k), 1e-6 if solver == "Newton" else 1e-4)

    # Lanes are padded to the largest island of their block, which must not change a bit.
    order = np.random.default_rng(0).permutation(len(snapshots))
    sick = pick(state, order).replace(qpos=state.qpos[order].at[0].set(jnp.nan))
    np.testing.assert_array_equal(rigid.forward(sick, system).qacc[1:], results.qacc[order][1:])
