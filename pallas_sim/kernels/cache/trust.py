"""Which library code a key may name instead of reading: what a version fixes, and has no outside state."""

import sys
from typing import Any

_VERSIONED = {"jax", "jaxlib", "ml_dtypes", "numpy", "pallas_sim"}
_VERSIONED |= {"abc", "builtins", "cmath", "collections", "contextlib", "dataclasses", "enum", "functools"}
_VERSIONED |= {"itertools", "math", "numbers", "operator", "types", "typing"}
_VERSIONED |= {"_collections", "_functools", "_operator"}

_STATEFUL_MODULES = (
    *("numpy.random", "numpy.ctypeslib", "numpy.lib.format", "numpy.lib.npyio", "numpy.testing"),
    *("jax._src.config", "jax._src.xla_bridge", "jax._src.distributed", "jax._src.debugg", "jax._src.ffi"),
    *("pallas_sim.io", "pallas_sim.rigid.loading", "pallas_sim.casadi.registry", "pallas_sim.kernels.cache"),
    *("pallas_sim.dispatching", "pallas_sim.scenes"),
)
_STATEFUL_NAMES = {
    *(
        "__import__",
        "breakpoint",
        "compile",
        "eval",
        "exec",
        "globals",
        "hash",
        "id",
        "input",
        "open",
        "print",
    ),
    *("datetime64", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "save", "savetxt"),
    *("savez", "savez_compressed", "from_casadi", "lru_cache", "cache", "singledispatch"),
    "Primitive",  # its rules are registered elsewhere
}

# Any other module must be followed by an attribute, so that the key knows which part of it is used.
WHOLE_MODULES = {"jax.lax", "jax.nn", "jax.numpy", "jax.numpy.linalg", "jax.random", "math", "operator"}


class Unkeyable(Exception):
    """Says what no key could describe, as the rest of a sentence that starts with "it"."""


def is_versioned(module: Any, name: str) -> bool:
    if not (isinstance(module, str) and module.partition(".")[0] in _VERSIONED):
        return False
    if module.startswith(_STATEFUL_MODULES) or name in _STATEFUL_NAMES:
        raise Unkeyable(f"uses {module}.{name}, whose effect is not in its arguments alone")
    return True


def named(module: str, name: str) -> Any:
    """What an imported module holds under a dotted name, or None. Nothing is imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def library_name(x: Any) -> tuple[str, str] | None:
    """The module and the name under which a versioned library offers `x`."""
    module = getattr(x, "__module__", None)
    for name in (getattr(x, "__qualname__", None), getattr(x, "__name__", None)):
        if isinstance(module, str) and isinstance(name, str) and named(module, name) is x:
            return (module, name) if is_versioned(module, name) else None
    return None
