"""Steps of one robot in a continuum. Each substep is an exchange of impulses, and then a step of `mpm`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import rigid
from pallas_sim.coupling import beds, substeps
from pallas_sim.coupling.continua import contact
from pallas_sim.coupling.continua.contact import Drag, Obstacles
from pallas_sim.coupling.continua.records import ContinuumContacts
from pallas_sim.coupling.geoms import colliding_geoms, geom_ids
from pallas_sim.coupling.substeps import Grip, Placed, Plan, Progress
from pallas_sim.coupling.types import State, System
from pallas_sim.geometry.vectors import matvec
from pallas_sim.kernels import independent, pack, unpack
from pallas_sim.loops import alike, differentiated_as, iterate
from pallas_sim.mpm import stepping as mpm
from pallas_sim.mpm.transfer import Setting

_ROUNDS = 2
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class _Bed(NamedTuple):
    work: mpm.Work
    touch: Any  # the `Touch` of each particle, in blocks


class _Coupled(NamedTuple):
    robot: rigid.State
    grip: Grip
    bed: _Bed


def obstacles_at(placed: Placed, robot: rigid.System, setting: Setting) -> Obstacles:
    geoms = colliding_geoms(robot)
    origin = lax.stop_gradient(placed.center[-1])  # the first are the world's, which may be far away
    belt = None
    if geoms.belt is not None:
        belt = matvec(placed.axes[:, None], geoms.belt.reshape(-1, 2, 3)).reshape(-1, 6)
    return Obstacles(
        geoms=geoms,
        friction=robot.geom_friction[geom_ids(robot), 0],
        origin=origin,
        center=(placed.center - origin[None]).high,
        axes=placed.axes,
        velocity=placed.velocity,
        belt=belt,
        grid=setting.grid,
        dt=setting.dt,
    )


def _kick(plan: Plan, drag: Drag, unhindered: Array) -> Array:
    """(G, 6) how the geoms' velocities change in a substep; by `unhindered` if no particle touched them.

    The particles that a geom drags add to the robot's inertia. So however light it is, it never overshoots.
    """
    dragged = _einsum("gin,gij,gjm->nm", plan.jacobian, drag.inertia, plan.jacobian)
    impulse = _einsum("gin,gi->n", plan.yielding, drag.impulse - matvec(drag.inertia, unhindered))
    matrix = jnp.eye(len(dragged), dtype=dragged.dtype) + _einsum("nk,km->nm", plan.inverse_mass, dragged)
    return unhindered + _einsum("gin,n->gi", plan.jacobian, jnp.linalg.solve(matrix, impulse))


class _Exchange(NamedTuple):
    """Each is (G, 6)."""

    guess: Array  # the geoms' velocities at which it was decided which particles touch and slide
    kick: Array  # from there to the velocities at which they travel
    impulse: Array


def _exchange(bed: _Bed, obstacles: Obstacles, plan: Plan, scene: mpm.Scene) -> _Exchange:
    """Newton's method from the present velocities. With one round, a light body would rattle."""
    start = obstacles.velocity
    # The geoms travel at the mean of their velocity over the substep.
    unhindered = start + plan.substep * (plan.acceleration / 2 - matvec(plan.yielding, plan.qfrc[None]))

    def improved(last: _Exchange) -> _Exchange:
        guess = last.guess + last.kick
        drag = contact.drag(bed.work.particles, bed.touch, scene.bodies, obstacles.replace(velocity=guess))
        drag = jax.tree.map(lambda x: scene.typical_mass * x, drag)
        kick = _kick(plan, drag, unhindered - guess)
        return alike(
            _Exchange(guess=guess, kick=kick, impulse=drag.impulse - matvec(drag.inertia, kick)), last
        )

    none = jnp.zeros_like(start)
    return iterate(improved, alike(_Exchange(guess=start, kick=none, impulse=none)), _ROUNDS)


def _substep(
    both: tuple[_Bed, Progress], plan: Plan, robot: rigid.System, scene: mpm.Scene
) -> tuple[_Bed, Progress]:
    ((work, touch), progress), dt = both, plan.substep
    obstacles = obstacles_at(substeps.placed(plan, progress), robot, scene.setting)
    guess, kick, impulse = _exchange(both[0], obstacles, plan, scene)
    particles, touch, pushes = contact.met(
        work.particles, touch, scene.bodies, obstacles.replace(velocity=guess), kick
    )
    bed = _Bed(work=mpm.advance(work.replace(particles=particles), scene, pushes), touch=touch)
    return alike((bed, substeps.moved(plan, substeps.pushed(plan, progress, impulse / dt, dt))), both)


def _robot_step(now: _Coupled, system: rigid.System, scene: mpm.Scene, count: Array | int) -> _Coupled:
    plan, progress = substeps.begin(now.robot, system, now.grip, count)
    bed, progress = iterate(lambda x: _substep(x, plan, system, scene), alike((now.bed, progress)), count)
    robot, grip = substeps.finish(plan, progress, now.robot, system)
    return alike(_Coupled(robot=robot, grip=grip, bed=bed), now)


def _steps(state: State, system: System, n: Array | int, count: Array | int | None = None) -> State:
    memory, timestep = state._contact, system.robot.opt.timestep
    count = count or system._interface.substeps or substeps.count(timestep, system.medium.dt)
    substep = (timestep / count).astype(state.medium.r.dtype)
    scene = mpm.prepared(state.medium, dataclasses.replace(system.medium, dt=substep))
    bed = _Bed(work=mpm.entered(state.medium, scene), touch=pack(memory.touch, "blocks"))
    start = alike(_Coupled(robot=state.robot, grip=memory.grip, bed=bed))
    end = iterate(lambda now: _robot_step(now, system.robot, scene, count), start, n)
    return State(
        robot=end.robot,
        medium=mpm.left(end.bed.work, state.medium, scene),
        load=end.grip.load,
        _contact=ContinuumContacts(
            grip=end.grip,
            touch=unpack(end.bed.touch),
            was_too_long=memory.was_too_long | (substep > system.medium.dt * (1 + 1e-4)),
        ),
    )


def _reversible_steps(state: State, system: System, n: int) -> State:
    if (count := system._interface.gradient_substeps) is None:
        raise ValueError(
            "a gradient needs a fixed number of substeps, but coupling.make_system was given a traced time "
            "step; call it outside jit and grad, or give it substeps="
        )
    return _steps(state, system, n, count)


def advance(state: State, system: System, n: Any) -> State:
    if (known := len(state._contact.touch.sunk)) != len(state.medium.lost):
        raise ValueError(
            f"the coupled state was made for {known} particles, but its medium has {len(state.medium.lost)}; "
            "call coupling.make_state with this medium"
        )
    plain = independent(_steps)
    if not isinstance(n, int):
        return differentiated_as(_steps, plain)(state, system, n)
    twin = functools.partial(_reversible_steps, n=n)
    return beds.with_gradient_of(twin, lambda *args: plain(*args, jnp.int32(n)))(state, system)
