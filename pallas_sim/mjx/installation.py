"""Puts this package's functions and types in the place of MJX's."""

import enum
import functools
import importlib
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from pallas_sim.mjx import contacts, data, enums, math, model, node, rays, stepping, support, transfer
from pallas_sim.mjx.missing import MISSING
from pallas_sim.rigid.api.arguments import positive_int

_NAME = "mujoco.mjx"
# MJX's inner modules from which programs import.
_INNER = (
    "types",
    "io",
    "forward",
    "inverse",
    "smooth",
    "support",
    "passive",
    "sensor",
    "collision_driver",
    "ray",
)
_OFFERED = {
    node: "PyTreeNode",
    model: "Model Option Statistic put_model",
    data: "Data",
    rays: "ray",
    contacts: "Contact",
    transfer: "make_data put_data get_data get_data_into get_state set_state state_size",
    stepping: """step forward inverse kinematics com_pos com_vel camlight tendon transmission collision crb
        factor_m subtree_vel rne_postconstraint passive rne fwd_position fwd_velocity fwd_actuation""",
    support: """name2id id2name is_sparse full_m mul_m jac jac_dot apply_ft xfrc_accumulate contact_force
        local_to_global""",
}

_undo: list[Callable[[], object]] = []


def install(*, max_contacts: int | None = None) -> None:
    """From here on, the functions and types of `mujoco.mjx` are those of this package.

    That also holds for modules that have imported them already, and if mujoco-mjx is not installed. Call it
    before any model is put: MJX's own `Model` and `Data` are refused.

    Args:
        max_contacts: the room for contacts that `make_data` gives from here on, if it is not told any.
    """
    room = None if max_contacts is None else positive_int("max_contacts", max_contacts)
    uninstall()
    _put(transfer.defaults, "max_contacts", room)
    ours = names()
    package = _imported_mjx()
    if package is None:
        _create_package(ours)
    else:
        _take_over(package, ours)


def uninstall() -> None:
    """Undoes `install`, so that one process can compare the two engines."""
    while _undo:
        _undo.pop()()


def names() -> dict[str, Any]:
    """All that stands in for a name of MJX."""
    found = {name: x for name, x in vars(enums).items() if isinstance(x, enum.EnumType)}
    found |= {name: getattr(module, name) for module, listed in _OFFERED.items() for name in listed.split()}
    return found | MISSING


def _imported_mjx() -> types.ModuleType | None:
    try:
        return importlib.import_module(_NAME)
    except ImportError:
        return None


def _put(space: dict[str, Any], name: str, value: Any) -> None:
    """Sets an entry of a namespace, and notes how to set it back."""
    if name in space:
        old = space[name]
        _undo.append(lambda: space.__setitem__(name, old))
    else:
        _undo.append(lambda: space.pop(name, None))
    space[name] = value


def _module(name: str, contents: dict[str, Any], is_package: bool = False) -> types.ModuleType:
    module = types.ModuleType(name)
    vars(module).update(contents)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=is_package)
    if is_package:
        module.__path__ = []
    parent, _, child = name.rpartition(".")
    _put(sys.modules, name, module)
    _put(vars(sys.modules[parent]), child, module)
    return module


def _create_package(ours: dict[str, Any]) -> None:
    _module(_NAME, ours, is_package=True)
    _module(f"{_NAME}._src", {}, is_package=True)
    for name in (*_INNER, "dataclasses"):
        _module(f"{_NAME}._src.{name}", ours)
    _module(f"{_NAME}._src.math", {k: x for k, x in vars(math).items() if not k.startswith("__")})


def _take_over(package: types.ModuleType, ours: dict[str, Any]) -> None:
    """MJX's inner modules stay whole behind stand-ins, so its own functions still work on its own types."""
    ours = {name: x for name, x in ours.items() if name != "PyTreeNode"}  # programs derive their own types
    inner = [sys.modules[name] for name in (f"{_NAME}._src.{x}" for x in _INNER) if name in sys.modules]
    # By the id of each original, which is kept too so that its id stays its own.
    swaps: dict[int, tuple[Any, Any]] = {}
    for module in (package, *inner):
        contents = dict(vars(module))
        replaced = {k: x for k, x in ours.items() if k in contents and callable(contents[k])}
        swaps |= {id(contents[name]): (contents[name], x) for name, x in replaced.items()}
        if module is not package:
            swaps[id(module)] = module, _module(module.__name__, contents | replaced)
    for original, replacement in swaps.values():
        if inspect.isfunction(original):
            _forward_our_models(inspect.unwrap(original), replacement)
    for name, module in list(sys.modules.items()):
        if isinstance(module, types.ModuleType) and not name.startswith(f"{_NAME}._src"):
            _rebind(object.__getattribute__(module, "__dict__"), swaps)  # which wakes no lazy module


def _forward_our_models(function: Any, replacement: Callable[..., Any]) -> None:
    """Reaches a function that is out of sight, as in a `jax.jit(mjx.step)` from before."""
    if function.__closure__:
        return
    parts = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
    kept = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    kept.__kwdefaults__ = function.__kwdefaults__

    def choose(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(x, model.Model | data.Data) for x in (*args, *kwargs.values()))
        return (replacement if is_ours else kept)(*args, **kwargs)

    _undo.extend(functools.partial(setattr, function, name, part) for name, part in parts.items())
    function.__code__, function.__defaults__ = _calling.__code__, None
    function.__kwdefaults__ = {"_target": choose}


def _calling(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def _rebind(space: dict[str, Any], swaps: dict[int, tuple[Any, Any]]) -> None:
    """Reaches what `from mujoco.mjx import step` has left in a module."""
    for name, value in list(space.items()):
        if id(value) in swaps:
            _put(space, name, swaps[id(value)][1])
