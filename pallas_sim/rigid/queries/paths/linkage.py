"""What a planner needs to know of a model's structure, once the joints that move have been chosen.

All that those joints do not move against each other is one *link*. Link 0 is the world, and link j + 1 is
what the j-th chosen joint carries. Only geoms of different links can come to collide.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from pallas_sim.kernels import Index, Records, Table
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import FREE, HFIELD, HINGE, PLANE, geoms_of, table
from pallas_sim.rigid.model.topology import Topology

_CONNECT, _WELD, _JOINT = range(3)  # mjtEq
_SITE = 6  # mjtObj


class Request(NamedTuple):
    """The static part of a problem."""

    topology: Topology
    joints: tuple[int, ...]  # in rising order, so parents come first
    is_default: bool  # whether the caller left the choice of joints open
    held: tuple[tuple[int, int], ...]  # a body with a free joint, and its holder
    ignored: tuple[tuple[int, int], ...]  # pairs of geoms
    waypoints: int
    iterations: int


class Axis(NamedTuple):
    """A chosen joint."""

    joint: Index
    parent: Index  # a link
    is_hinge: Index


class Part(NamedTuple):
    """A geom that has some pair."""

    geom: Index
    link: Index


class Chain(NamedTuple):
    """The joints between two links: those of an earlier chain, and one more. Chain 0 has none."""

    before: Index
    axis: Index
    is_upward: Index  # whether it crosses that joint from the child to the parent


class Span(NamedTuple):
    """Two links that have some pair, or the world and any link: span k is that of link k."""

    first: Index
    second: Index
    chain: Index  # from the first to the second


class Run(NamedTuple):
    """The pairs of one part with the parts of one link."""

    part: Index
    link: Index
    span: Index
    start: Index  # its span of the pairs
    stop: Index


class Linkage(NamedTuple):
    axes: Records[Axis]
    parts: Records[Part]
    chains: Records[Chain]  # from chain 1 on
    spans: Records[Span]
    runs: Records[Run]
    # For each pair. The second part is the one that is seen to move.
    first: Table
    second: Table
    number: Table  # in `Topology.all_pairs`
    is_held: Table
    chain: Table
    kinds: tuple[frozenset[int], frozenset[int]]  # the types that the first parts may have, and the second


def tree_of(source: Source, body: int) -> np.ndarray:
    """(nbody,): whether each body is this one, or below it."""
    inside = np.arange(source.nbody) == body
    for child in range(body + 1, source.nbody):
        inside[child] = inside[source.body_parentid[child]]
    return inside


def free_address(source: Source, body: int) -> int | None:
    """Where the body's free joint starts in qpos, if it has one."""
    joints = np.flatnonzero((source.jnt_bodyid == body) & (source.jnt_type == FREE))
    return int(source.jnt_qposadr[joints[0]]) if len(joints) else None


def addresses(request: Request) -> np.ndarray:
    """Of the chosen joints in qpos."""
    return request.topology.source.jnt_qposadr[list(request.joints)]


def ties(request: Request) -> np.ndarray:
    """(n, n): whether equalities couple two chosen joints. A joint that is in none has a row of False."""
    source = request.topology.source
    tied = np.zeros((source.njnt, source.njnt), bool)
    for eq in np.flatnonzero(source.eq_active0).tolist():
        joints = _joints_of_equality(source, eq)
        group = tied[joints].any(axis=0) | joints
        tied[np.ix_(group, group)] = True
    return tied[np.ix_(request.joints, request.joints)]


def _joints_of_equality(source: Source, eq: int) -> np.ndarray:
    """(njnt,): the two that it couples, or those of the loop that it closes within a tree."""
    ends = [source.eq_obj1id[eq], source.eq_obj2id[eq]]
    joints = np.arange(source.njnt)
    if source.eq_type[eq] not in (_CONNECT, _WELD):
        return np.isin(joints, ends) & (source.eq_type[eq] == _JOINT)
    bodies = source.site_bodyid[ends] if source.eq_objtype[eq] == _SITE else ends
    carries = np.array([tree_of(source, body)[bodies] for body in source.jnt_bodyid])
    return (carries[:, 0] != carries[:, 1]) & carries.all(axis=1).any()


def _links_of_bodies(request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Each body's link, and each chosen joint's parent link."""
    tree, source = request.topology, request.topology.source
    dofs = source.jnt_dofadr[list(request.joints)].tolist()
    of_dof = np.zeros(tree.nv + 1, int)  # the last is for no DoF
    for dof, parent in enumerate(source.dof_parentid):
        of_dof[dof] = dofs.index(dof) + 1 if dof in dofs else of_dof[parent]
    of_body = of_dof[np.asarray(tree.body_lastdof)]
    for body, holder in request.held:
        of_body[tree_of(source, body)] = of_body[holder]
    return of_body, of_dof[source.dof_parentid[dofs]]


def _way_between(parents: np.ndarray, first: int, second: int) -> list[tuple[int, bool]]:
    """The joints from one link to another, and whether each is crossed upwards."""
    up, down = [], []
    while first != second:
        if first > second:
            up.append((first - 1, True))
            first = parents[first - 1]
        else:
            down.append((second - 1, False))
            second = parents[second - 1]
    return up + down[::-1]


def _chains(parents: np.ndarray, links: np.ndarray) -> tuple[Records[Chain], np.ndarray]:
    """The chains that some (n, 2) pairs of links need, and the number of each pair's."""
    numbers: dict[Chain, int] = {}

    @functools.cache
    def between(first: int, second: int) -> int:
        chain = 0
        for axis, is_upward in _way_between(parents, first, second):
            chain = numbers.setdefault(Chain(before=chain, axis=axis, is_upward=is_upward), len(numbers) + 1)
        return chain

    of_pairs = np.array([between(*pair) for pair in links.tolist()], int)
    return Records.of(Chain, numbers), of_pairs


def _pairs(request: Request, link: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The geoms, the types and the numbers of the pairs that count, in the order of their runs."""
    tree = request.topology
    geoms = np.asarray(geoms_of(tree.all_pairs))
    kinds = np.array([group.shapes for group in tree.pairs for _ in range(len(group.table))], int)
    kinds = kinds.reshape(-1, 2)
    is_ground = np.isin(kinds[:, 0], (PLANE, HFIELD))
    swap = ((link[geoms[:, 0]] > link[geoms[:, 1]]) & ~is_ground)[:, None]
    geoms, kinds = (np.where(swap, x[:, ::-1], x) for x in (geoms, kinds))

    ignored = {frozenset(pair) for pair in request.ignored}
    counts = np.array([frozenset(pair) not in ignored for pair in geoms.tolist()], bool)
    counts &= link[geoms[:, 0]] != link[geoms[:, 1]]
    # The outer links against the world collide most often, and a motion's test ends at its first collision.
    order = np.lexsort((geoms[:, 0], -link[geoms[:, 1]], link[geoms[:, 0]]))
    order = order[counts[order]]
    return geoms[order], kinds[order], order


def _runs(first: np.ndarray, link: np.ndarray, span: np.ndarray) -> Records[Run]:
    runs, start = [], 0
    for (part, other), members in itertools.groupby(zip(first, link)):
        stop = start + len(list(members))
        runs.append(Run(part=part, link=other, span=span[start], start=start, stop=stop))
        start = stop
    return Records.of(Run, runs)


@functools.lru_cache(maxsize=32)
def linkage_of(request: Request) -> Linkage:
    source = request.topology.source
    of_body, parents = _links_of_bodies(request)
    link = of_body[source.geom_bodyid]
    geoms, kinds, numbers = _pairs(request, link)
    used = np.unique(geoms) if len(geoms) else np.zeros(0, int)
    first, second = np.searchsorted(used, geoms).T
    from_world = [(0, k) for k in range(len(request.joints) + 1)]
    spans, span = np.unique(np.concatenate([from_world, link[geoms]]), axis=0, return_inverse=True)
    span = span[len(from_world) :]
    chains, chain = _chains(parents, spans)
    is_held = np.zeros(source.nbody, bool)
    for body, _ in request.held:
        is_held |= tree_of(source, body)
    joints = np.array(request.joints)
    axes = Axis(joint=joints, parent=parents, is_hinge=source.jnt_type[joints] == HINGE)
    return Linkage(
        axes=Records.from_columns(axes),
        parts=Records.from_columns(Part(geom=used, link=link[used])),
        chains=chains,
        spans=Records.from_columns(Span(first=spans[:, 0], second=spans[:, 1], chain=chain)),
        runs=_runs(first, link[geoms[:, 1]], span),
        first=table(first),
        second=table(second),
        number=table(numbers),
        is_held=table(is_held[source.geom_bodyid[geoms]].any(axis=1)),
        chain=table(chain[span]),
        kinds=(frozenset(kinds[:, 0].tolist()), frozenset(kinds[:, 1].tolist())),
    )
