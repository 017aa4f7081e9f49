"""Puts together what `encode` took apart. A file's names only ever select from `names` and from `like`."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from pallas_sim import kernels
from pallas_sim.saving import names
from pallas_sim.saving.encode import Encoded, Slot

_FORMAT = "pallas_sim"
VERSION = 1  # raise it when older releases would misread new files; this one must go on reading all before
_UPGRADE = "so it comes from a newer release; upgrade pallas-sim"


Reader = Callable[[str, bool], np.ndarray]  # of the array with a name, which it may map if that is asked for


class Unreadable(ValueError):
    """Its message follows the file's name."""


def header(encoded: Encoded) -> dict[str, Any]:
    counts = {name: len(things) for name, things in encoded.foreign.items()}
    return {"format": _FORMAT, "version": VERSION, "foreign": counts, "tree": encoded.structure}


def decode(head: Any, read: Reader, like: Any) -> Any:
    """The tree that `head` describes."""
    if not isinstance(head, dict) or head.get("format") != _FORMAT:
        raise Unreadable("was not written by ps.save")
    if head["version"] > VERSION:
        raise Unreadable(f"has format {head['version']} and this release reads up to {VERSION}, {_UPGRADE}")
    foreign = Encoded(like, is_like=True).foreign
    for name, count in head["foreign"].items():
        if len(foreign[name]) != count:
            found = f"`like` has {len(foreign[name])} of that name, not {count}" if foreign[name] else ""
            raise Unreadable(
                f"refers to {', '.join(head['foreign'])}. A file holds no code, so give your own classes and "
                "functions in ps.load(path, like=...): a tree built as the saved one was, or a list of them"
                + (found and f". For {name}, {found}")
            )
    return _Decoder(read, foreign).node(head["tree"])


class _Decoder:
    """Has a method for each kind of node."""

    def __init__(self, read: Reader, foreign: dict[str, list[Any]]) -> None:
        self.read, self.foreign = read, foreign

    def node(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if not (method := getattr(self, f"_as_{node['is']}", None)):
            raise Unreadable(f"holds a {node['is']!r}, which this release does not know, {_UPGRADE}")
        return method(node)

    def _as_float(self, node: Any) -> float:
        return float(node["text"])

    def _as_complex(self, node: Any) -> complex:
        return complex(node["text"])

    def _as_bytes(self, node: Any) -> bytes:
        return bytes.fromhex(node["text"])

    def _as_dtype(self, node: Any) -> np.dtype:
        return jnp.dtype(node["name"])

    def _as_list(self, node: Any) -> list[Any]:
        return list(map(self.node, node["items"]))

    def _as_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self._as_list(node))

    def _as_dict(self, node: Any) -> dict[Any, Any]:
        return {self.node(key): self.node(value) for key, value in node["items"]}

    def _as_partial(self, node: Any) -> Any:
        function, args, keywords = self.node(node["parts"])
        return jax.tree_util.Partial(function, *args, **keywords)

    def _as_slot(self, node: Any) -> Slot:
        return Slot(node["number"])

    def _as_treedef(self, node: Any) -> Any:
        slots, tree = jax.tree.flatten(self.node(node["tree"]))
        if slots != list(range(len(slots))):
            raise Unreadable("holds packed arrays whose class now has other fields, or another order of them")
        return tree

    def _as_foreign(self, node: Any) -> Any:
        return self.foreign[node["name"]][node["number"]]

    def _as_own(self, node: Any, fields: Any = ()) -> Any:
        if (thing := names.find(names.FORMER_TYPES.get(node["name"], node["name"]), fields)) is None:
            raise Unreadable(f"holds a {node['name']}, which this release does not know, {_UPGRADE}")
        return thing

    def _as_record(self, node: Any) -> Any:
        name, is_own = node["type"]["name"], node["type"]["is"] == "own"
        saved = {names.FORMER_FIELDS.get((name, old), old): x for old, x in node["fields"].items()}
        saved.pop(None, None)
        kind = self._as_own(node["type"], saved) if is_own else self._as_foreign(node["type"])
        if not names.is_record(kind):
            raise Unreadable(f"holds a dataclass or named tuple {name}, but {kind!r} is neither")
        # A later release's optional part that was not in use changes nothing.
        fields = {key: self.node(x) for key, x in saved.items() if key in names.field_names(kind)}
        if unknown := [key for key, x in saved.items() if key not in fields and x is not None]:
            cure = _UPGRADE if is_own else "unlike your class"
            raise Unreadable(f"holds a {name} with the field {unknown[0]!r}, {cure}")
        try:
            return kind(**fields)  # fields that were added since take their defaults
        except (TypeError, ValueError) as error:
            raise Unreadable(f"holds a {name} that cannot be made again: {error}") from None

    def _as_pytree(self, node: Any) -> Any:
        shell, keys = self._as_foreign(node["type"]), [key for key, _ in node["leaves"]]
        if keys != getattr(shell, "keys", None):
            raise Unreadable(f"holds a {node['type']['name']} with other leaves than that in `like`: {keys}")
        return shell.tree.unflatten([self.node(leaf) for _, leaf in node["leaves"]])

    def _as_numpy(self, node: Any, mapped: bool = False) -> np.ndarray:
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", node["name"]):
            raise Unreadable(f"is damaged: {node['name']!r} is no array's name")
        array = self.read(node["name"], mapped)
        return array.view(jnp.dtype(node["dtype"])) if "dtype" in node else array

    def _as_scalar(self, node: Any) -> Any:
        return self._as_numpy(node)[()]

    def _as_jax(self, node: Any) -> jax.Array:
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

    def _as_mesh(self, node: Any) -> Mesh | AbstractMesh:
        """On the same devices, or else on others, or without any if there are too few."""
        axes, sizes = tuple(axis[0] for axis in node["axes"]), tuple(axis[1] for axis in node["axes"])
        kinds = tuple(AxisType[axis[2]] for axis in node["axes"])
        by_id = {device.id: device for device in jax.devices()}
        if not node["devices"] or math.prod(sizes) > len(by_id):
            return AbstractMesh(sizes, axes, axis_types=kinds)
        ids = node["devices"] if set(node["devices"]) <= set(by_id) else list(by_id)[: math.prod(sizes)]
        return Mesh(np.array([by_id[k] for k in ids]).reshape(sizes), axes, axis_types=kinds)
