"""Text files as people save them: compressed or not, in any usual encoding, with any line ends."""

import bz2
import contextlib
import gzip
import io
import lzma
import pathlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pallas_sim.files import NotText, Path, as_path, drafting, encoding_of, naming

_SAMPLE = 2**20  # bytes that decide the encoding

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}

COMPRESSORS: dict[str, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}

_NOT_TEXT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first with `unzstd`",
    b"LammpS RestartT": "a binary LAMMPS restart file; convert it with `lmp -restart2data FILE OUT`",
}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Opens `path` for reading line by line. The content decides how, not the name.

    Bytes that do not decode become U+FFFD, so a stray one in a comment does no harm.
    """
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(io.BufferedReader(io.FileIO(as_path(path)), _SAMPLE))
        head = stream.peek()
        decompress = next((f for start, f in _DECOMPRESSORS.items() if head.startswith(start)), None)
        try:
            if decompress:
                stream = stack.enter_context(decompress(stream))
                head = stream.peek(_SAMPLE)
            for start, what in _NOT_TEXT.items():
                if head.startswith(start):
                    raise ValueError(f"{path} is {what}")
            yield stack.enter_context(io.TextIOWrapper(stream, encoding_of(head), errors="replace"))
        except NotText as error:
            raise ValueError(f"{path}: {error}") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not decompress:
                raise
            raise ValueError(
                f"{path}: the compressed data is damaged or cut short ({error}); copy the file again"
            ) from None


def write_text(path: pathlib.Path, parts: Iterable[str], append: bool) -> None:
    """Compressed, if the name asks for that."""
    opener = COMPRESSORS.get(path.suffix[1:].lower(), open)
    with (
        naming(path),
        contextlib.nullcontext(path) if append else drafting(path, durable=False) as target,
        opener(target, "at" if append else "wt", encoding="utf-8", newline="\n") as file,
    ):
        file.writelines(parts)
