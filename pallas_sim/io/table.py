"""Tables of numbers in text files, read at NumPy's speed and with errors that name the line."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

Line = tuple[int, str]  # the line's number in the file, from 1, and its text
Labels = Mapping[str, Mapping[str, float]]  # per column, words that may stand for numbers

CHUNK = 16384  # lines held as text at one time
# A row that starts with one of these is damaged data, and must not pass for a comment.
_SPREADSHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")


class BadLine(ValueError):
    """What is wrong with line `number`, or with the file as a whole if that is 0."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


@contextlib.contextmanager
def located(path: object) -> Iterator[None]:
    """Turns a BadLine into a ValueError that names the file and the line."""
    try:
        yield
    except BadLine as error:
        raise ValueError(
            f"{path}, line {error.number}: {error}" if error.number else f"{path}: {error}"
        ) from None


def has_content(text: str) -> bool:
    return bool(text) and (text[0] not in "#\n" or text.startswith(_SPREADSHEET_ERRORS))


def content(file: Iterable[str]) -> Iterator[Line]:
    """The lines that are neither blank nor comments."""
    for number, line in enumerate(file, 1):
        text = line.strip()
        if text and (text[0] != "#" or has_content(text)):
            yield number, text


def quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named columns of finite numbers, whose rows remember where they came from."""

    values: np.ndarray  # (rows, columns) float64
    lines: np.ndarray  # (rows,) line numbers
    columns: tuple[str, ...]

    def __getitem__(self, column: str) -> np.ndarray:
        return self.values[:, self.columns.index(column)]

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.values[rows], self.lines[rows], self.columns)

    def require(self, column: str, good: np.ndarray, cure: str) -> None:
        """Raises BadLine for the first row that is not `good`."""
        if not good.all():
            row = good.argmin()
            raise BadLine(self.lines[row], f"{column} is {self[column][row]:.15g}; {cure}")

    def require_whole(self, column: str, low: int, high: int, cure: str) -> None:
        values = self[column]
        good = (values % 1 == 0) & (values >= low) & (values <= high)
        self.require(column, good, f"it must be a whole number from {low} to {high}, so {cure}")


def read_table(lines: Iterator[Line], layouts: Sequence[tuple[str, ...]], cure: str, labels: Labels) -> Table:
    """Reads `lines` to their end. All must follow the same one of the `layouts`, which `cure` explains."""
    chunks: list[Table] = []
    columns = layouts[0]
    while chunk := list(itertools.islice(lines, CHUNK)):
        if not chunks:
            width = len(fields_of(chunk[0][1]))
            columns = next((layout for layout in layouts if len(layout) == width), columns)
        chunks.append(_read_chunk(chunk, columns, cure, labels))
    values = np.concatenate([np.zeros((0, len(columns))), *(table.values for table in chunks)])
    return Table(values, np.concatenate([np.zeros(0, int), *(table.lines for table in chunks)]), columns)


def fields_of(text: str) -> list[str]:
    return text.partition("#")[0].split()


def _read_chunk(chunk: list[Line], columns: tuple[str, ...], cure: str, labels: Labels) -> Table:
    converters: dict[int | str, Callable[[str], float]] = {
        columns.index(column): _converter(words) for column, words in labels.items()
    }
    try:
        values = np.loadtxt([text for _, text in chunk], ndmin=2, converters=converters)
    except ValueError:
        values = None
    if values is None or values.shape[1] != len(columns):  # go over it again slowly, to find the line
        values = np.array([_read_row(line, columns, cure, labels) for line in chunk])
    table = Table(values, np.array([number for number, _ in chunk]), columns)
    for column, finite in zip(columns, np.isfinite(values).T):
        table.require(column, finite, "it must be finite, so check the run or script that wrote the file")
    return table


def _converter(words: Mapping[str, float]) -> Callable[[str], float]:
    return lambda field: words[field] if field in words else float(field)


def _read_row(line: Line, columns: tuple[str, ...], cure: str, labels: Labels) -> list[float]:
    number, text = line
    fields = fields_of(text)
    if len(fields) != len(columns):
        problem = f"{quote(text)} has {len(fields)} values where {len(columns)} were expected"
        raise BadLine(number, f"{problem}; unless the file is cut short there, note that {cure}")
    row = []
    for column, field in zip(columns, fields):
        try:
            row.append(_converter(labels.get(column, {}))(field))
        except ValueError:
            raise BadLine(
                number, f"{column} is {quote(field)}, which is not a number; write numbers like -1.5 or 2e-3"
            ) from None
    return row
