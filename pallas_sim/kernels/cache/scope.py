"""Keeps a trace true to its key, though it is made later than the key, or from what JAX remembers.

A kernel that hits is not traced. If its derivative then misses, the trace is made after all, perhaps when a
loop has moved on a variable that the function reads. So each variable is put back for as long as that takes.

JAX remembers the traces of inner functions by their identity, whatever happens to their variables. Keyed
traces are therefore made in a context of their own, which is renewed when anything seen before has changed.
"""

import contextlib
import copy
import functools
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache.fingerprint import MISSING, Fingerprint, cell_value
from pallas_sim.kernels.cache.trust import Unkeyable

_context = jax.make_user_context(None)
_lock = threading.RLock()


class _History:
    def __init__(self) -> None:
        self.epoch = 0
        self.digests: dict[int, tuple[Any, str]] = {}  # by the id of each live object

    def note(self, known: dict[str, Any]) -> int:
        if any(self.digests.get(id(x), (x, digest))[1] != digest for digest, x in known.items()):
            self.epoch += 1
            self.digests.clear()
        for digest, x in known.items():
            with contextlib.suppress(TypeError):  # JAX cannot remember it weakly either
                self.digests[id(x)] = weakref.ref(x, functools.partial(self.digests.pop, id(x))), digest
        return self.epoch


_history = _History()


def settings() -> str:
    """Everything in JAX's configuration that can change a trace."""
    with _context(None):
        described = compat.described_settings()
    if " at 0x" in described:
        raise Unkeyable("is traced under a setting that has no description")
    return described


class Scope:
    """The values that `roots` reach, and JAX's settings, as they are now."""

    def __init__(self, *roots: Any) -> None:
        self.roots, self.fingerprint = roots, Fingerprint(*roots)
        self._settings = compat.settings_now()
        self._contents = [(x, _contents(x)) for x in self.fingerprint.mutable]
        self._bindings = [(names, name, names.get(name, MISSING)) for names, name in self.fingerprint.bound]
        with _lock:
            self._epoch = _history.note(self.fingerprint.known)

    @contextlib.contextmanager
    def restored(self) -> Iterator[bool]:
        """Yields whether all is again as it was."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(compat.with_settings(self._settings))
            stack.enter_context(_context(self._epoch))
            if not (unchanged := self.is_unchanged()):
                stack.enter_context(_lock)
                for x, before in self._contents:
                    stack.callback(_fill, x, _contents(x))
                    _fill(x, before)
                for names, name, before in self._bindings:
                    stack.callback(_bind, names, name, names.get(name, MISSING))
                    _bind(names, name, before)
            yield unchanged or self.is_unchanged()

    def is_unchanged(self) -> bool:
        try:
            return Fingerprint(*self.roots).digests == self.fingerprint.digests
        except Unkeyable:
            return False


def _contents(x: Any) -> Any:
    if isinstance(x, types.CellType):
        return cell_value(x)
    return dict(vars(x)) if isinstance(x, type) else copy.copy(x)


def _bind(names: Any, name: Any, value: Any) -> None:
    if value is not MISSING:
        names[name] = value
    elif names.get(name, MISSING) is not MISSING:
        del names[name]


def _fill(x: Any, contents: Any) -> None:
    if isinstance(x, types.CellType):
        if contents is not MISSING:
            x.cell_contents = contents
        elif cell_value(x) is not MISSING:
            del x.cell_contents
    elif isinstance(x, type):
        for name in vars(x).keys() - contents.keys():
            delattr(x, name)
        for name in [name for name, value in contents.items() if vars(x).get(name, MISSING) is not value]:
            setattr(x, name, contents[name])
    elif isinstance(x, np.ndarray):
        if x.flags.writeable and x.shape == contents.shape:
            x[...] = contents
    elif isinstance(x, list):
        x[:] = contents
    else:
        x.clear()
        x.update(contents)
