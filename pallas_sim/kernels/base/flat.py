"""The one form that every back end takes: a Pallas kernel over flat refs, on a one-dimensional grid."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax

MAX_ELEMENTS = 2**31 - 1  # refs are indexed with int32
WARP = 32  # threads that an NVIDIA GPU runs in step


class Memory(Protocol):
    """A flat ref. An access starts at `index + offset`, where `offset` is known when the kernel is traced.

    An array index is a gather or scatter; a scalar one means as many adjacent elements as `shape` or the
    value has. Every element that `mask` leaves active must be in range.
    """

    def read(
        self, index: Any, offset: int = 0, shape: tuple[int, ...] = (), mask: Any = None
    ) -> jax.Array: ...

    def write(self, index: Any, offset: int, value: jax.Array, mask: Any = None, owned: bool = False) -> None:
        """`owned` says that inactive elements are in range too, and belong to no other program."""

    def prefetch(self, index: Any, offset: int) -> None:
        """A hint that the element at a scalar index, in range or not, will be read soon."""

    def add(self, index: Any, offset: int, value: jax.Array) -> None:
        """Adds to a sum that the programs of one part share. Indices may repeat."""

    def update(self, how: str, index: Any, value: jax.Array, mask: Any = None) -> jax.Array:
        """An atomic "add", "max" or "min", with an index of the value's shape. Returns the old contents."""

    def combine(self, how: str, index: Any, value: jax.Array, mask: Any) -> None:
        """A GPU's atomic "add" of integers, or "peak": the "max" of floats that are not negative."""


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The few things that back ends spell differently."""

    any: Callable[[jax.Array], jax.Array]
    pick: Callable[[jax.Array, Any], jax.Array]  # one lane of a vector, by a scalar index that is in range
    mask_dtype: Any  # of a mask that a loop carries
    substitutes: Mapping[str, Callable[..., jax.Array]]  # for elementwise operations, by name
    pads_rows: bool = False  # whether the arrays in `FlatKernel.rows` act as if they filled whole programs


@dataclasses.dataclass(frozen=True)
class FlatKernel:
    """`body(dialect, program_id, inputs, outputs, scratch)` runs `programs` times, in any order."""

    name: str
    body: Callable[[Dialect, Any, Sequence[Memory], Sequence[Memory], Sequence[Memory]], None]
    programs: int
    outputs: Sequence[jax.ShapeDtypeStruct]
    scratch: Sequence[jax.ShapeDtypeStruct] = ()  # per program
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)  # from input to output
    sequential: bool = False  # the programs must run one after another after all
    crosses_lanes: bool = False  # a hand-written kernel: any shapes, and lanes that share memory
    compiler_params: Any = None  # for Triton
    # Elements per item, by position among the inputs and outputs. Input 0 then holds the number of items.
    rows: Mapping[int, int] = dataclasses.field(default_factory=dict)
    lanes: int = 1  # items per program
    sums: Sequence[int] = ()  # the outputs that programs only `add` to
    part: int = 1  # programs: each run of so many adds to the same sums, in order where the back end can
