"""The Python blocks of each page run, one after another, in an empty folder. Its links lead somewhere."""

import ast
import collections
import pathlib
import re
import subprocess

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WRITTEN = [page for page in PAGES if page.parent.name != "reference"]  # there, the blocks are signatures
RELEASE = "0f43e85"
NO_NAN = r"(?s)(?!.*\bnan\b).*"
SLOW = ("coupling-grains", "coupling-mpm")
PRINTED = {
    "README": r"-?0\.\d+\n",
    "cache": r"(?s).*: \d+ hits in .*",
    "coupling": r"(?s)\[0\.26 0\.28\] \[88\. 88\.\]\n.*",
    "getting-started": r"\(10, 100, 2\)\nTrue\n\(64, 2\)\n\[ 46  91 136\]\n",
    "gradients": r"0\.500 0\.125\n\[ 0\. +3\. 12\. 27\.\]\n",
    "learning": r"\[100 100 100\]\n",
    "laws": r"0\.5\n250\n\[False\]\n",
    "maths": r"\(100, 3\)\n",
    "mpm": r"14[678]\n",
    "migrating": r"True\n",
    "running": r"\(20, 64, 2\)\nTrue \(20, 64, 2\)\n",
    "solvers": r"after 0\.17 s the front is at 0\.2\d m\n200\.0\n\[ 0  1  4  9 16\]\n",
    "saving": r"0\.5\nndarray\n",
}


def text_of(page):
    return page.read_text(encoding="utf-8")


def code_in(text):
    return "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


@pytest.fixture
def printed_by(capsys, tmp_path, monkeypatch):
    def run(code):
        monkeypatch.chdir(tmp_path)
        exec(code, {"__name__": "__main__"})
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=[pytest.mark.slow] * (x.stem in SLOW)) for x in WRITTEN if code_in(text_of(x))],
    ids=lambda page: page.stem,
)
def test_the_examples_run(page, printed_by):
    assert re.fullmatch(PRINTED.get(page.stem, NO_NAN), printed_by(code_in(text_of(page))))


def git(*arguments):
    return subprocess.run(
        ["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True
    ).stdout


def released_pages():
    """Those with examples."""
    try:
        found = git("grep", "--files-with-matches", "^```python", RELEASE, "--", "README.md", "docs/*.md")
    except (OSError, subprocess.CalledProcessError):
        return [pytest.param("", marks=pytest.mark.skip(reason=f"needs a git clone that holds {RELEASE}"))]
    return [*found.splitlines(), f"{RELEASE}:docs/experiments.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", released_pages())
def test_the_examples_of_the_release_run_unchanged(page, printed_by):
    table = re.search(r"(?s)PRINTED = (\{.*?\n\})", git("show", f"{RELEASE}:tests/test_docs.py"))[1]
    name = pathlib.PurePath(page.partition(":")[2]).stem
    text = git("show", page)
    if name in ("experiments", "rigid"):  # the other pages' `py` blocks need files or hosts that are not here
        text = text.replace("```py\n", "```python\n")
    assert re.fullmatch(ast.literal_eval(table).get(name, NO_NAN), printed_by(code_in(text)))


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    names = [page.relative_to(index.parent).as_posix() for page in PAGES[1:] if page != index]
    assert not [name for name in names if f"({name})" not in text_of(index)]


def anchors_of(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    counts = collections.Counter(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)
    return {f"{name}-{k}" if k else name for name, count in counts.items() for k in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
