"""Each environment of a stack against MuJoCo on its own model."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.collision import search
from pallas_sim.rigid.model.tables import CYLINDER, ELLIPSOID
from tests.rigid import oracle
from tests.rigid.scenes import numbers

GHOST = '<geom size=".06" contype="0" conaffinity="0"/>'
OBJECTS = {
    "ball": '<geom size=".06"/>',
    "gem": '<geom type="mesh" mesh="gem"/>',
    "pebble": '<geom type="mesh" mesh="gem" rgba="1 0 0 1"/>',
    "ghost": GHOST,
    "dumbbell": '<geom size=".05" pos=".06 0 0"/><geom size=".04" pos="-.06 0 0" friction=".3"/>',
}
MORE = {
    "brick": '<geom type="box" size=".05 .06 .07"/>',
    "egg": '<geom type="ellipsoid" size=".05 .06 .07"/>',
    "can": '<geom type="cylinder" size=".05 .07"/>',
    "pill": '<geom type="capsule" size=".05 .04"/>',
}
SENSORS = """<sensor><contact body1="object" geom2="finger" data="found force" reduce="netforce"/>
  <distance body1="object" geom2="finger" cutoff="1"/><rangefinder site="eye"/>
  <insidesite site="eye" objtype="body" objname="object" enclosed="true"/></sensor>"""


def scene(geoms, seed=0, extra="", joint="", floor='type="plane" size="1 1 1"'):
    corners = np.random.default_rng(seed).normal(size=(8 + seed, 3))
    corners *= 0.08 / np.linalg.norm(corners, axis=1, keepdims=True)
    xml = f"""<mujoco><asset><mesh name="gem" vertex="{numbers(corners.ravel())}"/></asset><worldbody>
      <geom name="floor" {floor}/><site name="eye" type="box" size=".1 .1 .1" pos=".05 0 .3" euler="180 0 0"/>
      <body name="object" pos="0 0 .07"><freejoint/>{geoms}</body>
      <body pos=".14 0 .06">
        <joint name="push" type="slide" axis="1 0 0" stiffness="90" springref="-.2" {joint}/>
        <geom name="finger" size=".04"/></body>
    </worldbody>{extra}</mujoco>"""
    return oracle.converged(mujoco.MjModel.from_xml_string(xml))


def mixed_batch(models, each=24):
    """The system, and for each environment its model and a state from that model's own run."""
    runs = [oracle.trajectory(model, each, 144 // each) for model in models]
    which = np.tile(np.arange(len(models)), each)
    system = rigid.stack([rigid.load(model) for model in models], which)
    return system, [models[k] for k in which], [now for moment in zip(*runs) for now in moment]


def assert_each_steps_as_its_own(system, models, snapshots, rtol=1e-6):
    after = rigid.step(oracle.state_of(system, snapshots), system)
    for model, before, qvel, ncon in zip(models, snapshots, np.asarray(after.qvel), after.ncon.tolist()):
        mujoco.mj_step(model, now := copy.copy(before))
        assert ncon == now.ncon
        oracle.assert_close(qvel - before.qvel, now.qvel - before.qvel, "next qvel", rtol)
    return after


def test_each_environment_steps_as_its_own_model(x64):
    system, models, snapshots = mixed_batch([scene(x, k) for k, x in enumerate(OBJECTS.values())])
    after = assert_each_steps_as_its_own(system, models, snapshots)
    most = np.reshape(after.ncon, (-1, len(OBJECTS))).max(axis=0)
    assert [name for name, count in zip(OBJECTS, most) if count < 2] == ["ghost"]
    assert system.opt.gravity.shape == (3,) and system.body_mass.shape == (len(models), 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_swept", [False, True])
def test_all_types_with_their_sensors(x64, monkeypatch, is_swept):
    monkeypatch.setattr(search, "is_swept", lambda tree: is_swept)
    jax.clear_caches()
    system, models, snapshots = mixed_batch(
        [scene(x, k, SENSORS) for k, x in enumerate((OBJECTS | MORE).values())]
    )
    state = oracle.state_of(system, snapshots)
    found = jax.jit(lambda *args: (lambda x: (x.qacc, x.sensordata))(rigid.forward(*args)))(state, system)
    jax.clear_caches()
    for model, now, qacc, sensordata in zip(models, snapshots, *jax.device_get(found)):
        mujoco.mj_forward(model, now)
        # On a curved surface, a search has the normal only to the root of its tolerance.
        rtol = 1e-3 if np.isin(model.geom_type, (ELLIPSOID, CYLINDER)).any() else 1e-6
        oracle.assert_close(qacc, now.qacc, "qacc", rtol)
        oracle.assert_sensors_match(model, now, sensordata, rtol)


@pytest.mark.slow
def test_the_gradient_is_that_of_each_model(x64):
    system, models, snapshots = mixed_batch(
        [scene(OBJECTS[x], k) for k, x in enumerate(("ball", "gem", "pebble"))], 3
    )
    state, way = oracle.state_of(system, snapshots), np.random.default_rng(0).normal(size=system.nq)
    slopes = jax.grad(lambda qpos: rigid.step(state.replace(qpos=qpos), system).qvel.sum())(state.qpos) @ way

    def stepped(model, before, shift):
        now = copy.copy(before)
        now.qpos += shift * way
        mujoco.mj_step(model, now)
        return now.qvel.sum()

    expected = [(stepped(*x, 1e-7) - stepped(*x, -1e-7)) / 2e-7 for x in zip(models, snapshots)]
    np.testing.assert_allclose(slopes, expected, rtol=1e-4)


def test_a_stack_is_chosen_under_jit_saved_and_shown(tmp_path):
    systems = [rigid.load(scene(OBJECTS[x], k)) for k, x in enumerate(("dumbbell", "gem"))]
    system = jax.jit(lambda which: rigid.stack(systems, which))(jnp.array([1, 0, 1]))
    jax.tree.map(np.testing.assert_array_equal, system, rigid.stack([systems[k] for k in (0, 1)], [1, 0, 1]))
    ps.save(tmp_path / "stack.npz", system)
    jax.tree.map(np.testing.assert_array_equal, ps.load(tmp_path / "stack.npz"), system)

    from pallas_sim.view import robots

    parts = robots.scene(rigid.make_state(system, 3), system, 2, lambda *_: np.arange(1)).parts
    sizes = [len(part.mesh.vertices) for part in parts if part.name == "object"]
    assert len(sizes) == 3 and sizes[0] == 9 and sizes[1] == sizes[2] > 9


def test_models_that_differ_only_in_numbers_share_the_plain_kernel():
    small, large = (rigid.load(scene(f'<geom size="{size}"/>')) for size in (0.05, 0.06))
    assert rigid.stack([small, large]).topology == small.topology


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"joint": 'range="-1 1"'},
            r"systems\[0\] and systems\[2\] differ in jnt_limited of joint 'push'.*a range",
        ),
        ({"geoms": '<geom size=".1" condim="6"/>'}, "geom_condim of geom 1, 3 and 6"),
        ({"geoms": f"{GHOST}<body>{GHOST}</body>"}, "nbody, 3 and 4"),
        ({"floor": 'type="box" size="1 1 .01"'}, "geom 'floor': a plane"),
        ({"extra": '<option cone="elliptic"/>'}, "opt.cone, 'pyramidal' and 'elliptic'"),
        ({"extra": '<option density="1"/>'}, "optional leaves.*density"),
        ({"extra": SENSORS}, "nsensor, 0 and 4"),
    ],
)
def test_a_stack_that_cannot_work_says_which_part_differs(other, message):
    ball = rigid.load(scene(OBJECTS["ball"]))
    with pytest.raises(ValueError, match=message):
        rigid.stack([ball, ball, rigid.load(scene(**{"geoms": OBJECTS["gem"]} | other))])


def test_bad_arguments_are_named():
    ball, gem = (rigid.load(scene(OBJECTS[x])) for x in ("ball", "gem"))
    with pytest.raises(ValueError, match="from 0 to 1, but has 0 to 2"):
        rigid.stack([ball, gem], [0, 2])
    with pytest.raises(ValueError, match=r"systems\[1\] is a stack already"):
        rigid.stack([ball, rigid.stack([ball, gem])])
    with pytest.raises(ValueError, match=r"one environment, but system.body_mass has shape \(2, 3\)"):
        rigid.stack([ball.replace(body_mass=jnp.ones((2, 3)))])
    with pytest.raises(TypeError, match="a list of one or more systems"):
        rigid.stack(ball)
    with pytest.raises(ValueError, match=r"geom types #.*rigid\.stack"):
        jax.tree.map(lambda *leaves: jnp.stack(leaves), ball, gem)


def test_a_range_for_a_joint_without_limits_is_refused():
    system = rigid.load(scene(GHOST, joint='limited="false" range="0 .1"'))
    system.replace(jnt_range=jnp.stack([system.jnt_range] * 2))  # as it was loaded
    with pytest.raises(
        ValueError, match="jnt_range is set for joint 'push', which was loaded without limits"
    ):
        system.replace(jnt_range=system.jnt_range.at[1].set(jnp.array([-0.1, 0.1])))
    each = jax.vmap(lambda scale: system.replace(jnt_range=scale * system.jnt_range))(jnp.array([1.0, 2.0]))
    with pytest.raises(ValueError, match="joint 'push'"):
        rigid.make_state(each, 2)
