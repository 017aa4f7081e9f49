"""A sharded batch stays on its devices, and gives what one device gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import pallas_sim as ps
from pallas_sim import mpm, particles, rigid
from pallas_sim.casadi import examples
from tests.particles.scenes import random_scene

COLLECTIVE = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
rng = np.random.default_rng(0)


def mesh_of(kind, **sizes):
    sizes = sizes or {"batch": 4}
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu")
    )


def sharded(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, jax.P(*(spec or ("batch",)))))


def run(f, *args):
    """The results, and the kinds of collective that made them."""
    compiled = jax.jit(f).lower(*args).compile()
    return compiled(*args), set(re.findall(COLLECTIVE, compiled.as_text()))


def assert_split(tree, parts=4):
    for x in jax.tree.leaves(tree):
        assert not x.size or x.addressable_shards[0].data.size * parts == x.size


def assert_close(got, expected, tolerance=0):
    def compare(a, b):
        np.testing.assert_allclose(np.asarray(a), b, rtol=0, atol=tolerance * np.abs(b * 1.0).max(initial=0))

    jax.tree.map(compare, got, expected)


def spring(x, j, table):
    return jnp.sin(x * table[j]).sum() * x


def spring_args(count):
    return (
        np.float32(rng.normal(size=(count, 3))),
        np.int32(rng.integers(0, 50, count)),
        jnp.ones((50, 3)) * 0.7,
    )


@pytest.mark.smoke
@kinds
def test_a_kernel_and_its_gradient(kind):
    mesh, (x, j, table) = mesh_of(kind), spring_args(52)
    own, kernel = sharded((x, j), mesh), ps.kernel(spring, (0, 0, None))
    y, collectives = run(kernel, *own, table)
    assert not collectives
    assert_split(y)
    assert_close(y, jax.vmap(spring, (0, 0, None))(x, j, table), 1e-6)
    assert_split(kernel(*own, table))  # outside jit too

    def gradient(f):
        return jax.grad(lambda x, j, table: (f(x, j, table) ** 2).sum(), (0, 2))

    with jax.set_mesh(mesh):
        (by_x, by_table), collectives = run(gradient(kernel), *own, table)
    assert collectives == {"all-reduce"}
    assert_split(by_x)
    assert_close((by_x, by_table), gradient(jax.vmap(spring, (0, 0, None)))(x, j, table), 1e-5)


@kinds
def test_a_kernel_that_captures_an_array(kind):
    mesh, (x, j, _) = mesh_of(kind), spring_args(52)
    with jax.set_mesh(mesh):
        y = jax.jit(lambda table, j: ps.kernel(lambda k: 2 * table[k])(j))(
            sharded(x, mesh, None), sharded(j, mesh)
        )
    assert_close(y, 2 * x[j])


def test_a_kernel_inside_shard_map():
    mesh, (x, j, table) = mesh_of(AxisType.Auto), spring_args(52)

    def loss(f, table):
        def local(x, j, table):
            return jax.lax.fori_loop(0, 2, lambda _, x: f(x, j, table) + ps.kernel(lambda k: x[k])(j % 13), x)

        specs = jax.P("batch"), jax.P("batch"), jax.P()
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[0])(x, j, table).sum()

    got, expected = (
        jax.jit(jax.value_and_grad(lambda t, f=f: loss(f(spring, (0, 0, None)), t)))(table)
        for f in (ps.kernel, jax.vmap)
    )
    assert_close(got, expected, 1e-5)


@kinds
@pytest.mark.parametrize(("layout", "count"), [("batch_last", 6), ("blocks", 128), ("blocks", 70)])
def test_layouts_on_one_axis_of_a_larger_mesh(kind, layout, count):
    """Tiles that do not split evenly are gathered, and still give the right result."""
    mesh, (x, j, table) = mesh_of(kind, other=2, batch=2), spring_args(count)

    def twice(x, j):
        return ps.kernel(spring, (0, 0, None))(ps.kernel(jnp.cos, out_layout=layout)(x), j, table)

    y, collectives = run(twice, *sharded((x, j), mesh))
    assert_close(y, jax.vmap(spring, (0, 0, None))(np.cos(x), j, table), 1e-5)
    assert bool(collectives) == (count == 70)


@kinds
def test_robots(kind):
    mesh, system = mesh_of(kind), rigid.load("cartpole")
    state = rigid.make_state(system, 20)
    state = state.replace(qvel=jnp.float32(rng.normal(size=state.qvel.shape)))
    after, collectives = run(lambda state, system: rigid.step(state, system, 3), sharded(state, mesh), system)
    assert not collectives
    assert_split((after.qpos, after.qvel, after.time))
    assert_close(after, rigid.step(state, system, 3))


@pytest.mark.slow
@kinds
def test_the_gradient_of_a_robots_masses_is_summed_over_devices(kind):
    mesh, system = mesh_of(kind), rigid.load("cartpole")
    state = rigid.make_state(system, 20)
    state = state.replace(qvel=jnp.float32(rng.normal(size=state.qvel.shape)))
    gradient = jax.grad(lambda mass, state: rigid.step(state, system.replace(body_mass=mass), 3).qvel.sum())
    with jax.set_mesh(mesh):
        got, collectives = run(gradient, system.body_mass, sharded(state, mesh))
    assert collectives == {"all-reduce"}
    assert_close(got, gradient(system.body_mass, state), 1e-5)


def worlds():
    state, system = random_scene(0, [6.0, 6.0], True, count=40)
    return jax.vmap(lambda k: state.replace(v=state.v * k))(jnp.arange(1.0, 9.0)), system


def step_worlds(states, system):
    return jax.vmap(lambda state: particles.step(state, system, 20))(states)


@kinds
def test_particle_worlds(kind):
    mesh, (states, system) = mesh_of(kind), worlds()
    after, collectives = run(step_worlds, sharded(states, mesh), system)
    assert not collectives
    assert_split((after.r, after.neighbors))
    assert_close(after.v, jax.jit(step_worlds)(states, system).v, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_the_gradient_of_a_law_is_summed_over_worlds_and_devices(way):
    mesh, (states, system) = mesh_of(AxisType.Explicit if way == "explicit" else AxisType.Auto), worlds()

    def gradient(step, states):
        return jax.jit(jax.grad(lambda law, states: (step(states, system.replace(law=law)).v ** 2).sum()))(
            system.law, states
        )

    expected, step = gradient(step_worlds, states), step_worlds
    if way == "shard_map":
        step = jax.shard_map(
            step_worlds, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch")
        )
    with jax.set_mesh(mesh):
        assert_close(gradient(step, sharded(states, mesh)), expected, 1e-4)


@kinds
def test_casadi_samples(kind):
    mesh, q = mesh_of(kind), np.float32(rng.uniform(-3, 3, (40, 4)))
    arm = ps.from_casadi(examples.arm(), batch_inputs=["q"])
    results, collectives = run(arm, sharded(q, mesh), examples.ARM_LINKS)
    assert not collectives
    assert_split(results)
    assert_close(results, arm(q, examples.ARM_LINKS))


@kinds
def test_a_rollout_keeps_its_frames_sharded(kind):
    mesh, system = mesh_of(kind), rigid.load("cartpole")
    state = rigid.make_state(system, 20)
    state = state.replace(qvel=jnp.float32(rng.normal(size=state.qvel.shape)))
    final, frames = ps.rollout(rigid.step, sharded(state, mesh), system, 6, every=3)
    ps.check(final)
    assert_split((final.qpos, frames.qpos))
    assert_close(final.qpos, rigid.step(state, system, 6).qpos)


@pytest.mark.slow
def test_gradients_of_a_batch_of_continua_on_an_explicit_mesh():
    sand = mpm.Sand(young=3e4, poisson=0.3, friction_angle=0.5)
    system = mpm.make_system(5e-4, [0, 0], [0.4, 0.4], 0.02, sand, [0, -9.81], [mpm.Plane([0, 0.02], [0, 1])])
    state = mpm.make_state(system, *mpm.fill(system, [0.1, 0.02], [0.2, 0.1]), 1500.0)

    def fall(young):
        return mpm.step(state, system.replace(material=sand.replace(young=young)), 10).v[:, 1].mean()

    young, mesh = jnp.linspace(3e4, 4e4, 4), mesh_of(AxisType.Explicit)
    expected = jax.vmap(jax.grad(fall))(young)
    with jax.set_mesh(mesh):
        for slopes in (jax.vmap(jax.grad(fall)), jax.grad(lambda x: jax.vmap(fall)(x).sum())):
            np.testing.assert_allclose(jax.jit(slopes)(sharded(young, mesh)), expected, rtol=1e-4)
