"""What a coupled system and its state hold for a continuum."""

from jax import Array

from pallas_sim.coupling.beds import Substepped
from pallas_sim.coupling.continua.contact import Touch
from pallas_sim.coupling.substeps import Grip
from pallas_sim.health import Monitored, on_host
from pallas_sim.pytree import Struct, static


class ContinuumOptions(Struct, Substepped):
    substeps: int | None = static()  # as the user has asked
    gradient_substeps: int | None = static()  # as reverse mode takes them; None if a time step was traced
    geoms: str = static()  # their digest


class ContinuumContacts(Struct, Monitored):
    """What the contacts between the geoms and the particles remember."""

    grip: Grip
    touch: Touch  # of each particle
    was_too_long: Array  # () whether a substep has exceeded the continuum's dt

    def _faults(self) -> list[str]:
        message = (
            "the substeps were longer than the continuum's dt; their number was fixed by "
            "coupling.make_system, so call that again after changing a time step, or give it more substeps"
        )
        return [message] if on_host(self.was_too_long).any() else []

    def _frame(self) -> None:
        return None
