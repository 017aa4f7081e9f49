"""Fixed tendons, and spatial tendons that run from site to site, straight or around a geom."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import matvec, unit, vecmat
from pallas_sim.kernels import Index, empty, over
from pallas_sim.rigid.model.records import Stretch, TendonJoint, Wrap
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import SPHERE, Pattern, TendonTables
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame, site_pose
from pallas_sim.rigid.smooth.wrapping import wrapped_path


class Tendons(NamedTuple):
    length: Array  # (ntendon,)
    velocity: Array
    jacobian: Array  # the entries of its pattern
    loads: Array  # (straight parts, 3, 3) of a unit force, on the far end of each


class _Paths(NamedTuple):
    length: Array  # (ntendon,) of the spatial tendons
    loads: Array

    def with_load(self, load: Index, force: Array, point: Array) -> "_Paths":
        return self._replace(loads=self.loads.at[load].set(jnp.stack([jnp.zeros_like(force), force, point])))


def measure_tendons(system: System, poses: Poses, qpos: Array, qvel: Array) -> Tendons | None:
    tables = system.topology.tendons
    if tables is None:
        return None

    def add_joint(term: TendonJoint, length: Array) -> Array:
        return length.at[term.tendon].add(system.wrap_prm[term.wrap] * qpos[term.qposadr])

    paths = _with_wraps(system, tables, poses, _straight_paths(system, tables, poses))
    jacobian = sparse_jacobian.assemble(tables.pattern, poses, paths.loads, system.wrap_prm, None)
    return Tendons(
        length=over(tables.joints, add_joint, paths.length),
        velocity=sparse_jacobian.times(tables.pattern, jacobian, qvel),
        jacobian=jacobian,
        loads=paths.loads,
    )


def inertial_jacobian(system: System, poses: Poses) -> tuple[Pattern, Array]:
    """The tendons' Jacobian, with the couplings that their armature adds to the mass matrix.

    A tendon that wraps has no armature, so its row is left at zero, and no wrapping is compiled again.
    """
    tables = system.topology.tendons
    assert tables is not None
    pushes, wrapping = tables.pattern.pushes, tables.wraps.columns.tendon
    is_straight = ~np.isin(tables.pattern.entries.columns.row[pushes.columns.entry], wrapping)
    pattern = tables.pattern._replace(pushes=pushes.select(is_straight), couplings=tables.inertial)
    loads = _straight_paths(system, tables, poses).loads
    return pattern, sparse_jacobian.assemble(pattern, poses, loads, system.wrap_prm, None)


def _share(system: System, pulley: Index) -> Array:
    return 1 / jnp.where(pulley < 0, 1, system.wrap_prm[jnp.maximum(pulley, 0)])


def _straight_paths(system: System, tables: TendonTables, poses: Poses) -> _Paths:
    def add_stretch(stretch: Stretch, paths: _Paths) -> _Paths:
        start, end = (site_pose(system, poses, site).pos for site in (stretch.site1, stretch.site2))
        direction, span = unit(end - start)
        share = _share(system, stretch.pulley)
        paths = paths.with_load(stretch.load, share * direction, end)
        return paths._replace(length=paths.length.at[stretch.tendon].add(share * span))

    dtype = poses.xpos.dtype
    loads = empty((len(tables.stretches) + 2 * len(tables.wraps), 3, 3), dtype)
    return over(
        tables.stretches, add_stretch, _Paths(length=jnp.zeros(tables.pattern.rows, dtype), loads=loads)
    )


def _with_wraps(system: System, tables: TendonTables, poses: Poses, paths: _Paths) -> _Paths:
    has_sides = (tables.wraps.columns.sidesite >= 0).any()

    def add_wrap(wrap: Wrap, paths: _Paths) -> _Paths:
        sites = wrap.site1, wrap.site2, jnp.maximum(wrap.sidesite, 0)
        start, end, side = (site_pose(system, poses, site).pos for site in sites)
        center, axes = geom_frame(system, poses, wrap.geom)
        path = wrapped_path(
            start=vecmat(start - center, axes),
            end=vecmat(end - center, axes),
            radius=system.geom_size[wrap.geom, 0],
            is_sphere=system.topology.geom_type[wrap.geom] == SPHERE,
            side=vecmat(side - center, axes),
            has_side=wrap.sidesite >= 0 if has_sides else None,
        )
        # Where the tendon is straight the two loads are in line, and cancel on the geom's body.
        share = _share(system, wrap.pulley)
        paths = paths.with_load(wrap.load, share * matvec(axes, path.leaving), start)
        paths = paths.with_load(wrap.load + 1, share * matvec(axes, path.arriving), end)
        return paths._replace(length=paths.length.at[wrap.tendon].add(share * path.length))

    return over(tables.wraps, add_wrap, paths)


def tendon_springs(system: System, length: Array) -> Array:
    """A spring is slack between its two rest lengths."""
    if not system.topology.enabled("spring"):
        return jnp.zeros_like(length)
    short, long = system.tendon_lengthspring.T
    quadratic, cubic = system.tendon_stiffnesspoly.T
    stretch = jnp.where(length >= long, length - long, jnp.where(length < short, length - short, 0))
    return -stretch * (system.tendon_stiffness + stretch * (quadratic + stretch * cubic))
