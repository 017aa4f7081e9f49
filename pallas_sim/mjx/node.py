"""The base of MJX's types."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from pallas_sim.pytree import Struct


class PyTreeNode(Struct):
    """A Struct with the methods that MJX's types have."""

    def __init_subclass__(cls) -> None:
        # Brax derives its own types from MJX's, and marks their static fields in flax's way.
        for field in vars(cls).values():
            if isinstance(field, dataclasses.Field) and not field.metadata.get("pytree_node", True):
                field.metadata = {"static": True}  # type: ignore[assignment]
        super().__init_subclass__()

    @classmethod
    def fields(cls) -> tuple[dataclasses.Field, ...]:
        """The fields of the dataclass."""
        return dataclasses.fields(cls)  # type: ignore[arg-type]

    def tree_replace(self, params: Mapping[str, Any]) -> Self:
        """A copy with some fields changed, at any depth.

        Args:
            params: new values by path, such as `{"opt.timestep": 0.002}`.

        Returns:
            The copy.
        """
        changes: dict[str, Any] = {}
        for path, value in params.items():
            name, _, rest = path.partition(".")
            if rest:
                value = changes.get(name, getattr(self, name)).tree_replace({rest: value})
            changes[name] = value
        return self.replace(**changes)


def lacking(owner: object, name: str) -> AttributeError:
    message = f"the {type(owner).__name__} of pallas_sim.mjx has no field {name}"
    return AttributeError(message, name=name, obj=owner)
