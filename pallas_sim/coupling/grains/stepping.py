"""Steps of one robot in grains. The grains stay in their slots from the first substep to the last."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import rigid
from pallas_sim.coupling import substeps
from pallas_sim.coupling.geoms import Geoms, colliding_geoms
from pallas_sim.coupling.grains import contacts, nearby
from pallas_sim.coupling.grains.contacts import Bodies
from pallas_sim.coupling.grains.records import IS_TOO_LIGHT, IS_TOO_LONG, GrainContacts
from pallas_sim.coupling.substeps import Grip, Placed, Plan, Progress
from pallas_sim.coupling.types import State, System
from pallas_sim.geometry.twofold import exactly
from pallas_sim.kernels import independent
from pallas_sim.loops import alike, checkpointed_scan, differentiated_as, when
from pallas_sim.particles.integrate import slots, verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model.prescribed_motion import Instant

_MOST_STIFFNESS = 4  # (omega dt)^2 beyond which velocity Verlet is unstable


class _Bed(NamedTuple):
    """The grains between two substeps, and their contacts with the geoms."""

    work: slots.Work
    lists: nearby.Lists
    wrench: Array
    crowd: Array
    faults: Array


class _Setting(NamedTuple):
    """What holds throughout one step of the robot."""

    start: Instant
    geoms: Geoms
    material: Array | None
    plan: Plan


class _Coupled(NamedTuple):
    robot: rigid.State
    grip: Grip
    bed: _Bed
    stale: Array  # whether the grains' accelerations must first be evaluated anew


_Both = tuple[_Bed, Progress]


@jax.jit
def _substep(both: _Both, setting: _Setting, dt: Array) -> _Both:
    """Velocity Verlet for grains and robot alike. With a `dt` of zero it only evaluates the forces."""
    (bed, progress), plan = both, setting.plan
    progress = substeps.pushed(plan, progress, bed.wrench, dt / 2)
    progress = jax.tree.map(functools.partial(jnp.where, dt > 0), substeps.moved(plan, progress), progress)
    placed = substeps.placed(plan, progress)

    work, now = verlet.move_boundaries(bed.work, setting.start, dt)
    work, outdated = verlet.kick_and_drift(work, now)
    work = verlet.update_neighbors(work, now, outdated)
    lists = nearby.updated(bed.lists, work, now, setting.geoms, placed, outdated)
    work = verlet.forces_on_grains(work, now)
    bed = _with_geoms(bed._replace(work=work, lists=lists), setting, placed, now)
    bed = bed._replace(work=verlet.after_forces(bed.work, now))
    return alike((bed, substeps.pushed(plan, progress, bed.wrench, dt / 2)), both)


def _with_geoms(bed: _Bed, setting: _Setting, placed: Placed, now: Instant) -> _Bed:
    geoms, work = setting.geoms, bed.work
    bodies = Bodies(
        geoms=geoms, placed=placed, mobility=setting.plan.mobility, crowd=bed.crowd, material=setting.material
    )
    rates, listed, reactions = contacts.with_geoms(work.grains, work.rates, bed.lists.nearby, bodies, now)
    is_too_light = (contacts.by_link(geoms, reactions.stiffness) > _MOST_STIFFNESS).any()
    return _Bed(
        work=work.replace(rates=rates),
        lists=bed.lists._replace(nearby=listed),
        wrench=reactions.wrench,
        crowd=contacts.crowd_of(geoms, reactions),
        faults=jnp.where(is_too_light, bed.faults | IS_TOO_LIGHT, bed.faults),
    )


def _looped(both: _Both, setting: _Setting, count: Array | int, stale: Array) -> _Both:
    def trip(t: Array, both: _Both) -> _Both:
        return _substep(both, setting, jnp.where(t < 0, 0, setting.start.dt))

    return lax.fori_loop(-stale.astype(jnp.int32), jnp.int32(count), trip, alike(both))


def _scanned(both: _Both, setting: _Setting, count: int, stale: Array) -> _Both:
    """`_looped`, in a form that reverse mode can follow."""
    recomputed, dt = jax.checkpoint(_substep, prevent_cse=False), setting.start.dt
    both = when(stale, _substep, both, setting, jnp.zeros_like(dt))
    return checkpointed_scan(lambda both, _: (recomputed(both, setting, dt), None), both, count)[0]


def _entered(state: State, system: System, count: Array | int) -> tuple[_Coupled, Instant]:
    grains, memory = state.medium, state._contact
    check_fit(grains, system.medium)
    substep = system.robot.opt.timestep / count
    work, start = slots.enter(grains, system.medium.replace(dt=substep))
    center = memory.grip.center
    like = Placed(
        center=exactly(center), axes=jnp.zeros((*center.shape, 3), center.dtype), velocity=memory.wrench
    )
    is_too_long = substep > system.medium.dt * (1 + 1e-4)
    bed = _Bed(
        work=work,
        lists=nearby.entered(memory.nearby, memory.needed, like),
        wrench=memory.wrench,
        crowd=memory.crowd,
        faults=jnp.where(is_too_long, memory.faults | IS_TOO_LONG, memory.faults),
    )
    return alike(_Coupled(robot=state.robot, grip=memory.grip, bed=bed, stale=grains.stale)), start


def _left(end: _Coupled, state: State, start: Instant) -> State:
    bed = end.bed
    memory = GrainContacts(
        grip=end.grip,
        nearby=nearby.left(bed.lists),
        wrench=bed.wrench,
        crowd=bed.crowd,
        needed=bed.lists.needed,
        faults=bed.faults,
    )
    grains = slots.leave(bed.work, state.medium, start).replace(stale=end.stale)
    return State(robot=end.robot, medium=grains, load=end.grip.load, _contact=memory)


def _robot_step(
    loop: Callable[..., _Both], count: Array | int, system: System, start: Instant, now: _Coupled
) -> _Coupled:
    material = system._interface.material
    plan, progress = substeps.begin(now.robot, system.robot, now.grip, count)
    setting = _Setting(
        start=start,
        geoms=colliding_geoms(system.robot),
        material=jnp.array(material, jnp.int32) if any(material) else None,
        plan=plan,
    )
    bed, progress = loop((now.bed, progress), setting, count, now.stale)
    robot, grip = substeps.finish(plan, progress, now.robot, system.robot)
    return alike(_Coupled(robot=robot, grip=grip, bed=bed, stale=jnp.zeros((), bool)), now)


def _steps(state: State, system: System, n: Array | int) -> State:
    count = system._interface.substeps or substeps.count(system.robot.opt.timestep, system.medium.dt)
    coupled, start = _entered(state, system, count)
    step = functools.partial(_robot_step, _looped, count, system, start)
    return _left(lax.fori_loop(0, n, lambda _, now: step(now), coupled), state, start)


def _reversible_steps(state: State, system: System, n: int) -> State:
    if (count := system._interface.gradient_substeps) is None:
        raise ValueError(
            "a gradient needs a fixed number of substeps, but coupling.make_system was given a traced time "
            "step; call it outside jit and grad, or give it substeps="
        )
    coupled, start = _entered(state, system, count)
    step = functools.partial(_robot_step, _scanned, count, system, start)
    return _left(checkpointed_scan(lambda now, _: (step(now), None), coupled, n)[0], state, start)


def advance(state: State, system: System, n: Any) -> State:
    """On a CPU the environments of a batch run one after another, as worlds of grains alone do."""
    plain = independent(_steps, in_turn=True)
    if not isinstance(n, int):
        return differentiated_as(_steps, plain)(state, system, n)
    twin = functools.partial(_reversible_steps, n=n)
    return differentiated_as(twin, lambda *args: plain(*args, jnp.int32(n)))(state, system)
