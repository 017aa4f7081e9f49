"""The tables of a scene file, with values of the right type and errors that name the line."""

import contextlib
import dataclasses
import difflib
import pathlib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pallas_sim.io.table import BadLine, quote
from pallas_sim.io.text import open_text

MOST_STEPS = 2**31 - 1
REQUIRED: Any = object()
_LONGEST = 2**24  # characters


def suggestion(word: str, choices: Iterable[str]) -> str:
    names = list(choices)
    close = difflib.get_close_matches(word.lower()[:60], names, 1, 0.6)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"


@dataclasses.dataclass(frozen=True)
class Section:
    path: pathlib.Path
    lines: list[str]  # of the whole file
    values: Mapping[str, Any]
    name: str = ""
    index: int | None = None  # among the tables of that name
    # The lines at which stages have changed keys, by name, index and key. The key "" has the last change.
    origins: Mapping[tuple[str, int | None, str], int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, path: pathlib.Path) -> "Section":
        with open_text(path) as file:
            if len(text := file.read(_LONGEST + 1)) > _LONGEST:
                raise BadLine(
                    0, f"a scene may have {_LONGEST:,} characters; give grains in a file of their own"
                )
        try:
            return cls(path, text.split("\n"), tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            found = re.search(r" \(at line (\d+), column \d+\)", problem := str(error))
            hint = "write values like 'text', -1.5, 2e-3, [0, 1] or true"
            problem = problem.replace(found[0], "") if found else problem
            raise BadLine(
                int(found[1]) if found else 0, f"this is not TOML: {problem[:200]}; {hint}"
            ) from None

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _line(self, key: str) -> int:
        """Where the key is, or else its table. tomllib does not tell, so this goes by how lines begin."""
        changed = (self.origins.get((self.name, self.index, x)) for x in (key, ""))
        if line := next(filter(None, changed), None):  # the table was sound until a stage changed it
            return line

        def starting(pattern: str, first: int = 0) -> list[int]:
            return [k for k in range(first, len(self.lines)) if re.match(rf"\s*{pattern}", self.lines[k])]

        assigned = rf"[\"']?{re.escape(key)}[\"']?\s*[=.\]]"
        if not self.name:
            return next(iter(starting(rf"\[*\s*{assigned}")), -1) + 1
        heads = starting(rf"\[+\s*{self.name}\s*\]")[self.index or 0 :] or starting(rf"{self.name}\s*[=.]")
        if not heads:
            return 0
        end = next(iter(starting(r"\[+\s*[A-Za-z]", heads[0] + 1)), len(self.lines))
        return next((k for k in starting(assigned, heads[0]) if k < end), heads[0]) + 1

    @property
    def title(self) -> str:
        return (
            "the scene" if not self.name else f"[{self.name}]" if self.index is None else f"[[{self.name}]]"
        )

    def bad(self, key: str, problem: str) -> BadLine:
        return BadLine(self._line(key), problem)

    def wrong(self, key: str, rule: str) -> BadLine:
        shown = (
            quote(value) if isinstance(value := self.values[key], str) else quote(str(value).lower())[1:-1]
        )
        return self.bad(key, f"{key} is {shown} but must be {rule}")

    @contextlib.contextmanager
    def blamed(self, keys: Mapping[str, str] | None = None) -> Iterator[None]:
        """Gives the library's own complaints the line of the key that they name, or that `keys` gives."""
        try:
            yield
        except BadLine:
            raise
        except (ValueError, TypeError) as error:
            words = [(keys or {}).get(word, word) for word in re.findall(r"\w+", str(error))[:4]]
            key = next((word for word in words if word in self), "")
            raise self.bad(key, str(error)) from None

    def allow(self, keys: Iterable[str], elsewhere: Mapping[str, Iterable[str]] | None = None) -> None:
        names = list(keys)
        for key in self.values:
            if key not in names:
                homes = [
                    name for name, known in (elsewhere or {}).items() if key in known and name != self.name
                ]
                cure = f"it belongs under [{homes[0]}]" if homes else suggestion(key, names)
                raise self.bad(key, f"{self.title} has no key {quote(key)}; {cure}")

    def one_of(self, *keys: str, needed: bool = True) -> str | None:
        given = [key for key in keys if key in self]
        if len(given) > 1 or (needed and not given):
            raise self.bad(given[-1] if given else "", f"{self.title} takes one of {' or '.join(keys)}")
        return given[0] if given else None

    def _absent(self, key: str, default: Any) -> Any:
        if default is REQUIRED:
            raise self.bad(key, f"{self.title} needs a line `{key} = ...`")
        return default

    def table(self, key: str) -> "Section":
        if not isinstance(values := self.values.get(key, {}), dict):
            raise self.bad(key, f"{key} must be one table, which begins with the line [{key}]")
        return Section(self.path, self.lines, values, key, origins=self.origins)

    def tables(self, key: str) -> list["Section"]:
        given = self.values.get(key, [])
        given = [given] if isinstance(given, dict) else given
        if not isinstance(given, list) or not all(isinstance(values, dict) for values in given):
            raise self.bad(key, f"{key} must be tables, which each begin with the line [[{key}]]")
        return [
            Section(self.path, self.lines, values, key, k, self.origins) for k, values in enumerate(given)
        ]

    def numbers(self, key: str, default: Any = REQUIRED, shape: tuple[int, ...] | None = None) -> Any:
        if key not in self:
            return self._absent(key, default)
        try:
            given = np.array(self.values[key], object)
            values = given.astype(float) if all(type(x) in (int, float) for x in given.ravel()) else None
        except (ValueError, OverflowError):
            values = None
        if values is None or not np.isfinite(values).all() or shape not in (None, values.shape):
            rule = (
                "a number or a list of them"
                if shape is None
                else f"{shape[0]} numbers"
                if shape
                else "a number"
            )
            raise self.wrong(key, f"{rule}, finite and without quotes or units")
        return values

    def positive(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.numbers(key, default, ())
        if key in self and not value > 0:
            raise self.wrong(key, "positive")
        return value if value is None else float(value)

    def count(self, key: str, default: Any = REQUIRED, least: int = 1, most: int = MOST_STEPS) -> Any:
        value = self.numbers(key, default, ())
        if key in self and not (value % 1 == 0 and least <= value <= most):
            raise self.wrong(key, f"a whole number from {least:,} to {most:,}")
        return value if value is None else int(value)

    def flag(self, key: str, default: Any, length: int | None = None) -> Any:
        """With a `length`, it may also be a list of so many."""
        value = self.values.get(key, default)
        flags = value if isinstance(value, list) and len(value) == length else [value]
        if key in self and not all(isinstance(x, bool) for x in flags):
            raise self.wrong(key, "true or false" + (f", or a list of {length} of those" if length else ""))
        return value

    def choice(self, key: str, choices: Iterable[str], default: Any = REQUIRED) -> Any:
        if key not in self:
            return self._absent(key, default)
        return self.among(key, self.values[key], choices)

    def among(self, key: str, value: Any, choices: Iterable[str]) -> str:
        names = {name.replace("_", ""): name for name in choices}
        if (word := re.sub(r"[-_ ]", "", str(value).lower())) not in names:
            raise self.bad(
                key, f"{key} cannot be {quote(str(value))}; {suggestion(str(value), names.values())}"
            )
        return names[word]

    def file(self, key: str = "file", exists: bool = True) -> pathlib.Path:
        """A path, from the scene's folder."""
        name = self.values[key] if key in self else self._absent(key, REQUIRED)
        if not isinstance(name, str) or not re.fullmatch(r"[^\0-\x1f]{1,250}", name):
            raise self.wrong(key, "the name of a file, such as 'frames/heap.pvd'")
        path = self.path.parent / pathlib.Path(name.replace("\\", "/"))
        if exists and not path.is_file():
            raise self.bad(key, f"there is no file {path}; paths start from the scene's folder")
        return path

    def steps(self, whole: str, timed: str, dt: float, default: Any = REQUIRED, least: int = 1) -> Any:
        """A number of steps, which the key `timed` may give as a time instead."""
        if self.one_of(whole, timed, needed=default is REQUIRED) != timed:
            return self.count(whole, default, least)
        if (steps := self.positive(timed) / dt) > MOST_STEPS:
            raise self.wrong(
                timed, f"at most {MOST_STEPS:,} steps of {dt:.3g}; check its units, and those of dt"
            )
        return max(1, round(steps))
