"""What an imported function takes and returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Port:
    """One input or output of a function.

    Attributes:
        name: its name in CasADi.
        shape: that of one item's array: (n,) for a column vector, (rows, columns), or (nnz,).
        size: its rows and columns in CasADi.
        nnz: how many entries its sparsity pattern has.
        batched: whether the array has a leading axis of items.
        rows: the row of each nonzero, in CasADi's order.
        columns: the column of each nonzero.
    """

    name: str
    shape: tuple[int, ...]
    size: tuple[int, int]
    nnz: int
    batched: bool
    rows: tuple[int, ...] = dataclasses.field(repr=False)
    columns: tuple[int, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What an imported function takes and returns. `print` shows it as a table.

    Attributes:
        name: the function's name in CasADi.
        inputs: a `Port` for each input, in order.
        outputs: a `Port` for each output, in order.
        operations: scalar operations for one item, with every call expanded.
    """

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operations: int

    def as_dict(self) -> dict[str, Any]:
        """The manifest as plain data, as for JSON.

        Returns:
            A dict of its fields, with a dict for each input and output. Sparsity patterns are left out.
        """

        def entry(port: Port) -> dict[str, Any]:
            sizes = {"shape": list(port.shape), "size": list(port.size), "nnz": port.nnz}
            return {"name": port.name, **sizes, "batched": port.batched}

        inputs, outputs = ([entry(port) for port in ports] for ports in (self.inputs, self.outputs))
        return {"name": self.name, "inputs": inputs, "outputs": outputs, "operations": self.operations}

    def __str__(self) -> str:
        rows = [("", "name", "array", "CasADi", "nonzeros")]
        rows += [
            (f"{role} {k}", p.name, shape_text(p.shape, p.batched), "{}x{}".format(*p.size), str(p.nnz))
            for role, ports in (("input", self.inputs), ("output", self.outputs))
            for k, p in enumerate(ports)
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{self.name}: {self.operations:,} operations", *lines])


def shape_text(shape: tuple[int, ...], batched: bool) -> str:
    return f"({', '.join(map(str, ('N', *shape)))})" if batched else str(shape)
