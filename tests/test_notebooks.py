import pathlib
import re

import nbclient
import nbformat
import numpy as np
import pytest

NOTEBOOKS = sorted((pathlib.Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))
(CALIBRATION,) = [path for path in NOTEBOOKS if "calibrating" in path.name]
(SCOOP,) = [path for path in NOTEBOOKS if "scoop" in path.name]
SLOW = [path for path in NOTEBOOKS if "sand" in path.name or "shelf" in path.name]
PRINTED = {
    "1": r"strips, kernel: [\d.]+ ms",
    "3": r"has its trunk at \[ ?1\.",
    "4": r"friction: found 0\.1[45]\d, truly 0\.150\nrestitution: found 0\.(69|70)\d",
    "5": r"6[0-4] of 64 poles stand",
    "6": r"lands at \[(\d+\.\d\d).* itself at \[\1",
    "8": r"friction angle: found 3(3\.[5-9]|4\.[0-5]), truly 34\.0",
    "9": r"(?s)walk 3\.\d to 3\.\d m, and 0 of 16 fall.*"
    r"found (1\.9[3-9]|2\.0|2\.1[01])\d*e\+06, truly 2\.024e\+06.*walks 1\.[3-6] m, and stays up",
    "11": r"stands [0-4]\.\d mm from the middle of the stand, at a height of 0\.200 m\.\n.* moved by 0\.0 mm",
}


def printed_by(path, folder, changes=None):
    """Runs a notebook, with `changes` from old to new text made in its code."""
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs before committing"
    for old, new in (changes or {}).items():
        (cell,) = [cell for cell in notebook.cells if cell.cell_type == "code" and old in cell.source]
        cell.source = cell.source.replace(old, new)
    nbclient.execute(notebook, cwd=str(folder))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any({"image/png", "text/html"} & set(output.get("data", ())) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW))
        for x in NOTEBOOKS
        if x not in (CALIBRATION, SCOOP)
    ],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_in_an_empty_folder_and_shows_pictures(path, tmp_path):
    printed = printed_by(path, tmp_path)
    print(printed)
    assert re.search(PRINTED.get(path.name.partition("_")[0], ""), printed) and "Warning" not in printed


@pytest.mark.slow
def test_the_gradient_improves_the_scoop_by_a_third(tmp_path):
    printed = printed_by(SCOOP, tmp_path)
    print(printed)
    before, after = map(float, re.search(r"lifted: (\S+) kg at first, and (\S+) kg", printed).groups())
    assert after > 4 / 3 * before > 0 and "Warning" not in printed


def frictions(folder, changes):
    """Rows of the value that the notebook finds, its error and the truth."""
    printed = printed_by(CALIBRATION, folder, changes)
    print(printed)
    assert "Warning" not in printed
    found = np.array(re.findall(r"found (\S+) \+- (\S+), truly (\S+)", printed), float)
    assert found.shape == (2, 3)
    return found.T


@pytest.mark.slow
def test_the_calibration_with_few_worlds_is_as_near_as_it_says(tmp_path):
    found, error, truth = frictions(tmp_path, {"16, 4, 0": "8, 2, 0"})
    assert (np.abs(found - truth) < 3 * error).all() and (error < 0.25 * truth).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sliding", "rolling", "seed"),
    [(0.3, 0.15, 0), (0.4, 0.25, 1), (0.22, 0.09, 2), (0.5, 0.2, 3), (0.4, 0.1, 4)],
)
def test_the_calibration_finds_both_frictions_within_a_tenth(sliding, rolling, seed, tmp_path):
    changes = {": 0.3,": f": {sliding},", ": 0.15}": f": {rolling}}}", "16, 4, 0": f"16, 4, {seed}"}
    np.testing.assert_allclose(frictions(tmp_path, changes)[0], [sliding, rolling], rtol=0.1)
