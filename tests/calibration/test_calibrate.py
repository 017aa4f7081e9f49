"""Fits to cheap noisy functions, whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.calibration.estimates import Targets, estimate
from pallas_sim.health import Buffer, Monitored
from pallas_sim.pytree import Struct

BOUNDS = {"a": (0.1, 0.9), "b": (0.02, 0.5)}


def bent(a, b):
    return np.array([30 * a * b / np.sqrt(a * b + 0.03) + 20 * a * a, 25 * np.tanh(3 * b + a)])


def kinked(a, b):
    return np.array([min(100 * a, 35 + 80 * b) + 3 * b, 20 * (b * a**0.6) ** 0.3])


def noisy(response, noise=0.5, seed=0):
    """An experiment in NumPy, whose two measurements err together."""
    rng = np.random.default_rng(seed)
    mixing = noise * np.array([[1, 0], [0.6, 0.8]])
    return lambda params, _: dict(zip("xy", response(**params) + mixing @ rng.normal(size=2)))


def fitted(response, truth=(0.3, 0.15), noise=0.5, **options):
    measured = dict(zip("xy", response(*truth)))
    return ps.calibrate(noisy(response, noise), measured, BOUNDS, batch=False, **options)


@pytest.mark.filterwarnings("ignore:the (measurements|fit)")
@pytest.mark.parametrize(
    ("response", "noise", "error", "trials"),
    [
        (bent, 0.5, 0.1, 20),
        *(
            pytest.param(response, noise, error, 40, marks=pytest.mark.slow)
            for response, noise, error in (
                (bent, 0.5, 0),
                (bent, 0.02, 0),
                (bent, 0.2, 0.2),
                (kinked, 0.3, 0),
            )
        ),
    ],
)
def test_the_stated_errors_are_the_true_ones(response, noise, error, trials):
    rng, misses = np.random.default_rng(5), []
    for seed in range(trials):
        truth = rng.uniform([0.2, 0.08], [0.5, 0.3])
        measured = dict(zip("xy", response(*truth) + error * rng.normal(size=2)))
        experiment, errors = noisy(response, noise, seed), {"x": error, "y": error}
        fit = ps.calibrate(experiment, measured, BOUNDS, errors, seed=seed, batch=False)
        if not fit.problems:
            misses.append((np.array([*fit.params.values()]) - truth) / [*fit.errors.values()])
    print(len(misses), np.sqrt(np.mean(np.square(misses))), np.mean(np.abs(misses) < 2))
    assert len(misses) >= 0.8 * trials
    # Honest errors give 1 and 95%. The margins are about three standard errors for 20 trials.
    assert 0.6 < np.sqrt(np.mean(np.square(misses))) < 1.4
    assert np.mean(np.abs(misses) < 2) > 0.85


def test_a_line_gets_the_covariance_of_least_squares_with_bounds_of_any_sign():
    x = np.linspace(0, 1, 8)

    def line(params, key):
        return {"y": params["offset"] + params["slope"] * x, "unused": jax.random.uniform(key)}

    fit = ps.calibrate(line, {"y": 2 * x - 1}, {"offset": (-5, 0), "slope": (-9, 9)}, {"y": 0.1})
    terms = np.stack([x**0, x], 1)
    np.testing.assert_allclose([*fit.params.values()], [-1, 2], atol=1e-3)
    np.testing.assert_allclose(fit.covariance, 0.01 * np.linalg.inv(terms.T @ terms), rtol=2e-3)
    np.testing.assert_allclose(fit.predicted["y"], 2 * x - 1, atol=1e-3)
    assert len(set(fit.found["unused"])) == 64 and str(fit).startswith("offset = -1")


def test_noise_that_measurements_share_does_not_average_out():
    rng = np.random.default_rng(0)
    points = rng.random((200, 1))
    values = np.tile(10 * points + 0.5 * rng.normal(size=(200, 1)), (1, 9))
    found = estimate(points, values, Targets(values=np.full(9, 5.0), errors=np.zeros(9)))
    assert 0.9 < np.sqrt(found.covariance[0, 0]) / (0.05 / np.sqrt(200)) < 1.6  # as if there were one


def test_without_noise_it_converges():
    fit = fitted(bent, noise=0)
    np.testing.assert_allclose([*fit.params.values()], [0.3, 0.15], rtol=1e-4)


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.filterwarnings("ignore:. has stopped", "ignore:the fit has not")
def test_parameters_that_act_only_together_are_reported(noise):
    with pytest.warns(UserWarning, match="cannot tell a and b apart"):
        fit = fitted(lambda a, b: np.array([30 * (a * b) ** 0.3, 10 * np.log(a * b)]), noise=noise)
    assert fit.errors == {"a": np.inf, "b": np.inf} and "cannot tell" in str(fit)


def test_one_measurement_cannot_give_two_parameters():
    with pytest.warns(UserWarning, match="cannot tell a and b apart"):
        ps.calibrate(noisy(bent), {"y": 16}, BOUNDS, batch=False)


def test_a_parameter_without_effect_is_named_and_the_other_still_found():
    with pytest.warns(UserWarning, match="do not determine b:"):
        fit = fitted(lambda a, b: np.array([30 * a, 10 * a * a]), noise=0.1)
    assert abs(fit.params["a"] - 0.3) < 3 * fit.errors["a"] < 0.03


def test_a_precise_measurement_does_not_hide_what_a_rough_one_tells():
    rng = np.random.default_rng(0)

    def experiment(params, _):
        return {"x": np.tanh(3 * params["a"]), "y": np.log(params["b"]) + 0.05 * rng.normal()}

    fit = ps.calibrate(experiment, {"x": np.tanh(0.9), "y": np.log(0.15)}, BOUNDS, batch=False)
    assert not fit.problems
    np.testing.assert_allclose([*fit.params.values()], [0.3, 0.15], rtol=0.03)


def test_two_separate_answers_are_reported():
    with pytest.warns(UserWarning, match=r"cannot tell this fit from another, with a = -?0\.(49|5)"):
        ps.calibrate(lambda p, _: {"x": p["a"] ** 2}, {"x": 0.25}, {"a": (-1, 1)}, {"x": 0.01}, batch=False)


def test_an_answer_beyond_the_bounds_is_reported_and_no_world_is_run_there():
    with pytest.warns(UserWarning) as caught:
        fit = fitted(bent, truth=(1.2, 0.15))
    assert "a has stopped at its upper bound, 0.9" in str(fit) and "does not reproduce" in str(fit)
    assert len(caught) == len(fit.problems)
    assert all(
        low <= fit.tried[name].min() < fit.tried[name].max() <= high for name, (low, high) in BOUNDS.items()
    )


def test_worlds_that_fail_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"\d of 64 worlds gave measurements that are not finite"):
        fit = fitted(lambda a, b: bent(a, b) * (np.nan if a > 0.6 else 1), noise=0.05)
    np.testing.assert_allclose([*fit.params.values()], [0.3, 0.15], rtol=0.01)
    with pytest.raises(ps.SimulationError, match="16 of 16 worlds"):
        ps.calibrate(lambda *_: {"x": np.nan}, {"x": 1}, BOUNDS, batch=False)


class Bag(Struct, Monitored):
    needed: jax.Array

    def _buffers(self):
        return [Buffer("things", "room", 3, self.needed)]


@pytest.mark.parametrize("batch", [True, False])
def test_an_ensemble_gives_each_world_its_parameters_and_checks_its_state(batch):
    def experiment(params, key):
        return {"x": params["a"] * params["b"], "noise": jax.random.normal(key, (2,))}, Bag(
            jnp.int32(params["a"])
        )

    found = ps.ensemble(experiment, {"a": [1, 2, 3], "b": 2}, 3, batch=batch)
    assert found["x"].tolist() == [2, 4, 6] and len(np.unique(found["noise"])) == 6
    with pytest.raises(ps.SimulationError, match=r"in the world with a = 4.0, b = 2.0:\noverflow"):
        ps.ensemble(experiment, {"a": [1, 4, 3], "b": 2}, 3, batch=batch)


def test_an_ensemble_keeps_float64_and_shares_no_key_with_a_fit(x64):
    def experiment(params, key):
        return {"x": params["a"] + 1e-12, "noise": jax.random.uniform(key)}

    found = ps.ensemble(experiment, {"a": 1}, 16)
    np.testing.assert_allclose(found["x"] - 1, 1e-12, rtol=1e-3)
    assert not set(found["noise"]) & set(ps.calibrate(experiment, {"x": 1}, {"a": (0, 3)}).found["noise"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {"a": (1, 0)}}, r"bounds\['a'\] is \(1, 0\) but must be \(lowest, highest\)"),
        ({"bounds": {"a": (0, np.inf)}}, "must be finite"),
        ({"bounds": [(0, 1)]}, "must be a dict by name"),
        ({"measured": {"z": 1}}, "measured has 'z', but the experiment returns ..x"),
        ({"measured": {"x": [1, 2]}}, "of repeated measurements give the mean"),
        ({"errors": {"y": 1}}, "errors has 'y'"),
        ({"errors": {"x": -1}}, "must be zero or more"),
        ({"worlds": 3}, "at least 5"),
        ({"rounds": 1}, "at least 2"),
        ({"experiment": lambda params, _: params["a"]}, "must return a dict of measurements"),
        ({"experiment": lambda params, _: {"x": float(params["a"])}}, "give batch=False"),
    ],
)
def test_bad_input_is_named(change, message):
    usual = {
        "experiment": lambda params, _: {"x": params["a"]},
        "measured": {"x": 1},
        "bounds": {"a": (0, 2)},
    }
    with pytest.raises((ValueError, TypeError), match=message):
        ps.calibrate(**usual | change)


def test_a_fit_is_saved_and_opens_by_itself(tmp_path):
    fit = fitted(bent)
    ps.save(tmp_path / "fit.npz", fit)
    again = ps.load(tmp_path / "fit.npz")
    assert repr(again) == repr(fit)
    np.testing.assert_array_equal(again.found["x"], fit.found["x"])
