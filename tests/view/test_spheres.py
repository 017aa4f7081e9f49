import numpy as np

from pallas_sim.view.spheres import Camera, direction, draw_spheres

RED, BLUE = [1, 0, 0], [0, 0, 1]

# Looks along +y at the square from -2 to 2 in x and z, with 25 pixels per unit.
FRONT = Camera.framing(np.array([[-2.0, 0, -2], [2, 0, 2]]), direction(-90, 0), (100, 100), pad=0)


def draw(r, rad, colours):
    return np.asarray(draw_spheres(np.array(r), np.array(rad), np.array(colours), FRONT), int)


def test_a_sphere_is_a_disc_at_its_place():
    rows, columns = np.nonzero(draw([[0.8, 0, 0.4]], [1], [RED])[..., 3])
    np.testing.assert_allclose(len(rows), np.pi * 25**2, rtol=0.01)  # the rim is whole pixels
    np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], [70, 40], atol=0.1)


def test_the_nearer_surface_wins():
    """The blue sphere's centre is nearer at first, but its surface is inside the red one."""
    for y, seen in ((-0.5, 0), (-0.9, 2)):
        assert draw([[0, 0, 0], [0, y, 0]], [1, 0.3], [RED, BLUE])[50, 50, :3].argmax() == seen


def test_spheres_are_cut_at_the_border():
    covered = draw([[2, 0, 0], [50, 0, 0]], [1, 1], [RED, BLUE])[..., 3] > 0
    np.testing.assert_allclose(covered.sum(), np.pi * 25**2 / 2, rtol=0.01)
    assert not covered[:, :75].any()


def test_a_sphere_overhead_casts_a_shadow():
    alone = draw([[0, 0, -1]], [0.5], [RED])
    shaded = draw([[0, 0, -1], [0, 0, 0.7]], [0.5, 1.2], [RED, BLUE])
    top = np.s_[64:68, 46:54, 0]
    assert 0 < shaded[top].mean() < 0.9 * alone[top].mean()
