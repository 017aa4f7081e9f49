"""Fast simulation in JAX, on Pallas kernels that run on CPUs and GPUs."""

import importlib
import typing

from pallas_sim import casadi as casadi
from pallas_sim import toolkit as toolkit
from pallas_sim.calibration import calibrate, ensemble
from pallas_sim.casadi import from_casadi
from pallas_sim.convert import to_numpy, to_torch
from pallas_sim.dispatching import dispatch
from pallas_sim.geometry.neighbors import neighbors
from pallas_sim.health import SimulationError, check
from pallas_sim.kernels import backend, cache_info, kernel, pack, pallas_call, unpack
from pallas_sim.running import Interrupted, rollout
from pallas_sim.saving import load, save

if typing.TYPE_CHECKING:
    from pallas_sim.view import show

__all__ = [
    "Interrupted",
    "SimulationError",
    "backend",
    "cache_info",
    "calibrate",
    "check",
    "dispatch",
    "ensemble",
    "from_casadi",
    "kernel",
    "load",
    "neighbors",
    "pack",
    "pallas_call",
    "rollout",
    "save",
    "show",
    "to_numpy",
    "to_torch",
    "unpack",
]


def __getattr__(name: str) -> typing.Any:
    """These load at their first use, so that importing the package stays quick."""
    if name == "show":
        return importlib.import_module("pallas_sim.view").show
    if name in ("coupling", "learning", "mjx", "mpm", "particles", "rigid"):
        return importlib.import_module(f"pallas_sim.{name}")
    raise AttributeError(f"module 'pallas_sim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "casadi", "coupling", "learning", "mjx", "mpm", "particles", "rigid", "toolkit"]
