"""Fits parameters to bulk measurements, in rounds of worlds that close in on the answer."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pallas_sim import checks
from pallas_sim.calibration.ensembles import Experiment, Runner, keys_of
from pallas_sim.calibration.estimates import FAR, Estimate, estimate
from pallas_sim.calibration.problem import Bounds, Measured
from pallas_sim.health import SimulationError

_SPREAD = 3  # standard errors: how widely the next round's worlds are scattered
_WIDEST, _SHRINKAGE = 0.3, 4  # of that scatter: its share of the bounds, and the most it falls in a round
_INVOLVED = 0.03  # the least square of a parameter's part in a direction that is unknown


@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """The result of `calibrate`. It prints as a short report.

    Attributes:
        params: the fitted value of each parameter, by name.
        errors: the standard error of each, from those of the measurements and the scatter between worlds.
            It is infinite for a parameter that the measurements do not determine.
        covariance: (k, k) of the parameters, in the order of `bounds`.
        predicted: the mean of each measurement at the fitted values, by name.
        problems: a sentence for each reason not to trust the fit; empty if there is none.
        tried: each parameter by name, with (worlds,) its value in every world that was run.
        found: each measurement by name, with a row for each of those worlds.
    """

    params: dict[str, float]
    errors: dict[str, float]
    covariance: np.ndarray
    predicted: dict[str, Any]
    problems: tuple[str, ...]
    tried: dict[str, np.ndarray]
    found: dict[str, np.ndarray]

    def __repr__(self) -> str:
        lines = [f"{name} = {x:.4g} +- {self.errors[name]:.2g}" for name, x in self.params.items()]
        return "\n".join([*lines, *self.problems])


def calibrate(
    experiment: Experiment,
    measured: Mapping[str, Any],
    bounds: Mapping[str, tuple[float, float]],
    errors: Mapping[str, Any] | None = None,
    *,
    worlds: int = 16,
    rounds: int = 4,
    seed: int = 0,
    batch: bool = True,
) -> Fit:
    """Finds the parameters at which an experiment gives the measured values on average. It needs no gradient.

    Each round runs a batch of worlds, each with other parameters and another random key. The first covers the
    bounds, and the later ones surround the best fit so far. SciPy's `least_squares` finds that on a smooth
    surface through all results. It warns of each of the result's `problems`.

    Args:
        experiment: a function `experiment(params, key)` that runs one world. It gets a dict of numbers and a
            key of `jax.random`, with which it should vary its start. It returns a dict of measurements,
            each a number or an array. Final states may follow in a tuple, and then pass through `check`.
        measured: the values to reproduce, by the names that the experiment gives them.
        bounds: (lowest, highest) for each parameter, by name. No world is run outside them.
        errors: the standard error of each measured value, by name. One that has none is taken as exact.
        worlds: in each round. Errors fall with the root of their number.
        rounds: how many, at least 2.
        seed: of the keys and of the choice of parameters.
        batch: whether the worlds run under `jax.jit` and `jax.vmap`. Otherwise the experiment is called for
            one after another, with Python numbers.

    Returns:
        The parameters, with their uncertainty.

    Raises:
        SimulationError: a state that the experiment has returned fails `check`, or too few worlds give
            finite measurements.
    """
    runner, box, wanted = Runner(experiment, batch), Bounds.of(bounds), Measured.of(measured, errors)
    checks.require_count("worlds", worlds, _fewest_worlds(box))
    checks.require_count("rounds", rounds, 2)
    keys, rng = keys_of(seed, 1, rounds * worlds).reshape(rounds, worlds), np.random.default_rng(seed)

    points, results = np.zeros((0, len(box.names))), []
    best: Any = None
    for k in range(rounds):
        even = _spread_evenly(worlds, len(box.names), rng)
        new = even if best is None else _around(best, even, least=_WIDEST / _SHRINKAGE**k)
        results.append(runner(box.named(new), keys[k]))
        points = np.concatenate([points, new])
        found = {name: np.concatenate([x[name] for x in results]) for name in results[0]}
        before, best = best, _best(points, wanted.table(found), box, wanted)

    assert best is not None and before is not None
    problems = (
        *_failures(points, wanted.table(found), box),
        *_ambiguities(best, box),
        *_shortfalls(best, box, wanted),
        *_unrest(before, best, least=_WIDEST / _SHRINKAGE ** (rounds - 1)),
    )
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    covariance = best.covariance * np.outer(*[box.slopes(best.point)] * 2)
    is_unknown = (best.unknown**2).sum(0) > _INVOLVED
    return Fit(
        params=dict(zip(box.names, box.values(best.point).tolist())),
        errors=dict(zip(box.names, np.where(is_unknown, np.inf, np.sqrt(np.diag(covariance))).tolist())),
        covariance=covariance,
        predicted=wanted.named(best.predicted),
        problems=problems,
        tried=box.named(points),
        found=found,
    )


def _fewest_worlds(box: Bounds) -> int:
    """For a plane, and the scatter about it."""
    return len(box.names) + 4


def _spread_evenly(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    from scipy.stats import qmc  # JAX depends on SciPy, but does not load this part

    return qmc.Halton(size, seed=rng).random(count)


def _scatter(best: Estimate, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations of the next round's worlds, and as columns the directions that they are in."""
    variances, directions = np.linalg.eigh(best.covariance)
    return np.clip(_SPREAD * np.sqrt(np.abs(variances)), least, _WIDEST), directions


def _around(best: Estimate, even: np.ndarray, least: float) -> np.ndarray:
    widths, directions = _scatter(best, least)
    points = best.point + (np.sqrt(12) * (even - 0.5) * widths) @ directions.T
    return 1 - np.abs(1 - points % 2)  # mirrored at the bounds


def _best(points: np.ndarray, table: np.ndarray, box: Bounds, wanted: Measured) -> Estimate:
    finite = np.isfinite(table).all(1)
    if finite.sum() < _fewest_worlds(box):
        raise SimulationError(next(_failures(points, table, box)))
    return estimate(points[finite], table[finite], wanted.targets)


# What a user must be told


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _described(point: np.ndarray, box: Bounds) -> str:
    return _listed([f"{name} = {x:.4g}" for name, x in zip(box.names, box.values(point))])


def _failures(points: np.ndarray, table: np.ndarray, box: Bounds) -> Iterator[str]:
    if (failed := ~np.isfinite(table).all(1)).any():
        yield (
            f"{failed.sum()} of {len(failed)} worlds gave measurements that are not finite and were left "
            f"out, the first with {_described(points[failed][0], box)}; narrow the bounds, or shorten the "
            "time step"
        )


def _ambiguities(best: Estimate, box: Bounds) -> Iterator[str]:
    shares = (best.unknown**2).sum(0)
    idle = [name for name, share in zip(box.names, shares) if share > 1 - _INVOLVED]
    tied = [name for name, share in zip(box.names, shares) if _INVOLVED < share <= 1 - _INVOLVED]
    if idle:
        yield (
            f"the measurements do not determine {_listed(idle)}: within the bounds, any effect is lost in "
            "their errors and in the scatter between worlds; add a more sensitive measurement, or more worlds"
        )
    if len(best.unknown) > len(idle):
        yield (
            f"the measurements cannot tell {_listed(tied or box.names)} apart: a change in one makes up for "
            "a change in another; add a measurement that responds to them differently, or fix one of them"
        )
    if best.rival is not None and not len(best.unknown):
        yield (
            f"the measurements cannot tell this fit from another, with {_described(best.rival, box)}; add a "
            "measurement that differs between them, or narrow the bounds to one"
        )


def _shortfalls(best: Estimate, box: Bounds, wanted: Measured) -> Iterator[str]:
    for name, place, value in zip(box.names, best.point, box.values(best.point)):
        if not 1e-6 < place < 1 - 1e-6:
            side = "lower" if place < 0.5 else "upper"
            yield f"{name} has stopped at its {side} bound, {value:.4g}; widen that if it may lie beyond"
    worst = np.abs(best.misfit).argmax()
    if (misfit := abs(best.misfit[worst])) > FAR:
        yield (
            f"the fit does not reproduce {wanted.labels[worst]}: it gives {best.predicted[worst]:.5g} for "
            f"{wanted.targets.values[worst]:.5g}, which is {misfit:.0f} standard errors off, so its own "
            "errors are too small; check the units, the bounds, `errors` and the model"
        )


def _unrest(before: Estimate, best: Estimate, least: float) -> Iterator[str]:
    widths, directions = _scatter(before, least)
    if (np.abs((best.point - before.point) @ directions) > np.sqrt(3) * widths).any():
        yield "the fit has not settled: it lies beyond the worlds of the last round; give it more rounds"
