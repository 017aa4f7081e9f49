"""The noslip pass, against MuJoCo's sweep for sweep."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid import oracle

slow = pytest.mark.slow


def slope_with_things(cone, condim=3, sweeps=3):
    """Things that slide, roll and stick on a slope, and an arm with dry friction in its joints and tendon."""
    return oracle.converged(
        mujoco.MjModel.from_xml_string(f"""<mujoco>
        <option cone="{cone}" gravity="3 1 -9" noslip_iterations="{sweeps}" noslip_tolerance="0"/>
        <default><geom condim="{condim}" friction=".6 .02 .01"/></default>
        <worldbody><geom type="plane" size="2 2 1"/>
        <body pos="0 0 .049"><freejoint/><geom type="capsule" size=".05" fromto="-.1 0 0 .1 0 0"/>
            <geom size=".05" pos="0 .15 0"/></body>
        <body pos="1 0 .2"><joint name="a" axis="0 1 0" frictionloss=".3"/>
            <geom type="capsule" size=".02" fromto="0 0 0 .2 0 0" contype="0" conaffinity="0"/>
            <body pos=".2 0 0"><joint name="b" axis="1 1 0" frictionloss=".2" range="-30 30"/>
                <joint name="c" axis="0 0 1"/><geom size=".03" pos=".05 .1 -.171"/></body></body>
        </worldbody>
        <tendon><fixed frictionloss=".1">
            <joint joint="a" coef="1"/><joint joint="c" coef="-.5"/></fixed></tendon>
        </mujoco>""")
    )


@pytest.mark.parametrize(
    ("cone", "condim", "islands"),
    [
        ("pyramidal", 3, False),
        pytest.param("elliptic", 3, False, marks=slow),
        pytest.param("pyramidal", 6, True, marks=slow),
        ("elliptic", 4, False),
    ],
)
def test_forces_and_accelerations_are_mujocos(x64, cone, condim, islands):
    model = slope_with_things(cone, condim)
    system, snapshots = rigid.load(model), oracle.trajectory(model, push=0.1)
    system = oracle.by_islands(system) if islands else system
    found = jax.device_get(rigid.forward(oracle.state_of(system, snapshots), system))
    soft, largest_change = copy.copy(model), 0
    soft.opt.noslip_iterations = 0
    for k, now in enumerate(snapshots):
        mujoco.mj_forward(soft, slipping := copy.copy(now))
        mujoco.mj_forward(model, now)
        oracle.assert_data_matches(model, now, oracle.pick(found, k), rtol=1e-5)
        largest_change = max(largest_change, np.abs(now.qacc - slipping.qacc).max())
    assert largest_change > 1


def test_a_pinched_rod_does_not_creep_in_float32():
    pad = """<body pos="{} 0 0"><joint type="slide" axis="1 0 0" damping="5"/>
        <geom type="box" size=".005 .02 .02" mass=".1" friction=".7"/></body>"""
    model = mujoco.MjModel.from_xml_string(f"""<mujoco>
        <option integrator="implicitfast" cone="elliptic" noslip_iterations="10"/>
        <worldbody>{pad.format(-0.009)}{pad.format(0.009)}<body><freejoint/>
        <geom type="capsule" size=".004" fromto="0 -.015 0 0 .015 0" mass=".045" friction=".7"/></body>
        </worldbody></mujoco>""")
    system = rigid.load(model)
    pinched = rigid.make_state(system).replace(qfrc_applied=jnp.zeros(8).at[:2].set(jnp.array([12, -12])))
    assert abs(rigid.step(pinched, system, 1000).qvel[4]) < 5e-6  # m/s; it is 100 times that without noslip


@slow
@pytest.mark.parametrize("cone", ["pyramidal", "elliptic"])
def test_the_gradient_is_that_of_the_sweeps_that_were_made(x64, cone):
    model = slope_with_things(cone, sweeps=2)
    system = rigid.load(model)
    start = oracle.state_of(system, oracle.trajectory(model, count=8, every=20))

    @jax.jit
    def loss(qpos, qvel, mass, friction, loss):
        own = system.replace(body_mass=mass, geom_friction=friction, dof_frictionloss=loss)
        state = start.replace(qpos=qpos, qvel=qvel)
        return jnp.sin(rigid.step(state, own).qvel).sum()

    args = start.qpos, start.qvel, system.body_mass, system.geom_friction, system.dof_frictionloss
    slopes, rng = jax.grad(loss, range(5))(*args), np.random.default_rng(0)
    for k, slope in enumerate(slopes):
        way = 1e-7 * rng.normal(size=slope.shape) * (args[k] != 0)
        if k == 3:  # equal coefficients are a kink of their maximum
            way = np.broadcast_to(way[0], way.shape)
        ahead, behind = (loss(*args[:k], args[k] + side * way, *args[k + 1 :]) for side in (1, -1))
        np.testing.assert_allclose(jnp.sum(slope * way), (ahead - behind) / 2, rtol=1e-4)
