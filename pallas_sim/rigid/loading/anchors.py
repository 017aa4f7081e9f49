"""Finds the equalities whose anchors were written into a compiled model, as is common for a mocap weld."""

import mujoco
import numpy as np

from pallas_sim.rigid.loading.building.patterns import body_equalities
from pallas_sim.rigid.model.records import BodyEquality
from pallas_sim.rigid.model.source import Source


def edited_equalities(model: mujoco.MjModel, source: Source) -> list[int]:
    """Those that MuJoCo's compiler made hold in the default pose, but that hold there no longer."""
    derived = [x for x in body_equalities(source) if not x.is_weld or model.eq_data[x.eq, 11]]
    if not derived:
        return []
    now = mujoco.MjData(model)
    mujoco.mj_kinematics(model, now)

    def holds(equality: BodyEquality) -> bool:
        a, b, is_weld = equality.body1, equality.body2, equality.is_weld
        data = model.eq_data[equality.eq]
        turned = np.zeros(4)
        first, second = (
            now.xpos[body] + now.xmat[body].reshape(3, 3) @ anchor
            for body, anchor in zip((b, a) if is_weld else (a, b), (data[:3], data[3:6]))
        )
        mujoco.mju_mulQuat(turned, now.xquat[a], data[6:10])
        return np.allclose(first, second, 0, 1e-9) and (
            not is_weld or np.allclose(turned, now.xquat[b], 0, 1e-9)
        )

    return [equality.eq for equality in derived if not holds(equality)]
