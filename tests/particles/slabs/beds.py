"""Dense, rough grains that stream across the cuts with their contacts closed."""

import numpy as np

from pallas_sim import particles
from tests.particles.scenes import ROUGH


def bed(box, **settings):
    rng, dim = np.random.default_rng(0), len(box)
    system = particles.make_system(2e-3, np.zeros(dim), box, ROUGH, **settings)
    r = np.indices(np.int32(box)).reshape(dim, -1).T + 0.5
    r = rng.permutation(r + rng.uniform(-0.02, 0.02, r.shape))
    v = 0.3 * rng.normal(size=r.shape) + 4 * np.eye(dim)[np.argmax(box)]
    omega = rng.normal(size=(len(r), 3) if dim == 3 else len(r))
    return particles.make_state(system, r, rng.uniform(0.49, 0.53, len(r)), 1.0, v, omega), system


def owners(slabs):
    device, place = np.nonzero(np.asarray(slabs.owned))
    rows = np.asarray(slabs.row)[device, place]
    np.testing.assert_array_equal(np.sort(rows), np.arange(slabs.count))
    return device[np.argsort(rows)]


def assert_same(got, expected):
    """Only the order of each grain's sum differs, and chaos has no time to gain five digits."""
    for name in ("r", "v", "omega", "rad", "ID"):
        np.testing.assert_allclose(
            getattr(got, name), getattr(expected, name), rtol=0, atol=1e-9, err_msg=name
        )
