"""pallas_sim.mjx against MuJoCo's C engine, which keeps derived constants as MJX does."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import health, mjx
from pallas_sim.kernels.base import compat
from pallas_sim.mjx import support
from pallas_sim.mjx.data import PUBLIC
from tests.rigid import oracle
from tests.rigid.scenes import FLOOR, model_of

XML = """
<mujoco>
  <option integrator="{integrator}" density="1.2" tolerance="1e-15"/>
  <size nuserdata="2"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <camera pos="1 1 1" mode="targetbodycom" target="trunk"/>
    <body name="target" mocap="true" pos="0 0 1"/>
    <body name="trunk" pos="0 0 0.095" gravcomp="0.1">
      <freejoint name="root"/><geom name="belly" size="0.1"/><camera pos="0 -1 0" mode="trackcom"/>
      <body name="arm" pos="0.1 0 0.2">
        <joint name="shoulder" type="ball" pos="0 0 -0.05" damping="0.01"/>
        <joint name="reach" type="slide" axis="1 0 1" stiffness="50" range="-1 1"/>
        <geom name="hand" size="0.04" pos="0.1 0 0"/><site name="imu"/><camera euler="10 20 30"/>
      </body>
    </body>
  </worldbody>
  <actuator><position name="servo" joint="reach" kp="5"/><motor name="kick" joint="root"/></actuator>
  <sensor><accelerometer name="acc" site="imu"/><subtreelinvel body="trunk"/></sensor>
</mujoco>"""
SLIDER = '<body pos="0 0 0.09"><joint type="slide" axis="0 0 1"/><geom size="0.1"/></body>'
FIELDS = [name for name in PUBLIC if name != "solver_niter"]
ON_DEMAND = ("subtree_linvel", "subtree_angmom", "cacc", "cfrc_ext", "cfrc_int")


def robot(integrator="Euler"):
    model = mujoco.MjModel.from_xml_string(XML.format(integrator=integrator))
    (now,) = oracle.trajectory(model, count=1, every=4, push=0.1)
    return model, now


def slider():
    return oracle.converged(model_of(FLOOR + SLIDER))


@pytest.mark.parametrize("integrator", ["Euler", pytest.param("RK4", marks=pytest.mark.slow)])
def test_a_step_leaves_every_field_as_mujoco_does(x64, integrator):
    model, now = robot(integrator)
    data = mjx.step(mjx.put_model(model), mjx.put_data(model, now))
    start = copy.copy(now)
    mujoco.mj_forward(model, start)
    mujoco.mj_step(model, now)
    now.actuator_length = start.actuator_length  # after RK4, MJX has the start's and MuJoCo the last stage's
    assert now.ncon == 1
    oracle.assert_fields_match(data, now, FIELDS)
    if integrator == "Euler":
        oracle.assert_fields_match(data._impl, now, ON_DEMAND)
    back = mjx.get_data(model, data)
    oracle.assert_fields_match(back, now, FIELDS)
    oracle.assert_close(back.contact.pos, now.contact.pos, "contacts", 1e-6 if integrator == "Euler" else 0.1)


def test_replaced_fields_act_and_derived_constants_stay(x64):
    model, now = robot()
    m, data = mjx.put_model(model), mjx.put_data(model, now)
    names = ("dof_armature", "geom_friction", "actuator_gainprm", "body_inertia", "body_invweight0")
    for name in names:
        getattr(model, name)[:] = 1.5 * getattr(model, name) + 0.01
    model.opt.gravity[2] = -3
    m = m.tree_replace({name: jnp.asarray(getattr(model, name)) for name in names})
    data = mjx.step(m.tree_replace({"opt.gravity": jnp.array([0, 0, -3.0])}), data)
    mujoco.mj_step(model, now)
    oracle.assert_fields_match(data, now, ("qacc", "sensordata"))


def test_the_helpers_give_what_mujocos_do(x64):
    model, now = robot()
    mujoco.mj_forward(model, now)
    m, data = mjx.put_model(model), mjx.put_data(model, now)
    point, expected = np.array([0.3, 0.2, 0.1]), np.zeros((2, 3, model.nv))
    for ours, theirs in ((mjx.jac, mujoco.mj_jac), (support.jac_dot, mujoco.mj_jacDot)):
        theirs(model, now, *expected, point, 3)
        oracle.assert_close(np.swapaxes(jax.jit(ours)(m, data, point, 3), 1, 2), expected, ours.__name__)
    oracle.assert_close(mjx.full_m(m, data), oracle.full_mass(model, now), "mass")
    applied = now.qfrc_smooth + now.qfrc_bias - now.qfrc_passive - now.qfrc_actuator - now.qfrc_applied
    oracle.assert_close(jax.jit(mjx.xfrc_accumulate)(m, data), applied, "xfrc")
    assert mjx.name2id(m, mujoco.mjtObj.mjOBJ_GEOM, "hand") == 2
    assert mjx.id2name(m, mujoco.mjtObj.mjOBJ_BODY, 2) == "trunk"

    spec = mujoco.mjtState.mjSTATE_INTEGRATION
    vector = np.zeros(mjx.state_size(m, spec))
    mujoco.mj_getState(model, now, vector, spec)
    np.testing.assert_array_equal(mjx.get_state(m, data, spec), vector)
    np.testing.assert_array_equal(mjx.set_state(m, mjx.make_data(m), vector, spec).mocap_pos, now.mocap_pos)


def test_a_pair_keeps_its_slot_while_it_is_apart(x64):
    model, now = robot()
    mujoco.mj_forward(model, now)
    m, data = mjx.put_model(model), mjx.put_data(model, now)
    contact = data.contact
    np.testing.assert_array_equal(contact.geom, [[0, 1], [0, 2]])
    assert data.ncon == 2 and contact.dist[0] == now.contact.dist[0] and contact.dist[1] > 0
    load = np.zeros(6)
    mujoco.mj_contactForce(model, now, 0, load)
    np.testing.assert_array_equal(mjx.contact_force(m, data, 0), load)
    batch = jax.tree.map(lambda *x: jnp.stack(x), mjx.make_data(m), data)
    np.testing.assert_array_equal(batch.contact.dist < 0, [[False, False], [True, False]])
    assert [one.time for one in mjx.get_data(model, batch)] == [0, now.time]


@pytest.mark.slow
def test_the_stages_and_inverse_dynamics(x64):
    model, now = robot()
    m = mjx.put_model(model)
    blank = mjx.make_data(m).replace(**{name: getattr(now, name) for name in oracle.STATE})
    data = mjx.com_vel(m, mjx.com_pos(m, mjx.kinematics(m, blank.replace(eq_active=np.zeros(0, bool)))))
    now.qacc = np.linspace(-1, 1, model.nv)
    mujoco.mj_inverse(model, now)
    oracle.assert_fields_match(data, now, (*oracle.POSES, *oracle.LINKS, "subtree_com", "qpos"))
    assert not data.sensordata.any()
    data = mjx.inverse(m, data.replace(qacc=now.qacc))
    oracle.assert_fields_match(data, now, ("qfrc_inverse", "qfrc_constraint"))


def substeps(m, data, count=4):
    return jax.lax.scan(lambda data, _: (mjx.step(m, data), None), data, None, count)[0]


def test_a_scan_under_vmap_with_a_model_as_in_axes_and_its_gradient(x64):
    model = slider()
    m, data = mjx.put_model(model), mjx.make_data(model)
    masses = np.array([[0, 1.0], [0, 7.0]])
    in_axes = jax.tree.map(lambda _: None, m).tree_replace({"body_mass": 0})

    def expected(mass):
        changed = copy.copy(model)
        changed.body_mass = mass
        changed.dof_M0 = mass[1]  # from which MuJoCo takes the inertia of a lone slider
        now = mujoco.MjData(changed)
        mujoco.mj_step(changed, now, 4)
        return now

    def run(masses):
        return jax.vmap(substeps, (in_axes, None))(m.replace(body_mass=masses), data)

    after = jax.jit(run)(masses)
    for k, mass in enumerate(masses):
        oracle.assert_fields_match(after[k], expected(mass), ("qpos", "qvel", "xpos", "qfrc_constraint"))
    slopes = jax.jit(jax.grad(lambda masses: run(masses).xpos[:, 1, 2].sum()))(masses)
    h = np.array([0, 1e-5])
    differences = [(expected(x + h).xpos[1, 2] - expected(x - h).xpos[1, 2]) / 2e-5 for x in masses]
    np.testing.assert_allclose(slopes[:, 1], differences, rtol=1e-5)


def test_only_the_last_step_of_a_scan_reports():
    m = mjx.put_model(slider())
    traced = jax.make_jaxpr(functools.partial(substeps, m))(mjx.make_data(m))
    pruned, _ = compat.without_dead_code(traced, [True] * len(traced.out_avals))
    (loop,) = [x for x in compat.all_equations(pruned) if x.params.get("length") == 3]
    assert not [x for x in loop.outvars if x.aval.shape == (2, 3, 3)]  # such as xmat


def test_static_fields_can_be_replaced():
    m = mjx.put_model(slider())
    with pytest.raises(ValueError, match="read-only"):
        m.geom_contype[1] = 0
    ghost = m.replace(geom_contype=np.zeros(2, int))
    assert mjx.make_data(m).ncon == 1 and mjx.make_data(ghost).ncon == 0
    with pytest.raises(ValueError, match="call make_data again"):
        mjx.step(ghost, mjx.make_data(m))
    floating = ghost.tree_replace({"opt.disableflags": mjx.DisableBit.GRAVITY})
    assert mjx.step(floating, mjx.make_data(floating)).qvel == 0


def test_models_that_differ_in_their_numbers_stack_and_pickle():
    light, heavy = (model_of(FLOOR + SLIDER.replace("0.1", size)) for size in ("0.1", "0.2"))
    stacked = jax.tree.map(lambda *x: jnp.stack(x), mjx.put_model(light), mjx.put_model(heavy))
    stacked = pickle.loads(pickle.dumps(stacked))
    np.testing.assert_allclose(stacked.body_mass, [light.body_mass, heavy.body_mass], rtol=1e-6)
    assert stacked.actuator_gainprm.shape == (2, 0, 10) and stacked.ngeom == 2


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda m, d: m.tree_replace({"opt.density": 1.0}), NotImplementedError, "density cannot be changed"),
        (lambda m, d: m.replace(jnt_range=np.array([[0, 1.0]])), ValueError, "jnt_range"),
        (lambda m, d: m.replace(nv=3), ValueError, "nv cannot be replaced"),
        (lambda m, d: m.replace(geom_type=0), ValueError, "geom_type is static"),
        (lambda m, d: m.replace(body_mas=0), TypeError, "body_mas"),
        (lambda m, d: d._impl.efc_J, AttributeError, "has no field efc_J"),
        (lambda m, d: d.contact.solref, AttributeError, "has no field solref"),
        (lambda m, d: mjx.euler(m, d), NotImplementedError, "has no euler"),
        (lambda m, d: mjx.step(d, m), TypeError, "expected the .Model, Data."),
        (lambda m, d: mjx.step(m, d.replace(qvel=jnp.zeros(3))), ValueError, "qvel has shape"),
        (lambda m, d: mjx.make_data(m, ncon=3), TypeError, "ncon"),
        (lambda m, d: mjx.make_data(m, impl="wrap"), ValueError, "wrap"),
    ],
)
def test_what_cannot_work_is_named(attempt, error, message):
    m = mjx.put_model(slider())
    with pytest.raises(error, match=message):
        attempt(m, mjx.make_data(m))


def test_dropped_contacts_warn():
    twins = SLIDER.replace("</body>", '<geom size="0.1" pos="1 0 0"/></body>')
    m = mjx.put_model(model_of(FLOOR + twins))
    with pytest.warns(RuntimeWarning, match="max_contacts"):
        data = jax.block_until_ready(mjx.step(m, mjx.make_data(m, max_contacts=1)))
        jax.effects_barrier()
    with pytest.raises(ps.SimulationError, match=r"make_data\(..., max_contacts=2\)"):
        ps.check(data)
    ps.check(health.grown(mjx.make_data(m, max_contacts=1), data).replace(_rest=data._rest))


def test_a_box_meets_a_plane_as_in_mjx():
    """One edge is 2 mm deeper than the other. MuJoCo has four contacts."""
    box = (
        '<body pos="0 0 0.095" euler="0.6 0 0"><joint type="slide"/><geom type="box" size=".1 .1 .1"/></body>'
    )
    m = mjx.put_model(model_of(FLOOR + box))
    assert np.sum(mjx.collision(m, mjx.make_data(m)).contact.dist < 0) == 2


def test_bind_reads_and_writes_as_mujocos_does():
    spec = mujoco.MjSpec.from_string(XML.format(integrator="Euler"))
    model = spec.compile()
    (now,) = oracle.trajectory(model, count=1)
    m, data = mjx.put_model(model), mjx.put_data(model, now)
    arm, root, reach = spec.body("arm"), spec.joint("root"), spec.joint("reach")
    close = functools.partial(np.testing.assert_allclose, rtol=1e-6)
    close(m.bind(arm).mass, model.bind(arm).mass)
    close(m.bind(spec.geoms).size, model.geom_size)
    close(data.bind(m, arm).xmat.ravel(), now.bind(arm).xmat)
    close(data.bind(m, spec.sensor("acc")).sensordata, now.sensordata[:3])
    close(data.bind(m, [root, reach]).qpos, now.qpos[[*range(7), 11]])
    assert data.bind(m, reach).qvel.shape == ()
    assert data.bind(m, spec.actuator("kick")).set("ctrl", 2.0).ctrl[1] == 2
    close(data.bind(m, spec.body("target")).set("mocap_pos", [1, 2, 3]).mocap_pos, [[1, 2, 3]])
    with pytest.raises(ValueError, match="all of one kind"):
        m.bind([arm, root])
