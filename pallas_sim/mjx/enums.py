"""MJX's enums. Their members are MuJoCo's, without the prefix."""

import enum
from typing import Any

from pallas_sim.rigid.loading.sources import import_mujoco

mujoco = import_mujoco()


class Impl(enum.Enum):
    """MJX's engines. Whichever is asked for, models and data here report `JAX`, whose layout they have.

    Attributes:
        JAX: MJX's engine in JAX.
        WARP: the one in Warp.
        CPP: MuJoCo's own.
        C: another name for that.
    """

    CPP = "cpp"
    C = "cpp"
    JAX = "jax"
    WARP = "warp"

    @classmethod
    def _missing_(cls, value: object) -> "Impl | None":
        return cls.__members__.get(str(value).upper())


class JointType(enum.IntEnum):
    FREE = 0
    BALL = 1
    SLIDE = 2
    HINGE = 3

    def dof_width(self) -> int:
        return (6, 3, 1, 1)[self]

    def qpos_width(self) -> int:
        return (7, 4, 1, 1)[self]


def _mirrored(name: str, original: Any, kind: Any = enum.IntEnum) -> Any:
    members = {key.partition("_")[2]: int(value) for key, value in original.__members__.items()}
    members.pop("", None)  # a count, such as mjNDISABLE
    return kind(name, members, module=__name__)


BiasType = _mirrored("BiasType", mujoco.mjtBias)
CamLightType = _mirrored("CamLightType", mujoco.mjtCamLight)
ConeType = _mirrored("ConeType", mujoco.mjtCone)
ConstraintType = _mirrored("ConstraintType", mujoco.mjtConstraint)
DisableBit = _mirrored("DisableBit", mujoco.mjtDisableBit, enum.IntFlag)
DynType = _mirrored("DynType", mujoco.mjtDyn)
EnableBit = _mirrored("EnableBit", mujoco.mjtEnableBit, enum.IntFlag)
EqType = _mirrored("EqType", mujoco.mjtEq)
FricMix = _mirrored("FricMix", mujoco.mjtFricMix)
GainType = _mirrored("GainType", mujoco.mjtGain)
GeomType = _mirrored("GeomType", mujoco.mjtGeom)
IntegratorType = _mirrored("IntegratorType", mujoco.mjtIntegrator)
JacobianType = _mirrored("JacobianType", mujoco.mjtJacobian)
ObjType = _mirrored("ObjType", mujoco.mjtObj)
SensorType = _mirrored("SensorType", mujoco.mjtSensor)
SolMix = _mirrored("SolMix", mujoco.mjtSolMix)
SolverType = _mirrored("SolverType", mujoco.mjtSolver)
TendonRef = _mirrored("TendonRef", mujoco.mjtTendonRef)
TendonType = _mirrored("TendonType", mujoco.mjtTendon)
TrnType = _mirrored("TrnType", mujoco.mjtTrn)
WrapType = _mirrored("WrapType", mujoco.mjtWrap)
