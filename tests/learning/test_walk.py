import pathlib
import re
import subprocess
import sys

import pytest

EXAMPLE = pathlib.Path(__file__).resolve().parents[2] / "notebooks" / "walk.py"


@pytest.mark.slow
def test_the_quadruped_learns_to_walk(tmp_path):
    printed = subprocess.run(
        [sys.executable, EXAMPLE], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    metres, fallen = re.search(r"walk ([\d.]+) m on average; (\d+) of 64 fall", printed.stdout).groups()
    assert float(metres) > 6 and int(fallen) <= 2  # it is asked for 8 m
    assert (tmp_path / "walk.html").exists()
