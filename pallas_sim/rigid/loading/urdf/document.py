"""The XML of a URDF file, with errors that give the line. No entity is expanded and nothing is fetched."""

import dataclasses
import pathlib
import re
from collections.abc import Iterator
from xml.parsers import expat

import numpy as np

from pallas_sim.files import NotText, decode

# ROS's parser takes any comment, even one with "--" in it or before the declaration, so files have them.
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_DECLARATION = re.compile(r"\A(\s*)(<\?xml[^>]*>)")
_MAY_HOLD_MACROS = (
    "visual",
    "material",
    "gazebo",
    "ros2_control",
    "transmission",
)  # a robot is whole without
_DEEPEST = 100


@dataclasses.dataclass
class Element:
    tag: str
    attributes: dict[str, str]
    path: pathlib.Path
    line: int
    children: list["Element"] = dataclasses.field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def first(self, tag: str) -> "Element":
        """An empty element if there is none."""
        return next(iter(self.all(tag)), Element(tag, {}, self.path, self.line))

    def descendants(self) -> Iterator["Element"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.line}: {message}")

    def text(self, name: str) -> str:
        if not (value := self.attributes.get(name, "").strip()):
            raise self.error(f"<{self.tag}> needs the attribute {name}")
        if "${" in value or re.search(r"\$\((?!find )", value):
            raise self.xacro_error()
        return value

    def numbers(self, name: str, count: int, default: tuple[float, ...] | None = None) -> np.ndarray:
        if default is not None and not self.attributes.get(name, "").strip():
            return np.array(default, float)
        text = self.text(name)
        try:
            values = np.array(re.split(r",?\s+", text), float)
        except ValueError:
            values = np.zeros(0)
        if len(values) != count or np.isnan(values).any():
            wanted = "a number" if count == 1 else f"{count} numbers with spaces between them"
            raise self.error(
                f"{name}={text[:60]!r} of <{self.tag}> should be {wanted}, written like -0.25 or 1e-3"
            )
        if np.isinf(values).any() and self.tag != "limit":
            raise self.error(f"{name}={text[:60]!r} of <{self.tag}> should be finite")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        return float(self.numbers(name, 1, None if default is None else (default,))[0])

    def direction(self, name: str, default: tuple[float, ...]) -> np.ndarray:
        """A vector of length one."""
        values = self.numbers(name, len(default), default)
        if not (length := np.linalg.norm(values)):
            raise self.error(f"{name} of <{self.tag}> cannot be zero")
        return values / length

    def xacro_error(self) -> ValueError:
        return self.error(
            "this is a xacro template, not yet a URDF. Expand it, and load the result:\n"
            f"  pip install xacro\n  xacro {self.path.name} > {self.path.name.split('.')[0]}_expanded.urdf"
        )


def _tidied(text: str) -> str:
    """Without comments, and with its lines where they were."""
    text = text.rstrip("\0 \r\n")  # some exporters write the end of their C string too
    return _DECLARATION.sub(r"\2\1", _COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text))


def is_urdf(path: pathlib.Path) -> bool:
    """By its first element, or failing that by its name."""
    with open(path, "rb") as file:
        start = file.read(1 << 16).replace(b"\0", b"")  # tags are then ASCII, in any encoding
    tag = re.search(rb"<(robot|mujoco)[\s>/]", re.sub(rb"(?s)<!--.*?(?:-->|\Z)", b"", start))
    return tag[1] == b"robot" if tag else path.suffix.lower() in (".urdf", ".xacro")


def read_document(path: pathlib.Path) -> Element:
    """The <robot> element. Prefixes are part of a tag, because many files do not declare theirs."""
    parser, stack = expat.ParserCreate(), [Element("", {}, path, 1)]

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, path, parser.CurrentLineNumber)
        if tag.startswith("xacro:") and not any(above.tag in _MAY_HOLD_MACROS for above in stack):
            raise element.xacro_error()
        if len(stack) > _DEEPEST:
            raise element.error(f"elements are nested more than {_DEEPEST} deep; check that each is closed")
        stack[-1].children.append(element)
        stack.append(element)

    def refuse_entity(name: str, *_: object) -> None:
        here = Element("", {}, path, parser.CurrentLineNumber)
        raise here.error(f"the XML entity {name!r} is not expanded; write its text where it is used")

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: stack.pop()
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(_tidied(decode(path.read_bytes())), True)
    except NotText as error:
        raise ValueError(f"{path}: {error}") from None
    except expat.ExpatError as error:
        raise ValueError(f"{path} is not well-formed XML: {error}") from None
    if (root := stack[0].children[0]).tag != "robot":
        raise root.error(f"a URDF starts with <robot>, not <{root.tag}>")
    return root
