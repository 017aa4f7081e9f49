"""What version 2 can hold besides: continua, robots in a medium, flows, loaded walls, and more results.

`python -m tests.saving.solver_samples N` writes version_N_solvers.npz and version_N_solver_runs.zip beside
this file. Like every file of a past version, they must stay as they are.
"""

import contextlib
import pathlib
import shutil
import sys
import tempfile

import jax
import mujoco
import numpy as np

import pallas_sim as ps
from pallas_sim import coupling, learning, mpm, particles, rigid
from pallas_sim.cli import main
from tests.saving.samples import stepped

HERE = pathlib.Path(__file__).parent
EVERY = 10
LOWER, UPPER = [-0.04, -0.04, -0.04], [0.04, 0.04, 0.1]

FOOT = """
<mujoco>
  <worldbody>
    <camera name="eye" pos="0 0 1"/>
    <body pos="0 0 0.008">
      <joint name="z" type="slide" axis="0 0 1" range="-1 1"/>
      <joint name="pitch" axis="0 1 0" range="-90 90"/>
      <geom type="box" size="0.02 0.015 0.01" mass="0.1"/>
    </body>
  </worldbody>
  <actuator><motor joint="z" delay="0.004" nsample="3"/></actuator>
  <sensor><jointpos joint="z" delay="0.004" nsample="3"/></sensor>
</mujoco>"""

SCENE = """
[system]
box_length = [0.2, 0.1]
cell = 0.02
gravity = [0, -9.81]
dt = 1e-4
[[materials]]
kind = "sand"
young = 1e5
poisson = 0.3
friction_angle = 30
[[blocks]]
box_anchor = [0.06, 0]
box_length = [0.06, 0.06]
density = 1500
[[walls]]
kind = "plane"
point = [0, 0]
normal = [0, 1]
[[stages]]
steps = 10
[[stages]]
steps = 30
system.gravity = [3, -9.81]
"""


def step_of(state):
    return {particles.State: particles, mpm.State: mpm, coupling.State: coupling}[type(state)].step


def motion(state):
    return state.robot.qvel if isinstance(state, coupling.State) else state.v


def viscous(point, params):
    return params["viscosity"] * (point.L + point.L.T)


def materials():
    """All of them, on a shaken floor and a fixed mesh."""
    kinds = [
        mpm.Elastic(1e5, 0.3),
        mpm.Sand(1e5, 0.3, 30, cohesion=10),
        mpm.MuI(1e5, 0.3, 1e-3, 2500),
        mpm.Fluid(1e5, viscosity=0.1),
        mpm.Snow(1e5, 0.2),
        mpm.Material(viscous, {"viscosity": 1.0}),
    ]
    floor = mpm.Plane([0, 0], [0, 1], motion=particles.Oscillation(50, amplitude=[0, 1e-3]))
    walls = [floor, mpm.Mesh([[0.04, 0], [0.04, 0.1]], [[0, 1]])]
    system = mpm.make_system(
        1e-4, [0, -0.02], [0.2, 0.12], 0.02, kinds, gravity=[0, -9.81], walls=walls, wall_friction=0.5
    )
    r, volume = mpm.fill(system, [0.04, 0], [0.16, 0.04])
    return mpm.make_state(system, r, volume, 1000.0, material=np.arange(len(r)) % len(kinds)), system


def flows():
    """Hot grains fall through a meter into a sink."""
    region = particles.Box([0, 3], [6, 6])
    source = particles.Source(region, rad=[0.3, 0.4], shares=[1, 1], mass=1, v=[0, -80], count=2, every=5)
    system = particles.make_system(
        1e-3, [0, 0], [6, 6], particles.Hooke(kn=1e3), periodic=False, sources=[source],
        meters=[particles.Meter([0, 3], [0, -1])],
        sinks=[particles.Sink(particles.Plane([0, 2], [0, 1]), every=5)],
        fields={"temperature": 300}, conduction=particles.Conduction(50, 500),
    )  # fmt: skip
    return particles.make_state(system, spare=16), system


def loaded():
    """A lid with a mass, a wall that follows a table, and a belt that wears."""
    stroke = particles.Trajectory([0, 1], shift=[[0, 0], [0.5, 0]])
    walls = [
        particles.Plane([0, 2], [0, -1], mass=2.0, free=[False, True], force=[0, -50]),
        particles.Plane([0, 0], [1, 0], motion=stroke),
        particles.Mesh([[0, 0], [6, 0]], [[0, 1]], surface_velocity=[1, 0], archard=1e-6, finnie=1e-6),
    ]
    law = particles.Hertz(young=1e5, poisson=0.3, friction=0.4, history="force")
    system = particles.make_system(1e-3, [0, 0], [6, 6], law, periodic=False, gravity=[0, -1], walls=walls)
    return particles.make_state(system, particles.lattice([0, 0], [6, 2], 1.0), 0.505, 1.0), system


def _foot():
    return rigid.load(mujoco.MjModel.from_xml_string(FOOT))


def _in_medium(medium, bed=None, n_envs=None):
    system = coupling.make_system(_foot(), medium)
    robot = rigid.make_state(system.robot, n_envs).replace(ctrl=[-1.0])
    return coupling.make_state(system, robot, bed), system


def in_ground():
    return _in_medium(coupling.RFT(np.array([1e6, 2e6]), 0.5), n_envs=2)


def in_grains():
    law = particles.Hertz(young=1e6, poisson=0.3, restitution=0.5, friction=0.5)
    tray = particles.Box(LOWER, UPPER)
    grains = particles.make_system(1e-4, LOWER, [0.08] * 3, law, False, gravity=[0, 0, -9.81], walls=[tray])
    r = particles.lattice(LOWER, [0.08, 0.08, 0.04], 0.02)
    return _in_medium(grains, particles.make_state(grains, r, 0.009, 0.01))


def in_sand():
    sand = mpm.make_system(
        5e-4, LOWER, np.subtract(UPPER, LOWER), 0.02, mpm.Sand(3e5, 0.3, 35),
        gravity=[0, 0, -9.81], walls=[mpm.Box(LOWER, UPPER)],
    )  # fmt: skip
    return _in_medium(sand, mpm.make_state(sand, *mpm.fill(sand, LOWER, [0.04, 0.04, 0]), density=1500.0))


SAMPLES = {make.__name__: make for make in (materials, flows, loaded, in_ground, in_grains, in_sand)}


def results():
    """What other public calls return."""
    foot = _foot()
    rest = rigid.make_state(foot)
    env = learning.Env(
        start=lambda key: rest,
        advance=lambda state, action: rigid.step(state.replace(ctrl=action), foot),
        observe=lambda state: state.qpos,
        reward=lambda before, action, state: state.qvel[0],
        action_size=1,
    )
    policy, curve = learning.train_ppo(env, jax.random.key(0), 1, n_envs=4, minibatches=1)
    points = np.random.default_rng(0).uniform(size=(30, 2))
    return {
        "policy": (policy, curve, np.array(policy(points))),
        "plan": rigid.plan_path(np.zeros(2), np.full(2, 0.5), foot, key=jax.random.key(0)),
        "neighbors": (ps.neighbors(points, 0.3), points),
        "continuum_loads": mpm.wall_loads(*materials()),
        "face_loads": particles.face_loads(*loaded()),
    }


def _rollout(make):
    def run(folder, steps, resume):
        state, system = make()
        ps.rollout(step_of(state), state, system, steps, EVERY, output=folder, resume=resume)

    return run


def _scene(folder, steps, resume):
    options = ["--folder", str(folder), "--steps", str(steps), "--every", str(EVERY)]
    assert main(["run", "sand.toml", *options, *["--resume"] * resume]) == 0


RUNS = {"staged_sand": _scene, "foot_in_grains": _rollout(in_grains), "foot_in_sand": _rollout(in_sand)}


def _write_runs():
    """Each has stopped at step 20. NAME.npz has the frames up to step 40."""
    pathlib.Path("sand.toml").write_text(SCENE, encoding="utf-8")
    for name, run in RUNS.items():
        run("whole", 40, False)
        ps.save(f"{name}.npz", np.array(motion(ps.load("whole"))))
        shutil.rmtree("whole")
        run(name, 20, False)


if __name__ == "__main__":
    saved = results() | stepped(SAMPLES, step_of, motion)
    ps.save(HERE / f"version_{sys.argv[1]}_solvers.npz", saved)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_runs()
        shutil.make_archive(str(HERE / f"version_{sys.argv[1]}_solver_runs"), "zip")
