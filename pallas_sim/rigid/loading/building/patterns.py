"""The tables of tendons, of the actuators on tendons and sites, and of the sparse constraint rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from pallas_sim.kernels import Records
from pallas_sim.rigid.loading.building.common import last_dofs
from pallas_sim.rigid.model import records
from pallas_sim.rigid.model.records import Entry
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import (
    BALL,
    FREE,
    DriveTables,
    Pattern,
    SparseRowTables,
    TendonTables,
    table,
)

TRN_JOINT, TRN_JOINTINPARENT, TRN_SLIDERCRANK, TRN_TENDON, TRN_SITE, TRN_BODY = range(6)  # mjtTrn
WRAP_JOINT, WRAP_PULLEY, WRAP_SITE = 1, 2, 3  # mjtWrap
WRAP_GEOMS = 4, 5  # a sphere and a cylinder
CONNECT, WELD, JOINT, TENDON = range(4)  # mjtEq
OBJ_SITE = 6  # mjtObj

Part = TypeVar("Part", records.Push, records.Term, records.Copy)


class _Builder:
    """Collects a Pattern. What is added belongs to the row that was last begun.

    Entries get their numbers at the end. Until then, a part's `entry` is the Entry itself.
    """

    def __init__(self, model: Source, tendon_tables: TendonTables | None = None) -> None:
        self.model = model
        self.tendon_tables = tendon_tables
        self.lastdof = last_dofs(model)
        self.row = -1
        self.pushes: list[records.Push] = []
        self.terms: list[records.Term] = []
        self.copies: list[records.Copy] = []
        self.bodies: list[records.BodyLoad] = []
        self.tendons: list[records.TendonPull] = []

    def begin(self) -> int:
        self.row += 1
        return self.row

    def _entry(self, dof: int) -> Entry:
        return Entry(row=self.row, dof=dof)

    def _chain(self, dof: int) -> list[int]:
        chain = []
        while dof >= 0:
            chain.append(int(dof))
            dof = self.model.dof_parentid[dof]
        return chain[::-1]

    def between(self, bodies: Sequence[int], loads: Sequence[int], *, is_internal: bool) -> None:
        """A load on one body and the opposite of another on a second. Internal ones skip the DoFs of both."""
        chains = [set(self._chain(self.lastdof[body])) for body in bodies]
        for body, load, sign, own, other in zip(bodies, loads, (1, -1), chains, chains[::-1]):
            dofs = own - other if is_internal else own
            self.pushes += [
                records.Push(entry=self._entry(dof), dof=dof, load=load, sign=sign) for dof in dofs
            ]
            self.bodies.append(records.BodyLoad(row=self.row, load=load, body=body, sign=sign))

    def on_dof(self, dof: int, factor: int) -> None:
        self.terms.append(records.Term(entry=self._entry(dof), factor=factor))

    def on_tendon(self, tendon: int, factor: int) -> None:
        assert self.tendon_tables is not None
        pattern = self.tendon_tables.pattern
        for source in range(pattern.starts[tendon], pattern.starts[tendon + 1]):
            entry = self._entry(pattern.entries[source].dof)
            self.copies.append(records.Copy(entry=entry, source=source, factor=factor))
        self.tendons.append(records.TendonPull(row=self.row, tendon=tendon, factor=factor))

    def pattern(self, *, is_damped: bool = True) -> Pattern:
        entries = sorted({part.entry for parts in (self.pushes, self.terms, self.copies) for part in parts})
        number = {entry: k for k, entry in enumerate(entries)}

        def numbered(kind: type[Part], parts: list[Part]) -> Records[Part]:
            return Records.of(kind, sorted(part._replace(entry=number[part.entry]) for part in parts))

        return Pattern(
            starts=table(np.searchsorted([entry.row for entry in entries], np.arange(self.row + 2))),
            entries=Records.of(Entry, entries),
            pushes=numbered(records.Push, self.pushes),
            terms=numbered(records.Term, self.terms),
            copies=numbered(records.Copy, self.copies),
            bodies=Records.of(records.BodyLoad, self.bodies),
            tendons=Records.of(records.TendonPull, self.tendons),
            couplings=Records.of(records.Coupling, self.couplings(entries) if is_damped else []),
        )

    def couplings(self, entries: list[Entry], *, across_branches: bool = False) -> Iterator[records.Coupling]:
        """Each entry with those of its row at its DoF's ancestors, and with itself.

        The damping of a row that spans branches stays explicit, as in MuJoCo: a part of it could add energy.
        """
        model = self.model
        # Where the mass matrix is diagonal MuJoCo keeps only the diagonal, except on a free body.
        is_simple = (model.dof_simplenum > 0) & (model.jnt_type[model.dof_jntid] != FREE)
        for row, numbered in itertools.groupby(enumerate(entries), lambda pair: pair[1].row):
            number = {entry.dof: k for k, entry in numbered}
            if not across_branches and not number.keys() <= set(self._chain(max(number))):
                continue
            for dof, k in number.items():
                for level, other in enumerate(self._chain(dof)):
                    if other in number:
                        yield records.Coupling(
                            row=row,
                            entry1=k,
                            entry2=number[other],
                            dof=dof,
                            level=level,
                            is_off_simple=is_simple[dof] and other != dof,
                        )


def tendon_tables(model: Source, *, has_armature: bool) -> TendonTables | None:
    if not model.ntendon:
        return None
    builder = _Builder(model)
    joints: list[records.TendonJoint] = []
    stretches: list[records.Stretch] = []
    wraps: list[records.Wrap] = []

    def add_part(start: int, end: int, tendon: int, pulley: int) -> None:
        """Between two sites of the path, which may have a geom between them."""
        site1, site2 = model.wrap_objid[[start, end]]
        load = len(stretches) + 2 * len(wraps)
        part = records.Stretch(tendon=tendon, site1=site1, site2=site2, pulley=pulley, load=load)
        bodies = [model.site_bodyid[site1], model.site_bodyid[site2]]
        if end == start + 1:
            stretches.append(part)
        else:
            geom = model.wrap_objid[start + 1]
            wraps.append(records.Wrap(**part._asdict(), geom=geom, sidesite=model.wrap_sidesite[start + 1]))
            bodies.insert(1, model.geom_bodyid[geom])
        for k, (near, far) in enumerate(itertools.pairwise(bodies)):
            builder.between((far, near), [load + k] * 2, is_internal=True)

    for start, count in zip(model.tendon_adr, model.tendon_num):
        tendon = builder.begin()
        pulley = last_site = -1
        for wrap in range(start, start + count):
            kind, target = model.wrap_type[wrap], model.wrap_objid[wrap]
            if kind == WRAP_JOINT:
                joints.append(
                    records.TendonJoint(tendon=tendon, qposadr=model.jnt_qposadr[target], wrap=wrap)
                )
                builder.on_dof(model.jnt_dofadr[target], wrap)
            elif kind == WRAP_PULLEY:
                pulley, last_site = wrap, -1
            elif kind == WRAP_SITE:
                if last_site >= 0:
                    add_part(last_site, wrap, tendon, pulley)
                last_site = wrap
    pattern = builder.pattern()
    inertial = builder.couplings(list(pattern.entries), across_branches=True) if has_armature else []
    actuators = np.flatnonzero(model.actuator_trntype == TRN_TENDON)
    drives = records.TendonDrive(actuator=actuators, tendon=model.actuator_trnid[actuators, 0])
    return TendonTables(
        pattern=pattern,
        joints=Records.of(records.TendonJoint, joints),
        stretches=Records.of(records.Stretch, stretches),
        wraps=Records.of(records.Wrap, wraps),
        inertial=Records.of(records.Coupling, inertial),
        clamped=Records.from_columns(drives).select(model.tendon_actfrclimited[drives.tendon].astype(bool)),
    )


def drive_tables(model: Source, tendons: TendonTables | None) -> DriveTables | None:
    actuators = np.flatnonzero(np.isin(model.actuator_trntype, (TRN_TENDON, TRN_SITE, TRN_SLIDERCRANK)))
    if not len(actuators):
        return None
    builder = _Builder(model, tendons)
    on_tendons, on_sites, on_cranks = [], [], []
    for actuator in actuators.tolist():
        row = builder.begin()
        target, refsite = model.actuator_trnid[actuator]
        if model.actuator_trntype[actuator] == TRN_TENDON:
            builder.on_tendon(target, actuator)
            on_tendons.append(records.TendonDrive(actuator=actuator, tendon=target))
        elif model.actuator_trntype[actuator] == TRN_SLIDERCRANK:
            builder.between(model.site_bodyid[[target, refsite]].tolist(), [2 * row] * 2, is_internal=True)
            on_cranks.append(records.CrankDrive(row=row, actuator=actuator, crank=target, slider=refsite))
        else:
            bodies = model.site_bodyid[target], model.site_bodyid[refsite] if refsite >= 0 else 0
            builder.between(bodies, (2 * row, 2 * row + 1), is_internal=True)
            on_sites.append(records.SiteDrive(row=row, actuator=actuator, site=target, refsite=refsite))
    return DriveTables(
        pattern=builder.pattern(),
        actuators=table(actuators),
        tendons=Records.of(records.TendonDrive, on_tendons),
        sites=Records.of(records.SiteDrive, on_sites),
        cranks=Records.of(records.CrankDrive, on_cranks),
    )


def sparse_row_tables(model: Source, tendons: TendonTables | None) -> SparseRowTables | None:
    builder = _Builder(model, tendons)

    def enabled(flag: str, which: np.ndarray) -> list[int]:
        return np.flatnonzero(which).tolist() if {flag, "constraint"}.isdisjoint(model.disabled) else []

    def row_on(tendon: int) -> int:
        row = builder.begin()
        builder.on_tendon(tendon, 3 * row)
        return row

    connects = [_joining(builder, eq, 3) for eq in enabled("equality", model.eq_type == CONNECT)]
    welds = [_joining(builder, eq, 6) for eq in enabled("equality", model.eq_type == WELD)]
    couplers = [_coupler(builder, eq) for eq in enabled("equality", np.isin(model.eq_type, (JOINT, TENDON)))]
    # Every tendon gets a friction row, so that one which was loaded without friction can be given some.
    frictions = [
        records.TendonFriction(row=row_on(tendon), tendon=tendon)
        for tendon in enabled("frictionloss", np.ones(model.ntendon))
    ]
    tendon_limits = [
        records.TendonLimit(row=row_on(tendon), tendon=tendon, end=end)
        for tendon in enabled("limit", model.tendon_limited)
        for end in (0, 1)
    ]
    limited_balls = enabled("limit", model.jnt_limited & (model.jnt_type == BALL))
    ball_limits = [_ball_limit(builder, joint) for joint in limited_balls]
    if builder.row < 0:
        return None
    return SparseRowTables(
        pattern=builder.pattern(is_damped=False),
        connects=Records.of(records.Joining, connects),
        welds=Records.of(records.Joining, welds),
        couplers=Records.of(records.Coupler, couplers),
        frictions=Records.of(records.TendonFriction, frictions),
        tendon_limits=Records.of(records.TendonLimit, tendon_limits),
        ball_limits=Records.of(records.BallLimit, ball_limits),
    )


def _joining(builder: _Builder, eq: int, rows: int) -> records.Joining:
    model = builder.model
    objects = [model.eq_obj1id[eq], model.eq_obj2id[eq]]
    by_sites = model.eq_objtype[eq] == OBJ_SITE
    body1, body2 = model.site_bodyid[objects] if by_sites else objects
    site1, site2 = objects if by_sites else (-1, -1)
    first = builder.row + 1
    for _ in range(rows):
        row = builder.begin()
        builder.between((body1, body2), (2 * row, 2 * row + 1), is_internal=False)
    return records.Joining(row=first, eq=eq, body1=body1, body2=body2, site1=site1, site2=site2)


def _coupler(builder: _Builder, eq: int) -> records.Coupler:
    model = builder.model
    row = builder.begin()

    def couple(target: int, factor: int) -> tuple[int, int]:
        """The coordinate and the weight."""
        if target < 0:
            return -1, -1
        if model.eq_type[eq] == JOINT:
            builder.on_dof(model.jnt_dofadr[target], factor)
            return model.jnt_qposadr[target], model.jnt_dofadr[target]
        builder.on_tendon(target, factor)
        return model.nq + target, model.nv + target

    coordinate1, weight1 = couple(model.eq_obj1id[eq], 3 * row)
    coordinate2, weight2 = couple(model.eq_obj2id[eq], 3 * row + 1)
    return records.Coupler(
        row=row, eq=eq, coordinate1=coordinate1, coordinate2=coordinate2, weight1=weight1, weight2=weight2
    )


def _ball_limit(builder: _Builder, joint: int) -> records.BallLimit:
    row = builder.begin()
    dof = builder.model.jnt_dofadr[joint]
    for k in range(3):
        builder.on_dof(dof + k, 3 * row + k)
    return records.BallLimit(row=row, joint=joint, qposadr=builder.model.jnt_qposadr[joint], dofadr=dof)


def body_equalities(model: Source) -> Records[records.BodyEquality]:
    each = records.BodyEquality(
        eq=np.arange(model.neq), is_weld=model.eq_type == WELD, body1=model.eq_obj1id, body2=model.eq_obj2id
    )
    return Records.from_columns(each).select(
        np.isin(model.eq_type, (CONNECT, WELD)) & (model.eq_objtype != OBJ_SITE)
    )
