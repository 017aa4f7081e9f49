"""Reads .casadi files without running code from them.

CasADi's own reader loads the library of an `external`, and runs the compiler command that a function with
`jit` names. So CasADi gets a file only after every function in it has been found and checked.
"""

import functools
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

from pallas_sim.casadi import stream
from pallas_sim.casadi.library import casadi
from pallas_sim.files import NotText, Path, as_path, decode

MAX_BYTES = 2**28

_MAGIC = struct.pack("<q", 123456789012345)
_HEADER = struct.Struct("<8sqB")  # the magic number, the protocol's version, and the debug flag
_FUNCTION = b"\x05"  # the type of the object that follows
# At the end of its input CasADi reads stale memory. A saved -1 and more such bytes make it stop instead.
_INTEGER, _PADDING = b"\x07", b"\xff" * 4096

# What comes between the class of a function and its name. No other class is let through.
_PREAMBLES = {
    "SXFunction": rb"",
    "MXFunction": rb"",
    "Switch": rb"",
    "Map": rb"\x03\0\0\0Map|\x06\0\0\0OmpMap|\x09\0\0\0ThreadMap",
    "MapSum": rb"\x06\0\0\0MapSum",
    "Interpolant": rb"\x06\0\0\0linear(?:.\0\0\0)?[fj]|\x07\0\0\0bspline",
    "Integrator": rb"\x02\0\0\0rk",
}
_REFUSED = {
    "External": "an external function, whose native library would be loaded",
    "FmuFunction": "an FMU, whose native library would be loaded",
    "Nlpsol": "an NLP solver, which cannot become a kernel",
    "Conic": "a QP solver, which cannot become a kernel",
    "Integrator": "an integrator plugin other than 'rk', which cannot become a kernel",
    "Rootfinder": "a root finder, which cannot become a kernel",
}
# A definition that is not null, then its class. The patterns only look ahead, so that matches may overlap.
_DEFINITION = re.compile(rb"(?=d\0(.)\0\0\0[A-Za-z])", re.DOTALL)
_NAME = re.compile(rb"(?=[\x01-\x09]\0\0\0(.)\0\0\0([A-Za-z]\w*)[\0\x01]{3})", re.DOTALL)
_LABELLED_RK = b"".join(
    map(
        stream.labelled_text,
        ("FunctionInternal::base_function", "Integrator", "PluginInterface::plugin_name", "rk"),
    )
)
_SOURCE_ONLY = b"\x06\0\0\0source"
_DAMAGED = "is truncated or damaged; copy it again, or save it anew with Function.save"


class _Problem(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


def load(path: Path) -> Any:
    """The `casadi.Function` in a file written by `Function.save`, or holding `Function.serialize()`."""
    with open(as_path(path), "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        raw = b"" if too_large else file.read(MAX_BYTES + 1)
    try:
        if too_large or len(raw) > MAX_BYTES:
            raise _Problem(f"is larger than the limit of {MAX_BYTES // 2**20} MiB; split the function")
        return _deserialise(_decoded(raw))
    except _Problem as problem:
        raise ValueError(f"{os.fspath(path)} {problem}") from None


def _decoded(raw: bytes) -> bytes:
    """The bytes that the text spells, whatever an editor did to its encoding and line ends."""
    try:
        raw = decode(raw).encode().strip()
    except NotText:
        raise _Problem("is not a CasADi file: it holds binary data, and Function.save writes text") from None
    if raw.startswith(b"version https://git-lfs"):
        raise _Problem("is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
    text = raw.translate(None, b" \t\r\n\x1a")
    start = stream.encode(_MAGIC)
    if not text:
        raise _Problem("is empty; save the function again with Function.save")
    if not start.startswith(text[: len(start)]):
        hint = "a web page; download the raw file" if raw.startswith(b"<") else "not a CasADi file"
        raise _Problem(f"is {hint}: it starts with {raw[:24]!r}, not as files from Function.save do")
    if strays := text.translate(None, stream.LETTERS):
        place = raw.index(strays[:1])
        raise _Problem(f"is damaged: byte {place:,} is {strays[:1]!r}, but CasADi writes only letters a to p")
    if len(text) % 2 or len(text) < 2 * (_HEADER.size + 8):
        raise _Problem(_DAMAGED)
    return stream.decode(text)


def _deserialise(data: bytes) -> Any:
    _, protocol, debug = _HEADER.unpack_from(data)
    if protocol > _installed_versions()[0]:
        raise _Problem(_newer())
    header, body = data[: _HEADER.size], data[_HEADER.size :]
    saved = body.startswith(_FUNCTION + (b"F" if debug else b"d"))
    if not saved and body[0] != (ord("s") if debug else 0):
        raise _Problem("holds no single function but another CasADi object; save one with Function.save")
    if not saved and not debug and not _DEFINITION.match(b"d" + body):
        raise _Problem("holds no function; save one with Function.save")
    (_check_labelled if debug else _check)(body if saved else b"d" + body)
    try:
        if not saved:  # the text of Function.serialize lacks the type, and the mark of a definition
            body = _FUNCTION + (b"F" + stream.labelled_text("Shared::flag") if debug else b"") + b"d" + body
        end = _INTEGER + (b"J" if debug else b"") + _PADDING
        reader = casadi().StringDeserializer(stream.encode(header + body + end).decode())
        function = reader.unpack_function()
    except (RuntimeError, UnicodeError) as error:
        raise _Problem(_cause(str(error))) from None
    if function.is_null() or not _at_end(reader):
        raise _Problem("is truncated, or holds more than one object; save one function with Function.save")
    return function


def _at_end(reader: Any) -> bool:
    try:
        return bool(reader.unpack_int() == -1)
    except (RuntimeError, UnicodeError):
        return False


def _cause(message: str) -> str:
    versions = re.search(r"written in version (\d+) but can only read version (?:\d+\.\.\.)?(\d+)", message)
    if versions and int(versions[2]) < int(versions[1]) < 1000:
        return _newer()
    if versions and int(versions[1]) < int(versions[2]):
        return f"is too old for CasADi {casadi().__version__}; load and save it with a version in between"
    if plugin := re.search(r"Plugin '(\w+)' is not found", message):
        return f"needs the CasADi plugin {plugin[1]!r}, which is not installed"
    return _DAMAGED


def _newer() -> str:
    return (
        f"was saved by a newer CasADi than the installed {casadi().__version__}; "
        "upgrade with `pip install --upgrade casadi`, or save it again with this version"
    )


@functools.cache
def _installed_versions() -> tuple[int, int, int]:
    """Of the protocol, and of the two parts of a function's header, as the installed CasADi writes them."""
    data = stream.decode(casadi().Function("f", [], []).serialize({"debug": True}).encode())
    labels = (f"{part}::serialization::version".encode() for part in ("ProtoFunction", "FunctionInternal"))
    first, second = (struct.unpack_from("<i", data.partition(label)[2], 1)[0] for label in labels)
    return _HEADER.unpack_from(data)[1], first, second


def _definitions(body: bytes) -> Iterator[tuple[str, int]]:
    """The class of each function and the place after it. CasADi cannot build a function without this mark."""
    for match in _DEFINITION.finditer(body):
        start = match.start() + 6
        end = start + match[1][0]
        if end > len(body):
            raise _Problem(_DAMAGED)
        if end - start > 2 and re.fullmatch(rb"\w+", body[start:end]):
            yield body[start:end].decode(), end


def _name_after(body: bytes, place: int) -> bytes:
    return next((m[2] for m in _NAME.finditer(body, place, place + 400) if len(m[2]) == m[1][0]), b"?")


def _check(body: bytes) -> None:
    for kind, place in _definitions(body):
        if kind not in _PREAMBLES:
            raise _Problem(_refusal(kind, _name_after(body, place)))
        preamble = re.compile(_PREAMBLES[kind], re.DOTALL).match(body, place)
        if not preamble and kind == "Integrator":
            raise _Problem(_refusal(kind, _name_after(body, place)))
        if not preamble:
            raise _Problem(_newer() if len(body) > place + 32 else _DAMAGED)
        _check_header(_Cursor(body, preamble.end()))


def _check_header(cursor: "_Cursor") -> None:
    """Follows CasADi's reader through the fields that come before a function's JIT settings."""
    _, newest_base, newest = _installed_versions()
    version = cursor.version(newest_base)
    name = cursor.take(cursor.number(4))
    cursor.take(3 if version == 1 else 5)  # printing and checking options
    version = cursor.version(newest)
    for _ in ("inputs", "outputs"):
        cursor.take(cursor.number(8))  # which are differentiable
    for _ in ("inputs", "outputs"):
        for _ in range(cursor.number(8)):  # sparsity patterns, each defined here or referred to
            cursor.take(8 * cursor.number(8) if cursor.take(1) == b"d" else 8)
    for _ in ("inputs", "outputs"):
        for _ in range(cursor.number(8)):  # names
            cursor.take(cursor.number(4))
    jit, _ = cursor.take(2)
    if jit or (version > 1 and cursor.take(len(_SOURCE_ONLY)) != _SOURCE_ONLY):
        raise _Problem(_refusal("jit", name))


class _Cursor:
    def __init__(self, data: bytes, place: int) -> None:
        self.data, self.place = data, place

    def take(self, count: int) -> bytes:
        self.place += count
        if self.place > len(self.data):
            raise _Problem(_DAMAGED)
        return self.data[self.place - count : self.place]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def version(self, newest: int) -> int:
        version = self.number(4)
        if not 1 <= version <= newest:
            raise _Problem(_newer() if 1 <= version < 1000 else _DAMAGED)
        return version


def _check_labelled(body: bytes) -> None:
    """In the debug form CasADi insists on each field's name, so the names find every field that matters."""

    def values(field: str) -> Iterator[tuple[bytes, int]]:
        for match in re.finditer(re.escape(stream.labelled_text(field)), body):
            cursor = _Cursor(body, match.end())
            is_text = cursor.take(1) == b"s" and cursor.take(1) == b"i"
            yield cursor.take(cursor.number(4) if is_text else 1), match.start()

    names = list(values("ProtoFunction::name"))
    for kind, place in values("FunctionInternal::base_function"):
        is_other_plugin = kind == b"Integrator" and not body.startswith(_LABELLED_RK, place)
        if kind.decode("latin-1") not in _PREAMBLES or is_other_plugin:
            raise _Problem(_refusal(kind.decode("latin-1"), next((n for n, p in names if p > place), b"?")))
    for field, harmless in (("jit", b"\0"), ("jit_serialize", b"source")):
        for value, place in values(f"FunctionInternal::{field}"):
            if value != harmless:
                raise _Problem(_refusal("jit", next((n for n, p in reversed(names) if p < place), b"?")))


def _refusal(kind: str, name: bytes) -> str:
    node = f"holds {name.decode('ascii', 'replace')!r}"
    if kind == "jit":
        return (
            f"{node}, a function with JIT options, so opening it could run a compiler command or load native "
            "code; save it without them or, if you trust the file, pass casadi.Function.load(path) instead"
        )
    unknown = f"a function of the class {kind!r}, which is not supported or comes from a newer CasADi"
    return f"{node}, {_REFUSED.get(kind, unknown)}; save the model's own expressions instead"
