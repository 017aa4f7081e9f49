"""Smooth surfaces through noisy measurements, with their uncertainty.

Each is a cubic smoothing spline: a plane plus a Gaussian process whose covariance is the distance cubed.
So its errors allow for bends between the worlds, as well as for their scatter. How much there is of each
is found by restricted maximum likelihood.

Parameters are scaled to the unit cube here. k counts them, m the measurements and n the worlds.
"""

from typing import NamedTuple

import numpy as np

_BENDS = np.geomspace(1e-2, 1e13, 76)  # the variance of the process, over that of the scatter
_RESOLUTION = 2e-7  # of a float32 measurement


class Local(NamedTuple):
    """The surfaces near one point."""

    values: np.ndarray  # (m,)
    slopes: np.ndarray  # (m, k)
    noise: np.ndarray  # (m, m) the covariance of the values
    slope_noise: np.ndarray  # (m, k, k) that of each one's slopes


class Surfaces:
    """Through `values` (n, m) at `points` (n, k)."""

    def __init__(self, points: np.ndarray, values: np.ndarray) -> None:
        self.points, self.values = points, values
        self.cubes = np.linalg.norm(points[:, None] - points[None], axis=2) ** 3
        plane = np.column_stack([np.ones(len(points)), points])
        self.plane_fit = np.linalg.pinv(plane)

        # In these contrasts between worlds the plane drops out, and all else is independent.
        contrasts = np.linalg.qr(plane, "complete")[0][:, plane.shape[1] :]
        strengths, modes = np.linalg.eigh(contrasts.T @ self.cubes @ contrasts)
        self.modes, strengths = contrasts @ modes, np.maximum(strengths, 0)
        amplitudes = values.T @ self.modes
        self.bends, self.variance = _likeliest(amplitudes, strengths, np.abs(values).max(0))
        self.gains = self.bends[:, None] / (1 + self.bends[:, None] * strengths)

        self.weights = (self.gains * amplitudes) @ self.modes.T  # (m, n) of the cubes
        self.plane = (values.T - self.weights @ self.cubes) @ self.plane_fit.T
        residuals = amplitudes * self.gains
        residuals /= np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-300)
        self.correlation = residuals @ residuals.T  # of the measurements of one world
        np.fill_diagonal(self.correlation, 1)

    def _bases(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cubes and the terms of the plane. Each has a row for the value, and then one for each slope."""
        offsets = point - self.points
        distances = np.linalg.norm(offsets, axis=1)
        plane = np.eye(1 + len(point))
        plane[0, 1:] = point
        return np.vstack([distances**3, 3 * distances * offsets.T]), plane

    def __call__(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and their slopes."""
        cubes, plane = self._bases(point)
        found = self.weights @ cubes.T + self.plane @ plane.T
        return found[:, 0], found[:, 1:]

    def near(self, point: np.ndarray) -> Local:
        cubes, plane = self._bases(point)
        flat = plane @ self.plane_fit
        influence = flat + (self.gains[:, None] * ((cubes - flat @ self.cubes) @ self.modes)) @ self.modes.T
        transposed = influence.transpose(0, 2, 1)
        crossed = cubes @ transposed
        of_bends = influence @ self.cubes @ transposed - crossed - crossed.transpose(0, 2, 1)
        of_bends *= (self.bends * self.variance)[:, None, None]
        of_scatter = self.variance[:, None, None] * (influence @ transposed)

        on_values = np.sqrt(self.variance)[:, None] * influence[:, 0]
        noise = self.correlation * (on_values @ on_values.T) + np.diag(np.abs(of_bends[:, 0, 0]))
        return Local(*self(point), noise=noise, slope_noise=(of_scatter + of_bends)[:, 1:, 1:])


def _likeliest(
    amplitudes: np.ndarray, strengths: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each measurement, one of `_BENDS` and the variance of the scatter."""
    count = len(strengths)
    spreads = 1 + _BENDS[:, None] * strengths
    least = (_RESOLUTION * np.where(sizes > 0, sizes, 1)) ** 2
    squares = amplitudes**2 @ (1 / spreads).T
    variances = np.maximum(squares / count, least[:, None])
    costs = count * np.log(variances) + np.log(spreads).sum(1) + squares / variances
    # Few worlds can hide a bend, so the greatest is taken that they leave plausible.
    plausible = costs <= costs.min(1, keepdims=True) + 1
    chosen = len(_BENDS) - 1 - plausible[:, ::-1].argmax(1)
    widening = count / (count - 2)  # of Student's distribution, since the variance is itself an estimate
    return _BENDS[chosen], widening * variances[np.arange(len(chosen)), chosen]
