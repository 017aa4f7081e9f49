"""Dump, extended XYZ and CSV files: as others write them, as people save them, and damaged."""

import dataclasses
import gzip
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pallas_sim.io.formats import read, rewind, write
from pallas_sim.io.records import ParticleData

DUMP = """\
ITEM: TIMESTEP
40
ITEM: NUMBER OF ATOMS
2
ITEM: BOX BOUNDS pp pp fs
-1 3
0 4
0 8
ITEM: ATOMS id type x y z vx vy vz radius mass
3 1 1.5 2 4 1 0 -2.5 0.5 2
8 2 0 1 6 0 3 0 0.25 1
"""
XYZ = """\
2
Lattice="4 0 0 0 4 0 0 0 8" Origin="-1 0 0" pbc="T T F" \
Properties=id:I:1:type:I:1:pos:R:3:velo:R:3:radius:R:1:mass:R:1
3 1 1.5 2 4 1 0 -2.5 0.5 2
8 2 0 1 6 0 3 0 0.25 1
"""
CSV = """\
id,type,x,y,z,vx,vy,vz,radius,mass
3,1,1.5,2,4,1,0,-2.5,0.5,2
8,2,0,1,6,0,3,0,0.25,1
"""
CLEAN = {"dump": DUMP, "xyz": XYZ, "csv": CSV}
GRAINS = {"ID": [3, 8], "kind": [1, 2], "r": [[1.5, 2, 4], [0, 1, 6]], "v": [[1, 0, -2.5], [0, 3, 0]]}
GRAINS |= {"rad": [0.5, 0.25], "mass": [2, 1], "omega": np.zeros((2, 3))}
BOX = {"box_anchor": [-1, 0, 0], "box_length": [4, 4, 8], "periodic": (True, True, False)}


@pytest.fixture
def parse(tmp_path):
    def parse(content, suffix="txt", **options):
        path = tmp_path / f"grains.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, **options)

    return parse


def assert_holds(data, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(data, name), values, rtol=1e-14, err_msg=name)


def swapped(text):
    *head, one, other = text.splitlines(keepends=True)
    return "".join([*head, other, one])


SAVED = {
    "clean": lambda text: text,
    "crlf and a mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "upper case": str.upper,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "comments": lambda text: "# x and y in m\n" + text.replace("\n8", " # first\n# second\n8"),
    "a title": lambda text: "Run 7, with x and y in m\n\n" + text,
    "shuffled": swapped,
    "no final newline": str.rstrip,
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", CLEAN)
def test_ways_of_saving_give_the_same_grains(parse, suffix, way):
    data = parse(SAVED[way](CLEAN[suffix]), suffix)
    assert_holds(data, GRAINS if suffix == "csv" else GRAINS | BOX)


EUROPEAN = CSV.replace(",", ";").replace(".", ",")
SCALED = DUMP.replace("x y z", "xs ys zs").replace("1.5 2 4", ".625 .5 .5").replace("0 1 6", ".25 .25 .75")


@pytest.mark.parametrize(
    "text",
    [
        *CLEAN.values(),
        EUROPEAN,
        "sep=;\nGrains;;\n;;\n" + EUROPEAN.replace("\n", ";;\n") + ";;;;\n",
        "".join('"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.splitlines()),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , ").replace("-", "\u2212"),
        "# " + CSV.replace(",", " "),
        CSV.replace("mass\n", "mass\n,,m,m,m,m/s,m/s,m/s,m,kg\n"),
        CSV.replace("x,y,z,vx,vy,vz,radius", "Points:0,Points:1,Points:2,Velocity.X,v_y,VZ (m/s),R [m]"),
        CSV.replace("radius", "diameter").replace("0.5,2", "1,2").replace("0.25", "0.5"),
        CSV.replace("3,1,", "3,clay,").replace("8,2,", "8,sand,"),
        CSV.replace("\n8", "\n" + CSV.splitlines()[0] + "\n8"),
        SCALED,
        "ITEM: UNITS\nsi\nITEM: TIME\n0.5\n" + DUMP.replace("x y z", "xu yu zu"),
        re.sub(r"(?m)^(\d \d .*)$", r"\1 1 -2 0", DUMP.replace("mass", "mass ix iy iz")),
    ],
)
def test_the_content_tells_the_format_and_the_columns(parse, text):
    assert_holds(parse(text), GRAINS)


def test_what_a_file_leaves_out(parse):
    plain = parse("2\nwater, in part\nO 0 0 0\nH 1 0 2\n")
    assert (plain.rad, plain.mass, plain.periodic) == (None, None, None)
    assert_holds(plain, {"ID": [1, 2], "kind": [2, 1], "box_anchor": [0, -0.5, 0], "box_length": [1, 1, 2]})
    flat = parse("x,y,d,density,omega,colour,name\n1,2,2,3,5,0.5,a\n", dim=2)
    assert_holds(flat, {"r": [[1, 2]], "omega": [5], "mass": [4 * np.pi], "box_anchor": [0, 1]})
    assert flat.extra == {"colour": [0.5]}


def test_frames_are_chosen_by_number(parse):
    text = "".join(DUMP.replace("40", str(step)) for step in (0, 10, 20))
    assert [parse(text, frame=k).step for k in (0, 1, -1, -3)] == [0, 10, 20, 0]
    assert [data.step for data in parse(text, frame=slice(None, None, -2))] == [20, 0]
    assert parse(text[:-30], frame=-2).step == 10
    with pytest.raises(ValueError, match="no frame 3; the file has 3"):
        parse(text, frame=3)


REFUSED = [
    ("dump", "\n2\n", "\n99999999999999\n", "line 4: '99999999999999' must be the number of atoms"),
    ("dump", "\n2\n", "\n2000000000\n", "line 4: the frame should have 2000000000 atoms but has 2"),
    ("dump", "\n2\n", "\n1\n", "line 4: the frame should have 1 atoms but has 2"),
    ("dump", "0 4\n", "0 4 0.5\n", "line 5: the box is triclinic"),
    ("dump", "0 4\n", "4 0\n", "line 5: these numbers are not a box"),
    ("dump", "0 4\n", "", "line 5: the frame lacks a complete `ITEM: BOX BOUNDS`"),
    ("dump", "NUMBER OF ATOMS", "NUMBER OF ENTRIES", "line 3: 'ITEM: NUMBER OF ENTRIES' is not an item"),
    ("dump", "8 2 0", "3 2 0", "line 11: id 3 is also on line 10"),
    ("dump", "1.5", "1,5", "line 10: x is '1,5', which is not a number"),
    ("dump", "1.5", "-nan", "line 10: x is nan; it must be finite"),
    ("dump", " 0.25 1", " 0.25", "line 11: '8 2 0 1 6 0 3 0 0.25' has 9 values, but line 9 names 10"),
    ("dump", "vz", "vq", "line 9: there is a column for vx but none for vz"),
    ("dump", "0.25", "-0.25", "line 11: radius is -0.25; it cannot be less than 0"),
    ("xyz", "2\n", "2000000000\n", "line 1: the frame should have 2000000000 atoms but has 2"),
    ("xyz", "2\n", "1\n", "line 4: '8 2 0 1 6 0 3 0 0.25 1' must be the number of atoms of the next"),
    ("xyz", "pos:R:3", "pos:R:999999999", "line 2: cannot read 'id:I:1"),
    ("xyz", "4 0 0 0 4", "4 0 0 1 4", "line 2: the box is triclinic"),
    ("xyz", "0 0 8", "0 8", "line 2: Lattice is '4 0 0 0 4 0 0 8' but must be 9 numbers"),
    ("xyz", "T T F", "T T", "line 2: pbc is 'T T'"),
    ("xyz", "velo:R:3:radius:R:1:mass", "momenta:R:3:radius:R:1:q", "line 2: there are momenta but no"),
    ("csv", "id,type,x,y,z,vx,vy,vz,radius,mass\n", "", "no row names the columns"),
    ("csv", "1.5", "1,5", "line 2: '3 1 1 5 2 4 1 0 -2.5 0.5 2' has 11 values"),
    ("csv", "1.5", '"1,500"', "line 2: x is '1,500', with a comma, but line 2 has a point"),
    ("csv", CSV, 'x,y\n"1,500",2\n', "line 2: x is '1,500', whose comma may be decimal or group"),
    ("csv", "0.25", "", "line 3: radius is '', which is not a number"),
    ("csv", "mass", "Rad", "line 1: the columns 'radius' and 'Rad' both give radius"),
    ("csv", "z,vx,vy,vz,radius", "z [m],vx,vy,vz,radius [mm]", "line 1: the lengths have different units"),
    ("csv", "8,2", "8,2.5", "line 3: type is 2.5; it must be a whole number"),
]


@pytest.mark.parametrize(("suffix", "old", "new", "message"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_bad_file_is_refused_with_its_line(parse, suffix, old, new, message):
    with pytest.raises(ValueError, match=rf"grains\.{suffix}.*{re.escape(message)}"):
        parse(CLEAN[suffix].replace(old, new, 1), suffix)


@pytest.mark.parametrize("suffix", CLEAN)
def test_random_damage_gives_grains_or_a_message(parse, suffix):
    rng, text, refused = random.Random(0), CLEAN[suffix], 0
    patches = [*'\n #-e.,;":=\0\r\ufeff²', "", "9" * 400, "nan", "1e308", "ITEM: ", "\n2\n", "step"]
    for _ in range(400):
        damaged = text
        for _ in range(rng.randrange(1, 3)):
            start = rng.randrange(len(damaged) + 1)
            damaged = damaged[:start] + rng.choice(patches) + damaged[start + rng.choice([0, 1, 2, 999]) :]
        try:
            data = parse(damaged, suffix)
        except ValueError as error:
            assert f"grains.{suffix}" in str(error) and len(str(error)) < 600
            refused += 1
        else:
            assert data.r.shape == data.v.shape == (len(data.ID), 3)
            assert np.isfinite(data.r).all() and (data.box_length > 0).all()
    assert 100 < refused < 400


@st.composite
def any_grains(draw):
    count, dim = draw(st.integers(1, 6)), draw(st.sampled_from([2, 3]))

    def floats(*shape, low=-1e30):
        return draw(arrays(float, shape, elements=st.floats(low, 1e30)))

    ids = np.sort(draw(arrays(np.int64, count, elements=st.integers(1, 2**53 - 1), unique=True)))
    motion = floats(count, dim), floats(count, dim), floats(count, 3) if dim == 3 else floats(count)
    kind, sizes = draw(arrays(np.int64, count, elements=st.integers(1, 99))), floats(2, count, low=1e-30)
    box = np.full(dim, -0.5), np.arange(1.0, dim + 1), (True,) * dim
    return ParticleData(
        *motion, *sizes, kind, ids, *box, draw(st.integers(0, 2**32)), 0.1, {"q": floats(count)}
    )


@pytest.mark.parametrize("suffix", ["data", "dump.gz", "xyz", "csv"])
@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=any_grains())
def test_what_is_written_reads_back(tmp_path, suffix, data):
    write(path := tmp_path / f"grains.{suffix}", data)
    back = read(path, dim=data.r.shape[1])
    exact = ["r", "v", "omega", "rad", "kind", "ID"] + ["box_anchor", "box_length"] * (suffix != "csv")
    for name in exact + ["mass", "step"] * (suffix != "data"):
        np.testing.assert_array_equal(getattr(back, name), getattr(data, name), err_msg=name)
    np.testing.assert_allclose(back.mass, data.mass, rtol=1e-15)
    np.testing.assert_equal(back.extra, {} if suffix == "data" else data.extra)


@pytest.mark.parametrize("suffix", ["dump", "xyz", "csv", "xyz.gz", "dump.gz"])
def test_a_series_grows_and_is_cut_back_after_a_crash(parse, tmp_path, suffix):
    data, path, sizes = parse(DUMP), tmp_path / "new" / f"series.{suffix}", []
    for step in (0, 100, 200, 300):
        write(path, dataclasses.replace(data, step=step, r=data.r + step), append=True)
        sizes.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(sizes[1], sizes[3], 7):
        path.write_bytes(whole[:size])
        rewind(path, 199, every=100)
        assert [(frame.step, frame.r[1, 0]) for frame in read(path, slice(None))] == [(0, 0), (100, 100)]


@pytest.mark.parametrize("suffix", ["dump", "xyz", "csv", "xyz.gz"])
def test_a_series_that_has_lost_frames_is_not_continued(parse, tmp_path, suffix):
    data, path, sizes = parse(DUMP), tmp_path / f"series.{suffix}", []
    for step in (0, 100, 200):
        write(path, dataclasses.replace(data, step=step), append=True)
        sizes.append(path.stat().st_size)
    whole = path.read_bytes()
    cuts = [0, sizes[0] + 20, sizes[1]] + [sizes[2] - 3] * (suffix in ("dump", "xyz"))
    for size in cuts:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"series.{suffix} is damaged or cut short"):
            rewind(path, 249, every=100)
        assert path.read_bytes() == whole[:size]
    for every in (20, 100, 120):  # a scene's interval may be changed before it is resumed
        path.write_bytes(whole)
        rewind(path, 249, every)
        assert read(path).step == 200


def test_a_refused_write_leaves_the_file_alone(parse, tmp_path):
    data, path = parse(DUMP), tmp_path / "kept.csv"
    write(path, data)
    before = path.read_bytes()
    for extra, message in [
        ({"a\nITEM: b": data.rad}, "cannot be called"),
        ({"radius": data.rad}, "one of the grains' own"),
        ({"q": [1]}, "for each of 2 grains"),
        ({"q": data.rad}, "has other columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            write(path, dataclasses.replace(data, extra=extra), append=True)
    assert path.read_bytes() == before
    with pytest.raises(ValueError, match="must end in one of"):
        write(tmp_path / "grains.png", data)
    with pytest.raises(ValueError, match="holds one frame"):
        write(tmp_path / "grains.data", data, append=True)
