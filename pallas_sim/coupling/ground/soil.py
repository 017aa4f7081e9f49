"""The soil that a user describes."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import checks, kernels
from pallas_sim.pytree import Struct

_RULES: dict[str, tuple[Any, ...]] = {
    "stiffness": checks.NOT_NEGATIVE,
    "friction": checks.NOT_NEGATIVE,
    "height": (),
    "size": checks.POSITIVE,
    "center": (),
}


class RFT(Struct):
    """Resistive ground: dry sand by 3D resistive force theory, below a level or a height field. z is up.

    Shapes are those of one environment. Any array may also lead with the state's `n_envs`.

    Attributes:
        stiffness: () the theory's scale xi, in N/m^3. A flat plate that is pushed straight down meets the
            pressure 0.876 xi for each metre of depth. Loose sand has about 1e6.
        friction: () Coulomb's coefficient between the soil and the robot's surfaces.
        height: () the level of the soil's surface, in m. With `size` it is (rows, columns): the heights on a
            grid whose columns follow x and whose rows follow y. Beyond the grid its edges continue.
        size: (2,) the half-widths of that grid in x and y, in m; None for a level.
        center: (2,) x and y of the grid's middle, in m; None for the origin.
    """

    stiffness: ArrayLike
    friction: ArrayLike
    height: ArrayLike = 0.0
    size: ArrayLike | None = None
    center: ArrayLike | None = None

    def _checked(self, dtype: Any) -> Self:
        """With arrays for its numbers."""
        given = {name: x for name, x in vars(self).items() if x is not None or name not in ("size", "center")}
        for name, value in given.items():
            if not checks.is_traced(value):  # before it becomes an array, which under jit has no values
                checks.require_real(f"RFT.{name}", value)
                if value is not None:
                    checks.require(f"RFT.{name}", np.asarray(value, float), *_RULES[name])
        return self.replace(**{name: checks.quantity(f"RFT.{name}", x, dtype) for name, x in given.items()})


def soil_axes(soil: RFT, batch: tuple[int, ...]) -> RFT:
    """The `in_axes` of a soil whose numbers are arrays."""
    grid = _grid_shape(soil)
    shapes = {"stiffness": (), "friction": (), "height": grid, "size": (2,), "center": (2,)}

    def axis(name: str, value: Array) -> int | None:
        if jnp.shape(value) not in (shapes[name], batch + shapes[name]):
            each = f", or {batch + shapes[name]} for a value in each environment" if batch else ""
            hint = "; a height field also needs size=" if name == "height" and not grid else ""
            raise ValueError(f"RFT.{name} has shape {jnp.shape(value)}, but needs {shapes[name]}{each}{hint}")
        return None if jnp.shape(value) == shapes[name] else 0

    axes = [axis(name, value) for name in shapes if (value := getattr(soil, name)) is not None]
    return kernels.flatten(soil)[1].unflatten(axes)


def _grid_shape(soil: RFT) -> tuple[int, ...]:
    if soil.size is None:
        if soil.center is not None:
            raise ValueError("RFT.center places a height field, which also needs size=")
        return ()
    grid = jnp.shape(soil.height)[-2:]
    if len(grid) < 2 or min(grid) < 2:
        raise ValueError(
            f"RFT.height has shape {jnp.shape(soil.height)}, but with size= it is a grid of at least 2 rows "
            "and 2 columns"
        )
    return grid
