"""A solver made of public parts gets rollout, check, regrowth, saving and viewing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import toolkit


class Log(toolkit.State):
    """Writes down one number a step."""

    time: jax.Array
    lines: jax.Array

    def buffers(self):
        return [toolkit.Buffer("lines", "length", len(self.lines), self.time, "make_log")]

    def with_room(self, needed):
        return self.replace(lines=jnp.pad(self.lines, (0, 2 * needed["length"] - len(self.lines))))

    def faults(self):
        return ["time runs backwards"] if (self.time < 0).any() else []

    def frame(self):
        return self.replace(lines=None)


class Swarm(toolkit.State):
    r: jax.Array
    met: jax.Array
    near: object
    log: Log


def write(log, _=None):
    return Log(time=log.time + 1, lines=log.lines.at[log.time].set(log.time))


@toolkit.repeats
def shrink(swarm, factor, n=1):
    def once(swarm):
        r = factor * swarm.r
        near = swarm.near.update(r)
        return Swarm(r=r, met=swarm.met + near.count.sum(), near=near, log=write(swarm.log))

    return toolkit.iterate(once, swarm, n)


def make_swarm():
    r = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (40, 2)), jnp.float32)
    log = Log(time=jnp.int32(0), lines=jnp.zeros(4, jnp.int32))
    return Swarm(r=r, met=jnp.int32(0), near=ps.neighbors(r, 0.2, capacity=8), log=log)


def test_rollout_grows_every_buffer_and_the_result_can_be_saved_and_shown(tmp_path):
    start = make_swarm()
    final, frames = ps.rollout(shrink, start, 0.8, 6, every=2, output=tmp_path / "run")
    ps.check(final)
    apart = np.linalg.norm(start.r[:, None] - start.r[None], axis=2)
    assert final.met == sum((apart * 0.8**k < 0.2).sum() - 40 for k in range(1, 7))
    assert final.near.capacity > 8
    assert final.log.lines[:6].tolist() == list(range(6))
    assert (frames.r.shape, frames.near, frames.log.lines) == ((3, 40, 2), None, None)

    ps.save(tmp_path / "swarm.npz", final)
    loaded = ps.load(tmp_path / "swarm.npz", like=[Swarm, Log])
    jax.tree.map(np.testing.assert_array_equal, loaded, final)
    ps.show(frames, {"rad": 0.02}, tmp_path / "swarm.png", size=(32, 32))
    assert (tmp_path / "swarm.png").stat().st_size


def test_check_reports_the_buffers_and_faults_of_inner_states():
    swarm = make_swarm()
    with pytest.raises(ps.SimulationError, match=r"make_log\(..., length=9\)"):
        ps.check(swarm.replace(log=swarm.log.replace(time=jnp.int32(9))))
    with pytest.raises(ps.SimulationError, match="time runs backwards"):
        ps.check(swarm.replace(log=swarm.log.replace(time=jnp.int32(-1))))


def test_a_buffer_that_does_not_grow_ends_the_run():
    class Stubborn(Log):
        def with_room(self, needed):
            return self

    def step(log, _):
        return log.replace(time=log.time + 1)

    with pytest.raises(ValueError, match="made less room"):
        ps.rollout(step, Stubborn(time=jnp.int32(0), lines=jnp.zeros(2)), None, 5)


def test_a_field_cannot_hide_a_method():
    with pytest.raises(TypeError, match="field 'frame'"):

        class Clash(toolkit.State):
            frame: jax.Array


def test_a_state_from_a_script_prints():
    script = {"__name__": "__main__", "toolkit": toolkit}
    exec("class Ball(toolkit.State):\n    rad: float", script)
    assert repr(script["Ball"](rad=0.5)) == "Ball(rad=0.5)"


def test_iterate_takes_a_traced_count_and_has_a_gradient():
    def power(x, n):
        return toolkit.iterate(lambda y: y * x, jnp.float32(1), n)

    np.testing.assert_allclose(jax.jit(power)(1.01, 50), 1.01**50, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(power)(1.01, 50), 50 * 1.01**49, rtol=1e-5)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_keys_outside_the_bins_are_sorted_last(backend):
    with ps.backend(backend):
        order, rank, starts = toolkit.sort_into_bins(np.array([2, -1, 0, 9, 2, 0]), 3)
    assert order.tolist() == [2, 5, 0, 4, 1, 3]
    assert rank[order].tolist() == list(range(6))
    assert starts.tolist() == [0, 2, 2, 4]
