"""How many contacts a model can have, and how much room a state gets for them."""

import numpy as np

from pallas_sim.rigid.model.tables import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    SPHERE,
    geoms_of,
)
from pallas_sim.rigid.model.topology import Topology

# Contacts per moving geom in a dense pile, with some to spare.
_USUAL_CONTACTS = {SPHERE: 5, CAPSULE: 3, ELLIPSOID: 5, CYLINDER: 8, BOX: 12, MESH: 8}
MOST_ON_TERRAIN = 50  # contacts of one geom with a height field, as in MuJoCo


def most_contacts(kind: tuple[int, int]) -> int:
    if kind == (BOX, BOX):
        return 8
    if kind[0] == HFIELD:
        return MOST_ON_TERRAIN
    return 1 if SPHERE in kind or ELLIPSOID in kind else 2 if CAPSULE in kind else 4


def default_capacity(tree: Topology) -> int:
    possible = sum(len(pairs.table) * most_contacts(pairs.shapes) for pairs in tree.pairs)
    geoms = np.unique(geoms_of(tree.all_pairs))
    moving = geoms[tree.geom_lastdof[geoms] >= 0]
    variants = tree.geom_type[None] if tree.variants is None else tree.variants.geom_type
    usual = max(32, *(sum(_USUAL_CONTACTS.get(shape, 0) for shape in types[moving]) for types in variants))
    # A flat side that rests on a height field has contacts at every seam.
    flat = sum(
        len(x.table) for x in tree.pairs if x.shapes[0] == HFIELD and x.shapes[1] not in (SPHERE, ELLIPSOID)
    )
    return max(1, min(possible, usual + MOST_ON_TERRAIN * min(flat, 3)))
