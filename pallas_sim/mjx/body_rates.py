"""The momenta, accelerations and loads of bodies. They follow from a Data, and are computed when read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.pipeline.body_frames import root_bodies
from pallas_sim.rigid.smooth.spatial import cross_wrench, inertia_times


class Bodies:
    """A model's tree. Each method takes the Data of one environment, and gives MuJoCo's field of its name."""

    FIELDS = ("subtree_linvel", "subtree_angmom", "cacc", "cfrc_ext", "cfrc_int")

    def __init__(self, tree: Topology) -> None:
        self._parents = np.asarray(tree.source.body_parentid)
        self._roots = np.asarray(root_bodies(tree))
        self._dof_bodies = np.asarray(tree.dof_bodyid)
        self._geom_bodies = np.asarray(tree.geom_bodyid)
        self._are_joined = len(tree.body_equalities) > 0
        tables = (self._parents, self._dof_bodies, self._geom_bodies)
        self._key = (self._are_joined, *(x.tobytes() for x in tables))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bodies) and self._key == other._key

    def __repr__(self) -> str:
        return f"Bodies({len(self._parents)})"

    def subtree_linvel(self, d: Any) -> Array:
        mass = self._over_subtrees(d.cinert[:, 9:])
        return self._over_subtrees(self._momenta(d))[:, 3:] / jnp.maximum(mass, TINY)

    def subtree_angmom(self, d: Any) -> Array:
        spin, linear = jnp.split(self._momenta(d), 2, axis=1)
        # The world's subtree holds all trees, so their momenta are first taken about one point.
        center = d.subtree_com[:1]
        total = self._over_subtrees(_about(center, self._origins(d), linear, spin))
        return total[:, :3] - jnp.cross(d.subtree_com - center, total[:, 3:])

    def cacc(self, d: Any) -> Array:
        own = d.cdof_dot * d._solved_qvel[:, None] + d.cdof * d.qacc[:, None]
        lifted = jnp.concatenate([jnp.zeros_like(d._gravity), -d._gravity])
        return lifted[None] + _sums(self._below()[self._dof_bodies].T, own)

    def cfrc_ext(self, d: Any) -> Array:
        if self._are_joined:
            raise NotImplementedError(
                "pallas_sim.mjx has no cfrc_ext or cfrc_int for a model with connect or weld equalities; use "
                "force and torque sensors"
            )
        origins, found = self._origins(d), d._found
        wrenches = _about(origins, d.xipos, d.xfrc_applied[:, :3], d.xfrc_applied[:, 3:])
        force, torque = (jnp.sum(x[:, :, None] * found.frame, axis=1) for x in (found.force, found.torque))
        for sign, geoms in zip((-1, 1), found.geom.T):
            bodies = jnp.asarray(self._geom_bodies)[geoms]
            wrenches = wrenches.at[bodies].add(sign * _about(origins[bodies], found.pos, force, torque))
        return wrenches.at[0].set(0)

    def cfrc_int(self, d: Any) -> Array:
        needed = jax.vmap(inertia_times)(d.cinert, self.cacc(d))
        needed += jax.vmap(cross_wrench)(d.cvel, self._momenta(d))
        return self._over_subtrees(needed - self.cfrc_ext(d))

    def _momenta(self, d: Any) -> Array:
        return jax.vmap(inertia_times)(d.cinert, d.cvel)

    def _origins(self, d: Any) -> Array:
        return jnp.asarray(d.subtree_com)[self._roots]

    def _below(self) -> np.ndarray:
        """(nbody, nbody): whether the body of the column is in the subtree of that of the row."""
        below = np.eye(len(self._parents), dtype=bool)
        for child in range(len(below) - 1, 0, -1):
            below[self._parents[child]] |= below[child]
        return below

    def _over_subtrees(self, values: Array) -> Array:
        return _sums(self._below(), values)


def _sums(chosen: np.ndarray, values: Array) -> Array:
    """For each row of `chosen`, the sum of those rows of `values`."""
    return jnp.matmul(chosen.astype(values.dtype), values, precision="highest")


def _about(origins: Array, points: Array, force: Array, torque: Array) -> Array:
    return jnp.concatenate([torque + jnp.cross(points - origins, force), force], axis=1)
