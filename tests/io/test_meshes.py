"""Moved to tests/geometry/meshes."""

from tests.geometry.meshes.test_reading import STL  # noqa: F401
