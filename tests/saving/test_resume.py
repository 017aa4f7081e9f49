"""Real simulations through a file."""

import zipfile

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.saving import forms
from tests.saving.more_samples import EVERY, whole
from tests.saving.same import assert_same
from tests.saving.samples import STEPS, gas, robots, step_of


@pytest.mark.parametrize("make", [gas, robots])
def test_a_resumed_run_equals_the_whole_one_bit_for_bit(make, tmp_path):
    start, system = make()
    step = step_of(start)
    half = step(start, system, STEPS)
    ps.save(tmp_path / "half.npz", (half, system))
    assert_same(step(*ps.load(tmp_path / "half.npz"), STEPS), step(start, system, 2 * STEPS))


def test_a_file_from_one_back_end_goes_on_under_another(tmp_path):
    system = rigid.load("cartpole")
    state = rigid.make_state(system, 64, "hanging").replace(ctrl=np.ones((64, 1), np.float32))
    ps.save(tmp_path / "a.npz", (state := rigid.step(state, system, 10), system))
    with ps.backend("xla"):
        found = rigid.step(*ps.load(tmp_path / "a.npz"), 10)
    np.testing.assert_allclose(found.qvel, rigid.step(state, system, 10).qvel, rtol=1e-4)  # float32


def test_a_file_holds_contact_history_by_pair_of_rows(tmp_path):
    start, system = gas()
    state = particles.step(start, system, STEPS)
    ps.save(tmp_path / "a.npz", state)
    with np.load(tmp_path / "a.npz") as file:
        partners, touching, history = (
            file[f"neighbors.pairs.{x}"] for x in ("partners", "touching", "history")
        )
    stretch = {(i, partners[i, k]): history[i, k] for i in range(36) for k in range(touching[i])}

    offsets = np.asarray(state.r)[:, None] - np.asarray(state.r)[None]
    distances = np.linalg.norm(offsets - 6 * np.round(offsets / 6), axis=2)
    assert set(stretch) == set(zip(*np.nonzero((distances > 0) & (distances < 1.01))))
    for (i, j), seen_by_i in stretch.items():
        np.testing.assert_allclose(seen_by_i, -stretch[j, i], atol=1e-6)  # float32, of grains of size 1
    assert np.abs(list(stretch.values())).max() > 1e-4


def test_the_gradient_of_a_state_comes_back_though_it_holds_no_list(tmp_path):
    gradient = jax.grad(lambda state: state.r.sum(), allow_int=True)(gas()[0])
    ps.save(tmp_path / "a.npz", gradient)
    found = ps.load(tmp_path / "a.npz")
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, gradient)
    np.testing.assert_array_equal(found.r, 1)


def test_a_robot_whose_source_was_altered_is_refused(tmp_path):
    ps.save(tmp_path / "a.npz", rigid.load("cartpole"))
    for name, wrong in (("dof_parentid", [1, 0]), ("jnt_type", [2]), ("geom_bodyid", None)):
        with zipfile.ZipFile(tmp_path / "a.npz") as old, zipfile.ZipFile(tmp_path / "b.npz", "w") as new:
            for member in old.namelist():
                if member != f"topology.source.{name}.npy":
                    new.writestr(member, old.read(member))
                elif wrong:
                    with new.open(member, "w") as file:
                        np.save(file, np.int32(wrong))
        with pytest.raises(ValueError, match=r"b\.npz .*(before its parent|jnt_type has shape|geom_bodyid)"):
            ps.load(tmp_path / "b.npz")


def test_frames_of_whole_states_stay_on_the_disk_and_can_be_stepped(tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "_CHUNK", 1)
    start, system = gas()
    final, frames = ps.rollout(particles.step, start, system, 40, EVERY, record=whole, output=tmp_path)
    assert all(isinstance(x, np.memmap) for x in jax.tree.leaves(frames) if x.size)
    third = jax.tree.map(lambda x: jax.numpy.asarray(x[2]), frames)
    assert_same(particles.step(third, system, EVERY), final)
