"""Brings files, however an exporter or an editor saved them, into the one form that their parsers read."""

import codecs
import re

_STL_HEADER, _STL_TRIANGLE = 84, 50  # bytes, in a binary file


def decoded(data: bytes, declared: str = "utf-8") -> str:
    """Without a byte order mark. Files misstate their encoding, so `declared` counts only if UTF-8 fails."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16" if is_wide else "utf-8-sig", declared):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")


def tidy_mesh(data: bytes, kind: str) -> bytes:
    """trimesh misreads what is not tidy: after a byte order mark it skips an OBJ file's first vertex."""
    if kind == "stl":
        return _tidy_stl(data)
    if kind == "obj":
        text = decoded(data).replace("\r\n", "\n").replace("\r", "\n").replace("\t", " ")
        return re.sub(r"\n +", "\n", re.sub(r"#(?<!\S#).*", "", text)).lstrip().encode()
    if kind == "off":
        return decoded(data).encode()
    return data.lstrip() if kind == "dae" else data


def _tidy_stl(data: bytes) -> bytes:
    count = int.from_bytes(data[_STL_HEADER - 4 : _STL_HEADER], "little")
    # Any four bytes of text make a count that no file is long enough for.
    size = _STL_HEADER + count * _STL_TRIANGLE
    if count and len(data) >= size and len(data[size:].rstrip(b"\0")) < _STL_TRIANGLE:
        return data[:size]
    text = decoded(data).lower()
    if "\0" in text[:_STL_HEADER] or ("facet" in text and "endsolid" not in text):
        raise ValueError("it is cut short, or its header miscounts its triangles")
    # A name with "vertex" or "normal" in it would be taken for data.
    return re.sub(r"solid[^\r\n]*", "solid", text).encode()
