import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("docs/kernels.md", ""),
        ("docs/cache.md", r"(?s).*: \d+ hits in .*"),
        ("docs/dispatch.md", ""),
        ("docs/particles.md", r"\(20, 1000, 3\)\n"),
        ("docs/gradients.md", r"\[ 0\. +3\. 12\. 27\.\]\n"),
        pytest.param("README.md", r"-?0\.\d+\n", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page, printed, capsys):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    exec(code, {})
    assert re.fullmatch(printed, capsys.readouterr().out)
