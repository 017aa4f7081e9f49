"""The grid of a geom that is a height field."""

import jax.numpy as jnp

from pallas_sim.geometry.terrain import Terrain
from pallas_sim.kernels import Index
from pallas_sim.rigid.model.system import System


def terrain_of(system: System, geom: Index) -> Terrain:
    grid = system.topology.geom_grid[geom]
    cells = jnp.stack([grid.columns, grid.rows]) - 1
    return Terrain(
        data=system.hfield_data, address=grid.address, cells=cells, size=system.hfield_size[grid.hfield]
    )
