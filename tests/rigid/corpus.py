"""The models that other projects ship, and how far one step of each is from MuJoCo's."""

import copy
import importlib
import importlib.util
import pathlib
from typing import NamedTuple

import jax
import mujoco
import numpy as np

from pallas_sim import rigid
from pallas_sim.rigid.collision.pairs import COLLIDERS
from pallas_sim.rigid.model.tables import PLANE, SLIDE
from tests.rigid.oracle import converged, state_of

PACKAGES = ("dm_control", "gymnasium_robotics", "myo_sim")
STATES, EVERY = 16, 12


def folder_of(package):
    """Without importing the package, whose own dependencies need not be there."""
    spec = importlib.util.find_spec(package)
    return spec and pathlib.Path(spec.submodule_search_locations[0])


def model_names():
    """Every XML file, and the bodies that myo_sim puts together from several."""
    names = []
    for folder in filter(None, map(folder_of, PACKAGES)):
        names += sorted(path.relative_to(folder.parent).as_posix() for path in folder.rglob("*.xml"))
    if folder_of("myo_sim"):
        registry = importlib.import_module("myo_sim.build.compose").MODEL_REGISTRY
        names += [f"myo_sim:{name}" for name in sorted(registry)]
    return names


def compiled(name):
    """None for a file that MuJoCo does not load, as most of those that are only included."""
    if name.startswith("myo_sim:"):
        return importlib.import_module("myo_sim").load_model(name.partition(":")[2])
    package, _, path = name.partition("/")
    try:
        return mujoco.MjModel.from_xml_path(str(folder_of(package) / path))
    except ValueError:
        return None


def wander(model):
    """Snapshots of MuJoCo's run from the default pose, with random controls that are held a while."""
    rng, now, snapshots = np.random.default_rng(0), mujoco.MjData(model), []
    low, high = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1, 1]).T
    # The Jaco arm's default pose is outside its limits, with some links 6 cm inside others.
    for joint in np.flatnonzero(model.jnt_limited & (model.jnt_type >= SLIDE)):
        (start, stop), address = model.jnt_range[joint], model.jnt_qposadr[joint]
        if not start <= now.qpos[address] <= stop:
            now.qpos[address] = (start + stop) / 2
    now.qvel = 0.3 * rng.normal(size=model.nv) * (model.dof_damping < 1e6)  # Fetch locks joints with dampers
    for _ in range(STATES):
        now.ctrl = rng.uniform(low, high)
        mujoco.mj_step(model, now, EVERY)
        snapshots.append(copy.copy(now))
    assert not now.warning.number.any()
    return snapshots


class Comparison(NamedTuple):
    error: float  # of the changes of qpos, qvel and act, each over the largest that MuJoCo finds
    allowed: float
    contacts: int  # our count
    after: mujoco.MjData  # MuJoCo's step


def allowed_error(model, after):
    """Where both engines search for a contact, its place on a curved surface is known only to the square root
    of their tolerance, and the forces magnify that."""
    kinds = map(tuple, model.geom_type[after.contact.geom].tolist())
    is_searched = any(kind not in COLLIDERS and kind[0] != PLANE for kind in kinds)
    return 1e-4 if is_searched else 1e-6


def compare_steps(model):
    # MuJoCo takes a frame within 1e-6 of its body's own, or of that of its inertia, to be that frame.
    model.geom_sameframe = model.site_sameframe = 0
    system, snapshots = rigid.load(converged(model)), wander(model)
    room = max(2 * max(now.ncon for now in snapshots), 16)
    state = state_of(system, snapshots, max_contacts=room)
    ours = jax.device_get(rigid.step(state, system))
    comparisons = []
    for k, before in enumerate(snapshots):
        after = copy.copy(before)
        mujoco.mj_step(model, after)
        errors = []
        for name in ("qpos", "qvel", "act"):
            change = np.abs(getattr(after, name) - getattr(before, name)).max(initial=0)
            error = np.abs(getattr(ours, name)[k] - getattr(after, name)).max(initial=0)
            errors.append(error / (change + 1e-6))
        comparisons.append(
            Comparison(
                error=np.max(errors), allowed=allowed_error(model, after), contacts=ours.ncon[k], after=after
            )
        )
    return comparisons
