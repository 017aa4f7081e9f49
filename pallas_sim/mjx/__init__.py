"""MJX's functions and types, on this library's kernels. After `install`, `mujoco.mjx` has them too."""

from typing import Any

from pallas_sim.mjx import installation as _installation
from pallas_sim.mjx.contacts import Contact
from pallas_sim.mjx.data import Data
from pallas_sim.mjx.installation import install
from pallas_sim.mjx.model import Model, put_model
from pallas_sim.mjx.rays import ray
from pallas_sim.mjx.stepping import com_pos, com_vel, forward, inverse, kinematics, step
from pallas_sim.mjx.support import (
    apply_ft,
    contact_force,
    full_m,
    id2name,
    is_sparse,
    jac,
    mul_m,
    name2id,
    xfrc_accumulate,
)
from pallas_sim.mjx.transfer import (
    get_data,
    get_data_into,
    get_state,
    make_data,
    put_data,
    set_state,
    state_size,
)

__all__ = [
    "Contact",
    "Data",
    "Model",
    "apply_ft",
    "com_pos",
    "com_vel",
    "contact_force",
    "forward",
    "full_m",
    "get_data",
    "get_data_into",
    "get_state",
    "id2name",
    "install",
    "inverse",
    "is_sparse",
    "jac",
    "kinematics",
    "make_data",
    "mul_m",
    "name2id",
    "put_data",
    "put_model",
    "ray",
    "set_state",
    "state_size",
    "step",
    "xfrc_accumulate",
]


def __getattr__(name: str) -> Any:
    """MJX's other names: its enums, its lesser stages, and the functions that only raise an error here."""
    if name not in (names := _installation.names()):
        raise AttributeError(f"module 'pallas_sim.mjx' has no attribute {name!r}")
    return names[name]
