"""The short text that a state or a system prints as."""

import dataclasses
from typing import Any

import jax
import numpy as np

_WIDTH, _LINES = 100, 6
_FEW = 4  # so many numbers or items are shown one by one
_NESTED = 90  # characters: a longer part shows only its type


def summary(node: Any) -> str:
    """The type, its `_headline()` if it has one, and as many fields as fit in a few lines."""
    package = type(node).__module__.split(".")
    prefix = f"{package[1]}." if package[0] == "pallas_sim" and len(package) > 2 else ""
    title = prefix + type(node).__name__
    fields, headline = _fields(node), _headline(node)
    if not headline and len(line := f"{title}({', '.join(fields)})") <= _WIDTH:
        return line
    lines = [""]
    for k, field in enumerate(fields):
        if lines[-1] and len(lines[-1]) + len(field) > _WIDTH - 4:
            if len(lines) == _LINES:
                lines.append(f"and {len(fields) - k} more fields")
                break
            lines.append("")
        lines[-1] += f"{field}  "
    return "\n  ".join([f"{title}: {headline}" if headline else title, *map(str.rstrip, lines)])


def _headline(node: Any) -> str:
    try:
        return node._headline()
    except (AttributeError, TypeError, ValueError, IndexError):  # its leaves may be anything, such as axes
        return ""


def _fields(node: Any) -> list[str]:
    values = {f.name: getattr(node, f.name, None) for f in dataclasses.fields(node) if f.name[0] != "_"}
    shown = {name: x for name, x in values.items() if x is not None and getattr(x, "size", 1) != 0}
    return [f"{name}={_brief(x)}" for name, x in shown.items()]


def _brief(x: Any) -> str:
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return _array(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return _within(type(x).__name__ + "({})", _fields(x), "...")
    if type(x) in (tuple, list):
        kinds = [type(y).__name__ if dataclasses.is_dataclass(y) else "" for y in x]
        short = ", ".join(kinds) if all(kinds) and len(x) <= 2 * _FEW else f"{len(x)} items"
        return _within("({})" if type(x) is tuple else "[{}]", [_brief(y) for y in x[:_NESTED]], short)
    if type(x) is dict:
        return _within("{{{}}}", [f"{key!r}: {_brief(y)}" for key, y in x.items()], f"{len(x)} items")
    text = getattr(x, "__name__", None) or repr(x)
    return text if len(text) <= _NESTED and "\n" not in text else f"{type(x).__name__}(...)"


def _within(form: str, parts: list[str], short: str) -> str:
    text = form.format(", ".join(parts))
    return text if len(text) <= _NESTED else form.format(short)


def _array(x: Any) -> str:
    """Its values if they are few and at hand, or else its type."""
    at_hand = isinstance(x, np.ndarray | np.generic) or (
        isinstance(x, jax.Array)
        and not isinstance(x, jax.core.Tracer)
        and not x.is_deleted()
        and x.is_fully_addressable
    )
    if not (at_hand and x.ndim <= 1 and x.size <= _FEW and getattr(x.dtype, "kind", "O") in "biuf"):
        return f"{x.dtype}[{','.join(map(str, x.shape))}]"
    text = " ".join(f"{y:.6g}" if type(y) is float else str(y) for y in np.ravel(np.asarray(x)).tolist())
    return f"[{text}]" if x.ndim else text
