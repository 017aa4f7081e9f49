"""A private copy of a function and of all that it reads, with a digest of that copy.

A kernel that hits is not traced. If its derivative then misses, the trace is made after all, perhaps when a
loop has moved on a variable that the function reads. Tracing the copy keeps the trace true to its key. The
copy is also new to JAX, which remembers traces of inner functions whatever happens to their variables.
"""

import contextlib
import dataclasses
import functools
import hashlib
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim.kernels.base import compat, gc_pause
from pallas_sim.kernels.cache import bytecode, trust

_MOST_OBJECTS, _MOST_ELEMENTS = 20_000, 2**20  # beyond these, a key would cost about what it saves
_ATOMS = {type(None), type(...), bool, int, str, bytes, range}
_MISSING = object()


class Snapshot:
    """Takes only what it can copy or what cannot change, and raises `Unkeyable` for anything else.

    A built-in kernel may also hold lists, dicts, NumPy arrays and this library's functions: `in_builtin`
    is true until the walk meets a user's code. One of this library's classes that never changes can describe
    its instances itself, with a method `_cache_key`.
    """

    def __init__(self) -> None:
        self.originals: list[Any] = []  # in the order met, which is the same wherever the digest is
        self.copies: list[Any] = []
        self._places: dict[tuple[int, bool], int] = {}
        self._hash = hashlib.sha256()

    @gc_pause.paused()
    def take(self, x: Any, in_builtin: bool) -> tuple[Any, str]:
        """The copy of `x`, and its digest."""
        self._hash = hashlib.sha256()
        try:
            return self._copy(x, in_builtin), self._hash.hexdigest()
        except trust.Unkeyable:
            raise
        except Exception as error:  # such as a variable with no value yet, or a deleted array
            raise trust.Unkeyable(f"holds something that cannot be read ({type(error).__name__})") from None

    def _note(self, *words: Any) -> None:
        self._hash.update(repr(words).encode())

    def _doubt(self, reason: str) -> None:
        raise trust.Unkeyable(reason)

    def _copy(self, x: Any, in_builtin: bool) -> Any:
        if type(x) in _ATOMS or isinstance(x, np.dtype) or x is type(None):
            self._note(x)
        elif type(x) in (float, complex):
            self._note(type(x), np.array(x).tobytes())
        elif type(x) is tuple:
            self._note(tuple, len(x))
            return tuple(self._copy(part, in_builtin) for part in x)
        elif (place := self._places.get((id(x), in_builtin))) is not None:
            self._note("again", place)
            if self.copies[place] is _MISSING:
                self._doubt("refers to itself")
            return self.copies[place]
        else:
            place = self._places[id(x), in_builtin] = len(self.copies)
            if place > _MOST_OBJECTS:
                raise trust.Unkeyable(f"reaches more than {_MOST_OBJECTS:,} objects")
            self.originals.append(x)
            self.copies.append(_MISSING)
            self._note(type(x).__module__, type(x).__qualname__)
            x = self.copies[place] = self._object(x, in_builtin)
        return x

    def _object(self, x: Any, in_builtin: bool) -> Any:
        kind, method = type(x), compat.unjitted(x)
        if name := trust.library_name(x, in_builtin):
            self._note(name)
        elif kind is slice:
            return slice(*self._copy((x.start, x.stop, x.step), in_builtin))
        elif kind is types.CodeType:
            self._copy(bytecode.content(x), False)
        elif kind is types.FunctionType:
            return self._function(x, in_builtin)
        elif kind is functools.partial and not vars(x):
            in_builtin &= trust.library_of(x.func) == "pallas_sim"
            f, args, keywords = self._copy((x.func, x.args, tuple(x.keywords.items())), in_builtin)
            return functools.partial(f, *args, **dict(keywords))
        elif kind is jax.tree_util.PyTreeDef:
            return self._structure(x, in_builtin)
        elif isinstance(x, jax.Array | np.number | np.bool_) or (in_builtin and _is_table(x)):
            return self._array(x)
        elif kind in (list, dict) and in_builtin:
            return kind(self._copy(tuple(x.items() if kind is dict else x), True))
        elif trust.library_of(kind) == "pallas_sim" and hasattr(kind, "_cache_key"):
            self._copy(x._cache_key(), True)
        elif trust.is_record(kind):
            return self._record(x, in_builtin)
        elif trust.library_of(x) == "pallas_sim" and hasattr(getattr(method, "__self__", None), "_cache_key"):
            self._copy((method.__qualname__, method.__self__), True)
        else:
            self._other(x)
        return x

    def _other(self, x: Any) -> None:
        name = x.__name__ if isinstance(x, type | types.ModuleType | types.BuiltinFunctionType) else None
        self._doubt(f"uses {name or f'an object of the type {type(x).__name__}'}, which may change")

    def _array(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            self._doubt("captures a traced value")
        elif x.size > _MOST_ELEMENTS or x.dtype == object:
            self._doubt(f"captures an array of {x.size:,} {x.dtype}")
        else:
            x = x.copy() if isinstance(x, np.ndarray) else x
            with compat.outside_traces():
                data = np.asarray(jax.random.key_data(x) if compat.is_key(x.dtype) else x)
            self._note(x.shape, x.dtype, getattr(x, "weak_type", None))
            self._hash.update(data.tobytes())
        return x

    def _structure(self, tree: Any, in_builtin: bool) -> Any:
        node = tree.node_data()
        self._note(tree.num_nodes, node is None)
        if node is None:
            return tree
        kind, static = node
        self._copy(kind, in_builtin)
        static = list(self._copy(tuple(static), False)) if kind is dict else self._copy(static, in_builtin)
        return compat.tree_of((kind, static), [self._structure(x, in_builtin) for x in tree.children()])

    def _record(self, x: Any, in_builtin: bool) -> Any:
        if isinstance(x, tuple):
            return tuple.__new__(type(x), self._copy(tuple(x), in_builtin))
        copy = object.__new__(type(x))
        for field in dataclasses.fields(x):
            object.__setattr__(copy, field.name, self._copy(getattr(x, field.name), in_builtin))
        return copy

    def _function(self, f: Any, in_builtin: bool) -> Any:
        code, library = f.__code__, trust.library_of(f)
        in_builtin &= library == "pallas_sim"
        if not in_builtin and (library or vars(f)):
            self._doubt(f"calls {f.__name__}, which is no plain function")
        defaults = self._copy(f.__defaults__, in_builtin)
        keyword_defaults = self._copy(tuple((f.__kwdefaults__ or {}).items()), in_builtin)
        enclosed = {name: cell.cell_contents for name, cell in zip(code.co_freevars, f.__closure__ or ())}
        if library:  # whose source fixes its code and its globals
            self._note(f.__globals__["__name__"], code.co_qualname, code.co_firstlineno, code.co_code)
            names, values = f.__globals__, self._copy(tuple(enclosed.values()), in_builtin)
        else:
            reads, doubts = bytecode.scan(self._copy(code, False))
            for reason in doubts:
                self._doubt(reason)
            paths = [
                [(x.name, *x.attributes) for x in reads if x.is_global is flag] for flag in (True, False)
            ]
            names = self._variables(f.__builtins__ | f.__globals__, paths[0]) | {"__name__": f.__module__}
            names["__builtins__"] = f.__builtins__  # C code that imports a module asks its caller for them
            values = map(self._variables(enclosed, paths[1]).get, enclosed)
        copy = types.FunctionType(code, names, f.__name__, defaults, tuple(map(types.CellType, values)))
        copy.__kwdefaults__ = dict(keyword_defaults)
        return copy

    def _variables(self, scope: Mapping[str, Any], paths: Sequence[tuple[str, ...]]) -> dict[str, Any]:
        """Copies of the variables that `paths` start with. That of a module has only what is read of it."""
        copies = {}
        for name in dict.fromkeys(path[0] for path in paths):
            value, rests = scope.get(name, _MISSING), [path[1:] for path in paths if path[0] == name]
            self._note(name)
            if type(value) is types.ModuleType and all(rests):
                copies[name] = types.SimpleNamespace(**self._variables(vars(value), rests))
            else:
                copies[name] = self._copy(value, False)
        return copies


def _is_table(x: Any) -> bool:
    return type(x) is np.ndarray or (isinstance(x, np.ndarray) and trust.library_of(x) == "pallas_sim")


class _Glance(Snapshot):
    """Goes on where a snapshot gives up."""

    def _doubt(self, reason: str) -> None:
        self._note(reason)

    def _other(self, x: Any) -> None:
        if type(x) in (list, dict) or _is_table(x):
            self._object(x, True)
        elif isinstance(x, types.MethodType):
            self._copy((x.__func__, x.__self__), True)
        elif type(x) is compat.Jitted:
            self._copy(compat.unjitted(x), True)
        elif not isinstance(x, type | types.ModuleType):
            self._copy((vars(type(x)).get("__call__"), getattr(x, "__dict__", None)), True)


def fingerprint(x: Any) -> str:
    """A digest of as much of `x` as can be read. It suits a key whose staleness costs only speed."""
    glance = _Glance()
    with contextlib.suppress(trust.Unkeyable):
        glance.take(x, True)
    return glance._hash.hexdigest()
