"""What an experiment returns."""

from typing import Any, NamedTuple

import numpy as np


class Check(NamedTuple):
    """Measured values beside their reference. The tolerance is relative, unless `scale` sets its unit."""

    name: str
    measured: Any
    expected: Any
    tolerance: float | None  # None for a figure that is reported but not judged
    scale: Any = None

    def _arrays(self) -> list[np.ndarray]:
        scale = np.abs(self.expected) if self.scale is None else self.scale
        return [x.ravel() for x in np.broadcast_arrays(self.measured, self.expected, scale)]

    def worst(self) -> tuple[float, float, float]:
        """The measured and the expected value that differ most, and by how much."""
        measured, expected, scale = self._arrays()
        errors = np.abs(measured - expected) / scale
        k = errors.argmax()  # or the first NaN
        return float(measured[k]), float(expected[k]), float(errors[k])

    @property
    def holds(self) -> bool:
        return self.tolerance is None or self.worst()[2] <= self.tolerance


class Plot(NamedTuple):
    """Our points on the line of a reference."""

    title: str
    axes: tuple[str, str]
    ours: tuple[Any, Any]
    reference: tuple[Any, Any]
    source: str = "closed form"
    log: bool = False
