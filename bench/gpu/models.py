"""The robots of the GPU's tests and benchmarks. Where MuJoCo is missing, they come from saved files.

Run this module on a machine with MuJoCo to write those files. Git keeps only those of our own robots, so
copy bench/gpu/saved along to have the G1 and the humanoid.
"""

import importlib.util
import pathlib

import pallas_sim as ps
from pallas_sim import rigid

SAVED = pathlib.Path(__file__).with_name("saved")
DATA = pathlib.Path(__file__).resolve().parents[3] / "shared" / "data"
FILES = {"G1": DATA / "g1" / "scene.xml", "humanoid": DATA / "humanoid.xml"}
HOPPER = """<mujoco><worldbody><geom type="plane" size="0 0 1"/>
    <body pos="0 0 .29"><joint type="slide"/><joint name="hip" axis="0 1 0" range="5 30"/>
    <geom type="capsule" size=".1 .2"/></body></worldbody>
    <actuator><motor joint="hip"/></actuator></mujoco>"""


def has_source(name):
    return bool(importlib.util.find_spec("mujoco")) and (name not in FILES or FILES[name].exists())


def is_at_hand(name):
    return has_source(name) or (SAVED / f"{name}.npz").exists()


def mujoco_model(name):
    import mujoco

    from pallas_sim.rigid.loading.mjcf import read_model

    return mujoco.MjModel.from_xml_string(HOPPER) if name == "hopper" else read_model(FILES.get(name, name))


def system(name):
    return rigid.load(mujoco_model(name)) if has_source(name) else ps.load(SAVED / f"{name}.npz")


if __name__ == "__main__":
    for name in filter(has_source, ("hopper", "quadruped", *FILES)):
        ps.save(SAVED / f"{name}.npz", system(name))
        print(f"wrote {SAVED / name}.npz")
