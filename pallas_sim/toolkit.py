"""What a solver of your own is built from, beside `ps.kernel` and `ps.neighbors`.

The [guide](../guide/solvers.md) builds one.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax

from pallas_sim import health
from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import builtin_kernel, independent, ragged_loop, sort_into_bins
from pallas_sim.loops import differentiated_as, iterate, rarely, when
from pallas_sim.pytree import Struct, static
from pallas_sim.running import repeats

__all__ = [
    "Buffer",
    "State",
    "Struct",
    "builtin_kernel",
    "differentiated_as",
    "independent",
    "iterate",
    "ragged_loop",
    "rarely",
    "repeats",
    "sort_into_bins",
    "static",
    "when",
]

_HOOKS = ("buffers", "with_room", "faults", "frame")


class State(Struct, Monitored):
    """The base of a solver's state: a `Struct` whose methods tell `ps.check` and `ps.rollout` about it.

    Override those that you need. Each speaks of this class's own fields alone: a state within it, such as the
    result of `ps.neighbors`, speaks for itself.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if taken := [name for name in _HOOKS if name in cls.__dataclass_fields__]:
            raise TypeError(f"{cls.__name__} has a field {taken[0]!r}, which hides a method; rename it")

    def buffers(self) -> list[Buffer]:
        """The buffers that can overflow. It is also called under `jit`, and on a batch of states."""
        return []

    def with_room(self, needed: Mapping[str, int]) -> Self:
        """The same state with larger buffers. `ps.rollout` calls it on the last state before an overflow.

        Args:
            needed: for the `option` of each buffer that overflowed, the least capacity to give it. Add a
                margin, since each new size is compiled anew.
        """
        raise health.SimulationError(
            f"overflow: {type(self).__name__} needs room for {dict(needed)}, but has no method with_room; "
            "define it, or start the run with that much room"
        )

    def faults(self) -> list[str]:
        """A message for each problem other than overflow and NaN. `ps.check` calls it, outside `jit`."""
        return []

    def frame(self) -> Any:
        """What `ps.rollout` records by default. Leave out working storage, and all that may have to grow."""
        return self

    def _parts(self) -> list[Monitored]:
        return health.monitored(jax.tree.leaves(self, is_leaf=lambda node: node is not self))

    def _buffers(self) -> list[Buffer]:
        return [*self.buffers(), *(buffer for part in self._parts() for buffer in part._buffers())]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        def lacking(buffers: list[Buffer]) -> dict[str, int]:
            return {x.option: needed[x.option] for x in buffers if needed.get(x.option, 0) > x.capacity}

        def grown(part: Monitored) -> Monitored:
            return part._with_room(room) if (room := lacking(part._buffers())) else part

        state = _with_parts(grown, self)
        if room := lacking(state.buffers()):
            state = state.with_room(room)
        if room := lacking(state.buffers()):  # or a rollout would try again for ever
            raise ValueError(f"{type(self).__name__}.with_room was asked for {room}, but made less room")
        return state

    def _faults(self) -> list[str]:
        return [*self.faults(), *(fault for part in self._parts() for fault in part._faults())]

    def _must_be_finite(self) -> Self:
        return _with_parts(lambda part: part._must_be_finite(), self)

    def _frame(self) -> Any:
        return _with_parts(lambda part: part._frame(), self.frame(), type(self))


def _with_parts(change: Callable[[Monitored], Any], tree: Any, own: type | None = None) -> Any:
    """`tree` with each state inside it changed. The root counts only if it is not of the type `own`."""

    def is_part(node: Any) -> bool:
        is_itself = node is tree and (own is None or isinstance(node, own))
        return health.is_monitored(node) and not is_itself

    return jax.tree.map(lambda node: change(node) if is_part(node) else node, tree, is_leaf=is_part)
