"""Programs that between them launch every built-in kernel. Each gives a function and its arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from bench.gpu import models
from pallas_sim import particles, rigid
from tests.kernels.cases import build

ENVS = 33  # a whole warp and a ragged one


def rule(name):
    f, in_axes, args = build(name)
    return ps.kernel(f, in_axes), args


def shared_gradient():
    """With a shared array large enough to be summed inside the kernel."""
    run = ps.kernel(lambda j, table: table[j] * table[0], (0, None))
    table = np.random.default_rng(0).uniform(1, 2, (100, 2))
    return jax.grad(lambda table, j: run(j, table).sum()), (jnp.asarray(table), np.arange(300) % 120)


def exchange_through_scratch():
    """Each thread reads what others have written."""

    def body(x, index, out, scratch):
        scratch[...] = x[...]
        out[...] = scratch[index[...]]

    block = jax.ShapeDtypeStruct((128,), np.float32)
    call = ps.pallas_call(body, block, scratch_shapes=[block])
    return call, (jnp.arange(128.0), np.arange(128, dtype=np.int32)[::-1].copy())


def pinned(choice, fn):
    def run(*args):
        with ps.dispatch.pin(choice):
            return fn(*args)

    return run


def with_gradient(program):
    """The results, and the derivative of their sum by every float of the arguments."""
    fn, args = program()
    leaves, tree = jax.tree.flatten(args)
    floats = {k: x for k, x in enumerate(leaves) if jnp.issubdtype(jnp.result_type(x), jnp.floating)}

    def total(floats):
        results = fn(*tree.unflatten([floats.get(k, x) for k, x in enumerate(leaves)]))
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results) if x.dtype.kind == "f")

    return jax.value_and_grad(total), (floats,)


def _lattice(across):
    rng = np.random.default_rng(0)
    r = np.indices((across,) * 3).reshape(3, -1).T + 0.5
    return r, rng.uniform(0.49, 0.53, len(r)), 1.0, 0.3 * rng.normal(size=r.shape)


def _moved(state, system):
    after = particles.step(state.replace(r=state.r + 0.1), system, 3)  # far enough for a new list
    return after.v, after.omega


def chute(form="usual"):
    """The kernels of LAMMPS's chute: cells, and Hooke contacts with friction."""
    law = particles.Hooke(kn=2e3, kt=570.0, gamma_n=5.0, friction=0.5)
    system = particles.make_system(1e-3, [0, 0, 0], [5, 5, 5], law, (True, True, False), [0.4, 0, -0.9])
    return pinned({"particles.step": form}, _moved), (particles.make_state(system, *_lattice(5)), system)


def heap_in_a_large_box(across):
    """The box has far more cells than the table, so the search folds them onto it."""
    rng = np.random.default_rng(0)
    r = np.indices((across, 6)).reshape(2, -1).T + 20.5
    law = particles.Hooke(kn=2e3, kt=570.0, friction=0.5)
    system = particles.make_system(1e-3, [0, 0], [50 * across] * 2, law, False, search="cells")
    state = particles.make_state(system, r, rng.uniform(0.49, 0.53, len(r)), 1.0, rng.normal(size=r.shape))
    return _moved, (state, system)


def process():
    """Cohesion, moving walls, a mesh, clumps, bonds, a large grain, empty rows and a thermostat."""
    corners = [[-1, -1, 0.01], [9, -1, 0.01], [-1, 9, 0.01]]
    walls = [
        particles.Mesh(corners, [[0, 1, 2]]),
        particles.Cylinder([2, 2, 2], 9.0, omega=[0, 0, 1.0]),
        particles.Box([0.01] * 3, [9.0] * 3),
        particles.Cone([2, 2, -1], [0, 0, 1], 12.0, 9.0, 10.0),
    ]
    law = particles.JKR(1e4, 0.3, 0.1, 0.5, 0.4, rolling_friction=0.1, twisting_friction=0.1)
    extras = {"thermostat": particles.Langevin(0.01, 1.0), "bond": particles.Bond(1e3)}
    system = particles.make_system(
        1e-3, [0, 0, 0], [9, 9, 9], law, False, [0, 0, -1], walls, "cells", **extras
    )
    r, rad, _, v = _lattice(4)
    r[-1], rad[-1] = (2.5, 2.5, 5.9), 1.95
    clump = np.where(np.arange(len(r)) < 4, np.arange(len(r)) // 2, -1)
    state = particles.make_state(system, r, rad, 1.0, v, clump=clump, spare=3)
    return _moved, (particles.bond(state, system, [[8, 9], [9, 10]]), system)


def heated():
    """Fields, with conduction to a wall and in a clump."""
    floor = particles.Plane([0, 0, 0.1], [0, 0, 1], fields={"temperature": 2.0})
    heat = {"fields": {"temperature": 1.0, "tag": [0, 1]}, "conduction": particles.Conduction(9.0, 1.0)}
    system = particles.make_system(1e-3, [0, 0, 0], [9, 9, 9], particles.Hooke(2e3), walls=[floor], **heat)
    r, rad, _, v = _lattice(3)
    state = particles.make_state(system, r, rad, 1.0, v, clump=np.where(np.arange(len(r)) < 2, 0, -1))
    return lambda *scene: particles.step(*scene, 3).fields, (state, system)


def boundaries():
    """A belt that wears, a wall that is switched on, a lid with a mass, and a box that holds a stress."""
    corners = [[-1, -1, 0.01], [12, -1, 0.01], [-1, 12, 0.01]]
    walls = [
        particles.Mesh(corners, [[0, 1, 2]], surface_velocity=[1.0, 0, 0], archard=0.1, finnie=0.1),
        particles.Plane([0, 0, 4.99], [0, 0, -1], mass=20.0, force=5.0, on_at=1e-3),
    ]
    system = chute()[1][1].replace(walls=walls, stress=10.0)

    def loaded(state, system):
        after = particles.step(state, system, 3)
        return after.v, after.clock.wear.total, after.clock.wall_flags

    return loaded, (particles.make_state(system, *_lattice(5)), system)


def flows():
    """A source, a meter and a sink."""
    region = particles.Box([0, 0, 3], [5, 5, 5])
    system = particles.make_system(
        1e-3,
        [0, 0, 0],
        [5, 5, 5],
        particles.Hooke(2e3),
        False,
        sources=[particles.Source(region, rad=0.3, density=1.0, v=[0, 0, -9], total=20)],
        meters=[particles.Meter(point=[0, 0, 2], normal=[0, 0, -1])],
        sinks=[particles.Sink(particles.Box([0, 0, 0], [5, 5, 1.9]))],
    )

    def fed(state, system):
        after = particles.step(state, system, 3)
        return after.v, after.meters[0].mass, after.sinks[0].mass

    return fed, (particles.make_state(system), system)


def measurements():
    def measure(state, system):
        profile = particles.profile(state, system, bins=3)
        return particles.energies(state, system), particles.stress(state, system), profile

    return measure, chute()[1]


def population():
    system = chute()[1][1]

    def refill(state, r):
        state, _ = particles.insert(particles.remove(state, state.r[:, 2] > 4), system, r, 0.3, 1.0)
        return particles.minimize(state, system, 3).r

    return refill, (particles.make_state(system, *_lattice(5), spare=2), jnp.array([[2.0, 2.0, 4.6]]))


def slabs():
    state, system = chute()[1]
    own = jax.device_get(particles.split(state, system, jax.devices("cpu")[:1]))
    return lambda own: particles.join(particles.step(own, system, 3)).v, (own,)


def _robots(source, **options):
    system = source() if callable(source) else rigid.load(source)
    system = system.replace(opt=system.opt.replace(**options))
    state = rigid.make_state(system, ENVS)
    qvel = np.random.default_rng(0).normal(size=state.qvel.shape)
    return (state.replace(qvel=jnp.asarray(qvel, state.qvel.dtype)), system)


def rigid_step(source, form="fused", **options):
    args = _robots(source, **options)
    return pinned({"rigid.step": form}, lambda state, system: rigid.step(state, system).qvel), args


def rigid_queries(source):
    args = _robots(source)

    def ask(state, system):
        data = rigid.forward(state, system)
        mass = rigid.mass_matrix(state, system), rigid.solve_mass(state, system, state.qvel)
        return data.qacc, data.xpos, data.sensordata, mass, rigid.inverse(state, system, state.qvel)

    return ask, args


def cooperative_mass_solve():
    args = _robots(sunk_quadruped)
    choice = {"rigid.solve_mass": "cooperative"}
    return pinned(choice, lambda state, system: rigid.solve_mass(state, system, state.qvel)), args


def sunk_quadruped():
    """With its feet in the floor, so that the solver has work."""
    system = models.system("quadruped")
    return system.replace(qpos0=system.key_qpos[0].at[2].add(-0.02))


def hopper():
    return models.system("hopper")


def workshop():
    """Every kind of constraint, transmission and sensor."""
    from tests.rigid import scenes

    return rigid.load(scenes.workshop(cone=1))


def anatomy():
    """Muscles, wrapping, wings, adhesion and the implicit integrator."""
    from tests.rigid import scenes

    return rigid.load(scenes.anatomy(integrator=2))


def heap():
    """Every kind of geom on a height field, and so many that they are swept and solved as islands."""
    import mujoco

    kinds = ["box", "cylinder", "ellipsoid", "sphere", "capsule"]
    shapes = [*(f'type="{kind}" size=".1 .12 .14"' for kind in kinds), 'type="mesh" mesh="wedge"']
    bodies = "".join(
        f'<body pos="{0.22 * (k % 8)} {0.22 * (k // 8)} .1" euler="{7 * k} 5 0">'
        f"<freejoint/><geom {shapes[k % 6]}/></body>"
        for k in range(64)
    )
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><asset>
        <mesh name="wedge" vertex="0 0 0  .2 0 0  0 .2 0  0 0 .2  .2 0 .1"/>
        <hfield name="ground" nrow="2" ncol="3" elevation="0 1 0 1 0 0" size="3 3 .02 1"/></asset>
        <worldbody><geom type="hfield" hfield="ground"/>{bodies}</worldbody></mujoco>""")
    return rigid.load(model)


def planning():
    state, system = _robots(hopper)

    def plan(qpos, goal):
        reached = rigid.inverse_kinematics(qpos, system, body=1, pos=goal)
        frames, gap = rigid.forward_kinematics(qpos, system), rigid.clearance(qpos, system, 1.0)
        return frames, gap, rigid.jacobian(qpos, system, body=1), jax.lax.stop_gradient(reached)

    return plan, (state.qpos + 0.1, jnp.array([0.0, 0.0, 0.5]))


def paths():
    """A batch of searches among meshes, with an object held."""
    from tests.rigid.queries.paths.scenes import cell

    state, system = _robots(lambda: rigid.load(cell()))

    def plan(qpos):
        start, goal = qpos.at[:, 0].set(0.6), qpos.at[:, 0].set(-0.6)
        options = {"held": {"box": "hand"}, "iterations": 500, "waypoints": 8}
        return rigid.plan_path(start, goal, system, key=jax.random.key(0), **options).qpos

    return plan, (state.qpos,)


def on_ground(field):
    from pallas_sim import coupling
    from tests.coupling.ground.bodies import MODEL

    robot = rigid.load(MODEL)
    soil = {"height": np.eye(4) / 100, "size": (1.0, 1.0)} if field else {}
    system = coupling.make_system(robot, coupling.RFT(stiffness=1e6, friction=0.5, **soil))
    return coupling.step, (coupling.make_state(system, rigid.make_state(robot, ENVS)), system)


def in_grains():
    """Every shape of geom, with friction history."""
    from pallas_sim import coupling
    from tests.coupling.grains import scenes

    robot, r = scenes.probe("box", timestep=4e-5), scenes.cube_of_grains()
    return coupling.step, scenes.coupled(robot, scenes.medium(), r, (-0.0409, 0, 0), (1, 0, 0, 1, 2, 3))


def in_continuum():
    from pallas_sim import coupling
    from tests.coupling.walker import walker

    state, system = walker("continuum")

    def stepped(ctrl, young):
        sand = system.medium.replace(material=system.medium.material.replace(young=young))
        after = coupling.step(state.replace(ctrl=ctrl), system.replace(medium=sand))
        return after.robot.qvel, after.medium.v

    return stepped, (state.ctrl, jnp.asarray(3e5))


def sight():
    """Rays, a height scan and images of every shape."""
    from tests.rigid.queries.sights import jumble

    state, system = _robots(lambda: rigid.load(jumble(0)))

    def look(qpos):
        hits = rigid.lidar(qpos, system, site="eye", azimuth=8)
        image = rigid.render(qpos, system, size=(4, 4))
        return (
            hits,
            rigid.height_scan(qpos, system, body="robot", spacing=0.5),
            image.depth,
            jax.lax.stop_gradient(image.rgb),
        )

    return look, (state.qpos,)


def drawing():
    from pallas_sim.view import framing, picture, studio, tables

    scene = ps.show({"r": np.eye(3), "rad": 0.5})._scene
    shot = framing.shot_of(scene, 1.0)
    traced = tables.Props((), None, is_one_sided=False).tables(scene.spheres, 0, shot.focus[0])
    return studio.tile, (np.zeros(2, np.int32), traced, picture._setup(shot, 0, (64, 64), picture.FINE))


def casadi_example(name):
    pytest.importorskip("casadi")
    from pallas_sim.casadi import examples

    rng = np.random.default_rng(0)
    if name == "arm":
        return ps.from_casadi(examples.arm(), ["q"]), (rng.uniform(-3, 3, (ENVS, 4)), examples.ARM_LINKS)
    args = rng.uniform(-0.3, 0.3, (ENVS, 12)), np.ones(6), examples.vehicle_samples(ENVS), np.array([0.02])
    return ps.from_casadi(examples.vehicle(), ["x", "p"]), args


def _differentiated(*program):
    return functools.partial(with_gradient, functools.partial(*program))


# The first are few enough to compile for both back ends in CI, and to run within `make test-gpu`.
CORE = {
    "chute": _differentiated(chute),
    "tiled_sweep": functools.partial(chute, "tiled_sap"),
    "hopper": _differentiated(rigid_step, hopper),
    "cooperative_newton": functools.partial(rigid_step, sunk_quadruped, "cooperative"),
    "cooperative_mass_solve": cooperative_mass_solve,
    "arm": _differentiated(casadi_example, "arm"),
}
BUILT_IN = CORE | {
    "sweep": functools.partial(chute, "sap"),
    "process": _differentiated(process),
    "boundaries": _differentiated(boundaries),
    "measurements": _differentiated(measurements),
    "population": population,
    "slabs": slabs,
    "sight": _differentiated(sight),
    "drawing": drawing,
    "heated": heated,
    "level_ground": _differentiated(on_ground, False),
    "uneven_ground": functools.partial(on_ground, True),
    "in_continuum": _differentiated(in_continuum),
    "flows": flows,
    "noslip": functools.partial(rigid_step, sunk_quadruped, noslip_iterations=2),
    "in_grains": _differentiated(in_grains),
    "queries": _differentiated(rigid_queries, hopper),
    "planning": _differentiated(planning),
    "paths": paths,
    "cooperative_cg": functools.partial(rigid_step, sunk_quadruped, "cooperative", solver="cg"),
    "staged": functools.partial(rigid_step, hopper, "staged", integrator="implicitfast"),
    "workshop": _differentiated(rigid_step, workshop),
    "sensors": functools.partial(rigid_queries, workshop),
    "anatomy": functools.partial(rigid_step, anatomy),
    "heap": _differentiated(rigid_step, heap),
    "vehicle": _differentiated(casadi_example, "vehicle"),
}
