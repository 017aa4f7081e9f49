"""The JSON that describes a file or a folder of frames, and the choice of a decoder by its version."""

from typing import Any

from pallas_sim.saving import decode, format_1
from pallas_sim.saving.decode import UPGRADE, Reader, Unreadable
from pallas_sim.saving.encode import Encoded

_FORMAT = "pallas_sim"
VERSION = 2  # raise it only if older releases would misread new files
_DECODERS = {1: format_1.Decoder, 2: decode.Decoder}


def header_of(encoded: Encoded) -> dict[str, Any]:
    counts = {name: len(things) for name, things in encoded.foreign.items()}
    return {"format": _FORMAT, "version": VERSION, "foreign": counts, "tree": encoded.structure}


def check_version(header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise Unreadable("was not written by ps.save")
    if header["version"] > VERSION:
        raise Unreadable(f"has format {header['version']} and this release reads up to {VERSION}, {UPGRADE}")


def tree_of(header: Any, read: Reader, like: Any) -> Any:
    """The tree that `header` describes, with the user's own classes and functions from `like`."""
    check_version(header)
    foreign = Encoded(like, is_like=True).foreign
    for name, count in header["foreign"].items():
        if len(foreign[name]) == count:
            continue
        message = (
            f"refers to {', '.join(header['foreign'])}. A file holds no code, so give your own classes and "
            "functions in ps.load(path, like=...): a tree built as the saved one was, or a list of them"
        )
        if foreign[name]:
            message += f". For {name}, `like` has {len(foreign[name])} of that name, not {count}"
        raise Unreadable(message)
    return _DECODERS[header["version"]](read, foreign).node(header["tree"])
