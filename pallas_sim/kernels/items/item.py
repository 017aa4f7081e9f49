"""An item function as a jaxpr that is traced only if the disk cache lacks something made from it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pallas_sim.kernels.base import compat, gc_pause
from pallas_sim.kernels.cache import codec
from pallas_sim.kernels.cache.entries import Entry, key_of
from pallas_sim.kernels.cache.scope import Scope
from pallas_sim.kernels.cache.trust import Unkeyable

Trace = Callable[[], tuple[compat.Jaxpr, Any]]  # a closed jaxpr, and what else its maker wants to remember


@contextlib.contextmanager
def _as_one_item() -> Iterator[None]:
    """A kernel multiplies in full precision, never in TF32, and so must XLA where it takes over."""
    chosen = getattr(jax.config, "jax_default_matmul_precision", None)
    with compat.without_mesh(), jax.default_matmul_precision(chosen or "highest"):
        yield


class Item:
    """Without a scope there is no key, and `trace` runs at once. `explain` says why a lookup missed."""

    in_avals: Sequence[Any]
    out_avals: Sequence[Any]
    passed: Sequence[int | None]  # for each result, the argument that it hands back unchanged, if any
    notes: Any

    def __init__(
        self, name: str, key: str | None, scope: Scope | None, trace: Trace, explain: Callable[[], str] = str
    ) -> None:
        self.name, self.key, self._scope, self._trace = name, key, scope, trace
        self.is_pruned = False
        self._traced: list[compat.Jaxpr] = []
        if key and (twin := _live.get(key)):
            self._traced = twin._traced
        known, entry = scope.fingerprint.known if scope else {}, Entry(name, "trace", key)
        found = entry.load(lambda notes, _: codec.decode(notes, known))
        if found is None:
            entry.why = entry.why or explain()
            found, is_sound = self._describe()
            if key and not is_sound:
                self.key, entry.why = None, "it has side effects"
            del self._trace  # which may hold tracers
            try:
                entry.save(codec.encode(found, known) if self.key else None)
            except Unkeyable as problem:
                entry.why = f"it {problem}"
                entry.save(None)
        self.in_avals, self.out_avals, self.passed, self.notes = found
        if self.key:
            _live.setdefault(self.key, self)

    @gc_pause.paused()
    def _describe(self) -> tuple[tuple[Any, ...], bool]:
        if self._scope is None:
            with _as_one_item():
                (jaxpr, notes), is_sound = self._trace(), False
        else:
            with self._scope.restored() as is_sound:
                with _as_one_item():
                    jaxpr, notes = self._trace()
                # A function that changes what it reads, such as a counter, has to run every time.
                is_sound = is_sound and self._scope.is_unchanged()
        if not is_sound:
            self._traced = []  # not to be shared with an equal item
        self._traced[:] = [jaxpr]
        bare = compat.opened(jaxpr)[0]
        places = {id(var): k for k, var in enumerate(bare.invars)}
        passed = [places.get(id(var)) for var in bare.outvars]
        return (list(jaxpr.in_avals), list(jaxpr.out_avals), passed, notes), is_sound and not bare.effects

    @property
    def jaxpr(self) -> compat.Jaxpr:
        if not self._traced:
            entry = Entry(self.name, "trace", None, "something made from it is missing")
            if not self._describe()[1]:
                self._traced.clear()
                raise RuntimeError(
                    f"a value that the kernel {self.name} reads was changed after the kernel was called, and "
                    "before it was compiled; pass that value as an argument instead"
                )
            entry.save(None)
        return self._traced[0]

    def __call__(self, *args: Any) -> list[Any]:
        return compat.evaluate(self.jaxpr, *args)

    def derive(self, name: str, how: Any, trace: Trace) -> "Item":
        """Another item, made from this one. The `repr` of `how` must say all else that it depends on."""
        if self.key is None:
            return Item(name, None, None, trace, lambda: "the kernel that it is made from has no key")
        return Item(name, key_of(self.key, how), self._scope, trace)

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

    def __hash__(self) -> int:
        return hash(self.key) if self.key else id(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Item) and self.key is not None and self.key == other.key)

    def __repr__(self) -> str:
        return self.name


_live: weakref.WeakValueDictionary[str, Item] = weakref.WeakValueDictionary()  # so that equals trace once
