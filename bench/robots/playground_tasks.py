"""MuJoCo Playground's tasks, unedited, on either engine and without any download. The tests use this too."""

import contextlib
import functools
import pathlib
import re
import tempfile
from unittest import mock

import jax
import mujoco
import trimesh

from pallas_sim import mjx
from pallas_sim.mjx.installation import uninstall

ROBOTS = {"go1": "unitree_go1", "g1": "unitree_g1"}  # Playground's folder, and Menagerie's
LIMITS = {"max_geom_pairs": -1, "max_contact_points": 16}  # no limit, and more than ever touch


@contextlib.contextmanager
def engine(name):
    """Inside, `mujoco.mjx` is "pallas_sim" or "MJX". Load and trace a task within one such block."""
    if name == "pallas_sim":
        mjx.install()
    try:
        yield
    finally:
        uninstall()


@contextlib.contextmanager
def without_menagerie():
    """Small boxes stand in for the robots' meshes, which in the feet-only scenes are only drawn."""
    from mujoco_playground._src import mjx_env

    box = trimesh.creation.box([0.02, 0.03, 0.04]).export(file_type="stl")
    with tempfile.TemporaryDirectory() as folder:
        for robot, name in ROBOTS.items():
            assets = pathlib.Path(folder, name, "assets")
            assets.mkdir(parents=True)
            for xml in pathlib.Path(mjx_env.ROOT_PATH, "locomotion", robot, "xmls").glob("*.xml"):
                for mesh in re.findall(r'([\w.]+\.stl)"', xml.read_text(), re.IGNORECASE):
                    (assets / mesh).write_bytes(box)
        changes = {"MENAGERIE_PATH": mjx_env.epath.Path(folder), "ensure_menagerie_exists": lambda: None}
        with mock.patch.multiple(mjx_env, **changes):
            yield


def load(name, converged=False):
    """The task as it is, or `converged`: without the shortcuts that its model asks of MJX.

    The solver then runs to its end, and the limits on pairs and contacts no longer make MJX drop any.
    """
    from mujoco_playground import registry

    overrides = None if mujoco.mjx.step is mjx.step else {"impl": "jax"}  # MJX's default engine needs a GPU
    with without_menagerie():
        env = registry.load(name, config_overrides=overrides)
    if converged:
        model = env.mj_model
        model.opt.iterations, model.opt.ls_iterations, model.opt.tolerance = 100, 50, 1e-12
        for numeric in map(model.numeric, range(model.nnumeric)):
            numeric.data = LIMITS.get(numeric.name, numeric.data)
        env._mjx_model = mujoco.mjx.put_model(model, impl="jax")
    return env


def for_training(name, n_envs, converged=False):
    """A batch of the task in Playground's own wrappers, with its domain randomisation if it has any."""
    from mujoco_playground import locomotion, wrapper

    randomize = locomotion.get_domain_randomizer(name) if name in locomotion.ALL_ENVS else None
    if randomize:
        randomize = functools.partial(randomize, rng=jax.random.split(jax.random.PRNGKey(1), n_envs))
    return wrapper.wrap_for_brax_training(load(name, converged), randomization_fn=randomize)
