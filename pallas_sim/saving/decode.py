"""Puts together what `encode` took apart. A file's names only ever select from `names` and from `like`."""

import contextlib
import dataclasses
import math
import pathlib
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from pallas_sim import kernels
from pallas_sim.saving import names
from pallas_sim.saving.encode import Node, Slot
from pallas_sim.saving.forms import SavedForm

UPGRADE = "so it comes from a newer release; upgrade pallas-sim"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)

Reader = Callable[[str, bool], np.ndarray]  # of the array with a name, which it may map if that is asked for


class Unreadable(ValueError):
    """Its message follows the file's name."""


@contextlib.contextmanager
def explained(path: pathlib.Path, cure: str) -> Iterator[None]:
    """Turns whatever a damaged file or folder leads to into a ValueError that names it."""
    try:
        yield
    except Unreadable as error:
        raise ValueError(f"{path} {error}") from None
    except _DAMAGE as error:
        if getattr(error, "filename", None) or isinstance(error, jax.errors.JaxRuntimeError):
            raise
        raise ValueError(f"{path} is damaged or cut short ({error}); {cure}") from error


def array_names(node: Any) -> list[str]:
    """Of all arrays in a tree of nodes."""
    if isinstance(node, dict) and node.get("is") in ("jax", "numpy", "scalar"):
        return [_array_name(node)]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [name for child in children for name in array_names(child)]


def _array_name(node: Node) -> str:
    """It becomes part of a path, so it must not lead out of a folder."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", node["name"]):
        raise Unreadable(f"is damaged: {node['name']!r} is no array's name")
    return node["name"]


class Decoder:
    """Has a method for each kind of node."""

    def __init__(self, read: Reader, foreign: dict[str, list[Any]], leaves: list[Any] | None = None) -> None:
        self.read = read
        self.foreign = foreign
        self.leaves = leaves  # that take the places of slots
        self.met_older_types = False

    def node(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if not (method := getattr(self, f"_as_{node['is']}", None)):
            raise Unreadable(f"holds a {node['is']!r}, which this release does not know, {UPGRADE}")
        return method(node)

    def _as_float(self, node: Node) -> float:
        return float(node["text"])

    def _as_complex(self, node: Node) -> complex:
        return complex(node["text"])

    def _as_bytes(self, node: Node) -> bytes:
        return bytes.fromhex(node["text"])

    def _as_dtype(self, node: Node) -> np.dtype:
        return jnp.dtype(node["name"])

    def _as_list(self, node: Node) -> list[Any]:
        return list(map(self.node, node["items"]))

    def _as_tuple(self, node: Node) -> tuple[Any, ...]:
        return tuple(self._as_list(node))

    def _as_dict(self, node: Node) -> dict[Any, Any]:
        return {self.node(key): self.node(value) for key, value in node["items"]}

    def _as_partial(self, node: Node) -> Any:
        function, args, keywords = self.node(node["parts"])
        return jax.tree_util.Partial(function, *args, **keywords)

    def _as_slot(self, node: Node) -> Any:
        return Slot(node["number"]) if self.leaves is None else self.leaves[node["number"]]

    def _as_treedef(self, node: Node) -> Any:
        slots, tree = jax.tree.flatten(self.node(node["tree"]))
        if not _are_in_order(slots):
            raise Unreadable(
                "holds the structure of a class that now has other fields, or another order of them"
            )
        return tree

    def _packed(self, parts: dict[str, Any]) -> Any:
        """It holds its arrays by position, so one whose class has since changed is packed anew."""
        fields = {key: self.node(x) for key, x in parts.items() if key != "tree"}
        trial = type(self)(self.read, self.foreign)
        slots, structure = jax.tree.flatten(trial.node(parts["tree"]["tree"]))
        if _are_in_order(slots) and not trial.met_older_types:
            return self.made("kernels.Packed", fields | {"tree": structure})

        def repacked(packed: kernels.Packed) -> Any:
            filling = type(self)(self.read, self.foreign, kernels.unpack(packed))
            return kernels.pack(filling.node(parts["tree"]["tree"]), packed.layout)

        as_list = self.made(
            "kernels.Packed", fields | {"tree": jax.tree.structure([0] * len(fields["items"]))}
        )
        # Any axes in front of the items are those of a batch, or of frames.
        repack: Callable[[Any], Any] = repacked
        first = jax.eval_shape(kernels.unpack, as_list)[0]
        item_shape, _ = as_list.items[0]
        for _ in range(first.ndim - 1 - len(item_shape)):
            repack = jax.vmap(repack)
        with jax.enable_x64(True):  # which keeps every dtype as it is
            return repack(as_list)

    def _as_foreign(self, node: Node) -> Any:
        return self.foreign[node["name"]][node["number"]]

    def _as_own(self, node: Node) -> Any:
        return _own(node["name"])

    def _as_record(self, node: Node) -> Any:
        name = node["type"]["name"]
        if node["type"] == {"is": "own", "name": "kernels.Packed"}:
            return self._packed(node["fields"])
        fields = {key: self.node(x) for key, x in node["fields"].items()}
        if node["type"]["is"] == "own":
            return self.made(name, fields)
        kind = self._as_foreign(node["type"])
        record = _record(kind, name, fields, "unlike your class")
        if dataclasses.is_dataclass(kind):
            # As they were saved, whatever the class's __post_init__ has just made of them.
            fields |= {key: self.node(x) for key, x in node.get("attributes", {}).items()}
            for field in dataclasses.fields(kind):
                if field.name in fields:
                    object.__setattr__(record, field.name, fields[field.name])
        return record

    def made(self, name: str, saved: dict[str, Any]) -> Any:
        """One of this package's types, from the names that it and its fields have in a file."""
        renamed = {key: names.FORMER_FIELDS.get((name, key), key) for key in saved}
        fields = {new: saved[key] for key, new in renamed.items() if new is not None}
        record = _record(_own(name, fields), name, fields, UPGRADE)
        if isinstance(record, SavedForm):
            return record.restored()
        if fields.keys() >= set(names.field_names(type(record))):
            return record
        self.met_older_types = True
        # A type works out for itself those defaults that depend on its other fields.
        return record._completed() if hasattr(record, "_completed") else record

    def _as_pytree(self, node: Node) -> Any:
        shell = self._as_foreign(node["type"])
        keys = [key for key, _ in node["leaves"]]
        if keys != getattr(shell, "keys", None):
            raise Unreadable(f"holds a {node['type']['name']} with other leaves than that in `like`: {keys}")
        return shell.tree.unflatten([self.node(leaf) for _, leaf in node["leaves"]])

    def _as_numpy(self, node: Node, mapped: bool = False) -> np.ndarray:
        array = self.read(_array_name(node), mapped)
        return array.view(jnp.dtype(node["dtype"])) if "dtype" in node else array

    def _as_scalar(self, node: Node) -> Any:
        return self._as_numpy(node)[()]

    def _as_jax(self, node: Node) -> jax.Array:
        mesh = self._as_mesh(node["mesh"]) if "mesh" in node else None
        host = self._as_numpy(node, mapped=isinstance(mesh, Mesh))
        if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            raise Unreadable(
                f"holds {host.dtype} arrays, which JAX would round; first call "
                "jax.config.update('jax_enable_x64', True)"
            )
        if isinstance(mesh, Mesh):
            spec = PartitionSpec(*(tuple(axes) if isinstance(axes, list) else axes for axes in node["spec"]))
            sharding = NamedSharding(mesh, spec)
            array = jax.make_array_from_callback(host.shape, sharding, lambda index: np.array(host[index]))
        else:
            array = jax.device_put(host)
        if "key" in node:
            return jax.random.wrap_key_data(array, impl=node["key"])
        return kernels.weakly_typed(array) if node.get("weak") else array

    def _as_mesh(self, node: Node) -> Mesh | AbstractMesh:
        """On the same devices, or else on others, or without any if there are too few."""
        axes = tuple(name for name, _, _ in node["axes"])
        sizes = tuple(size for _, size, _ in node["axes"])
        kinds = tuple(AxisType[kind] for _, _, kind in node["axes"])
        by_id = {device.id: device for device in jax.devices()}
        if not node["devices"] or math.prod(sizes) > len(by_id):
            return AbstractMesh(sizes, axes, axis_types=kinds)
        ids = node["devices"] if set(node["devices"]) <= set(by_id) else list(by_id)[: math.prod(sizes)]
        return Mesh(np.array([by_id[k] for k in ids]).reshape(sizes), axes, axis_types=kinds)


def _are_in_order(slots: list[Any]) -> bool:
    return all(isinstance(slot, Slot) and slot == k for k, slot in enumerate(slots))


def _own(name: str, fields: Collection[str] = ()) -> Any:
    thing = names.find(names.FORMER_TYPES.get(name, name), fields)
    if thing is None:
        raise Unreadable(f"holds a {name}, which this release does not know, {UPGRADE}")
    return thing


def _record(kind: Any, name: str, saved: dict[str, Any], if_unknown: str) -> Any:
    if not names.is_record(kind):
        raise Unreadable(f"holds a dataclass or named tuple {name}, but {kind!r} is neither")
    known = names.field_names(kind)
    for key, value in saved.items():
        # A later release's optional part that was not in use changes nothing.
        if key not in known and value is not None:
            raise Unreadable(f"holds a {name} with the field {key!r}, {if_unknown}")
    try:
        return kind(**{key: saved[key] for key in known if key in saved})  # the rest take their defaults
    except (TypeError, ValueError) as error:
        raise Unreadable(f"holds a {name} that cannot be made again: {error}") from None
