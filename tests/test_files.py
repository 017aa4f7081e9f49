"""The one text decoder and the one atomic write."""

import errno
import stat
import subprocess
import sys

import pytest

from pallas_sim import files

NUMBERS = "".join(f"{k} 1 0.5 2500 {k * 0.37:.5e} +1.25 -3e+05\n" for k in range(40))


@pytest.mark.parametrize("text", ["x,y\n1,2\n", NUMBERS, f"{NUMBERS * 200}# 5 µm\n"], ids=len)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_exactly(text, encoding):
    assert files.decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("26°", "latin-1"),
        ("é", "mac-roman"),
        ("底座", "gbk"),
        ("粒子", "shift_jis"),
        ("~{ab~} +AGE-", "ascii"),
    ],
)
def test_a_comment_in_a_legacy_encoding_leaves_the_other_lines_alone(comment, encoding):
    assert files.decode(f"# {comment}\n{NUMBERS}".encode(encoding)).partition("\n")[2] == NUMBERS


@pytest.mark.parametrize(
    "title",
    ["BM3 mill", "MZ 5 µm", "PAR1,PAR2", "# coding: utf-16le ", "\x1b[1mrun\x1b[0m", "\x1b$B$3\x1b(B"],
)
def test_text_that_starts_like_another_kind_of_file_is_text(title):
    assert files.decode(f"{title}\n1 2\n".encode()) == f"{title}\n1 2\n"


def test_a_file_that_starts_as_ascii_may_go_on_as_utf_8():
    assert "é".encode().decode(files.encoding_of(NUMBERS.encode())) == "é"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("ramię", "ISO-8859-2"),
        ("cœur", "ISO-8859-15"),
        ("рука", "KOI8-R"),
        ("χέρι", "windows-1253"),
        ("腕", "EUC-JP"),
        ("腕", "Shift_JIS"),
        ("arm", "Shift_JIS"),
        ("팔", "EUC-KR"),
        ("臂", "GB2312"),
    ],
)
def test_xml_has_the_encoding_that_it_declares(name, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?><link name="{name}" file="~\\a.stl"/>'
    assert files.decode(text.encode(encoding)) == text


def test_a_zero_byte_at_the_end_is_not_taken_for_binary_data():
    text = '<robot name="a"><link name="base"/></robot>\n\0'
    assert files.decode(text.encode()) == text


def test_binary_data_is_refused():
    with pytest.raises(files.NotText):
        files.decode(bytes(range(256)))


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
@pytest.mark.parametrize(("private", "mode"), [(False, 0o664), (True, 0o600)])
def test_the_mode_is_kept_unless_the_file_is_private(tmp_path, private, mode):
    (path := tmp_path / "a").touch()
    path.chmod(0o664)
    with files.replacing(path, private=private) as file:
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_finds_no_room_names_the_file(tmp_path):
    script = """
import resource, runpy, sys
replacing = runpy.run_path(sys.argv[1])["replacing"]
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
with replacing("state.npz") as file:
    file.write(bytes(1000))
"""
    command = [sys.executable, "-c", script, files.__file__]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()[-1]
    assert f"[Errno {errno.EFBIG}]" in error and error.endswith("'state.npz'")
    assert not list(tmp_path.iterdir())
