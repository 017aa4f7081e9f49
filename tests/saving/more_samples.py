"""Rarer things than those of `samples`, and runs that were killed some frames after their checkpoint.

`python tests/saving/more_samples.py N` writes version_N_more.npz and version_N_runs.zip beside this file.
Like every file of a past version, they must stay as they are.
"""

import contextlib
import pathlib
import shutil
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from pallas_sim import learning, particles, rigid
from pallas_sim.cli import main
from tests.saving.samples import STEPS, gas, step_of, stepped

HERE = pathlib.Path(__file__).parent
EVERY = 10
SCENE = """
[run]
steps = 40
[system]
dt = 1e-3
box_anchor = [0, 0]
box_length = [6, 6]
[law]
kind = "Hooke"
kn = 1e4
kt = 3e3
friction = 0.5
[[grains]]
lattice = "square"
rad = 0.5
mass = 1
v_spread = 1
[[outputs]]
file = "grains.dump"
every = 10
"""
# Two pendulums of which one mimics the other. The importer has made that tie stiffer since format 1.
URDF = """
<robot name="pair">
  <link name="base"/>
  <link name="left">{link}</link>
  <link name="right">{link}</link>
  <joint name="a" type="continuous">{joint}<child link="left"/></joint>
  <joint name="b" type="continuous">{joint}<child link="right"/><mimic joint="a" multiplier="-2"/></joint>
</robot>""".format(
    link="""
    <inertial>
      <origin xyz="1 0 0"/><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>""",
    joint='<parent link="base"/><axis xyz="0 1 0"/>',
)


def drag(now, strength):
    return -strength["joints"] * now.qvel


def everything():
    """With a force of the user's, and with masses and a parameter that differ between environments."""
    with warnings.catch_warnings(action="ignore"):  # of its sensor that reads NaN
        system = rigid.load(HERE / "everything.xml")
    system = rigid.add_force(system, drag, strength={"joints": 0.01})
    system = system.replace(
        body_mass=jnp.outer(jnp.array([1.0, 2.0]), system.body_mass),
        params={"strength": {"joints": jnp.array([0.01, 0.02])}},
    )
    return rigid.make_state(system, 2).replace(ctrl=jnp.full((2, system.nu), 0.3)), system


def mixed():
    """One grain is so large that its list is kept apart."""
    law = particles.Hooke(kn=1e4, kt=3e3, friction=0.5)
    system = particles.make_system(1e-3, [0, 0], [12, 12], law)
    angles = np.arange(15) * 2 * np.pi / 15
    r = 6 + np.r_[2.49 * np.c_[np.cos(angles), np.sin(angles)], [[0, 0]]]
    v = np.r_[np.sin(r[:-1]), [[0, 0]]] - (r - 6)
    return particles.make_state(system, r, np.r_[np.full(15, 0.5), 2], 1.0, v=v), system


SAMPLES = {make.__name__: make for make in (everything, mixed)}


def results():
    """What other public calls return, and states in other shapes."""
    grains, bed = gas()
    later = particles.step(grains, bed, STEPS)
    cartpole = rigid.load("cartpole")
    hanging = rigid.make_state(cartpole, keyframe="hanging")
    env = learning.Env(
        start=lambda key: hanging.replace(qvel=jax.random.normal(key, (2,))),
        advance=lambda state, action: rigid.step(state, cartpole),
        observe=lambda state: state.qpos,
        reward=lambda before, action, state: state.time,
        action_size=1,
    )
    return {
        "worlds": jax.tree.map(lambda *x: jnp.stack(x), grains, later),
        "zeros": jax.tree.map(jnp.zeros_like, later),
        "later": later,
        "contacts": particles.contacts(later, bed),
        "episodes": env.reset(jax.random.key(0), 2),
        "data": rigid.forward(hanging, cartpole),
        "packed": ps.pack(rigid.make_state(cartpole, 3, "hanging"), "blocks"),
    }


def whole(state):
    return state


def _swinging():
    system = rigid.load("cartpole")
    return rigid.make_state(system, 2).replace(qvel=jnp.ones((2, 2))), system


def _rollout(make, record):
    def run(folder, steps, resume):
        state, system = make()
        ps.rollout(step_of(state), state, system, steps, EVERY, record=record, output=folder, resume=resume)

    return run


def _command(*model):
    def run(folder, steps, resume):
        options = ["--folder", str(folder), "--steps", str(steps), "--every", str(EVERY)]
        assert main(["run", *model, *options, *["--resume"] * resume]) == 0

    return run


RUNS = {
    "frames": _rollout(gas, None),
    "states": _rollout(gas, whole),
    "robot_states": _rollout(_swinging, whole),
    "scene": _command("gas.toml"),
    "robots": _command("cartpole", "--envs", "2"),
    "urdf": _command("pair.urdf", "--envs", "2"),
}


def speeds(frames):
    return frames.v if isinstance(frames, particles.State) else frames.qvel


def _write_runs():
    """Each has its checkpoint at step 20 and frames up to step 30. NAME.npz has the frames up to step 40."""
    pathlib.Path("gas.toml").write_text(SCENE, encoding="utf-8")
    pathlib.Path("pair.urdf").write_text(URDF, encoding="utf-8")
    for name, run in RUNS.items():
        run("whole", 40, False)
        ps.save(f"{name}.npz", np.array(speeds(ps.load("whole"))))
        shutil.rmtree("whole")

        run(name, 20, False)
        checkpoint = pathlib.Path(name, "checkpoint.npz")
        earlier = checkpoint.read_bytes()
        run(name, 30, True)
        checkpoint.write_bytes(earlier)


if __name__ == "__main__":
    saved = results() | stepped(SAMPLES)
    ps.save(HERE / f"version_{sys.argv[1]}_more.npz", saved)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_runs()
        shutil.make_archive(str(HERE / f"version_{sys.argv[1]}_runs"), "zip")
