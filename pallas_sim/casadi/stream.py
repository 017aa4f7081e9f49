"""CasADi's serialised form: bytes spelled as two letters from a to p, the low half first.

With the option "debug", every field is preceded by its name and every value by a letter for its type.
"""

import struct
from typing import Any

import numpy as np

LETTERS = b"abcdefghijklmnop"


def decode(text: bytes) -> bytes:
    halves = np.frombuffer(text, np.uint8, len(text) // 2 * 2) - np.uint8(LETTERS[0])
    return (halves[::2] | halves[1::2] << 4).tobytes()


def encode(data: bytes) -> bytes:
    values = np.frombuffer(data, np.uint8)
    return (np.stack([values & 15, values >> 4], axis=1) + np.uint8(LETTERS[0])).tobytes()


def labelled_text(text: str) -> bytes:
    """A string, or a field's name, as the debug form spells it."""
    return b"si" + struct.pack("<i", len(text)) + text.encode()


class Fields:
    """The fields of a function by name. CasADi offers no other way to read an interpolant's table."""

    def __init__(self, function: Any) -> None:
        self._data = decode(function.serialize({"debug": True}).encode())

    def _after(self, name: str, last: bool) -> int:
        label = labelled_text(name)
        place = self._data.rfind(label) if last else self._data.find(label)
        if place < 0:
            raise NotImplementedError(f"this version of CasADi does not save the field {name}")
        return place + len(label)

    def letter(self, name: str) -> str:
        return chr(self._data[self._after(name, False)])

    def integer(self, name: str, last: bool = False) -> int:
        """A function's own fields follow those of the functions inside it: `last` finds them."""
        return int(struct.unpack_from("<q", self._data, self._after(name, last) + 1)[0])

    def real(self, name: str) -> float:
        return float(struct.unpack_from("<d", self._data, self._after(name, last=True) + 1)[0])

    def vector(self, name: str, dtype: type, last: bool = False) -> np.ndarray:
        start = self._after(name, last) + len(b"VJ")
        (count,) = struct.unpack_from("<q", self._data, start)
        entry = np.dtype([("type", "u1"), ("value", "<f8" if dtype is float else "<i8")])
        return np.frombuffer(self._data, entry, count, start + 8)["value"].astype(dtype)
