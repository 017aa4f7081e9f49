"""The tables of tendons, of the actuators on tendons and sites, and of the sparse constraint rows."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from pallas_sim.rigid.loading.building.common import last_dofs
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import BALL, DriveTables, LineTables, Pattern, TendonTables, table

TRN_TENDON, TRN_SITE = 3, 4  # mjtTrn
WRAP_JOINT, WRAP_PULLEY, WRAP_SITE = 1, 2, 3  # mjtWrap
CONNECT, WELD, JOINT, TENDON = range(4)  # mjtEq
OBJ_SITE = 6  # mjtObj


class _Builder:
    """Collects a Pattern. What is added belongs to the row that was last begun."""

    def __init__(self, model: Source, tendons: TendonTables | None = None) -> None:
        self.model, self.source, self.row, self.lastdof = model, tendons, -1, last_dofs(model)
        self.parts: dict[str, list[tuple[int, ...]]] = {"pushes": [], "terms": [], "copies": []}
        self.bodies: list[tuple[int, ...]] = []
        self.tendons: list[tuple[int, ...]] = []

    def begin(self) -> int:
        self.row += 1
        return self.row

    def _chain(self, dof: int) -> list[int]:
        chain = []
        while dof >= 0:
            chain.append(int(dof))
            dof = self.model.dof_parentid[dof]
        return chain[::-1]

    def between(self, bodies: Iterable[int], loads: Iterable[int], *, is_internal: bool) -> None:
        """A load on one body and the opposite of another on a second. Internal ones skip the DoFs of both."""
        chains = [set(self._chain(self.lastdof[body])) for body in bodies]
        for body, load, sign, own, other in zip(bodies, loads, (1, -1), chains, chains[::-1]):
            self.parts["pushes"] += [
                (self.row, dof, dof, load, sign) for dof in (own - other if is_internal else own)
            ]
            self.bodies.append((self.row, load, body, sign))

    def on_dof(self, dof: int, factor: int) -> None:
        self.parts["terms"].append((self.row, dof, factor))

    def on_tendon(self, tendon: int, factor: int) -> None:
        assert self.source is not None
        pattern = self.source.pattern
        entries = range(*pattern.starts[tendon : tendon + 2])
        self.parts["copies"] += [(self.row, pattern.entries[k, 1], k, factor) for k in entries]
        self.tendons.append((self.row, tendon, factor))

    def pattern(self, *, is_damped: bool = True) -> Pattern:
        entries = sorted({part[:2] for parts in self.parts.values() for part in parts})
        number = {entry: k for k, entry in enumerate(entries)}
        tables = [
            table(sorted((number[part[:2]], *part[2:]) for part in parts), columns)
            for parts, columns in zip(self.parts.values(), (4, 2, 3))
        ]
        starts = np.searchsorted(table(entries, 2)[:, 0], np.arange(self.row + 2))
        couplings = table(self._couplings(number) if is_damped else [], 5)
        links = table(self.bodies, 4), table(self.tendons, 3)
        return Pattern(table(starts), table(entries, 2), tables[0], tables[1], tables[2], *links, couplings)

    def _couplings(self, number: dict[Any, int]) -> list[tuple[int, ...]]:
        model = self.model
        # Where the mass matrix is diagonal MuJoCo keeps only the diagonal, except on a free body.
        is_diagonal = (model.dof_simplenum > 0) & (model.jnt_type[model.dof_jntid] != 0)
        # A row that spans branches is left explicit, as in MuJoCo: a part of its damping could add energy.
        last = dict(list(number))
        branched = {row for row, dof in number if dof not in self._chain(last[row])}
        return [
            (row, entry, number[row, other], dof, level)
            for (row, dof), entry in number.items()
            for level, other in enumerate(self._chain(dof))
            if row not in branched and (row, other) in number and (other == dof or not is_diagonal[dof])
        ]


def tendon_tables(model: Source) -> TendonTables | None:
    if not model.ntendon:
        return None
    builder, joints = _Builder(model), []
    stretches: list[tuple[int, ...]] = []
    for start, count in zip(model.tendon_adr, model.tendon_num):
        tendon, pulley = builder.begin(), -1
        for wrap in range(start, start + count):
            kind, target = model.wrap_type[wrap], model.wrap_objid[wrap]
            if kind == WRAP_JOINT:
                joints.append((tendon, model.jnt_qposadr[target], wrap))
                builder.on_dof(model.jnt_dofadr[target], wrap)
            elif kind == WRAP_PULLEY:
                pulley = wrap
            elif wrap > start and model.wrap_type[wrap - 1] == WRAP_SITE:
                sites = [model.wrap_objid[wrap - 1], target]
                builder.between(model.site_bodyid[sites[::-1]], [len(stretches)] * 2, is_internal=True)
                stretches.append((tendon, *sites, pulley))
    driven = [(k, model.actuator_trnid[k, 0]) for k in np.flatnonzero(model.actuator_trntype == TRN_TENDON)]
    clamped = [(k, tendon) for k, tendon in driven if model.tendon_actfrclimited[tendon]]
    return TendonTables(builder.pattern(), table(joints, 3), table(stretches, 4), table(clamped, 2))


def drive_tables(model: Source, tendons: TendonTables | None) -> DriveTables | None:
    actuators = np.flatnonzero(np.isin(model.actuator_trntype, (TRN_TENDON, TRN_SITE)))
    if not len(actuators):
        return None
    builder, on_tendons, on_sites = _Builder(model, tendons), [], []
    for actuator in actuators.tolist():
        row, (target, base) = builder.begin(), model.actuator_trnid[actuator]
        if model.actuator_trntype[actuator] == TRN_TENDON:
            builder.on_tendon(target, actuator)
            on_tendons.append((actuator, target))
        else:
            bodies = model.site_bodyid[target], model.site_bodyid[base] if base >= 0 else 0
            builder.between(bodies, (2 * row, 2 * row + 1), is_internal=True)
            on_sites.append((row, actuator, target, base))
    return DriveTables(builder.pattern(), table(actuators), table(on_tendons, 2), table(on_sites, 4))


def line_tables(model: Source, disabled: tuple[str, ...], tendons: TendonTables | None) -> LineTables | None:
    def enabled(flag: str, which: Any) -> list[int]:
        return np.flatnonzero(which).tolist() if {flag, "constraint"}.isdisjoint(disabled) else []

    builder = _Builder(model, tendons)
    connects = [_joined(builder, eq, 3) for eq in enabled("equality", model.eq_type == CONNECT)]
    welds = [_joined(builder, eq, 6) for eq in enabled("equality", model.eq_type == WELD)]
    couplers = [_coupled(builder, eq) for eq in enabled("equality", np.isin(model.eq_type, (JOINT, TENDON)))]

    def pulling(tendon: int) -> int:
        row = builder.begin()
        builder.on_tendon(tendon, 3 * row)
        return row

    def turning(joint: int) -> tuple[int, ...]:
        row, dof = builder.begin(), model.jnt_dofadr[joint]
        for k in range(3):
            builder.on_dof(dof + k, 3 * row + k)
        return row, joint, model.jnt_qposadr[joint], dof

    # Every tendon gets a friction row, so that one which was loaded without friction can be given some.
    frictions = [(pulling(k), k) for k in enabled("frictionloss", np.ones(model.ntendon))]
    ends = itertools.product(enabled("limit", model.tendon_limited), (0, 1))
    limits = [(pulling(k), k, end) for k, end in ends]
    balls = [turning(joint) for joint in enabled("limit", model.jnt_limited & (model.jnt_type == BALL))]
    if builder.row < 0:
        return None
    lists: list[Any] = [connects, welds, couplers, frictions, limits, balls]
    return LineTables(builder.pattern(is_damped=False), *map(table, lists, (6, 6, 6, 2, 3, 4)))


def _joined(builder: _Builder, eq: int, rows: int) -> tuple[int, ...]:
    model = builder.model
    objects = [model.eq_obj1id[eq], model.eq_obj2id[eq]]
    by_sites = model.eq_objtype[eq] == OBJ_SITE
    bodies, sites = (model.site_bodyid[objects], objects) if by_sites else (objects, [-1, -1])
    for _ in range(rows):
        row = builder.begin()
        builder.between(bodies, (2 * row, 2 * row + 1), is_internal=False)
    return row + 1 - rows, eq, *bodies, *sites


def _coupled(builder: _Builder, eq: int) -> tuple[int, ...]:
    """A coordinate counts through qpos and then the tendons, and a weight through the DoFs and then those."""
    model, row = builder.model, builder.begin()
    coordinates, weights = [-1, -1], [-1, -1]
    for k, target in enumerate((model.eq_obj1id[eq], model.eq_obj2id[eq])):
        if target >= 0 and model.eq_type[eq] == JOINT:
            coordinates[k], weights[k] = model.jnt_qposadr[target], model.jnt_dofadr[target]
            builder.on_dof(weights[k], 3 * row + k)
        elif target >= 0:
            coordinates[k], weights[k] = model.nq + target, model.nv + target
            builder.on_tendon(target, 3 * row + k)
    return row, eq, *coordinates, *weights


def anchored_equalities(model: Source) -> np.ndarray:
    rows = np.column_stack([np.arange(model.neq), model.eq_type == WELD, model.eq_obj1id, model.eq_obj2id])
    return table(rows[np.isin(model.eq_type, (CONNECT, WELD)) & (model.eq_objtype != OBJ_SITE)], 4)
