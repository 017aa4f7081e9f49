"""The base of every state and system: a frozen dataclass that is also a pytree."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

from pallas_sim.summary import summary


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure, so that changing it recompiles.

    Args:
        **options: those of `dataclasses.field`, such as `default`.
    """
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Struct:
    """A base class. Its subclasses become frozen dataclasses and pytrees, with `.replace(field=value)`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, repr=False)(cls))

    def __repr__(self) -> str:
        return summary(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
