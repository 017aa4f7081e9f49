"""CasADi's scalar operations: their values in JAX, and their partial derivatives as expressions.

Both follow CasADi in the corner cases, such as the slope of `fabs` at 0 and of `fmin` at a tie.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.casadi.graph import Node, Term, apply, select

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _remainder(x: Array, y: Array) -> Array:
    """IEEE's remainder, exactly. Reducing modulo 2y first lets ties go to the even multiple."""
    size = abs(y)
    rest = lax.rem(abs(x), size + size)
    once = rest - size
    rest = jnp.where(rest + rest > size, jnp.where(once + once >= size, once - size, once), rest)
    return jnp.where(jnp.signbit(x), -rest, rest)


def _polynomial(z: Array, *coefficients: float) -> Array:
    result: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        result = result * z + coefficient
    return result


def _erfinv(x: Array) -> Array:
    """CasADi's approximation. Below -0.7 CasADi omits the Newton steps, and is off by up to 1e-6."""
    size, square = abs(x), x * x
    centre = x * _polynomial(square, -0.140543331, 0.914624893, -1.645349621, 0.886226899)
    centre /= _polynomial(square, -0.329097515, 0.012229801, 1.442710462, -2.118377725, 1)
    z = lax.sqrt(-lax.log((1 - size) / 2))
    tail = _polynomial(z, 1.641345311, 3.429567803, -1.624906493, -1.970840454)
    tail /= _polynomial(z, 1.637067800, 3.543889200, 1)
    y = jnp.where(size >= 0.7, jnp.where(x < 0, -tail, tail), centre)
    rough = y
    for _ in range(2):
        # Near 1, the difference of erf and x has lost the digits that float32 needs.
        error = jnp.where(x > 0.7, (1 - x) - lax.erfc(y), lax.erf(y) - x)
        y -= error * _HALF_ROOT_PI * lax.exp(y * y)
    return jnp.where(size == 1, x * math.inf, jnp.where(x < -0.7, rough, y))


_AS_IN_LAX = (
    *("sqrt", "exp", "expm1", "log", "log1p", "pow", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "mul"),
)

# Binding a primitive traces twice as fast as calling its function.
VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _AS_IN_LAX},
    **{name: getattr(lax, f"{name}_p").bind for name in ("add", "sub", "div", "neg", "floor", "ceil")},
    **{name: getattr(lax, f"{name}_p").bind for name in ("lt", "le", "eq", "ne", "not", "and", "or")},
    "constpow": lax.pow,
    "copysign": jnp.copysign,
    "erfinv": _erfinv,
    "fabs": lax.abs_p.bind,
    "fmax": lambda x, y: lax.select((x < y) | (x != x), y, x),  # as in C, a NaN loses
    "fmin": lambda x, y: lax.select((y < x) | (x != x), y, x),
    "fmod": lax.rem_p.bind,
    "hypot": jnp.hypot,
    "inv": lambda x: lax.div_p.bind(x.dtype.type(1), x),
    "remainder": _remainder,
    "select": lambda condition, yes, no: lax.select_n_p.bind(condition, no, yes),
    "sign": lax.sign_p.bind,
    "sq": lambda x: lax.mul(x, x),
    "stop": lambda x: x,  # hides its argument from derivatives
    "twice": lambda x: lax.add_p.bind(x, x),
}

# CasADi's truth values are 0.0 and 1.0. They stay booleans here until arithmetic needs them.
GIVE_TRUTH = frozenset({"lt", "le", "eq", "ne", "not", "and", "or"})
TAKE_TRUTH = {"not": 1, "and": 2, "or": 2, "select": 1}  # so many leading arguments

BRANCHES = frozenset({"select", "fmin", "fmax"})
# These have finite slopes wherever their arguments are finite.
TAME = frozenset({"add", "sub", "mul", "neg", "sq", "twice", "sin", "cos"})


def _shares(f: Node, x: Node, y: Node) -> tuple[Term, Term]:
    first = select(apply("eq", x, y), 0.5, apply("eq", f, x))
    return first, 1 - first


def _quotient(f: Node, x: Node, y: Node) -> tuple[Term, Term]:
    inverse = 1 / y
    return inverse, -(f * inverse)


def _angle(f: Node, y: Node, x: Node) -> tuple[Term, Term]:
    square = x * x + y * y
    return x / square, -y / square


def _root(x: Node) -> Node:
    return apply("sqrt", x)


# From the result and the arguments to one slope per argument. Operations not listed have none.
PARTIALS: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda f, x, y: (1, 1),
    "sub": lambda f, x, y: (1, -1),
    "mul": lambda f, x, y: (y, x),
    "div": _quotient,
    "neg": lambda f, x: (-1,),
    "inv": lambda f, x: (-(f * f),),
    "sq": lambda f, x: (x + x,),
    "twice": lambda f, x: (2,),
    "sqrt": lambda f, x: (0.5 / f,),
    "exp": lambda f, x: (f,),
    "expm1": lambda f, x: (apply("exp", x),),
    "log": lambda f, x: (1 / x,),
    "log1p": lambda f, x: (1 / (1 + x),),
    "pow": lambda f, x, y: (y * apply("pow", x, y - 1), apply("log", x) * f),
    "constpow": lambda f, x, y: (y * apply("constpow", x, y - 1), None),
    "erf": lambda f, x: (apply("exp", -(x * x)) / _HALF_ROOT_PI,),
    "erfinv": lambda f, x: (apply("exp", f * f) * _HALF_ROOT_PI,),
    "sin": lambda f, x: (apply("cos", x),),
    "cos": lambda f, x: (-apply("sin", x),),
    "tan": lambda f, x: (1 + f * f,),
    "asin": lambda f, x: (1 / _root((1 - x) * (1 + x)),),
    "acos": lambda f, x: (-1 / _root((1 - x) * (1 + x)),),
    "atan": lambda f, x: (1 / (1 + x * x),),
    "atan2": _angle,
    "sinh": lambda f, x: (apply("cosh", x),),
    "cosh": lambda f, x: (apply("sinh", x),),
    "tanh": lambda f, x: (1 - f * f,),
    "asinh": lambda f, x: (1 / _root(1 + x * x),),
    "acosh": lambda f, x: (1 / (_root(x - 1) * _root(x + 1)),),
    "atanh": lambda f, x: (1 / ((1 - x) * (1 + x)),),
    "hypot": lambda f, x, y: (x / f, y / f),
    "fabs": lambda f, x: (apply("sign", x),),
    "copysign": lambda f, x, y: (apply("copysign", 1, y) * apply("sign", x), None),
    "fmod": lambda f, x, y: (1, (f - x) / y),
    "remainder": lambda f, x, y: (1, (f - x) / y),
    "fmin": _shares,
    "fmax": _shares,
    "select": lambda f, c, yes, no: (None, c if c.op in GIVE_TRUTH else apply("ne", c, 0), apply("not", c)),
}
