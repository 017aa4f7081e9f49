"""What the builders of tables share."""

from typing import Any

import numpy as np

from pallas_sim.rigid.model.tables import Table, table

Model = Any  # mujoco.MjModel; the package is imported only when a model is loaded


def flag_names(bits: int, enum: Any) -> tuple[str, ...]:
    """The lower-case names of the flags of a MuJoCo enum that are set in `bits`."""
    flags = [(name.partition("_")[2], int(flag)) for name, flag in enum.__members__.items()]
    return tuple(name.lower() for name, flag in flags if name and bits & flag)


def enum_name(enum: Any, value: int) -> str:
    return str(enum(int(value)).name).partition("_")[2].lower()


def last_dofs(model: Model) -> Table:
    weld = model.body_weldid
    return table(np.where(model.body_dofnum[weld], model.body_dofadr[weld] + model.body_dofnum[weld] - 1, -1))


def spans_of(lengths: Any) -> Table:
    """(n, 2): where each of some lists starts and stops, once they are joined."""
    stops = np.cumsum(lengths, dtype=np.int32)
    return table(np.column_stack([stops - lengths, stops]), 2)
