"""The point of the unit cube at which the surfaces meet the measured values, and how well it is known."""

from typing import NamedTuple

import numpy as np

from pallas_sim.calibration.surfaces import Local, Surfaces

FAR = 4  # standard deviations
_STARTS = 6  # of the search, spread over the worlds that came closest
_WIDE = 0.15  # of the bounds: a standard error with which two either way span most of them
_UNIFORM = 1 / 12  # the variance of a number of which only the bounds are known


class Targets(NamedTuple):
    values: np.ndarray  # (m,)
    errors: np.ndarray  # (m,)

    def scale(self, local: Local) -> np.ndarray:
        """The standard deviations of their differences from the surfaces."""
        return np.sqrt(self.errors**2 + np.diag(local.noise))


class Estimate(NamedTuple):
    point: np.ndarray  # (k,)
    covariance: np.ndarray  # (k, k)
    predicted: np.ndarray  # (m,)
    misfit: np.ndarray  # (m,) in standard deviations
    unknown: np.ndarray  # (directions, k) along which the measurements say nothing
    rival: np.ndarray | None = None  # (k,) a distant point that fits as well


def _closest(start: np.ndarray, surfaces: Surfaces, targets: Targets) -> np.ndarray:
    from scipy.optimize import least_squares  # JAX depends on SciPy, but does not load this part

    scale = targets.scale(surfaces.near(start))

    def misfits(point: np.ndarray) -> np.ndarray:
        # A faint pull to the middle decides wherever the measurements do not.
        return np.concatenate([(surfaces(point)[0] - targets.values) / scale, point - 0.5])

    def slopes(point: np.ndarray) -> np.ndarray:
        return np.concatenate([surfaces(point)[1] / scale[:, None], np.eye(len(point))])

    return least_squares(misfits, start, slopes, bounds=(0, 1), method="dogbox", max_nfev=50).x


def _unknown_directions(local: Local, scale: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Those in which the slopes are slight, or no more than their own noise would make them."""
    slopes = local.slopes / scale[:, None]
    responses, _, directions = np.linalg.svd(slopes)
    signal = ((slopes @ directions.T) ** 2).sum(0)
    # Noise that looks like the response to a stronger direction only turns the two, and so does not count.
    shares = np.stack([(responses[:, d:] ** 2).sum(1) for d in range(len(directions))])
    noise = np.einsum("di,mij,dj,dm->d", directions, local.slope_noise, directions, shares / scale**2)
    by_chance = 1 + 3 / np.sqrt(np.maximum(shares.sum(1), 1))  # two standard deviations of that noise
    variance = np.einsum("di,ij,dj->d", directions, covariance, directions)
    return directions[(signal < by_chance * noise) | (variance > _WIDE**2) | (signal < 1 / _UNIFORM)]


def _estimate_from(start: np.ndarray, surfaces: Surfaces, targets: Targets) -> Estimate:
    point = _closest(_closest(start, surfaces, targets), surfaces, targets)  # again, with the errors there
    local = surfaces.near(point)
    scale = targets.scale(local)
    slopes = np.concatenate([local.slopes / scale[:, None], np.eye(len(point))])
    gain = np.linalg.pinv(slopes)[:, : len(scale)] / scale
    covariance = gain @ (np.diag(targets.errors**2) + local.noise) @ gain.T
    unknown = _unknown_directions(local, scale, covariance)
    return Estimate(
        point=point,
        covariance=covariance + _UNIFORM * unknown.T @ unknown,
        predicted=local.values,
        misfit=(local.values - targets.values) / scale,
        unknown=unknown,
    )


def _starts(points: np.ndarray, misses: np.ndarray) -> list[np.ndarray]:
    """The world that came closest, and then the closest of those that are well apart from the ones before."""
    chosen: list[np.ndarray] = []
    for point in points[np.argsort(misses)]:
        if len(chosen) < _STARTS and all(np.linalg.norm(point - other) > 0.25 for other in chosen):
            chosen.append(point)
    return chosen


def estimate(points: np.ndarray, values: np.ndarray, targets: Targets) -> Estimate:
    """From the measurements `values` (n, m) of the worlds at `points` (n, k)."""
    surfaces = Surfaces(points, values)
    usual = np.sqrt(targets.errors**2 + surfaces.variance + 1e-4 * values.var(0))

    def miss(found: np.ndarray) -> np.ndarray:
        return (((found - targets.values) / usual) ** 2).sum(-1)

    found = [_estimate_from(start, surfaces, targets) for start in _starts(points, miss(values))]
    # Where few worlds have been, anything fits within the errors. So go by the plain differences.
    best = min(
        found, key=lambda x: miss(x.predicted) + 1e-2 * np.median(np.linalg.norm(points - x.point, axis=1))
    )
    for other in found:
        is_apart = (np.abs(other.point - best.point) > FAR * np.sqrt(np.diag(best.covariance)) + 0.02).any()
        if is_apart and miss(other.predicted) < miss(best.predicted) + 1 and np.abs(other.misfit).max() < 2:
            return best._replace(rival=other.point)
    return best
