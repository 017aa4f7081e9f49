"""Steps of one robot in grains. The grains stay in their slots from the first substep to the last."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import particles, rigid
from pallas_sim.coupling import beds, substeps
from pallas_sim.coupling.geoms import Geoms, colliding_geoms, geom_ids
from pallas_sim.coupling.grains import contacts, nearby
from pallas_sim.coupling.grains.contacts import Bodies
from pallas_sim.coupling.grains.records import IS_INSIDE, IS_TOO_LIGHT, IS_TOO_LONG, GrainContacts
from pallas_sim.coupling.substeps import Grip, Placed, Plan, Progress
from pallas_sim.coupling.types import State, System
from pallas_sim.kernels import independent
from pallas_sim.loops import alike, checkpointed_scan, differentiated_as, iterate, when
from pallas_sim.particles.flows import schedule
from pallas_sim.particles.integrate import slots, verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.stepping import ready_for_flows

T = TypeVar("T")
_MOST_STIFFNESS = 4  # (omega dt)^2 beyond which velocity Verlet is unstable


class _Bed(NamedTuple):
    """The grains between two substeps, and their contacts with the geoms."""

    work: slots.Work
    stale: Array  # whether the grains' accelerations must first be evaluated anew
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


class _Counts(NamedTuple):
    """Python integers make loops that reverse mode can follow, and traced ones faster loops."""

    steps: Array | int
    substeps: Array | int  # in each


_Both = tuple[_Bed, Progress]
_Rows = tuple[particles.State, GrainContacts]  # a `_Bed` outside its slots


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
    faults = IS_TOO_LIGHT * is_too_light + IS_INSIDE * (reactions.inside > 0).any()
    return _Bed(
        work=work.replace(rates=rates),
        stale=jnp.zeros((), bool),
        lists=bed.lists._replace(nearby=listed),
        wrench=reactions.wrench,
        crowd=contacts.crowd_of(geoms, reactions),
        faults=bed.faults | faults.astype(jnp.int32),
    )


def _looped(both: _Both, setting: _Setting, count: Array | int) -> _Both:
    def trip(t: Array, both: _Both) -> _Both:
        return _substep(both, setting, jnp.where(t < 0, 0, setting.start.dt))

    return lax.fori_loop(-both[0].stale.astype(jnp.int32), jnp.int32(count), trip, alike(both))


def _scanned(both: _Both, setting: _Setting, count: int) -> _Both:
    """`_looped`, in a form that reverse mode can follow."""
    recomputed, dt = jax.checkpoint(_substep, prevent_cse=False), setting.start.dt
    both = when(both[0].stale, _substep, both, setting, jnp.zeros_like(dt))
    return checkpointed_scan(lambda both, _: (recomputed(both, setting, dt), None), both, count)[0]


def _setting(system: System, start: Instant, plan: Plan) -> _Setting:
    material = system._interface.material
    return _Setting(
        start=start,
        geoms=colliding_geoms(system.robot),
        material=jnp.array(material, jnp.int32) if any(material) else None,
        plan=plan,
    )


def _entered(rows: _Rows, system: System) -> tuple[_Bed, Instant]:
    grains, memory = rows
    work, start = slots.enter(grains, system.medium)
    bed = _Bed(
        work=work,
        stale=grains.stale,
        lists=nearby.entered(memory),
        wrench=memory.wrench,
        crowd=memory.crowd,
        faults=memory.faults,
    )
    return bed, start


def _left(bed: _Bed, rows: _Rows, start: Instant) -> _Rows:
    grains, memory = rows
    memory = memory.replace(
        nearby=nearby.left(bed.lists),
        wrench=bed.wrench,
        crowd=bed.crowd,
        needed=bed.lists.needed,
        faults=bed.faults,
    )
    return slots.leave(bed.work, grains, start).replace(stale=bed.stale), memory


def _among_flows(rows: _Rows, progress: Progress, plan: Plan, system: System, count: Any) -> Any:
    """Sources, sinks and meters act on the grains in their rows, between stretches of substeps."""

    def stretch(loop: Callable[..., _Both], length: Any, carry: tuple[_Rows, Progress]) -> Any:
        (grains, memory), progress = carry

        def run(grains: particles.State) -> particles.State:
            nonlocal memory, progress
            bed, start = _entered((grains, memory), system)
            bed, progress = loop((bed, progress), _setting(system, start, plan), length)
            grains, memory = _left(bed, (grains, memory), start)
            return grains

        grains = schedule.around(run, grains, system.medium)
        return alike(((grains, memory), progress), carry)

    def until_due(carry: tuple[_Rows, Progress]) -> Any:
        (grains, _), progress = carry
        length = jnp.minimum(count - progress.done, schedule.steps_to_next(grains, system.medium))
        return stretch(_looped, length, carry)

    if not isinstance(count, int):
        return lax.while_loop(lambda carry: carry[1].done < count, until_due, alike((rows, progress)))
    one = jax.checkpoint(lambda carry, _: (stretch(_scanned, 1, carry), None), prevent_cse=False)
    return checkpointed_scan(one, alike((rows, progress)), count)[0]


def _robot_steps(
    through: Callable[[T, Progress, Plan], tuple[T, Progress]],
    medium: T,
    state: State,
    system: System,
    counts: _Counts,
) -> tuple[rigid.State, Grip, T]:
    """`through` takes the medium through the substeps of one."""

    def step(carry: tuple[rigid.State, Grip, T]) -> tuple[rigid.State, Grip, T]:
        robot, grip, medium = carry
        plan, progress = substeps.begin(robot, system.robot, grip, counts.substeps)
        medium, progress = through(medium, progress, plan)
        return alike((*substeps.finish(plan, progress, robot, system.robot), medium), carry)

    return iterate(step, alike((state.robot, state._contact.grip, medium)), counts.steps)


def _check_fit(state: State, system: System) -> None:
    check_fit(state.medium, system.medium)
    listed, ids = state._contact.nearby, geom_ids(system.robot)
    made = len(listed.count), len(state._contact.crowd)
    if made != (len(state.medium.r), len(ids)):
        raise ValueError(
            f"the state was made for {made[0]} grains and {made[1]} geoms, but now has {len(state.medium.r)} "
            f"and {len(ids)}; call coupling.make_state(system, state.robot, state.medium)"
        )


def _steps(state: State, system: System, counts: _Counts) -> State:
    _check_fit(state, system)
    grains, memory, count = state.medium, state._contact, counts.substeps
    # At first their accelerations lack the geoms' forces, or hold those of another robot.
    grains = grains.replace(stale=grains.stale | ~memory.grip.is_seen)
    substep = system.robot.opt.timestep / count
    is_too_long = substep > system.medium.dt * (1 + 1e-4)
    memory = memory.replace(faults=jnp.where(is_too_long, memory.faults | IS_TOO_LONG, memory.faults))
    system = system.replace(medium=system.medium.replace(dt=substep))
    if schedule.flows_of(system.medium):
        through = functools.partial(_among_flows, system=system, count=count)
        rows = ready_for_flows(grains, system.medium), memory
        robot, grip, (grains, memory) = _robot_steps(through, rows, state, system, counts)
    else:
        bed, start = _entered((grains, memory), system)
        loop: Any = _scanned if isinstance(count, int) else _looped

        def in_slots(bed: _Bed, progress: Progress, plan: Plan) -> _Both:
            return loop((bed, progress), _setting(system, start, plan), count)

        robot, grip, bed = _robot_steps(in_slots, bed, state, system, counts)
        grains, memory = _left(bed, (grains, memory), start)
    return State(robot=robot, medium=grains, load=grip.load, _contact=memory.replace(grip=grip))


def _traced_steps(state: State, system: System, n: Array) -> State:
    count = system._interface.substeps or substeps.count(system.robot.opt.timestep, system.medium.dt)
    return _steps(state, system, _Counts(steps=n, substeps=jnp.int32(count)))


def _reversible_steps(state: State, system: System, n: int) -> State:
    if (count := system._interface.gradient_substeps) is None:
        raise ValueError(
            "a gradient needs a fixed number of substeps, but coupling.make_system was given a traced time "
            "step; call it outside jit and grad, or give it substeps="
        )
    return _steps(state, system, _Counts(steps=n, substeps=count))


def advance(state: State, system: System, n: Any) -> State:
    """On a CPU the environments of a batch run one after another, as worlds of grains alone do."""
    plain = independent(_traced_steps, in_turn=True)
    if not isinstance(n, int):
        return differentiated_as(_traced_steps, plain)(state, system, n)
    twin = functools.partial(_reversible_steps, n=n)
    return beds.with_gradient_of(twin, lambda *args: plain(*args, jnp.int32(n)))(state, system)
