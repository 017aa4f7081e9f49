"""What the builders of tables share."""

import numpy as np
from numpy.typing import ArrayLike

from pallas_sim.kernels import Table
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import table


def last_dofs(model: Source) -> Table:
    weld = model.body_weldid
    return table(np.where(model.body_dofnum[weld], model.body_dofadr[weld] + model.body_dofnum[weld] - 1, -1))


def spans_of(lengths: ArrayLike) -> Table:
    """(n, 2): where each of some lists starts and stops, once they are joined."""
    stops = np.cumsum(lengths, dtype=np.int32)
    return table(np.column_stack([stops - np.asarray(lengths), stops]))
