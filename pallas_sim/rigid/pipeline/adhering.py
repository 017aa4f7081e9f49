"""Adhesion acts at contacts, so a model that has some completes its smooth dynamics after they are found."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import Index, indexed, loop_used, row, with_row, with_tangent
from pallas_sim.rigid.collision import ContactBuffer, pair_margin, touch_again
from pallas_sim.rigid.constraints.impedance import stickiness
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.adhesion import Grip, Grips
from pallas_sim.rigid.smooth.dynamics import Smooth, dynamics_at
from pallas_sim.rigid.smooth.kinematics import Poses


def adheres(system: System) -> bool:
    tree = system.topology
    return bool(tree.pairs) and (len(tree.body_drives) > 0 or system.geom_adhesion is not None)


def with_adhesion(
    state: State, system: System, smooth: Smooth, found: ContactBuffer, *, differentiable: bool = False
) -> Smooth:
    """`differentiable` says that `found` is held fixed, and is to be given its slopes here.

    The forces are computed anew, so those of `smooth` become dead code, which is not compiled.
    """
    if not adheres(system):
        return smooth
    return dynamics_at(state, system, smooth.poses, _grips(system, smooth.poses, found, differentiable))


def _grips(system: System, poses: Poses, found: ContactBuffer, differentiable: bool) -> Grips:
    tree, slots, dtype = system.topology, len(found.pair), poses.xpos.dtype

    def note(slot: Index, carry: tuple[Grip, Array]) -> tuple[Grip, Array]:
        each, counts = carry
        touch, pair = row(found.touch, slot), tree.all_pairs[found.pair[slot]]
        if differentiable:
            touch = with_tangent(touch, touch_again(system, poses, found, slot))
        first, second = tree.geom_bodyid[pair.geom1], tree.geom_bodyid[pair.geom2]
        # MuJoCo leaves out a contact within one rigid link, unless it is in its gap.
        is_counted = tree.body_lastdof[first] != tree.body_lastdof[second]
        is_counted |= touch.dist >= pair_margin(system, pair)
        grip = Grip(
            bodies=jnp.stack([first, second]),
            pos=touch.pos,
            normal=touch.normal,
            stickiness=jnp.zeros((), dtype) if system.geom_adhesion is None else stickiness(system, pair),
        )
        count = is_counted.astype(dtype)
        return with_row(each, slot, grip), counts.at[first].add(count).at[second].add(count)

    none = Grip(
        bodies=jnp.zeros((slots, 2), jnp.int32),
        pos=jnp.zeros((slots, 3), dtype),
        normal=jnp.zeros((slots, 3), dtype),
        stickiness=jnp.zeros(slots, dtype),
    )
    each, counts = loop_used(found.kept, slots, note, (none, jnp.zeros(tree.nbody, dtype)))
    return Grips(used=found.kept, each=each, shares=indexed(1 / jnp.maximum(counts, 1)))
