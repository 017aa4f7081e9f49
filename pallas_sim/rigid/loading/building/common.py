"""What the builders of tables share."""

from typing import Any

import numpy as np

from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import Table, table


def last_dofs(model: Source) -> Table:
    weld = model.body_weldid
    return table(np.where(model.body_dofnum[weld], model.body_dofadr[weld] + model.body_dofnum[weld] - 1, -1))


def spans_of(lengths: Any) -> Table:
    """(n, 2): where each of some lists starts and stops, once they are joined."""
    stops = np.cumsum(lengths, dtype=np.int32)
    return table(np.column_stack([stops - lengths, stops]), 2)
