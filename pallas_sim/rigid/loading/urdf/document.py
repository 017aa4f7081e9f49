"""The XML of a URDF file, with errors that give the line. No entity is expanded and nothing is fetched."""

import dataclasses
import pathlib
import re
from xml.parsers import expat

import numpy as np

from pallas_sim.rigid.loading.urdf.tidying import decoded

# ROS's parser takes any comment, even one with "--" in it or before the declaration, so files have them.
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_DECLARATION = re.compile(r"\A(\s*)(<\?xml[^>]*>)")
_ENCODING = re.compile(rb"<\?xml[^>]*encoding\s*=\s*.([\w-]+)")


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

    def xacro_error(self) -> ValueError:
        return self.error(
            "this is a xacro template, not yet a URDF. Expand it, and load the result:\n"
            f"  pip install xacro\n  xacro {self.path.name} > {self.path.name.split('.')[0]}_expanded.urdf"
        )


def _without_comments(data: bytes) -> str:
    declared = _ENCODING.search(data)
    text = decoded(data, declared[1].decode() if declared else "utf-8")
    return _DECLARATION.sub(r"\2\1", _COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text))


def is_urdf(path: pathlib.Path) -> bool:
    """By its first element, or failing that by its name."""
    with open(path, "rb") as file:
        tag = re.search(r"<(robot|mujoco)[\s>/]", _without_comments(file.read(1 << 16)))
    return tag[1] == "robot" if tag else path.suffix.lower() in (".urdf", ".xacro")


def read_document(path: pathlib.Path) -> Element:
    """The <robot> element. Prefixes are part of a tag, because many files do not declare theirs."""
    parser, stack = expat.ParserCreate(), [Element("", {}, path, 1)]

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, path, parser.CurrentLineNumber)
        if tag.startswith("xacro:") and not any(
            above.tag in ("gazebo", "transmission") for above in stack[:3]
        ):
            raise element.xacro_error()
        stack[-1].children.append(element)
        stack.append(element)

    def refuse_entity(name: str, *_: object) -> None:
        here = Element("", {}, path, parser.CurrentLineNumber)
        raise here.error(f"the XML entity {name!r} is not expanded; write its text where it is used")

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: stack.pop()
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(_without_comments(path.read_bytes()), True)
    except expat.ExpatError as error:
        raise ValueError(f"{path} is not well-formed XML: {error}") from None
    if (root := stack[0].children[0]).tag != "robot":
        raise root.error(f"a URDF starts with <robot>, not <{root.tag}>")
    return root
