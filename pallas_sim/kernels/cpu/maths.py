"""Vector implementations of the transcendental functions, in plain JAX on lane vectors."""

from collections.abc import Callable

import jax
from jax.extend.core import Primitive

_fma_p = Primitive("fma")
_fma_p.def_abstract_eval(lambda a, b, c: a)

ROUTINES: dict[str, Callable[..., jax.Array]] = {}
