import re

import pytest

import pallas_sim as ps


@pytest.fixture(autouse=True)
def derivatives_under_xla(request):
    """Kernels have no derivative rule yet."""
    if re.search("slope|jacob|random|gradient|second|branch|singular|contact", request.node.name):
        with ps.backend("xla"):
            yield
    else:
        yield
