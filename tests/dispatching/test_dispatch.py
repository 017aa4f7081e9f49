"""Choices between implementations. Rivals differ a hundredfold or not at all, so no test depends on noise."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.dispatching import steps
from pallas_sim.dispatching.race import winner
from pallas_sim.rigid.loading.mjcf import read_model
from tests.rigid.oracle import assert_close, state_of, trajectory

X = np.linspace(0, 1, 50, dtype=np.float32)


@pytest.fixture(autouse=True)
def own_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_SIM_CACHE_DIR", str(tmp_path))


def quick(x):
    return 2 * x


def slow(x):
    return 2 * x + 1e-30 * lax.fori_loop(0, 30_000, lambda _, y: jnp.sin(y), x)


def wrong(x):
    return 3 * x


def broken(x):
    raise RuntimeError("out of order")


def choices(f):
    return [choice for choice in ps.dispatch.choices() if choice.function == f.name]


@pytest.mark.smoke
def test_the_fastest_is_found_under_jit_and_kept_on_disk():
    f = ps.dispatch(slow, quick, name="twice")
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: f(x).sum()))(X), 2)
    (choice,) = choices(f)
    assert (choice.chosen, choice.source, choice.geometry) == ("quick", "timed", "float32[50]")
    assert choice.seconds["slow"] > choice.seconds["quick"]

    again = ps.dispatch(slow, quick, name="twice")
    again(X), again(X[:7])
    assert sorted(choice.source for choice in choices(again)) == ["disk", "timed", "timed"]


def test_those_that_fail_or_disagree_are_dropped_with_a_warning():
    f = ps.dispatch(broken, slow, wrong)
    with pytest.warns(UserWarning) as caught:
        np.testing.assert_allclose(f(X), 2 * X, atol=1e-20)
    assert "RuntimeError: out of order" in str(caught[0].message)
    assert "disagrees with 'slow'" in str(caught[1].message)
    with pytest.raises(RuntimeError, match="out of order"):
        ps.dispatch(broken, broken)(X)


def test_implementations_may_capture_traced_values_and_branch_on_python_floats():
    assert jax.grad(lambda k: ps.dispatch(lambda x: x * k, lambda x: k * x)(2 * np.ones(())))(1.0) == 2
    f = ps.dispatch(
        {"branching": lambda x, k: slow(x) if k > 0 else x, "quick": lambda x, k: quick(x) if k > 0 else x}
    )
    np.testing.assert_array_equal(f(X, k=0.1), 2 * X)
    assert choices(f)[-1].chosen == "quick"


def test_conditions_examples_and_the_budget():
    f = ps.dispatch({"long": (slow, lambda x: len(x) > 10), "short": (wrong, lambda x: len(x) < 5)})
    np.testing.assert_array_equal(f(X[:3]), 3 * X[:3])
    with pytest.raises(ValueError, match=r"none that applies to float32\[7\]"):
        f(X[:7])

    on_zeros = ps.dispatch(
        {"zeros": slow, "wrong": wrong}, example=lambda x: (np.zeros_like(x) - 1e-3,), tolerance=1
    )
    np.testing.assert_array_equal(jax.jit(on_zeros)(X), 3 * X)

    hurried = ps.dispatch(slow, quick, name="hurried", budget=0)
    hurried(X)
    assert choices(hurried)[0].dropped == {"quick": "not tried within the time budget"}
    assert ps.dispatch.tune(hurried, X).chosen == "quick"


def test_a_pin_overrides_the_choice_even_of_a_compiled_function(monkeypatch):
    f = ps.dispatch(quick, wrong, name="pinned")
    with ps.dispatch.pin():
        compiled = jax.jit(f)
        np.testing.assert_array_equal(compiled(X), 2 * X)
        with ps.dispatch.pin({"pinned": "wrong"}):
            np.testing.assert_array_equal(compiled(X), 3 * X)
    monkeypatch.setenv("PALLAS_SIM_PIN", "first, pinned = wrong")
    np.testing.assert_array_equal(f(X), 3 * X)
    assert {choice.source for choice in choices(f)} == {"pinned"}
    with (
        pytest.raises(ValueError, match=r"\['quick', 'wrong'\].*pinned to 'quik'"),
        ps.dispatch.pin("pinned=quik"),
    ):
        f(X)
    with (
        pytest.raises(ValueError, match="no dispatched function 'pined'"),
        ps.dispatch.pin({"pined": "quick"}),
    ):
        f(X)


def test_within_noise_the_first_stays():
    rng = np.random.default_rng(0)

    def wins(gain):
        races = (
            {"a": rng.lognormal(0, 0.05, 15), "b": rng.lognormal(0, 0.05, 15) / gain} for _ in range(200)
        )
        return np.mean([winner(samples) == "b" for samples in races])

    assert wins(1) < 0.03
    assert wins(1.15) > 0.97


@pytest.mark.parametrize("form", ["single", "staged"])
def test_every_form_of_the_rigid_step_matches_mujoco(form):
    model = read_model("quadruped")
    system, snapshots = rigid.load(model), trajectory(model, count=7, every=30)
    with ps.dispatch.pin({"rigid.step": form}):
        after = rigid.step(state_of(system, snapshots), system)
    for qvel, now in zip(after.qvel, snapshots):
        mujoco.mj_step(model, now)
        assert_close(qvel, now.qvel, "qvel", 1e-4)  # float32
    assert after.ncon.sum() == sum(now.ncon for now in snapshots) > 0


@pytest.mark.parametrize(
    ("former", "present"),
    [("narrow", "fused"), ("wide", "fused"), ("staged_batch_last", "staged"), ("mosaic_gpu", "fused")],
)
def test_a_pin_may_name_a_form_that_is_gone(former, present):
    system = rigid.load("cartpole")
    with ps.dispatch.pin({"rigid.step": former}):
        assert rigid.step._dispatcher.chosen(rigid.make_state(system), system) == present


def test_only_a_long_rollout_times_the_forms_of_a_step(monkeypatch):
    system = particles.make_system(1e-3, [0, 0], [12, 12], particles.Hooke(kn=1e3))
    rng = np.random.default_rng(0)
    r = np.indices((11, 11)).reshape(2, -1).T * 12 / 11
    state = particles.make_state(system, r=r, v=rng.normal(size=r.shape), rad=0.5, mass=1.0)

    def run():
        final, _ = ps.rollout(particles.step, state, system, 256, every=32)
        (choice,) = (x for x in ps.dispatch.choices() if "grains (121, 2)" in x.geometry)
        return final, choice

    short, choice = run()
    assert choice.source == "first"
    monkeypatch.setattr(steps, "_SHARE", 1e9)
    long, choice = run()
    assert (choice.source, set(choice.seconds)) == ("timed", {"usual", "sap"})
    np.testing.assert_allclose(long.r, short.r, atol=1e-4)
