"""The tables that colliders read, for a model or for all the variants that were stacked in it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_sim.kernels import Records
from pallas_sim.rigid.loading.building.hulls import build_hulls
from pallas_sim.rigid.model.records import GeomPair, HeightGrid
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import HFIELD, Pairs, Variants, geoms_of, joined, table


def shape_tables(model: Source, pairs_of: Callable[[Source], tuple[Pairs, ...]]) -> dict[str, Any]:
    """Some fields of a Topology. `pairs_of` gives the pairs of one variant."""
    each = [pairs_of(model.variant(k)) for k in range(model.nvariant)]
    used = [k * model.ngeom + np.unique(geoms_of(joined(pairs))) for k, pairs in enumerate(each)]
    pairs, variants = (each[0], None) if len(each) == 1 else _united(model, each)
    return {
        "pairs": pairs,
        "variants": variants,
        "hulls": build_hulls(model, np.concatenate(used), always=any(group.is_searched for group in pairs)),
        "geom_grid": Records.of(HeightGrid, [_grid(model, geom) for geom in range(model.ngeom)]),
    }


def _united(model: Source, each: list[tuple[Pairs, ...]]) -> tuple[tuple[Pairs, ...], Variants]:
    """Every pair that some variant has. Two geoms have a row for each combination of types that they take."""
    groups, has_pair = [], [np.zeros((len(each), 0), bool)]
    for shapes in sorted({group.shapes for pairs in each for group in pairs}):
        found = {k: group for k, pairs in enumerate(each) for group in pairs if group.shapes == shapes}
        owners = np.repeat(list(found), [len(group.table) for group in found.values()])
        listed = np.concatenate([group.table.array for group in found.values()])
        rows, places = np.unique(listed, axis=0, return_inverse=True)
        groups.append(found[owners[0]]._replace(table=Records(GeomPair, rows)))
        has_pair.append(np.zeros((len(each), len(rows)), bool))
        has_pair[-1][owners, places] = True
    has_rule, pair_rule = np.unique(np.hstack(has_pair), axis=1, return_inverse=True)
    types = model.shapes("geom_type").reshape(len(each), model.ngeom)
    return tuple(groups), Variants(
        geom_type=table(types), pair_rule=table(pair_rule), has_rule=table(has_rule)
    )


def _grid(model: Source, geom: int) -> HeightGrid:
    if model.geom_type[geom] != HFIELD:
        return HeightGrid(hfield=0, address=0, rows=2, columns=2)
    k = model.geom_dataid[geom]
    return HeightGrid(
        hfield=k, address=model.hfield_adr[k], rows=model.hfield_nrow[k], columns=model.hfield_ncol[k]
    )
