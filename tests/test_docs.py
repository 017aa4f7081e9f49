"""The Python blocks of each page run, one after another, in an empty folder."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PRINTED = {
    "README": r"-?0\.\d+\n",
    "cache": r"(?s).*: \d+ hits in .*",
    "gradients": r"\[ 0\. +3\. 12\. 27\.\]\n",
    "learning": r"\[100 100 100\]\n",
    "laws": r"250\n\[False\]\n",
    "migrating": r"True\n",
    "running": r"\(20, 64, 2\)\nTrue \(20, 64, 2\)\n",
    "saving": r"0\.5\nndarray\n",
}


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(page), {"__name__": "__main__"})
    assert re.fullmatch(PRINTED.get(page.stem, r"(?s)(?!.*\bnan\b).*"), capsys.readouterr().out)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], name
