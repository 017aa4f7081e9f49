"""What a file holds of a Topology: its Source, from which the tables are built again without MuJoCo."""

import dataclasses

from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import leaf_shapes
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.saving.forms import SavedForm, saved_form


@dataclasses.dataclass(frozen=True)
class SavedTopology(SavedForm):
    source: Source
    optional_leaves: tuple[str, ...]  # the System's that are not None
    param_shapes: tuple[tuple[int, ...], ...]  # of the leaves of the user's `params`, for one environment

    def restored(self) -> Topology:
        from pallas_sim.rigid.loading.building.topology import build_topology  # SciPy is slow to import

        topology = build_topology(self.source, self.optional_leaves)
        return dataclasses.replace(topology, leaf_shapes=topology.leaf_shapes + self.param_shapes)


@saved_form.register
def _(topology: Topology) -> SavedTopology:
    built_in = leaf_shapes(topology.source, topology.optional_leaves)
    return SavedTopology(
        source=topology.source,
        optional_leaves=topology.optional_leaves,
        param_shapes=topology.leaf_shapes[len(built_in) :],
    )
