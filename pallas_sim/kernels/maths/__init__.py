"""The transcendental functions and the float remainder, in plain JAX on lane vectors.

They rely on each operation being rounded as written. A function of `jax.lax` used inside one means the C
library's, lane by lane, and serves only rare arguments.
"""

from collections.abc import Callable

from jax import Array

from pallas_sim.kernels.maths import circular, exact, exponential, logarithmic, special
from pallas_sim.kernels.maths.floats import fusing

__all__ = ["ROUTINES", "fusing"]

ROUTINES: dict[str, Callable[..., Array]] = {
    name: getattr(module, name)
    for module, names in (
        (circular, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")),
        (exact, ("rem", "nextafter")),
        (exponential, ("exp", "exp2", "expm1", "sinh", "cosh", "tanh")),
        (logarithmic, ("log", "log1p", "asinh", "acosh", "atanh", "pow", "cbrt")),
        (special, ("erf", "erfc", "lgamma")),
    )
    for name in names
}
