"""The dispatch of a built-in step, whose rivals take seconds to compile: only a long run times them."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from pallas_sim import kernels
from pallas_sim.dispatching.dispatcher import dispatch

F = TypeVar("F", bound=Callable[..., Any])

_SHARE = 0.1  # of a run's remaining time
_LEAST_BUDGET = 10  # seconds: enough to compile a few rivals


class StepDispatcher(dispatch):
    """Implementations take (state, system, n). `trial(implementation, state, system)` is what gets timed.

    `geometry(state, system)` says what a choice holds for. `former_names` says what a pin means that names a
    form which is gone.
    """

    def __init__(
        self,
        name: str,
        implementations: Mapping[str, Any],
        geometry: Callable[[Any, Any], dict[str, Any]],
        trial: Callable[..., Any],
        former_names: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(implementations, name=name, tolerance=1e-2)
        self._geometry_of = geometry
        self._trial_of = trial
        # Every form uses Mosaic GPU where it can, so these names mean the plain ones.
        on_mosaic = {f"{form}_mosaic_gpu": form for form in implementations}
        self._former_names = {"mosaic_gpu": next(iter(implementations)), **on_mosaic, **(former_names or {})}

    def serves(self, step: F) -> F:
        """Lets `dispatch.tune` and `rollout` find this dispatcher from the public step."""
        step._dispatcher = self  # type: ignore[attr-defined]
        return step

    def run(self, state: Any, system: Any, n: Any, *more: Any) -> Any:
        return self.implementation(state, system)(state, system, n, *more)

    def implementation(self, state: Any, system: Any) -> Callable[..., Any]:
        return self._options[self.chosen(state, system)][0]

    def chosen(self, state: Any, system: Any) -> str:
        return self._choice((state, system), {}).chosen

    def would_tune(self, seconds_left: float, state: Any, system: Any) -> bool:
        if jax.process_count() > 1:  # their clocks would disagree, and then their programs
            return False
        if sum(applies(state, system) for _, applies in self._options.values()) < 2:
            return False
        return _SHARE * seconds_left >= _LEAST_BUDGET and self._choice((state, system), {}).source == "first"

    def tune_within(self, seconds_left: float, state: Any, system: Any) -> bool:
        """Times the implementations, unless that has been done or a run of this length would feel it."""
        if not self.would_tune(seconds_left, state, system):
            return False
        self._choice((state, system), {}, _SHARE * seconds_left)
        return True

    def _geometry(self, args: Any, kwargs: Any) -> Hashable:
        return tuple(self._geometry_of(*args, **kwargs).items())

    def _described(self, geometry: Any) -> str:
        return ", ".join(f"{name} {value}" for name, value in geometry)

    def _first_budget(self) -> None:
        return None

    def _trial(self, implementation: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._trial_of, implementation)


Condition = Callable[..., bool]


def _under(setting: Callable[[], Any], f: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with setting():
            return f(*args)

    return run


def one_item_at_a_time(f: Callable[..., Any], applies: Condition) -> tuple[Callable[..., Any], Condition]:
    """An implementation that runs `f` without vector instructions. Only a CPU has that choice."""
    return _under(lambda: kernels.block_width(0), f), lambda *args: kernels.is_on_cpu() and applies(*args)


def for_gpu(name: str, f: Callable[..., Any], applies: Condition) -> dict[str, Any]:
    """The implementation called `name`, which runs `f` with lanes that cooperate. Only a GPU has it."""
    together = _under(lambda: kernels.cooperates(True), f)
    return {name: (together, lambda *args: kernels.has_warps() and applies(*args))}
