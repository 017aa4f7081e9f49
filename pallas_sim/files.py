"""Reading text in whatever encoding it was saved, and writing files that are never seen half written."""

import contextlib
import errno
import os
import pathlib
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

Path = str | os.PathLike[str]

# These give ASCII's bytes other meanings, so a wrong guess of one would change more than a comment.
_NEVER_GUESSED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "johab")


class NotText(ValueError):
    """The bytes are not text. The caller adds the name of the file."""


def as_path(path: Path) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, not {type(path).__name__}")
    return pathlib.Path(path).expanduser()


def encoding_of(data: bytes) -> str:
    """The codec for text that starts with `data`. It drops a byte order mark."""
    import chardet  # takes a twentieth of a second

    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    found = chardet.detect(data, encoding_era=eras, max_bytes=len(data) + 1, exclude_encodings=_NEVER_GUESSED)
    # Binary data and UTF-16 have zero bytes inside. A title such as "BM3 mill" only starts like a bitmap.
    unpadded = data.rstrip(b"\0") or data
    if 0 not in unpadded and (found["encoding"] is None or data.isascii()):
        return "utf-8"  # not ASCII, since the text may go on after `data`
    if found["encoding"] is None:
        raise NotText(
            f"it starts with {data[:8]!r} and looks like binary data ({found['mime_type']}), not text; "
            "check that it is the right file"
        )
    return found["encoding"]


def decode(data: bytes) -> str:
    """The text that `data` spells, with its line ends as they are. Raises `NotText`."""
    return data.decode(encoding_of(data), errors="replace")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Names `path` in an error of the system that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def drafting(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[pathlib.Path]:
    """The path of an empty draft, which takes the place of `path` if the block ends without an error.

    Args:
        private: only its owner may read or write the file. Otherwise it keeps the old file's mode.
        durable: wait until the draft is on the disk, so that a power cut too leaves the old file or the new.
    """
    target = as_path(path).resolve()  # a link stays one
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISREG(target.stat().st_mode):  # one look, as another process may remove the file
            raise IsADirectoryError(errno.EISDIR, "This is a folder or a device; name a file", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        yield draft
        if durable:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
        if target.exists() and not private:
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.errno is not None and str(error.filename or draft) == str(draft):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):  # on a read-only disk this fails too, and would hide the cause
            draft.unlink()


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """The draft of `drafting`, open for writing."""
    with drafting(path, private=private, durable=durable) as draft, open(draft, "wb") as file:
        yield file
