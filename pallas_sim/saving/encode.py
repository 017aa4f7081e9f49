"""Takes a pytree apart into JSON, arrays, and the user's own classes and functions, which no file holds."""

import collections
import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial, PyTreeDef

from pallas_sim import kernels
from pallas_sim.saving import names
from pallas_sim.saving.forms import saved_form

Node = dict[str, Any]  # a JSON object, whose "is" gives its kind


class Slot(int):
    """Stands for the leaf of this number in a saved PyTreeDef."""


class Encoded:
    """`structure` is a tree of Nodes and JSON scalars, which names the `arrays` and the `foreign` things."""

    def __init__(self, tree: Any, is_like: bool = False) -> None:
        """Of the `like` of a load only `foreign` counts, so its data may be anything, such as shapes."""
        self._is_like = is_like
        self.arrays: dict[str, Any] = {}
        self.foreign: dict[str, list[Any]] = collections.defaultdict(list)  # by name, in the order met
        self._taken: set[str] = set()
        self.structure = self._node(tree, "")

    def _node(self, x: Any, path: str, is_static: bool = False) -> Any:
        if self._is_like and isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return None
        if isinstance(x, jax.core.Tracer):
            raise TypeError("ps.save writes values on the host; call it on a result, outside jit and grad")
        if x is None or type(x) in (bool, int, str) or (type(x) is float and math.isfinite(x)):
            return x
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return self._array(x, path)
        return self._value(x, path) or self._container(x, path, is_static) or self._other(x, path, is_static)

    def _value(self, x: Any, path: str) -> Node | None:
        if type(x) in (float, complex):
            return {"is": type(x).__name__, "text": repr(x)}
        if type(x) is bytes:
            return {"is": "bytes", "text": x.hex()}
        if isinstance(x, Slot):
            return {"is": "slot", "number": int(x)}
        if isinstance(x, np.dtype):
            if x.kind in "SUT" or not x.isnative or (x.kind == "V" and x.isbuiltin != 2):
                raise TypeError(f"tree{path} is the dtype {x}, which has no plain name; save it as a string")
            return {"is": "dtype", "name": x.name}
        if isinstance(x, Mesh | AbstractMesh):
            return _mesh(x)
        if isinstance(x, PyTreeDef):
            return {"is": "treedef", "tree": self._node(x.unflatten(map(Slot, range(x.num_leaves))), path)}
        return None

    def _container(self, x: Any, path: str, is_static: bool) -> Node | None:
        if type(x) in (tuple, list):
            return {
                "is": type(x).__name__,
                "items": [self._node(y, f"{path}.{k}", is_static) for k, y in enumerate(x)],
            }
        if type(x) is dict:
            # JAX sorts the keys, so the order in which foreign things are met must not depend on the dict's.
            pairs = dict.fromkeys(x) | {
                key: [self._node(key, path), self._node(x[key], f"{path}.{key}", is_static)]
                for key in sorted(x, key=str)
            }
            return {"is": "dict", "items": list(pairs.values())}
        if type(x) is Partial:
            return {"is": "partial", "parts": self._node((x.func, x.args, x.keywords), path)}
        if names.is_record(type(x)):
            return self._record(x, path, is_static)
        return None

    def _record(self, record: Any, path: str, is_static: bool) -> Node:
        if name := names.own_name(type(record)):
            names.import_types(name)
            if self._is_like and type(record) in saved_form.registry:
                return {"is": "record"}  # it holds nothing of the user's
            record = saved_form(record)
        fields = {}
        for key in names.field_names(type(record)):
            is_fixed = is_static or _is_static(record, key)
            fields[key] = self._node(getattr(record, key), f"{path}.{key}", is_fixed)
        node = {"is": "record", "type": self._named(type(record)), "fields": fields}
        if name is None and not self._is_like and (attributes := _attributes(record)):
            node["attributes"] = {key: self._node(x, f"{path}.{key}") for key, x in attributes.items()}
        return node

    def _other(self, x: Any, path: str, is_static: bool) -> Node:
        if jax.tree_util.all_leaves([x]):
            if not (is_static or callable(x) or self._is_like):  # it is data, and would be lost
                raise TypeError(
                    f"tree{path} is a {type(x).__name__}; save it as an array, a number or a string"
                )
            return self._named(x)
        # A pytree such as a flax module: its arrays are saved, and `like` brings the rest.
        keyed, structure = jax.tree.flatten_with_path(x)
        keys = [jax.tree_util.keystr(key, simple=True, separator=".") for key, _ in keyed]
        leaves = [[key, self._node(leaf, f"{path}.{key}")] for key, (_, leaf) in zip(keys, keyed)]
        shell = Shell(tree=structure, keys=keys)
        return {"is": "pytree", "type": self._foreign(type(x).__name__, shell), "leaves": leaves}

    def _named(self, thing: object) -> Node:
        if name := names.own_name(thing):
            return {"is": "own", "name": name}
        return self._foreign(names.foreign_name(thing), thing)

    def _foreign(self, name: str, thing: object) -> Node:
        met = self.foreign[name]
        number = next((k for k, other in enumerate(met) if other is thing), len(met))
        if number == len(met):
            met.append(thing)
        return {"is": "foreign", "name": name, "number": number}

    def _array(self, x: Any, path: str) -> Node:
        if isinstance(x, np.ndarray) and not _is_plain(type(x)):
            raise TypeError(
                f"tree{path} is a {type(x).__name__}, of which only the bare numbers would come back; save "
                "np.asarray of it, and beside that whatever else you need, such as a mask or a unit"
            )
        kind = "jax" if isinstance(x, jax.Array) else "numpy" if isinstance(x, np.ndarray) else "scalar"
        node: Node = {"is": kind, "name": self._free_name(path)}
        if kind == "jax" and isinstance(x.sharding, NamedSharding) and len(x.sharding.device_set) > 1:
            node |= {"mesh": _mesh(x.sharding.mesh), "spec": _spec(x.sharding.spec)}
        if kind == "jax" and jax.typeof(x).weak_type:
            node["weak"] = True
        if kernels.is_key(x.dtype):
            node["key"] = str(jax.random.key_impl(x))
            x = jax.random.key_data(x)
        elif x.dtype.hasobject:
            raise TypeError(f"tree{path} is an array of Python objects, which only pickle could save")
        elif x.dtype.isbuiltin == 2:  # such as bfloat16, which .npy knows only as so many bytes
            node["dtype"] = x.dtype.name
        self.arrays[node["name"]] = x
        return node

    def _free_name(self, path: str) -> str:
        """Safe as a file's name, on systems that ignore case too."""
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", path)[-120:].strip(".") or "array"
        while name.lower() in self._taken:
            name += f"_{len(self._taken)}"
        self._taken.add(name.lower())
        return name


@dataclasses.dataclass(frozen=True)
class Shell:
    """A foreign pytree without its leaves."""

    tree: PyTreeDef
    keys: list[str]


def _is_plain(kind: type) -> bool:
    """Whether an array of this kind means no more than its numbers."""
    return kind in (np.ndarray, np.memmap) or kind.__module__.startswith(("jax.", "pallas_sim."))


def _attributes(record: Any) -> dict[str, Any]:
    """The data in those fields of a dataclass that its constructor does not take.

    Anything else in such a field, such as a function or an open file, is left for the class to make again.
    """

    def is_data(value: Any) -> bool:
        try:
            return not Encoded(value).foreign
        except (TypeError, RecursionError):
            return False

    # JAX drops such fields from a pytree, so there they can only be derived from the others.
    if not (dataclasses.is_dataclass(record) and jax.tree_util.all_leaves([record])):
        return {}
    fields = dataclasses.fields(record)
    values = {x.name: getattr(record, x.name) for x in fields if not x.init and hasattr(record, x.name)}
    return {name: value for name, value in values.items() if is_data(value)}


def _is_static(record: Any, name: str) -> bool:
    """Whether JAX leaves this field of a dataclass or a named tuple out of its children."""
    if isinstance(record, tuple) or jax.tree_util.all_leaves([record]):
        return False
    children, _ = jax.tree.flatten(record, is_leaf=lambda node: node is not record)
    return not any(child is getattr(record, name) for child in children)


def _mesh(mesh: Mesh | AbstractMesh) -> Node:
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types)
    devices = [device.id for device in mesh.devices.flat] if isinstance(mesh, Mesh) else []
    return {"is": "mesh", "axes": [[name, size, kind.name] for name, size, kind in axes], "devices": devices}


def _spec(spec: PartitionSpec) -> list[Any]:
    return [list(axes) if isinstance(axes, tuple) else axes for axes in spec]
