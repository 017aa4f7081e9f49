"""Several CasADi functions under their own names."""

import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pallas_sim.casadi.function import Function, Inputs, Names, opened


class Registry(Mapping[str, Function]):
    """A read-only dict of imported functions. Each is compiled when it is first launched.

    Args:
        sources: .casadi files, folders of them, or `casadi.Function`s.
        batch_inputs: as for `from_casadi`; one value for all functions, or a dict by function's name.
        nonzeros: as for `from_casadi`; one value for all functions, or a dict by function's name.
    """

    def __init__(
        self,
        sources: Any,
        batch_inputs: Inputs | Mapping[str, Inputs] = None,
        *,
        nonzeros: Names | Mapping[str, Names] = False,
    ) -> None:
        self._functions: dict[str, Function] = {}
        origins: dict[str, Any] = {}
        for source in listed(sources):
            function = opened(source)
            if (name := function.name()) in origins:
                raise ValueError(
                    f"both {origins[name]} and {source} define a function named {name!r}; rename one of them"
                )
            origins[name] = source
            self._functions[name] = Function(
                function, _for(name, batch_inputs, None), _for(name, nonzeros, False)
            )
        for label, option in (("batch_inputs", batch_inputs), ("nonzeros", nonzeros)):
            if (
                unknown := [name for name in option if name not in self]
                if isinstance(option, Mapping)
                else []
            ):
                raise ValueError(f"{label} names {unknown[0]!r}, but the functions are {', '.join(self)}")

    def launch(self, name: str, /, *args: Any, **named: Any) -> Any:
        """Calls one of the functions.

        Args:
            name: its name in CasADi.
            *args: its inputs by position.
            **named: its inputs by name.

        Returns:
            One array, or a tuple for several outputs.
        """
        return self[name](*args, **named)

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise KeyError(f"there is no function {name!r}; the registry holds {', '.join(self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<Registry of {', '.join(self)}>"


def _for(name: str, option: Any, default: Any) -> Any:
    return option.get(name, default) if isinstance(option, Mapping) else option


def listed(sources: Any) -> Iterator[Any]:
    """The sources one by one, with each folder replaced by its .casadi files."""
    several = isinstance(sources, Iterable) and not isinstance(sources, str)
    for source in sources if several else [sources]:
        folder = pathlib.Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if folder is None or not folder.is_dir():
            yield source
            continue
        # Names with a leading dot include the metadata that macOS writes beside each file.
        found = sorted(p for p in folder.iterdir() if p.suffix.lower() == ".casadi" and p.name[0] != ".")
        if not found:
            raise ValueError(f"the folder {source} holds no .casadi files")
        yield from found
