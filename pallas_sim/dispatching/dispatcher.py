"""`dispatch`: chooses once for each geometry and device, and keeps the choice on disk."""

import contextlib
import dataclasses
import json
import math
import os
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim import kernels
from pallas_sim.dispatching.race import Choice, race
from pallas_sim.kernels import disk_cache, fingerprint, key_of, name_of

PIN = "PALLAS_SIM_PIN"
_FIRST = "first"

_pins = jax.make_user_context("")  # part of jit's cache key, so that a pin reaches what was traced before
_everyone: weakref.WeakSet["dispatch"] = weakref.WeakSet()


class dispatch:
    """A function that runs the fastest of several implementations, outside jit and inside.

    The first call with new shapes, dtypes or static arguments times the implementations that apply, in turns,
    and drops any that fails or disagrees with the first. Within noise, the first listed stays.

    Args:
        *implementations: each a function, or a pair of a function and a condition. The condition takes the
            same arguments, may look at their shapes, and says whether the function applies. Pass one dict
            instead to give them names of your own.
        name: the name that `pin` and `choices` use; by default that of the first implementation.
        example: `example(*args)` returns arguments to time with, where the real ones are being traced.
            It gets the default ones: floats drawn from 0.5 to 1.5, and integers and booleans from 0 and 1.
        tolerance: how far results may differ, relative to each array's largest entry. The default is three
            times the square root of the machine epsilon. Integers must be equal.
        budget: the time in seconds after which no further implementation is compiled and no further round
            begins. An implementation that was not tried stays unused.

    Attributes:
        name: the name that `pin` and `choices` use.
    """

    def __init__(
        self,
        *implementations: Any,
        name: str | None = None,
        example: Callable[..., tuple[Any, ...]] | None = None,
        tolerance: float | None = None,
        budget: float = 2.0,
    ) -> None:
        self._options = _named(implementations)
        self.name = self.__name__ = name or next(iter(self._options))
        if not (budget >= 0 and (tolerance is None or tolerance >= 0)):
            raise ValueError(f"budget is {budget!r} and tolerance {tolerance!r}, but neither may be negative")
        if not (example is None or callable(example)):
            raise TypeError(
                f"example must be a function that returns arguments to time with, not {example!r}"
            )
        self._example = example
        self._tolerance = tolerance
        self._budget = budget
        self._former_names: Mapping[str, str] = {}  # what a pin of an implementation that is gone now means
        self._made: dict[Hashable, Choice] = {}
        self._lock = threading.RLock()
        _everyone.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._options[self._choice(args, kwargs).chosen][0](*args, **kwargs)

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @staticmethod
    @contextlib.contextmanager
    def pin(choices: str | Mapping[str, str] = _FIRST) -> Iterator[None]:
        """Fixes choices within a `with` block, also for functions that are already compiled.

        Args:
            choices: the implementation for each function's name, as a dict or as "f=a,g=b". The default,
                "first", makes every function use its first implementation that applies.

        Returns:
            The context manager.
        """
        text = choices if isinstance(choices, str) else ",".join(map("=".join, choices.items()))
        known = sorted({function.name for function in _everyone})
        # A built-in step, with a dot in its name, may be pinned before its module is imported.
        if unknown := {name for name in _parsed(text) if name and "." not in name} - set(known):
            raise ValueError(f"there is no dispatched function {min(unknown)!r} to pin; there are {known}")
        with _pins(f"{_pins.value},{text}"):
            yield

    @staticmethod
    def choices() -> list[Choice]:
        """Every choice that this process has used.

        Returns:
            One for each function and geometry, in the order of the functions' names.
        """
        found = [choice for function in _everyone for choice in function._made.values()]
        return sorted(found, key=lambda choice: choice.function)

    @staticmethod
    def tune(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Choice:
        """Times the implementations anew, with no budget, and keeps the winner on disk.

        What is already compiled keeps the choice that it had.

        Args:
            function: a result of `dispatch`, or `rigid.step`, `rigid.solve_mass` or `particles.step`.
            *args: the arguments to time with. For the built-in functions they are the state and the system.
            **kwargs: likewise, by keyword.

        Returns:
            The choice, with each implementation's time.
        """
        own = getattr(function, "_dispatcher", function)
        if not isinstance(own, dispatch):
            raise TypeError(
                f"tune needs a result of ps.dispatch, rigid.step or particles.step, not {function!r}"
            )
        return own._choice(args, kwargs, math.inf)

    def _geometry(self, args: Any, kwargs: Any) -> Hashable:
        leaves, tree = kernels.flatten((args, kwargs))
        return tree, tuple(map(_described, leaves))

    def _described(self, geometry: Any) -> str:
        return ", ".join(geometry[1])

    def _first_budget(self) -> float | None:
        """None if a first call times nothing."""
        return self._budget

    def _trial(self, implementation: Callable[..., Any]) -> Callable[..., Any]:
        return implementation

    def _choice(self, args: Any, kwargs: Any, budget: float | None = None) -> Choice:
        """With a budget, the implementations are timed even if they have been before."""
        pins = _parsed(f"{os.environ.get(PIN, '')},{_pins.value}")
        pin = pins.get(self.name, pins.get("")) if budget is None else None
        where = self._geometry(args, kwargs), kernels.requested_backend("auto"), pin
        if budget is not None or where not in self._made:
            with self._lock:
                self._made[where] = self._choose(where, args, kwargs, budget)
        return self._made[where]

    def _choose(self, where: Any, args: Any, kwargs: Any, budget: float | None) -> Choice:
        geometry, backend, pin = where
        pin = self._former_names.get(pin, pin)
        fitting = [name for name, (_, applies) in self._options.items() if applies(*args, **kwargs)]
        first = Choice(self.name, self._described(geometry), fitting[0] if fitting else "", _FIRST)
        if not fitting or pin not in (None, _FIRST, *fitting):
            what = f"is pinned to {pin!r}, but only {fitting} apply" if fitting else "has none that applies"
            raise ValueError(
                f"of its implementations {list(self._options)}, {self.name} {what} to {first.geometry}"
            )
        if pin or len(fitting) == 1:
            return dataclasses.replace(
                first, chosen=pin if pin in fitting else fitting[0], source="pinned" if pin else _FIRST
            )
        functions = [self._options[name][0] for name in fitting]
        key = key_of(
            self.name,
            fitting,
            list(map(fingerprint, [*functions, geometry])),
            self._tolerance,
            backend,
            _machine(),
        )
        if budget is None:
            with contextlib.suppress(disk_cache.Absent):
                return dataclasses.replace(first, source="disk", **json.loads(disk_cache.read(key)))
            if (budget := self._first_budget()) is None:
                return first
        with kernels.outside_traces():
            runs = {name: self._timed_call(f, args, kwargs) for name, f in zip(fitting, functions)}
            found = dict(zip(("chosen", "seconds", "dropped"), race(runs, self._tolerance, budget)))
        choice = dataclasses.replace(first, source="timed", **found)  # type: ignore[arg-type]
        if len(choice.dropped) == len(fitting):
            return dataclasses.replace(choice, source=_FIRST)
        for name, why in choice.dropped.items():
            if not why.startswith("not tried"):
                warnings.warn(
                    f"{self.name} does without its implementation {name!r}, which {why}", stacklevel=4
                )
        disk_cache.write(key, json.dumps(found).encode())
        return choice

    def _timed_call(self, f: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
        if self._example and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
            shapes = jax.tree.map(lambda x: _stand_in(x) if _is_data(x) else x, (args, kwargs))
            args, kwargs = self._example(*shapes[0], **shapes[1]), shapes[1]
        leaves, tree = kernels.flatten((args, kwargs))
        data = {k: jax.device_put(_stand_in(x, k)) for k, x in enumerate(leaves) if hasattr(x, "dtype")}

        @jax.jit
        def call(data: dict[int, Any]) -> Any:
            args, kwargs = tree.unflatten([data.get(k, x) for k, x in enumerate(leaves)])
            return self._trial(f)(*args, **kwargs)

        return lambda: call(data)


def _named(implementations: tuple[Any, ...]) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    is_whole = len(implementations) == 1 and isinstance(implementations[0], Mapping | list)
    given = implementations[0] if is_whole else implementations
    options: dict[str, Any] = {}
    for label, entry in given.items() if isinstance(given, Mapping) else [(None, x) for x in given]:
        pair = entry if isinstance(entry, tuple) else (entry, lambda *_, **__: True)
        if len(pair) != 2 or not all(map(callable, pair)):
            raise TypeError(f"an implementation is a function or a pair (function, condition), not {entry!r}")
        name = name_of(pair[0]) if label is None else str(label)
        options[f"{name}_{len(options)}" if name in options else name] = pair
    if not options:
        raise ValueError("dispatch needs at least one implementation")
    return options


def _parsed(pins: str) -> dict[str, str]:
    """From "f=a,g=b". A lone "first" holds for every function that is not named after it."""
    found: dict[str, str] = {}
    for entry in filter(str.strip, pins.split(",")):
        name, _, pin = map(str.strip, entry.rpartition("="))
        if not name and pin != _FIRST:
            raise ValueError(f"cannot read the pin {entry!r}; write function=implementation, or {_FIRST}")
        found = (found if name else {}) | {name: pin}
    return found


def _is_data(x: Any) -> bool:
    """As in `kernel`, Python's integers and booleans are static."""
    return isinstance(x, jax.Array | np.ndarray | np.generic | float | complex)


def _described(leaf: Any) -> str:
    return jax.typeof(leaf).str_short() if _is_data(leaf) else name_of(leaf) if callable(leaf) else repr(leaf)


def _stand_in(x: Any, seed: int = 0) -> Any:
    if not isinstance(x, jax.core.Tracer):
        return x
    rng = np.random.default_rng(seed)
    if kernels.is_key(x.dtype):
        return jax.random.split(jax.random.key(seed, impl=kernels.key_generator(x.dtype)), x.shape)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return np.asarray(rng.uniform(0.5, 1.5, x.shape) if is_float else rng.integers(0, 2, x.shape), x.dtype)


def _machine() -> tuple[Any, ...]:
    if jax.default_backend() != "cpu":
        return (kernels.described_devices(),)
    return kernels.host_processor(), kernels.thread_count(), kernels.described_devices()
