"""An item function as a jaxpr, with the key under which the cache keeps what is made from it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pallas_sim.kernels.base import compat, gc_pause
from pallas_sim.kernels.cache import codec
from pallas_sim.kernels.cache.entries import Entry, key_of
from pallas_sim.kernels.cache.trust import Unkeyable
from pallas_sim.kernels.items.jaxpr_digest import digest_of

Trace = Callable[[], tuple[compat.Jaxpr, Any]]  # a closed jaxpr, and what else its maker wants to remember


@contextlib.contextmanager
def _as_one_item() -> Iterator[None]:
    """A kernel multiplies in full precision, never in TF32, and so must XLA where it takes over."""
    chosen = getattr(jax.config, "jax_default_matmul_precision", None)
    with compat.without_mesh(), jax.default_matmul_precision(chosen or "highest"):
        yield


class Item:
    """Traced at once and keyed by its jaxpr, as is each item that is derived from it."""

    in_avals: Sequence[Any]
    out_avals: Sequence[Any]
    passed: Sequence[int | None]  # for each result, the argument that it hands back unchanged, if any
    notes: Any
    effect: tuple[str, str] | None  # the first primitive with a side effect, and its source line
    settings: compat.Settings  # JAX's, when the kernel was called; they hold for all that is made from it
    is_pruned = False

    def __init__(self, name: str, trace: Trace, settings: compat.Settings) -> None:
        self.name, self.settings = name, settings
        self._jaxpr, found = _traced(trace, settings)
        self.in_avals, self.out_avals, self.passed, self.effect, self.notes = found

    @property
    def jaxpr(self) -> compat.Jaxpr:
        return self._jaxpr

    @property
    def key(self) -> str:
        """Raises `Unkeyable` if there is none.

        It is never remembered, since an inner `jit` shares the memory of the NumPy arrays that it captured.
        """
        with gc_pause.paused():
            return digest_of(self.jaxpr, {})

    def _cache_key(self) -> str:
        return self.key

    def derive(self, name: str, how: Any, trace: Trace) -> "Item":
        """Another item, made from this one. The `repr` of `how` must say all else that it depends on."""
        return Item(name, trace, self.settings)

    def first_alike(self) -> "Item":
        """A live item with the same values, for which JAX may still have an executable."""
        try:
            key = self.key
        except Unkeyable:
            return self
        first = _live.get(key)
        if first is None or first.key != key:
            first = _live[key] = self
        return first

    def pruned(self, outputs: Sequence[bool]) -> tuple["Item", list[bool]]:
        """The item for some of the results alone, and which of the arguments it still takes."""
        if self.is_pruned and all(outputs):
            return self, [True] * len(self.in_avals)
        wanted = list(map(bool, outputs))
        item = self.derive(
            self.name, ("pruned", wanted), lambda: compat.without_dead_code(self.jaxpr, wanted)
        )
        item.is_pruned = True
        return item, item.notes

    def __call__(self, *args: Any) -> list[Any]:
        return compat.evaluate(self.jaxpr, *args)

    def __repr__(self) -> str:
        return self.name


class LazyItem(Item):
    """Traced only if the cache lacks something made from it. `key` must fix all that `trace` reads.

    `known` has the objects that its notes may hold, and `explain` says why a lookup missed.
    """

    def __init__(
        self,
        name: str,
        trace: Trace,
        key: str,
        settings: compat.Settings,
        known: Sequence[Any] = (),
        explain: Callable[[], str] = str,
    ) -> None:
        self.name, self._key, self._trace, self.settings = name, key, trace, settings
        self._jaxprs: list[compat.Jaxpr] = getattr(_live.get(key), "_jaxprs", [])  # equals trace once
        entry = Entry(name, "trace", key)
        found = entry.load(lambda notes, _: codec.decode(notes, known))
        if found is None:
            found, kept = self._traced(), None
            entry.why = entry.why or explain()
            try:
                kept = codec.encode(found, known)
            except Unkeyable as problem:
                entry.why = f"it {problem}"
            entry.save(kept)
        self.in_avals, self.out_avals, self.passed, self.effect, self.notes = found
        _live.setdefault(key, self)

    def _traced(self) -> tuple[Any, ...]:
        jaxpr, found = _traced(self._trace, self.settings)
        self._jaxprs[:] = [jaxpr]
        return found

    @property
    def key(self) -> str:
        return self._key

    @property
    def jaxpr(self) -> compat.Jaxpr:
        if not self._jaxprs:
            entry = Entry(self.name, "trace", None, "something made from it is missing")
            self._traced()
            entry.save(None)
        return self._jaxprs[0]

    def derive(self, name: str, how: Any, trace: Trace) -> Item:
        return LazyItem(name, trace, key_of(self.key, how), self.settings)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyItem) and self.key == other.key


@gc_pause.paused()
def _traced(trace: Trace, settings: compat.Settings) -> tuple[compat.Jaxpr, tuple[Any, ...]]:
    """The jaxpr, and all that an item knows without it."""
    with compat.with_settings(settings), _as_one_item():
        jaxpr, notes = trace()
    bare = compat.opened(jaxpr)[0]
    places = {id(var): k for k, var in enumerate(bare.invars)}
    passed = [places.get(id(var)) for var in bare.outvars]
    return jaxpr, (list(jaxpr.in_avals), list(jaxpr.out_avals), passed, compat.first_effect(jaxpr), notes)


_live: weakref.WeakValueDictionary[str, Item] = weakref.WeakValueDictionary()
