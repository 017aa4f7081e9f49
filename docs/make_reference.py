"""Writes docs/reference/ from the docstrings, with griffe2md. Run it as `make docs`.

This file only chooses what is public and puts it in order: the names in each package's `__all__`, and
the types that they return or hold.
"""

import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import griffe
import griffe2md
import jinja2

DOCS = pathlib.Path(__file__).resolve().parent
PACKAGES = [
    "pallas_sim",
    "pallas_sim.particles",
    "pallas_sim.rigid",
    "pallas_sim.mjx",
    "pallas_sim.mpm",
    "pallas_sim.coupling",
    "pallas_sim.learning",
    "pallas_sim.casadi",
    "pallas_sim.toolkit",
]
# Users get these from a call, so their constructors are not public.
MADE_BY_CALLS = {
    "Contact",
    "Data",
    "Episodes",
    "Function",
    "Interrupted",
    "Model",
    "Slabs",
    "State",
    "System",
}
STRUCT = "pallas_sim.pytree.Struct"
OPTIONS = {
    "show_bases": False,
    "summary": False,
    "filters": ["!.*"],  # members get headings of their own
    "line_length": 100,
}

Item = griffe.Class | griffe.Function


class StructsAreDataclasses(griffe.Extension):
    """A Struct becomes a dataclass at run time, which cannot be seen in its source."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for cls in classes_in(pkg):
            if any(base.path == STRUCT for base in cls.mro()):
                dataclass = griffe.ExprName("dataclass", "dataclasses")
                cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if isinstance(attr.value, griffe.ExprCall) and str(attr.value.function) == "static":
            attr.value.function = griffe.ExprName("field", "dataclasses")
            attr.value = attr.value if attr.value.arguments else None  # griffe takes field() for a default


class WithoutAnnotated(griffe.Extension):
    """Shows `Annotated[Array, shape]` as `Array`, since the description gives the shape."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if isinstance(attr.annotation, griffe.ExprSubscript) and str(attr.annotation.left) == "Annotated":
            attr.annotation = attr.annotation.slice.elements[0]


def classes_in(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from classes_in(member)
        elif isinstance(member, griffe.Class):
            yield member


def _inherit_entries(cls: griffe.Class) -> None:
    """A field that a base class describes need not be described again."""
    sections = [x for x in (cls.docstring.parsed if cls.docstring else []) if x.kind.value == "attributes"]
    for base in cls.mro() if sections else []:
        described = {entry.name for entry in sections[0].value}
        sections[0].value += [entry for entry in entries(base, "attributes") if entry.name not in described]


@functools.cache
def source() -> griffe.Module:
    package = griffe.load(
        "pallas_sim",
        search_paths=[DOCS.parent],
        extensions=griffe.load_extensions(StructsAreDataclasses, WithoutAnnotated),
        docstring_parser="google",
        docstring_options={"returns_multiple_items": False, "warnings": False},
    )
    for cls in classes_in(package):
        for name in [parameter.name for parameter in cls.parameters if parameter.name.startswith("_")]:
            del cls.parameters[name]  # an internal field is no argument for users
        _inherit_entries(cls)
    return package


def find(path: str) -> Any:
    found = source().modules_collection[path]
    return found.final_target if found.is_alias else found


def exported(package: str) -> dict[str, Item]:
    return {name: find(f"{package}.{name}") for name in find(package).exports}


def entries(item: Item, kind: str) -> list[Any]:
    """The entries of one kind of section, such as "attributes", in an item's docstring."""
    sections = item.docstring.parsed if item.docstring else []
    return [entry for section in sections if section.kind.value == kind for entry in section.value]


def methods(item: Item) -> list[Any]:
    """With the properties that `Attributes:` does not list. `replace` is described once, in README.md."""
    listed = {entry.name for entry in entries(item, "attributes")}
    return [
        find(member.path)
        for name, member in item.all_members.items()
        if not name.startswith("_") and name not in listed and name != "replace"
        if member.is_function or "property" in member.labels
    ]


def result_types(item: Item) -> Iterator[griffe.Class]:
    """The package's own classes that an item returns, or holds in a field that is not internal."""
    fields = [entry for entry in entries(item, "attributes") if not entry.description.startswith("Internal")]
    returned = [each.returns for each in (item, *methods(item)) if each.is_function]
    for annotation in [*returned, *(field.annotation for field in fields)]:
        for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("pallas_sim."):
                found = find(part.canonical_path)
                if found.is_class:
                    yield found


@functools.cache
def contents() -> dict[str, dict[str, list[Item]]]:
    """For each package, its items under their headings. A result type stands where it is first met."""
    seen = {item.path for package in PACKAGES for item in exported(package).values()}
    pages = {}
    for package in PACKAGES:
        items, results = list(exported(package).values()), []
        waiting = list(items)
        while waiting:
            for found in result_types(waiting.pop()):
                if found.path not in seen:
                    seen.add(found.path)
                    results.append(found)
                    waiting.append(found)
        pages[package] = {
            "Functions": [item for item in items if item.is_function],
            "Classes": sorted((item for item in items if item.is_class), key=lambda item: item.name.lower()),
            "Result types": sorted(results, key=lambda item: item.name),
        }
    return pages


@functools.cache
def templates() -> jinja2.Environment:
    ours = jinja2.FileSystemLoader(DOCS / "templates")
    loader = jinja2.ChoiceLoader([ours, griffe2md.prepare_env().loader])
    return griffe2md.prepare_env(jinja2.Environment(loader=loader))


def has_constructor(item: Item) -> bool:
    is_exported = any(item in exported(package).values() for package in PACKAGES)
    return item.is_class and is_exported and item.name not in MADE_BY_CALLS


def rendered(item: Any, heading: str) -> str:
    options = OPTIONS | {"merge_init_into_class": has_constructor(item)}
    context = griffe2md.prepare_context(item, options)
    text = templates().get_template(f"{item.kind.value}.md.jinja").render(context)
    return heading + "\n" + text.split("\n", 1)[1]  # its own heading has the item's internal path


def page(package: str) -> str:
    groups = {heading: items for heading, items in contents()[package].items() if items}
    parts = [
        "<!-- Written by `make docs` from the docstrings. Edit those, not this file. -->",
        f"# `{package}`",
        find(package).docstring.value,
        "[README.md](README.md) says what is public, and how to read these pages.",
    ]
    anchors: list[str] = []
    for heading, items in groups.items():
        links = []
        for item in items:
            anchor = item.name.lower()
            links.append(f"[`{item.name}`](#{anchor}{'-1' if anchor in anchors else ''})")  # box and Box
            anchors.append(anchor)
        parts.append(f"**{heading}:** {', '.join(links)}")
    for heading, items in groups.items():
        parts.append(f"## {heading}")
        for item in items:
            parts.append(rendered(item, f"### `{item.name}`"))
            parts += [rendered(method, f"#### `{item.name}.{method.name}`") for method in methods(item)]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)).strip() + "\n"


def path_of(package: str) -> pathlib.Path:
    return DOCS / "reference" / f"{package.removeprefix('pallas_sim.')}.md"


if __name__ == "__main__":
    for package in PACKAGES:
        path_of(package).write_text(page(package), encoding="utf-8")
