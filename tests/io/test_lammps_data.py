import bz2
import gzip
import lzma
import random
import re

import numpy as np
import pytest

from pallas_sim.io.formats import read

CLEAN = """\
Three grains

3 atoms
2 atom types

-1 5 xlo xhi
0 4 ylo yhi
0.5 3 zlo zhi

Atoms

1 1 1.0 6.0 1.5 1 1.25
2 2 0.5 3.0 2 -0.5 1.5
7 1 0 2.5 3 4 2e-1

Velocities

1 1 2 3 4 5 6
2 -1 0 0 0 0 0.5
7 0 0 9 0 0 0
"""
ATOMS = "1 1 1.0 6.0 1.5 1 1.25\n2 2 0.5 3.0 2 -0.5 1.5\n7 1 0 2.5 3 4 2e-1\n"
EXPECTED = {
    "r": [[1.5, 1, 1.25], [2, -0.5, 1.5], [3, 4, 0.2]],
    "v": [[1, 2, 3], [-1, 0, 0], [0, 0, 9]],
    "omega": [[4, 5, 6], [0, 0, 0.5], [0, 0, 0]],
    "rad": [0.5, 0.25, 0],
    "mass": [np.pi, np.pi / 16, 2.5],  # with diameter 0 the density column is the mass
    "kind": [1, 2, 1],
    "ID": [1, 2, 7],
    "box_anchor": [-1, 0, 0.5],
    "box_length": [6, 4, 2.5],
}


@pytest.fixture
def parse(tmp_path):
    def parse(content):
        path = tmp_path / "grains.data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path)

    return parse


def edit(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


def assert_holds(data, expected):
    for name, values in expected.items():
        assert getattr(data, name).dtype == (np.int64 if name in ("kind", "ID") else np.float64)
        assert getattr(data, name).shape == np.shape(values)
        np.testing.assert_allclose(getattr(data, name), values, rtol=1e-15, err_msg=name)


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "no blank lines": CLEAN.replace("\n\n", "\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "upper case": CLEAN.upper(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "latin-1 comment": edit("3 atoms", "3 atoms # 26°").encode("latin-1"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "no title": edit("Three grains\n\n", ""),
    "no title after a mark": edit("Three grains\n\n", "").encode("utf-8-sig"),
    "title like a count": edit("Three grains", "500 atoms"),
    "title like a keyword": edit("Three grains", "Frozen atoms"),
    "title like a section": edit("Three grains", "Atoms"),
    "title like another style": edit("Three grains", "2 bodies"),
    "no type count": edit("2 atom types\n", ""),
    "zero tilt": edit("zhi\n", "zhi\n0 0.0 -0 xy xz yz\n"),
    "zero counts": edit("3 atoms\n", "3 atoms\n0 bonds\n0 bond types\n2 extra bond per atom\n"),
    "style hint": edit("Atoms", "Atoms # sphere"),
    "LIGGGHTS hint": edit("Atoms", "Atoms # granular"),
    "free comment": edit("Atoms", "Atoms # full list: id type diameter density x y z"),
    "image flags": edit(ATOMS, ATOMS.replace("\n", " 3 -1 0\n")),
    "ids from savetxt": edit("7 1 0", "7.000e+00 1.0 0"),
    "other sections": edit("Atoms", "Masses\n\n1 9\n2 9\n\nPairIJ Coeffs # lj/cut\n\n1 1 1 1\n\nAtoms")
    + "\nMolecules\n\n1 1\n2 1\n7 2\n",
    "type labels": edit("2 2 0.5", "2 sand 0.5").replace("Atoms", "Atom Type Labels\n\n1 a\n2 sand\n\nAtoms"),
    "velocities first": edit("Atoms\n\n" + ATOMS, "") + "\nAtoms\n\n" + ATOMS,
}


@pytest.mark.parametrize("name", SAME)
def test_ways_of_saving_give_the_same_particles(parse, name):
    assert_holds(parse(SAME[name]), EXPECTED)


def test_without_velocities_particles_rest(parse):
    data = parse(CLEAN.partition("Velocities")[0])
    assert_holds(data, EXPECTED | {"v": np.zeros((3, 3)), "omega": np.zeros((3, 3))})


def test_flat_file_needs_no_z_bounds(parse):
    data = parse("2D\n1 atoms\n0 2 xlo xhi\n0 3 ylo yhi\nAtoms\n1 1 1 1 1 2 0\n")
    assert data.r.tolist() == [[1, 2, 0]]
    assert (data.box_anchor.tolist(), data.box_length.tolist()) == ([0, 0, -0.5], [2, 3, 1])


def test_empty_box(parse):
    data = parse(edit("3 atoms", "0 atoms").partition("Atoms")[0])
    assert (data.r.shape, data.omega.shape, data.ID.shape) == ((0, 3), (0, 3), (0,))


def test_unknown_section_is_skipped_with_a_warning(parse):
    with pytest.warns(UserWarning, match="line 21: skipped the section 'Colours'") as caught:
        assert_holds(parse(CLEAN + "Colours\n\n1 3\n2 3\n7 1\n"), EXPECTED)
    assert caught[0].filename == __file__


REFUSED = [
    ("", "the file holds no data"),
    (edit("3 atoms\n", ""), "needs a line like `100 atoms`"),
    (edit("Atoms", "Atoms # full"), "line 10: the file has atom_style full; only atom_style sphere"),
    (edit("Atoms", "Atoms # hybrid sphere dipole"), "line 10: the file has atom_style hybrid"),
    (edit(ATOMS, "1 1 0 0 0\n2 1 1 0 0\n7 1 2 0 0\n"), "line 12: '1 1 0 0 0' has 5 values where 7"),
    (edit("1 1 1.0 6.0", "1 1 1 -0.8"), "line 12: density is -0.8; it must be positive (only atom_style"),
    (edit("3 atoms", "3 atoms\n2 bonds"), "line 4: the file has `2 bonds`"),
    (edit("zhi\n", "zhi\n0.5 0 0 xy xz yz\n"), "line 9: `0.5 0 0 xy xz yz` makes the box triclinic"),
    (edit("zhi\n", "zhi\n1 0 0 avec\n"), "line 9: `1 0 0 avec` makes the box triclinic"),
    (edit("7 1 0", "1 1 0"), "line 14: id 1 is also on line 12"),
    (edit("7 0 0 9", "2 0 0 9"), "line 20: id 2 is also on line 19"),
    (edit("7 0 0 9", "8 0 0 9"), "line 20: id is 8; no line of the Atoms section"),
    (edit("7 1 0", "7.5 1 0"), "line 14: id is 7.5; it must be a whole number"),
    (edit("7 1 0", "7 3 0"), "line 14: type is 3; it must be a whole number from 1 to 2"),
    (edit("2 2 0.5", "2 2 -0.5"), "line 13: diameter is -0.5; it cannot be negative"),
    (edit("2 2 0.5", "2 2 1e200"), "line 13: diameter is 1e+200; the mass overflows"),
    (edit("-0.5 1.5", "-nan 1.5"), "line 13: y is nan; it must be finite"),
    (edit("0 0 9", "0 0 1e999"), "line 20: vz is inf; it must be finite"),
    (edit("1.25", "1,25"), "line 12: z is '1,25', which is not a number"),
    (edit("-0.5 1.5", "-0.5 1.5 0 0 0"), "line 13: '2 2 0.5 3.0 2 -0.5 1.5 0 0 0' has 10 values where 7"),
    (edit(ATOMS, ATOMS.replace("\n", " 0 0.3 0\n")), "line 12: y image flag is 0.3"),
    (edit("1 1 2 3 4 5 6", "1 1 2 3"), "`id vx vy vz wx wy wz`"),
    (edit("3 atoms", "4 atoms"), "line 3: the header says 4 atoms, but the Atoms section has 3 lines"),
    (edit("3 atoms", "2 atoms"), "line 3: the header says 2 atoms, but the Atoms section has 3 lines"),
    (edit("3 atoms", "2000000000 atoms"), "the header says 2000000000 atoms"),
    (edit("3 atoms", "99999999999999 atoms"), "line 3: in `99999999999999 atoms`, the count must be"),
    (edit("3 atoms", "-3 atoms"), "line 3: in `-3 atoms`, the count must be"),
    (edit("3 atoms", "3,000 atoms"), "line 3: cannot read '3,000 atoms'"),
    (edit("3 atoms", "3 atoms\n4 atoms"), "line 4: `atoms` was given another value on line 3"),
    (edit("3 atoms", "3 grains"), "line 3: '3 grains' is not a header line"),
    (edit("-1 5 xlo", "5 -1 xlo"), "line 6: `5 -1 xlo xhi` is not a box"),
    (edit("-1 5 xlo", "-1 inf xlo"), "line 6: `-1 inf xlo xhi` is not a box"),
    (edit("0 4 ylo yhi\n", ""), "needs a line like `0 10 ylo yhi`"),
    (edit("0.5 3 zlo zhi\n", ""), "needs a line like `0 10 zlo zhi`"),
    (edit("Velocities", "Velocity"), "line 16: there is no section 'Velocity'; did you mean Velocities?"),
    (CLEAN + "\nAtoms\n\n" + ATOMS, "line 22: this is a second Atoms section"),
    (CLEAN.partition("Atoms")[0], "there is no Atoms section"),
    (CLEAN.partition("7 0 0 9")[0], "Velocities section has 2 lines before the end of the file"),
    (gzip.compress(CLEAN.encode())[:-20], "damaged or cut short"),
    ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    (b"LammpS RestartT\0\1\0\0\0", "restart2data"),
    (bytes(range(256)), "binary data"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message[:40] for _, message in REFUSED])
def test_bad_file_is_refused_with_its_cause(parse, content, message):
    with pytest.raises(ValueError, match=r"grains\.data.*" + re.escape(message)):
        parse(content)


def random_file(rng, n):
    """The lines of a file in an arbitrary but valid style, and the particles in it."""
    ids = np.sort(rng.choice(10 * n, n, replace=False)) + 1
    r, v, omega = rng.normal(size=(3, n, 3)) * 10.0 ** rng.integers(-8, 8)
    rad, density = rng.uniform(0.1, 3, (2, n))
    kind = rng.integers(1, 4, n)
    flags = rng.integers(-9, 9, (n, rng.choice([0, 3])))
    header = [[n, "atoms"], [3, "atom types"], [-1, 2, "xlo xhi"], [0, 4, "ylo yhi"], [1, 6, "zlo zhi"]]
    rows = [["A title"], *(header[k] for k in rng.permutation(5)), ["Atoms"]]
    rows += [[ids[k], kind[k], 2 * rad[k], density[k], *r[k], *flags[k]] for k in rng.permutation(n)]
    rows += [["Velocities"], *([ids[k], *v[k], *omega[k]] for k in rng.permutation(n))]
    pick = random.Random(int(rng.integers(2**32))).choice
    ends = ["", "", " ", "\n", " # 1 2 3", "#Atoms", "\n  # Velocities"]
    lines = [pick(["", " ", "\t"]) + pick([" ", "  ", "\t"]).join(map(str, row)) + pick(ends) for row in rows]
    particles = {"r": r, "v": v, "omega": omega, "rad": rad, "kind": kind, "ID": ids}
    box = {"box_anchor": [-1, 0, 1], "box_length": [3, 4, 5]}
    return lines, particles | box | {"mass": 4 / 3 * np.pi * rad**3 * density}


@pytest.mark.parametrize("seed", range(20))
def test_random_files_read_back(parse, seed):
    rng = np.random.default_rng(seed)
    lines, expected = random_file(rng, int(rng.integers(1, 40)))
    text = "\n".join(lines).replace("\n", rng.choice(["\n", "\r\n"]))
    assert_holds(parse(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))), expected)


def test_rows_and_line_numbers_survive_chunking(parse, monkeypatch):
    monkeypatch.setattr("pallas_sim.io.table.CHUNK", 7)
    lines, expected = random_file(np.random.default_rng(0), 50)
    assert_holds(parse("\n".join(lines)), expected)
    before = "\n".join(lines[:40]) + "\n"
    with pytest.raises(ValueError, match=rf"line {len(before.splitlines()) + 1}: '1 2 3' has 3 values"):
        parse(before + "1 2 3\n" + "\n".join(lines[41:]))


def test_a_cut_file_never_gives_wrong_particles(parse):
    """A cut just after the Atoms section cannot be told from a file without velocities."""
    atoms_end = CLEAN.index("2e-1")
    for length in [*range(atoms_end), *range(CLEAN.index("Velocities") + 1, len(CLEAN) - 1)]:
        with pytest.raises(ValueError, match=r"grains\.data"):
            parse(CLEAN[:length])


@pytest.mark.filterwarnings("ignore:.*skipped the section")
def test_random_damage_gives_particles_or_a_message(parse):
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        start = rng.randrange(len(CLEAN))
        patch = rng.choice(["", "\n", " ", "#", "-", "e", ".", "9" * 400, "nan", "\0", "\ufeff", "Atoms\n"])
        try:
            data = parse(CLEAN[:start] + patch + CLEAN[start + rng.randrange(4) :])
        except ValueError as error:
            assert "grains.data" in str(error) and len(str(error)) < 600
            refused += 1
        else:
            assert data.r.shape == (3, 3)
            assert all(np.isfinite(getattr(data, name)).all() for name in EXPECTED)
    assert 100 < refused < 500


def test_chute_has_the_energies_that_lammps_prints(real_input):
    data = read(real_input("chute/data.chute"))
    moving = data.kind == 1
    translational = 0.5 * data.mass * np.sum(data.v**2, axis=1)
    rotational = 0.2 * data.mass * data.rad**2 * np.sum(data.omega**2, axis=1)
    assert data.ID.tolist() == list(range(1, 32001))
    np.testing.assert_allclose(translational[moving].sum(), 784139.13, atol=0.005)  # half the last digit
    np.testing.assert_allclose(rotational[moving].sum(), 1601.1263, atol=0.00005)
