"""The pairs of geoms that may touch."""

import numpy as np

from pallas_sim.kernels import Records, Table
from pallas_sim.rigid.loading.building.common import last_dofs
from pallas_sim.rigid.model.records import GeomPair
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import ABSENT, HFIELD, PLANE, Pairs, geoms_of, table


def geom_pairs(model: Source) -> tuple[Pairs, ...]:
    """Every pair that MuJoCo's filters let through, grouped by shapes, with the simpler shape first."""
    if not {"contact", "constraint"}.isdisjoint(model.disabled):
        return ()
    allowed = model.allowed_pairs
    if allowed is None:
        allowed = _filtered_pairs(model, "filterparent" not in model.disabled)
    a, b = np.concatenate([np.column_stack([model.pair_geom1, model.pair_geom2]), allowed]).T
    explicit = np.concatenate([np.arange(model.npair), np.full(len(allowed), -1)])
    moves = last_dofs(model)[model.geom_bodyid] >= 0
    return by_shapes(model, *(column[moves[a] | moves[b]] for column in (a, b, explicit)))


def by_shapes(model: Source, a: np.ndarray, b: np.ndarray, explicit: np.ndarray) -> tuple[Pairs, ...]:
    swap = model.geom_type[a] > model.geom_type[b]
    pairs = Records.from_columns(
        GeomPair(geom1=np.where(swap, b, a), geom2=np.where(swap, a, b), explicit=explicit)
    )
    shapes = model.geom_type[geoms_of(pairs)]
    kinds = [
        (int(a), int(b)) for a, b in np.unique(shapes, axis=0) if a != ABSENT and b not in (PLANE, HFIELD)
    ]
    return tuple(Pairs(shapes=kind, table=pairs.select((shapes == [kind]).all(axis=1))) for kind in kinds)


def _filtered_pairs(model: Source, filter_parent: bool) -> Table:
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    a, b = (solid[index] for index in np.triu_indices(len(solid), 1))
    contype, affinity = model.geom_contype, model.geom_conaffinity
    keep = ((contype[a] & affinity[b]) | (contype[b] & affinity[a])) != 0

    body_a, body_b = model.geom_bodyid[a].astype(np.int64), model.geom_bodyid[b].astype(np.int64)
    weld_a, weld_b = model.body_weldid[body_a], model.body_weldid[body_b]
    keep &= weld_a != weld_b
    if filter_parent:
        above = model.body_weldid[model.body_parentid]
        keep &= (weld_a == 0) | (weld_b == 0) | ((above[weld_a] != weld_b) & (above[weld_b] != weld_a))
    keep &= ~np.isin((body_a << 16) + body_b, model.exclude_signature.astype(np.uint32))

    low, high = np.sort([model.pair_geom1, model.pair_geom2], axis=0).astype(np.int64)
    keep &= ~np.isin(a * model.ngeom + b, low * model.ngeom + high)
    return table(np.stack([a, b], axis=1)[keep])
