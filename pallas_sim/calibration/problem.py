"""What a user asks to have fitted, checked, and how its names and units map to plain vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from pallas_sim import checks
from pallas_sim.calibration.ensembles import Columns
from pallas_sim.calibration.estimates import Targets


def _numbers(name: str, given: Any, example: str) -> Columns:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"{name} is {given!r:.60} but must be a dict by name, such as {example}")
    for key, value in given.items():
        checks.require(label := f"{name}[{key!r}]", checks.quantity(label, value))
    return {key: np.asarray(value, float) for key, value in given.items()}


class Bounds(NamedTuple):
    """Parameters as points of the unit cube. One that must be positive goes by its logarithm."""

    names: list[str]
    lower: np.ndarray  # (k,)
    upper: np.ndarray

    @classmethod
    def of(cls, given: Any) -> Self:
        pairs = _numbers("bounds", given, "{'friction': (0.1, 0.9)}")
        for name, pair in pairs.items():
            if pair.shape != (2,) or not pair[0] < pair[1]:
                raise ValueError(f"bounds[{name!r}] is {given[name]!r} but must be (lowest, highest)")
        return cls(list(pairs), *np.array(list(pairs.values())).T)

    @property
    def _growth(self) -> np.ndarray:
        return np.log(np.divide(self.upper, self.lower, out=np.ones_like(self.upper), where=self.lower > 0))

    def values(self, points: np.ndarray) -> np.ndarray:
        even = self.lower + points * (self.upper - self.lower)
        found = np.where(self.lower > 0, self.lower * np.exp(points * self._growth), even)
        return np.clip(found, self.lower, self.upper)

    def slopes(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.lower > 0, self.values(point) * self._growth, self.upper - self.lower)

    def named(self, points: np.ndarray) -> Columns:
        return dict(zip(self.names, self.values(points).T))


class Measured(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    targets: Targets

    @classmethod
    def of(cls, measured: Any, errors: Any) -> Self:
        values = _numbers("measured", measured, "{'angle': 0.52}")
        spreads = {} if errors is None else _numbers("errors", errors, "{'angle': 0.01}")
        for name, x in spreads.items():
            if name not in values:
                raise ValueError(f"errors has {name!r}, but measured has only {', '.join(map(str, values))}")
            shape = values[name].shape if x.ndim else ()
            checks.require_shape(f"errors[{name!r}]", x, shape, "so has the measurement")
            checks.require(f"errors[{name!r}]", x, *checks.NOT_NEGATIVE)
        targets = Targets(
            values=np.concatenate([x.ravel() for x in values.values()]),
            errors=np.concatenate(
                [np.full(x.shape, spreads.get(name, 0.0)).ravel() for name, x in values.items()]
            ),
        )
        return cls({name: x.shape for name, x in values.items()}, targets)

    @property
    def labels(self) -> list[str]:
        return [f"{name}{list(k) or ''}" for name, shape in self.shapes.items() for k in np.ndindex(shape)]

    def table(self, found: Columns) -> np.ndarray:
        """(worlds, m) of what an experiment has returned."""
        for name, shape in self.shapes.items():
            if name not in found:
                raise ValueError(f"measured has {name!r}, but the experiment returns {list(found)}")
            if found[name].shape[1:] != shape:
                raise ValueError(
                    f"measured[{name!r}] has shape {shape}, but the result has {found[name].shape[1:]}; "
                    "of repeated measurements give the mean, and its standard error in `errors`"
                )
        return np.concatenate([found[name].reshape(len(found[name]), -1) for name in self.shapes], axis=1)

    def named(self, vector: np.ndarray) -> dict[str, Any]:
        pieces = np.split(vector, np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()]))
        return {name: x.reshape(shape)[()] for (name, shape), x in zip(self.shapes.items(), pieces)}
