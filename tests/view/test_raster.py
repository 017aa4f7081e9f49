import numpy as np
import pytest

from pallas_sim.view import meshes
from pallas_sim.view.raster import Camera, direction
from pallas_sim.view.scene import STILL, Mesh, Part, Scene, Spheres
from pallas_sim.view.shading import draw

RED, BLUE = [1, 0, 0], [0, 0, 1]

# Looks along +y at the square from -2 to 2 in x and z, with 25 pixels per unit.
FRONT = Camera.framing(np.array([[-2.0, 0, -2], [2, 0, 2]]), direction(-90, 0), (100, 100), pad=0)


def pixels(r=(), rad=(), colours=(), parts=()):
    r, palette = np.reshape(r, (1, -1, 3)), np.reshape(colours, (-1, 3))
    spheres = Spheres(r, np.array([rad]), np.arange(len(rad))[None], palette)
    return np.asarray(draw(Scene([""], None, None, tuple(parts), spheres), 0, FRONT), int)


def test_a_sphere_is_a_disc_at_its_place():
    rows, columns = np.nonzero(pixels([[0.8, 0, 0.4]], [1], [RED])[..., 3])
    np.testing.assert_allclose(len(rows), np.pi * 25**2, rtol=0.01)  # the rim is whole pixels
    np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], [70, 40], atol=0.1)


def test_the_nearer_surface_wins():
    """The blue sphere's centre is nearer at first, but its surface is inside the red one."""
    for y, seen in ((-0.5, 0), (-0.9, 2)):
        assert pixels([[0, 0, 0], [0, y, 0]], [1, 0.3], [RED, BLUE])[50, 50, :3].argmax() == seen


def test_spheres_are_cut_at_the_border():
    covered = pixels([[2, 0, 0], [50, 0, 0]], [1, 1], [RED, BLUE])[..., 3] > 0
    np.testing.assert_allclose(covered.sum(), np.pi * 25**2 / 2, rtol=0.01)
    assert not covered[:, :75].any()


def test_a_sphere_overhead_casts_a_shadow():
    alone = pixels([[0, 0, -1]], [0.5], [RED])
    shaded = pixels([[0, 0, -1], [0, 0, 0.7]], [0.5, 1.2], [RED, BLUE])
    top = np.s_[64:68, 46:54, 0]
    assert 0 < shaded[top].mean() < 0.9 * alone[top].mean()


def test_a_sloping_triangle_cuts_through_a_sphere():
    slope = Mesh(np.array([[-9.0, -9, -9], [9, 9, -9], [0, 0, 9]]), np.array([[0, 1, 2]]))
    image = pixels([[0, 0, 0]], [1], [RED], [Part(slope, STILL, (*BLUE, 1))])
    red = np.flatnonzero(image[50, :, 0] > image[50, :, 2])
    assert (red[0], red[-1]) == (round(50 - 25 / np.sqrt(2)), 74)


def test_a_ball_of_triangles_is_shaded_as_a_sphere():
    exact, faceted = (
        pixels([[0, 0, 0]], [1], [RED]),
        pixels(parts=[Part(meshes.capsule(1, 0), STILL, (*RED, 1))]),
    )
    assert np.abs(exact - faceted)[35:65, 35:65].mean() < 3


def test_a_container_and_glass_let_the_grains_be_seen():
    box = meshes.box(np.array([[-1.5] * 3, [1.5] * 3]))
    solid, glass = Part(box, STILL, (*BLUE, 1)), Part(box, STILL, (*BLUE, 0.3))
    container = Part(meshes.inside_out(box), STILL, (*BLUE, 1), backdrop=True)
    images = [pixels([[0, 0, 0]], [1], [RED], [part]) for part in (solid, glass, container)]
    assert [image[50, 50, :3].argmax() for image in images] == [2, 0, 0]
    assert [(image[..., 3] > 0).sum() for image in images] == [75**2] * 3


@pytest.mark.parametrize(
    ("mesh", "volume"),
    [
        (meshes.box(np.array([[0, 0, 0], [1, 2, 3]])), 6),
        (meshes.cylinder(1, 2), 4 * np.pi),
        (meshes.capsule(1, 2), 16 / 3 * np.pi),
        (meshes.coarsened(meshes.capsule(1, 0), 20), 4 / 3 * np.pi),
    ],
)
def test_meshes_are_closed_and_face_outwards(mesh, volume):
    enclosed = np.linalg.det(mesh.vertices[mesh.faces] + 5).sum() / 6
    np.testing.assert_allclose(enclosed, volume, rtol=0.03)  # facets cut the curves short
