import pathlib
import re

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((pathlib.Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))
PRINTED = {
    "1": r"strips, kernel: [\d.]+ ms",
    "3": r"has its trunk at \[ ?1\.",
    "4": r"friction: found 0\.1[45]\d, truly 0\.150\nrestitution: found 0\.(69|70)\d",
    "5": r"6[0-4] of 64 poles stand",
    "6": r"lands at \[(\d+\.\d\d).* itself at \[\1",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_in_an_empty_folder_and_shows_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs before committing"
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any({"image/png", "text/html"} & set(output.get("data", ())) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.search(PRINTED.get(path.name[0], ""), printed) and "Warning" not in printed
