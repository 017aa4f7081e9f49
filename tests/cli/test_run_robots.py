"""`pallas-sim run` with a robot."""

import numpy as np
import pytest

from pallas_sim.cli import main


def test_run_steps_each_copy_with_its_own_controls(tmp_path, capsys):
    output = tmp_path / "end.npz"
    assert main(["run", "cartpole", "--envs", "40", "--steps", "30", "-o", str(output)]) == 0
    assert "environment steps per second" in capsys.readouterr().out
    end = np.load(output)
    np.testing.assert_allclose(end["time"], 0.3, rtol=1e-5)
    np.testing.assert_allclose(end["qpos"][:, 1], np.pi, atol=1)  # it starts from the keyframe, hanging
    assert len(np.unique(end["qpos"][:, 0])) == 40


@pytest.mark.slow
def test_run_makes_room_for_more_contacts_than_expected(tmp_path, capsys):
    pegs = "".join(f'<geom size="0.01" pos="{k % 7 / 10 - 0.3} {k // 7 / 10 - 0.3} 0"/>' for k in range(49))
    plate = '<body pos="0 0 0.03"><freejoint/><geom type="box" size="0.4 0.4 0.02"/></body>'
    (tmp_path / "bed.xml").write_text(f"<mujoco><worldbody>{pegs}{plate}</worldbody></mujoco>")
    assert main(["run", str(tmp_path / "bed.xml"), "--envs", "2", "--steps", "50", "--float64"]) == 0
    assert "49 at most" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.xml"], "absent.xml is not a file"), (["cartpole", "--keyframe", "up"], "no keyframe 'up'")],
)
def test_run_names_the_cause_of_an_error(arguments, words, capsys):
    assert main(["run", *arguments]) == 1
    assert words in capsys.readouterr().err
