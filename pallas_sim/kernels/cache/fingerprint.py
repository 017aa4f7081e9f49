"""A digest of Python values, and of all the code and data that they reach. In doubt it refuses."""

import builtins
import collections
import enum
import functools
import hashlib
import struct
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache import bytecode
from pallas_sim.kernels.cache.trust import WHOLE_MODULES, Unkeyable, is_versioned, library_name

_MOST_OBJECTS, _MOST_ELEMENTS = 50_000, 2**20  # beyond these, a key would cost about what it saves
_POINTER = struct.calcsize("P")
_ATOMS = {type(None), type(...), type(NotImplemented), bool, int, str, bytes, range}
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, type(collections.namedtuple("_", "x").x)),  # type: ignore[attr-defined]
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}
_BOOKKEEPING = {
    *("__annotations__", "__dataclass_params__", "__dict__", "__doc__", "__firstlineno__", "__hash__"),
    *(
        "__module__",
        "__orig_bases__",
        "__parameters__",
        "__repr__",
        "__slotnames__",
        "__weakref__",
        "_abc_impl",
    ),
}
MISSING = object()


class Slots:
    """An object's slots as a dictionary, by their descriptors."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, slot: Any, default: Any) -> Any:
        try:
            return slot.__get__(self.owner)
        except AttributeError:
            return default

    def __setitem__(self, slot: Any, value: Any) -> None:
        slot.__set__(self.owner, value)

    def __delitem__(self, slot: Any) -> None:
        slot.__delete__(self.owner)


class Fingerprint:
    """A class can describe its instances itself, with a method `_cache_key`."""

    def __init__(self, *roots: Any) -> None:
        self.known: dict[str, Any] = {}  # every function, class, instance and JAX array met, by its digest
        self.mutable: list[Any] = []  # cells, containers, arrays and classes, whose contents may change
        self.bound: list[tuple[Any, Any]] = []  # slots, and the variables of modules that are read
        self._seen: dict[int, tuple[Any, str]] = {}
        self._open: dict[int, int] = {}
        try:
            self.digests = [self.of(root) for root in roots]
        except Unkeyable:
            raise
        except Exception as error:  # an object with ideas of its own, or a chain too deep to follow
            raise Unkeyable(f"holds something that could not be read ({type(error).__name__})") from None

    def of(self, x: Any) -> str:
        if type(x) in _ATOMS:
            return repr(x)
        if type(x) in (float, complex):
            return f"{type(x).__name__}{np.array(x).tobytes().hex()}"
        if id(x) in self._seen:
            return self._seen[id(x)][1]
        if id(x) in self._open:
            return f"up{len(self._open) - self._open[id(x)]}"
        if len(self._seen) > _MOST_OBJECTS:
            raise Unkeyable(f"reaches more than {_MOST_OBJECTS:,} objects")
        self._open[id(x)] = len(self._open)
        digest = _digest([type(x).__name__, *map(self.of, self._parts(x))])
        del self._open[id(x)]
        if type(x) is object or hasattr(x, "__dict__") or isinstance(x, jax.Array):
            while digest in self.known:  # equal contents, but `is` can tell them apart
                digest = _digest([digest])
            self.known[digest] = x
        self._seen[id(x)] = x, digest
        return digest

    def _parts(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if kind in (tuple, list, dict, set, frozenset, types.MappingProxyType):
            yield from self._contents(x)
        elif kind is types.CodeType:
            yield from bytecode.content(x)
        elif isinstance(x, types.ModuleType):
            if x.__name__ not in WHOLE_MODULES:
                raise Unkeyable(f"passes the module {x.__name__} around")
            yield x.__name__
        elif isinstance(x, jax.Array | jax.core.Tracer | np.generic) or kind is np.ndarray:
            yield from self._array(x)
        elif isinstance(x, np.dtype) or kind is jax.ShapeDtypeStruct or kind is compat.ShapedArray:
            yield repr(x)
        elif kind is jax.tree_util.PyTreeDef:
            yield from (x.node_data(), *x.children())
        elif kind in _DESCRIPTORS:
            yield getattr(x, "__qualname__", None)
        elif kind is type and x.__module__ == "builtins" and x in _ATOMS:
            yield x.__name__
        elif name := library_name(x):
            yield from name
        elif kind in _WRAPPERS:
            yield from (getattr(x, name) for name in _WRAPPERS[kind])
        elif kind is compat.Jitted:
            yield from compat.jitted_parts(x)
        elif kind is types.FunctionType:
            yield from self._function(x)
        elif kind is types.BuiltinFunctionType and not isinstance(x.__self__, types.ModuleType | None):
            yield from (x.__self__, x.__name__)
        elif isinstance(x, type):
            yield from self._class(x)
        else:
            yield from self._instance(x)

    def _contents(self, x: Any) -> Iterator[Any]:
        self.mutable += [x] if isinstance(x, list | dict | set) else []
        # A set counts in its order of iteration, which decides the order of what is computed from it.
        yield from (part for pair in x.items() for part in pair) if isinstance(x, Mapping) else x

    def _array(self, x: Any) -> Iterator[Any]:
        if isinstance(x, jax.core.Tracer):
            raise Unkeyable("captures a traced value; pass that as an argument instead")
        if x.size > _MOST_ELEMENTS or x.dtype == object:
            raise Unkeyable(f"captures an array of {x.size:,} {x.dtype}; pass that as an argument instead")
        self.mutable += [x] if isinstance(x, np.ndarray) else []
        with compat.outside_traces():
            data = np.asarray(jax.random.key_data(x) if compat.is_key(x.dtype) else x)
        yield repr((x.shape, x.dtype, getattr(x, "weak_type", None), hashlib.sha256(data.tobytes()).digest()))

    def _function(self, f: types.FunctionType) -> Iterator[Any]:
        yield from (f.__code__, f.__defaults__, f.__kwdefaults__, f.__dict__)
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or ()))
        self.mutable += cells.values()
        enclosed = {name: cell_value(cell) for name, cell in cells.items()}
        if is_versioned(module := f.__globals__.get("__name__"), f.__code__.co_name):
            yield module
            for x in enclosed.values():
                yield x.__name__ if isinstance(x, types.ModuleType) and is_versioned(x.__name__, "") else x
            return
        yield from (x for x in enclosed.values() if not isinstance(x, types.ModuleType))
        for is_global, (name, *attributes) in bytecode.reads(f.__code__):
            if is_global:
                self.bound.append((f.__globals__, name))
                value = f.__globals__.get(name, vars(builtins).get(name, MISSING))
            else:
                value = enclosed[name]
            while isinstance(value, types.ModuleType) and attributes:
                name = attributes.pop(0)
                is_versioned(value.__name__, name)
                self.bound.append((vars(value), name))
                value = vars(value)[name] if name in vars(value) else getattr(value, name, MISSING)
            yield value

    def _class(self, kind: type) -> Iterator[Any]:
        if not kind.__flags__ & 1 << 9 or kind.__flags__ & 1 << 8:  # static or immutable: not made by `class`
            raise Unkeyable(f"uses the compiled class {kind.__module__}.{kind.__name__}")
        self.mutable.append(kind)
        yield from (kind.__name__, type(kind), kind.__bases__, compat.pytree_rules(kind))
        for name, value in vars(kind).items():
            if name == "__dataclass_fields__":
                yield [(f.name, f.init, f.default, f.default_factory, f.metadata) for f in value.values()]
            elif name not in _BOOKKEEPING:
                yield from (name, value)

    def _instance(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        yield kind
        if hasattr(kind, "_cache_key"):
            yield x._cache_key()
        elif isinstance(x, enum.Enum):
            yield vars(x)
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords, vars(x))
        elif kind is collections.defaultdict:
            yield from (x.default_factory, *self._contents(x))
        elif isinstance(x, tuple) or kind in (collections.OrderedDict, types.SimpleNamespace):
            yield from (getattr(x, "__dict__", None), *self._contents(x if hasattr(x, "__len__") else ()))
        else:
            slots = [d for c in kind.__mro__ for d in vars(c).values() if type(d) is _DESCRIPTORS[0]]
            pointers = (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0) + len(slots)
            is_compiled = kind is not object and (not kind.__flags__ & 1 << 9 or kind.__flags__ & 1 << 8)
            if is_compiled or kind.__basicsize__ != object.__basicsize__ + _POINTER * pointers:
                name = getattr(x, "__name__", f"a {kind.__name__}")
                raise Unkeyable(f"uses {name}, whose contents cannot be read from Python")
            self.bound += [(Slots(x), slot) for slot in slots]
            yield from (getattr(x, "__dict__", None), *(Slots(x).get(slot, MISSING) for slot in slots))


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return MISSING


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fingerprint(x: Any) -> str:
    """A digest of as much of `x` as can be read. It suits a key whose staleness costs only speed."""
    try:
        return Fingerprint(x).digests[0]
    except Unkeyable:
        code = getattr(x, "__code__", None)
        return Fingerprint(code).digests[0] if code else type(x).__name__ if callable(x) else repr(x)
