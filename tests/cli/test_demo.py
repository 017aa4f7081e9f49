import re

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

from pallas_sim import cli
from pallas_sim.cli import demo


@pytest.mark.parametrize("grains", [100, 101, 777, 12000])
def test_grains_start_apart_and_inside_the_walls(grains):
    scene = demo._make_scene(grains)
    assert np.sum(~scene.frozen) == grains
    i, j = KDTree(scene.r).query_pairs(2 * scene.rad.max(), output_type="ndarray").T
    assert np.all(np.linalg.norm(scene.r[i] - scene.r[j], axis=1) > scene.rad[i] + scene.rad[j])
    assert np.all((scene.r > scene.rad[:, None]) & (scene.r < scene.box - scene.rad[:, None]))


def test_a_small_column_collapses_and_is_drawn(tmp_path, capsys, monkeypatch):
    drawn = {}
    draw = demo._draw
    monkeypatch.setattr(demo, "_draw", lambda views, *rest: draw(drawn.setdefault("views", views), *rest))
    assert cli.main(["demo", "-n", "300", "-o", str(tmp_path / "pile.png")]) == 0

    out, err = capsys.readouterr()
    assert re.search(r"compiled in [\d.]+ s\n.*[\d.]+ million particle-steps/s\nWrote .*pile\.png", out)
    assert "100%" in err and "warning" not in err

    scene = demo._make_scene(300)
    first, *_, last = drawn["views"].values()
    moving = ~scene.frozen
    np.testing.assert_allclose(last[scene.frozen], first[scene.frozen], rtol=1e-6)  # float32
    assert last[moving, 2].mean() < 0.6 * first[moving, 2].mean()
    assert last[moving, 0].mean() > 1.5 * first[moving, 0].mean()
    assert np.all((last > 0) & (last < scene.box))

    saturation = np.asarray(Image.open(tmp_path / "pile.png").convert("HSV"))[..., 1]
    assert 0.03 < np.mean(saturation > 100) < 0.5  # coloured grains on grey walls


@pytest.mark.parametrize("argv", [["-n", "5"], ["-n", "1e9"], ["--steps", "0"], ["-o", "pile.txt"]])
def test_bad_options_are_refused_at_once(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", *argv])
    assert repr(argv[1]) in capsys.readouterr().err
