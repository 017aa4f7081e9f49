"""`render` in float32, against mj_ray through the pixels of the frustum that MuJoCo's renderer would use."""

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.queries.sights import jumble, mj_rays, posed, shaken

SIZE = (30, 22)  # no multiple of the tiles
CAMERAS = {
    "fixed": 'fovy="70"',
    "track": 'mode="track"',
    "trackcom": 'mode="trackcom"',
    "targetbody": 'mode="targetbody" target="arm"',
    "targetbodycom": 'mode="targetbodycom" target="robot"',
    "orthographic": 'projection="orthographic" fovy="3"',
    "lens": 'resolution="30 22" sensorsize=".004 .003" focal=".003 .004" principal=".001 -.0005"',
}


def pixel_rays(model, data, camera, size):
    """Their starts, and directions whose length along the camera's axis is 1."""
    view, scene = mujoco.MjvCamera(), mujoco.MjvScene(model, 200)
    mujoco.mjv_defaultFreeCamera(model, view)
    if camera is not None:
        view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(camera).id
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, view, 0, scene)
    eye = mujoco.mjv_averageCamera(*scene.camera)
    pos = np.array(eye.pos) if camera is None else data.camera(camera).xpos  # the scene has only float32
    half_width = eye.frustum_width or (eye.frustum_top - eye.frustum_bottom) / 2 * size[0] / size[1]
    across, down = ((np.arange(n) + 0.5) / n for n in size)
    x, y = np.meshgrid(
        eye.frustum_center + half_width * (2 * across - 1),
        eye.frustum_top + (eye.frustum_bottom - eye.frustum_top) * down,
    )
    offsets = x[..., None] * np.cross(eye.forward, eye.up) + y[..., None] * eye.up
    return (
        (pos + offsets, eye.forward) if eye.orthographic else (pos, eye.forward + offsets / eye.frustum_near)
    )


def assert_sees_as_mujoco(image, model, data, camera):
    origins, directions = pixel_rays(model, data, camera, SIZE)
    depth, geom, normal = mj_rays(model, data, origins, directions, groups=(0, 1, 2))
    assert len(set(geom.ravel())) > 4
    np.testing.assert_array_equal(image.segmentation, geom)
    np.testing.assert_array_equal(image.depth == -1, geom == -1)
    # Along a ray that grazes, the error is larger than across the surface.
    across = abs((image.depth - depth) * (normal * directions).sum(-1))
    np.testing.assert_array_less(across, 5e-6 + 1e-6 * depth)
    is_near = (depth > 0) & (depth < 10)
    points = origins + depth[..., None] * directions
    np.testing.assert_allclose(image.points()[is_near], points[is_near], atol=1e-3)


def with_camera(name, at=(0, 0, 0)):
    return jumble(
        1, at=at, extra=f'<camera name="{name}" pos="0 -3 1.5" xyaxes="1 0 0 0 1 2" {CAMERAS[name]}/>'
    )


@pytest.mark.parametrize(
    "camera", [x if x in ("lens", "trackcom") else pytest.param(x, marks=pytest.mark.slow) for x in CAMERAS]
)
def test_depth_is_that_of_rays_through_the_pixels(camera):
    model = with_camera(camera, at=(3000, -1000, 0))
    qpos = shaken(model, np.random.default_rng(0), 2)
    images = rigid.render(qpos, rigid.load(model), camera=camera, size=SIZE, rgb=False)
    for k, own in enumerate(qpos):
        assert_sees_as_mujoco(jax.tree.map(lambda x, k=k: x[k], images), model, posed(model, own), camera)


@pytest.mark.slow
def test_free_cameras_under_jit_for_a_system_that_was_saved(tmp_path):
    model = with_camera("fixed")
    ps.save(tmp_path / "system.npz", rigid.load(model))
    system, (qpos,) = ps.load(tmp_path / "system.npz"), shaken(model, np.random.default_rng(1), 1)
    data = posed(model, qpos)
    render = jax.jit(lambda system, camera: rigid.render(qpos, system, camera=camera, size=SIZE, rgb=False))
    assert_sees_as_mujoco(render(system, None), model, data, None)
    carried = rigid.FreeCamera(pos=(0, -3, 1.5), lookat=(0, -1, 0.5), fovy=70, body="robot")
    assert_sees_as_mujoco(render(system, carried), model, data, "fixed")


def room(things):
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
      <visual><headlight ambient=".2 .2 .2" diffuse="0 0 0" specular="0 0 0"/></visual>
      <asset>
        <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="1 0 0" rgb2="0 0 1"/>
        <material name="tiles" texture="tiles"/>
      </asset>
      <worldbody>
        <light directional="true" dir="1 0 -1" diffuse=".8 .8 .8" specular="0 0 0"/>
        <geom type="plane" size="2 2 1" material="tiles"/>
        {things}
      </worldbody></mujoco>""")


ABOVE = rigid.FreeCamera(pos=(0, 0, 5), lookat=(0, 0, 0), fovy=4.8, orthographic=True)


def test_colours_have_textures_shadows_and_translucence():
    """From above, with pixels of 0.2 m. The light falls at 45 degrees, so shadows lie 1 m to the right."""
    model = room("""<body pos="-.5 .9 1"><freejoint/><geom type="box" size=".2 .2 .01" rgba="0 1 0 1"/></body>
        <geom type="box" size=".2 .2 .01" pos="-.5 -.9 1" rgba="0 1 0 .25"/>""")
    rgb = np.asarray(rigid.render(model.qpos0, rigid.load(model), camera=ABOVE, size=(24, 24)).rgb)

    def at(x, y):
        return rgb[int(12 - 5 * y), int(12 + 5 * x)]

    lit, (left, right) = 0.2 + 0.8 * np.sqrt(0.5), (at(x, 1.5) for x in (-1.3, 1.3))
    np.testing.assert_allclose(sorted([left.tolist(), right.tolist()]), [[0, 0, lit], [lit, 0, 0]], atol=0.01)
    np.testing.assert_allclose(at(-0.5, 0.9), [0, lit, 0], atol=0.01)
    np.testing.assert_allclose(at(0.5, 0.9), right * 0.2 / lit, atol=0.01)
    np.testing.assert_allclose(at(-0.5, -0.9), 0.75 * right + [0, 0.25 * lit, 0], atol=0.01)
    np.testing.assert_array_equal(at(2.3, 0), 0)


@pytest.mark.slow
def test_each_model_of_a_stack_has_its_own_shape_and_colour():
    geoms = ['size=".3" rgba="0 1 0 1"', 'type="box" size=".5 .5 .1" rgba="1 1 0 1"']
    systems = [rigid.load(room(f'<body pos="0 0 1"><freejoint/><geom {x}/></body>')) for x in geoms]
    system = rigid.stack(systems)
    image = rigid.render(rigid.make_state(system, 2), system, camera=ABOVE, size=(25, 25))
    lit = 0.2 + 0.8 * np.sqrt(0.5)
    np.testing.assert_allclose(image.depth[:, 12, 12], [3.7, 3.9], rtol=1e-6)
    np.testing.assert_array_equal(image.segmentation[:, 12, 12], 1)
    np.testing.assert_allclose(image.rgb[:, 12, 12], [[0, lit, 0], [lit, lit, 0]], atol=1e-5)


@pytest.mark.slow
def test_a_camera_sees_out_of_its_housing_and_depth_has_a_slope():
    model = room(
        '<body pos="0 0 1"><freejoint/><geom size=".1"/><camera name="eye" resolution="6 4"/></body>'
    )
    system = rigid.load(model)
    depth, slope = jax.value_and_grad(lambda x: rigid.render(x, system, camera="eye").depth.mean())(
        system.qpos0
    )
    np.testing.assert_allclose([depth, *slope[:3]], [1, 0, 0, 1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("camera", ["eye", "fixed"])
def test_a_camera_sees_out_of_the_solids_of_other_bodies(camera):
    """As the egocentric camera of dm_control's CMU humanoid must, which sits in the neck."""
    model = mujoco.MjModel.from_xml_string("""<mujoco>
      <asset><mesh name="neck" builtin="supersphere" params="8 1 1" scale=".2 .2 .2"/></asset>
      <worldbody>
        <geom name="floor" type="plane" size="0 0 1"/>
        <geom type="box" size=".1 .1 .1" pos="3 0 1"/><camera name="fixed" pos="3 0 1"/>
        <body pos="0 0 1"><freejoint/><geom type="capsule" size=".3 .1"/>
          <body><joint/><geom type="mesh" mesh="neck"/>
            <body><joint/><geom size=".1"/><camera name="eye"/>
      </body></body></body></worldbody></mujoco>""")
    image = rigid.render(model.qpos0, rigid.load(model), camera=camera, size=(6, 4), rgb=False)
    np.testing.assert_array_equal(image.segmentation, model.geom("floor").id)
    np.testing.assert_allclose(image.depth, 1, atol=1e-6)  # both look down from 1 m


@pytest.mark.slow
def test_the_frames_of_a_rollout_are_seen_with_their_mocap_poses():
    system = rigid.load(
        room("""<body mocap="true" pos="0 0 1"><geom type="box" size="1 1 .1"/></body>
          <body pos="5 0 1"><joint/><geom size=".1"/></body><camera name="eye" pos="0 0 4"/>""")
    )
    state = rigid.make_state(system, 2).replace(mocap_pos=np.array([[[0, 0, 2.0]], [[0, 0, 3.0]]]))
    _, frames = ps.rollout(rigid.step, state, system, steps=3, every=1)
    depth = rigid.render(frames, system, camera="eye", size=(1, 1), rgb=False).depth
    np.testing.assert_allclose(depth[..., 0, 0], [[1.9, 0.9]] * 3, atol=1e-6)
    hits = rigid.lidar(frames, system, body=0, azimuth=np.array(2), elevation=np.pi / 2)
    np.testing.assert_allclose(hits.dist, [[[1.9, 1.9], [2.9, 2.9]]] * 3, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"camera": "eye"}, "no camera named"),
        ({"camera": 0}, "the model has 0"),
        ({"size": 64}, r"\(width, height\)"),
        ({"size": (64, 0)}, "the height"),
        ({"size": (40000, 40000)}, "too many pixels"),
        ({"camera": rigid.FreeCamera(pos=(1, 1, 1), lookat=(1, 1, 1))}, "no direction"),
        ({"camera": rigid.FreeCamera(pos=(1, 1), lookat=(0, 0, 0))}, "camera.pos has shape"),
        ({"camera": rigid.FreeCamera(pos=(1, 1, 1), lookat=(0, 0, 0), fovy=200)}, "180"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    system = rigid.load("cartpole")
    with pytest.raises(ValueError, match=message):
        rigid.render(system.qpos0, system, **arguments)
