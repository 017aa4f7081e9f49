"""Which library code a key may name instead of reading: what a version fixes, and has no outside state."""

import dataclasses
import sys
import types
from typing import Any

from pallas_sim.kernels.base import compat

_LIBRARIES = {"jax", "jaxlib", "numpy", "pallas_sim", "builtins", "functools", "itertools"}

# What a user's function may call and still skip its trace. To leave something out costs only time.
_PURE_MODULES = (
    *("jax.numpy", "jax.lax", "jax.nn", "jax.random", "jax.tree", "jax.numpy.linalg", "jax.lax.linalg"),
    *("jax.scipy.linalg", "jax.scipy.special", "itertools", "math"),
)
_BUT_NOT = {"load", "save", "savez", "fromfile", "get_printoptions", "set_printoptions", "printoptions"}
_PURE_NAMES = {
    "builtins": "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range "
    "reversed round slice sorted sum tuple zip TypeError ValueError",
    "functools": "partial reduce",
    "jax": "Array checkpoint grad hessian jacfwd jacrev jit jvp value_and_grad vjp vmap",
    "numpy": "arange array asarray eye ones zeros cos exp log sin sqrt float32 float64 int32 int64 uint32",
}


class Unkeyable(Exception):
    """Says what no key could describe, as the rest of a sentence that starts with "it"."""


def library_of(x: Any) -> str | None:
    """The library whose code `x` is, or whose class it has. `functools.wraps` does not mislead this."""
    x = compat.unjitted(x)
    x = x.__func__ if isinstance(x, types.MethodType) else x
    if isinstance(x, types.FunctionType):
        module = x.__globals__.get("__name__")
    else:
        module = (x if isinstance(x, type) else type(x)).__module__
    root = str(module).partition(".")[0]
    return root if root in _LIBRARIES else None


def is_record(kind: type) -> bool:
    """Whether a class is one of this library's named tuples or frozen dataclasses."""
    frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return library_of(kind) == "pallas_sim" and (frozen or issubclass(kind, tuple))


def named(module: str, name: str) -> Any:
    """What an imported module holds under a dotted name, or None. Nothing is imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def library_name(x: Any, in_builtin: bool = False) -> tuple[str, str] | None:
    """The module and name of a library function or class. A built-in kernel may use all of pallas_sim's."""
    library = library_of(x) if callable(x) else None
    if library == "pallas_sim":
        allowed = in_builtin or (isinstance(x, type) and is_record(x))
        places = [(x.__module__, getattr(x, "__qualname__", ""))] if allowed else []
    elif library and (name := getattr(x, "__name__", "")) not in _BUT_NOT:
        listed = [module for module, names in _PURE_NAMES.items() if name in names.split()]
        places = [(module, name) for module in (*listed, *_PURE_MODULES)]
    else:
        places = []
    return next((place for place in places if named(*place) is x), None)
