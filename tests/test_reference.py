"""The reference, which `make docs` generates, covers all that is public."""

import importlib

import pytest

from docs import make_reference as reference


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_every_public_name_has_an_entry(package):
    page = reference.path_of(package).read_text(encoding="utf-8")
    assert not [name for name in importlib.import_module(package).__all__ if f"\n### `{name}`\n" not in page]
