"""How often Go1's step on rough ground differs from MuJoCo's. It needs the `playground` package.

python -m bench.robots.terrain [states]
"""

import importlib.util
import pathlib
import sys

import jax
import mujoco
import numpy as np

from pallas_sim import rigid

SCENE = "_src/locomotion/go1/xmls/scene_mjx_feetonly_rough_terrain.xml"


def rough_go1() -> mujoco.MjModel:
    """Playground's scene, with a solver that converges, and without its meshes, which are only for show."""
    package = importlib.util.find_spec("mujoco_playground")
    if package is None or package.origin is None:
        raise SystemExit("this needs Playground's model files: pip install playground")
    path = pathlib.Path(package.origin).parent / SCENE
    spec = mujoco.MjSpec.from_file(str(path))
    for element in [*(x for x in spec.geoms if x.type == mujoco.mjtGeom.mjGEOM_MESH), *spec.meshes]:
        spec.delete(element)
    spec.meshdir = spec.texturedir = str(path.parent)
    model = spec.compile()
    model.opt.tolerance, model.opt.iterations, model.opt.ls_iterations = 1e-15, 200, 50
    return model


def stumbled(model: mujoco.MjModel, rng: np.random.Generator) -> mujoco.MjData:
    """A robot that was dropped somewhere, and has had random controls for about half a second."""
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.qpos[:2] = rng.uniform(-5, 5, 2)
    for k in range(rng.integers(60, 160)):
        if k % 5 == 0:
            data.ctrl = model.key_ctrl[0] + 0.3 * rng.normal(size=model.nu)
        mujoco.mj_step(model, data)
    return data


def main(count: int) -> None:
    model, rng = rough_go1(), np.random.default_rng(1)
    states = [stumbled(model, rng) for _ in range(count)]
    found = {}
    for precision in ("float32", "float64"):
        with jax.enable_x64(precision == "float64"):
            system = rigid.load(model)
            found[precision] = np.asarray(rigid.step(rigid.from_mujoco(states, system), system).qvel)
    for data in states:
        mujoco.mj_step(model, data)
    for precision, qvel in found.items():
        errors = np.abs(qvel - [data.qvel for data in states]).max(axis=1)
        wrong, median = (errors > 0.01).sum(), np.median(errors)
        print(f"{precision}: {wrong} of {count} differ by over 0.01; the median is {median:.0e}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)
