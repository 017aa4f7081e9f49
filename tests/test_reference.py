"""The reference, which `make docs` generates, covers all that is public."""

import importlib

import pytest

from docs import make_reference as reference


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_every_public_name_has_an_entry(package):
    page = reference.path_of(package).read_text(encoding="utf-8")
    assert not [name for name in importlib.import_module(package).__all__ if f"\n### `{name}`\n" not in page]


def public_items(package):
    items = [item for group in reference.contents()[package].values() for item in group]
    return items + [method for item in items for method in reference.methods(item)]


def mismatches(item):
    """Between what the docstring describes and what the code has."""
    if not item.docstring:
        return ["it has no docstring"]
    parameters = {entry.name.lstrip("*") for entry in reference.entries(item, "parameters")}
    fields = {entry.name for entry in reference.entries(item, "attributes")}
    wanted = set()
    if item.is_function or reference.has_constructor(item):
        wanted = {parameter.name for parameter in item.parameters} - {"self", "cls"}
    if item.is_class:
        wanted |= {name for name, member in item.all_members.items() if member.is_attribute}
        wanted -= {method.name for method in reference.methods(item)}
    missing = [name for name in wanted - parameters - fields if not name.startswith("_")]
    unknown = sorted(parameters - wanted)
    return [f"{name} has no entry" for name in sorted(missing)] + [f"there is no {name}" for name in unknown]


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_every_parameter_and_field_is_described(package):
    assert not {item.path: found for item in public_items(package) if (found := mismatches(item))}


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_the_committed_page_is_current(package):
    page = reference.path_of(package).read_text(encoding="utf-8")
    assert page == reference.page(package), "run `make docs`"
