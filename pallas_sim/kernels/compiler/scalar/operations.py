"""The elementwise operations of the scalar program that bear their primitive's name."""

# Computed by a routine, not by one instruction. Each is also a function of `jax.lax`.
FUNCTIONS = (
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
    *("exp", "exp2", "expm1", "log", "log1p", "pow", "cbrt", "erf", "erfc", "lgamma", "nextafter"),
)

SCALAR_OPS = (
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "floor", "ceil", "sqrt", "rsqrt"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "population_count", "clz"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *FUNCTIONS,
)

# Of a traced kernel: from a lane vector to a scalar, and between shapes with the same elements.
REDUCTIONS = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")}
RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}
