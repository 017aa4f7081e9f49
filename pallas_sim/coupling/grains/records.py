"""What a coupled system and its state hold for grains."""

from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.coupling.beds import Substepped
from pallas_sim.coupling.substeps import Grip
from pallas_sim.health import Buffer, Monitored, on_host
from pallas_sim.pytree import Struct, static

IS_TOO_LIGHT, IS_TOO_LONG, IS_INSIDE = 1, 2, 4  # the bits of `GrainContacts.faults`


class GrainOptions(Struct, Substepped):
    material: tuple[int, ...] = static()  # of each geom that meets the grains
    geoms_per_grain: int = static()
    substeps: int | None = static()  # as the user has asked
    gradient_substeps: int | None = static()  # as reverse mode takes them; None if a time step was traced
    geoms: str = static()  # their digest


class Nearby(Struct):
    """Of one grain, or with a leading axis of all."""

    count: Array  # () how many entries are in use
    index: Array  # (room,) in rising order
    history: Array | None  # (room, size); None for a law without history


class GrainContacts(Struct, Monitored):
    """What the contacts between G geoms and the grains remember."""

    grip: Grip
    nearby: Nearby  # by row
    wrench: Array  # (G, 6) the reaction to the geoms' share of the grains' accelerations
    crowd: Array  # (G,) as in `Bodies`
    needed: Array  # () the most geoms that any grain has been near
    faults: Array  # () int32

    def _buffers(self) -> list[Buffer]:
        room = self.nearby.index.shape[-1]
        return [Buffer("geoms near a grain", "geoms_per_grain", room, self.needed, "coupling.make_system")]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        index, history = self.nearby.index, self.nearby.history
        more = min(needed["geoms_per_grain"] + 2, self.crowd.shape[-1]) - index.shape[-1]
        padding = [*[(0, 0)] * (index.ndim - 1), (0, max(more, 0))]
        history = None if history is None else jnp.pad(history, [*padding, (0, 0)])
        return self.replace(nearby=self.nearby.replace(index=jnp.pad(index, padding), history=history))

    def _faults(self) -> list[str]:
        messages = {
            IS_INSIDE: "the centre of a grain lay inside a geom of the robot; keep the robot clear of the "
            "grains when you place either, and of their sources. If it sank that far, stiffen the law",
            IS_TOO_LIGHT: "a link of the robot was too light for the stiffness of all the grains that it "
            "touched, so its motion was unstable; shorten the grains' dt, or give the link more mass",
            IS_TOO_LONG: "the substeps were longer than the grains' dt; their number was fixed by "
            "coupling.make_system, so call that again after changing a time step, or give it more substeps",
        }
        faults = on_host(self.faults)
        return [message for bit, message in messages.items() if np.any(faults & bit)]

    def _frame(self) -> None:
        return None
