"""Text files as people save them: compressed or not, in any Unicode encoding, with any line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import pathlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_SAMPLE = 512  # bytes that decide the encoding

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}

COMPRESSORS: dict[str, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

_NOT_TEXT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first with `unzstd`",
    b"LammpS RestartT": "a binary LAMMPS restart file; convert it with `lmp -restart2data FILE OUT`",
}


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[io.TextIOWrapper]:
    """Opens `path` for reading line by line. The content decides how, not the name.

    Bytes that do not decode become U+FFFD, so a comment in a legacy encoding does no harm.
    """
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(open(os.path.expanduser(path), "rb"))
        magic = stream.peek(_SAMPLE)
        decompress = next((f for start, f in _DECOMPRESSORS.items() if magic.startswith(start)), None)
        try:
            if decompress:
                stream = stack.enter_context(decompress(stream))
            encoding = _encoding(stream.peek(_SAMPLE)[:_SAMPLE], path)
            yield stack.enter_context(io.TextIOWrapper(stream, encoding, errors="replace"))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not decompress:
                raise
            raise ValueError(
                f"{path}: the compressed data is damaged or cut short ({error}); copy the file again"
            ) from None


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A file to write that then takes the place of `path`, which is never seen half written."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: pathlib.Path, parts: Iterable[str], append: bool) -> None:
    """Compressed, if the name asks for that."""
    opener = COMPRESSORS.get(path.suffix[1:].lower(), open)
    with (
        contextlib.nullcontext(path) if append else replacing(path) as target,
        opener(target, "at" if append else "wt", encoding="utf-8", newline="\n") as file,
    ):
        file.writelines(parts)


def _encoding(sample: bytes, path: str | os.PathLike[str]) -> str:
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise ValueError(f"{path} is {what}")
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    if 0 not in sample:
        return "utf-8-sig"
    # Mostly ASCII text in UTF-16 without a mark has a zero in every other byte.
    even, odd = (2 * sample[k::2].count(0) / len(sample) for k in (0, 1))
    if max(even, odd) > 0.8 and min(even, odd) < 0.05:
        return "utf-16-le" if odd > even else "utf-16-be"
    raise ValueError(f"{path} holds binary data where text was expected; check that it is the right file")
