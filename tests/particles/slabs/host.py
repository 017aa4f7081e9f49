"""One of two processes that jax.distributed joins. Arguments: the port, its number, its jobs."""

import os
import sys

import jax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]), coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}"
)

import numpy as np  # noqa: E402

import pallas_sim as ps  # noqa: E402
from pallas_sim import particles  # noqa: E402
from pallas_sim.health import on_host  # noqa: E402
from tests.particles.slabs.beds import assert_same, bed  # noqa: E402

EDGES = [1.5, 9, 11]


def slabs():
    state, system = bed([24.0, 6.0])
    after = particles.step(particles.split(state, system, edges=EDGES, rows=192, halo=32), system, 150)
    ps.check(after)
    assert not after.row.is_fully_addressable
    assert_same(particles.join(after), particles.step(state, system, 150))


def batch():
    mesh, x = jax.sharding.Mesh(np.array(jax.devices()), ("batch",)), np.linspace(0, 1, 12)
    own = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("batch")), lambda at: x[at])
    wave = ps.kernel(lambda x, k: jax.numpy.sin(k * x), (0, None))
    np.testing.assert_allclose(on_host(jax.jit(wave)(own, 2.0)), np.sin(2 * x), atol=1e-14)
    slope = jax.jit(jax.grad(lambda k, x: wave(x, k).sum()))(2.0, own)
    np.testing.assert_allclose(on_host(slope), x @ np.cos(2 * x), atol=1e-13)


def saved():
    mesh, x = jax.sharding.Mesh(np.array(jax.devices()), ("batch",)), -np.arange(12.0)
    own = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("batch")), lambda at: x[at])
    folder = os.environ["SHARED_FOLDER"] + "/run"
    ps.rollout(jax.numpy.multiply, own, 2.0, 20, output=folder)
    final, frames = ps.rollout(jax.numpy.multiply, own, 2.0, 40, output=folder, resume=True)
    assert not final.is_fully_addressable and np.signbit(np.load(f"{folder}/checkpoint.npz")["state"]).all()
    np.testing.assert_array_equal(frames, 2.0 ** np.arange(1, 41)[:, None] * x)


def local_grains():
    """Neither process gives the other's grains, and the rollout has to make room."""
    whole, system = bed([24.0, 6.0])
    upper = np.asarray(whole.r[:, 0] >= EDGES[1])

    def state_of(rows):
        return particles.make_state(system, whole.r[rows], whole.rad[rows], 1.0, whole.v[rows])

    own = state_of(np.flatnonzero(upper == jax.process_index()))
    start = particles.split(own, system, axis=0, edges=EDGES, rows=80, local=True)
    final, _ = ps.rollout(particles.step, start, system, 100, every=50)
    expected = particles.step(state_of(np.argsort(upper, stable=True)), system, 100)
    assert final.row.shape[1] > 80
    assert_same(particles.join(final).replace(ID=expected.ID), expected)


for job in sys.argv[3:]:
    globals()[job]()
    print(job, "agrees")
