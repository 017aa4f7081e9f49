"""XYZ by its specification and beside ASE, LIGGGHTS's dumps, lists of spheres, and look-alike headings."""

import dataclasses
import warnings

import ase.io
import numpy as np
import pytest

from pallas_sim import particles

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CELL, COLUMNS = '"5 0 0 0 6 0 0 0 7"', "Properties=species:S:1:pos:R:3"
DUMP = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS\n0 5\n0 5\n0 5\nITEM: ATOMS {}\n{}\n"


@pytest.fixture
def parse(tmp_path):
    def parse(text, name="a.xyz"):
        (tmp_path / name).write_text(text)
        return particles.read(tmp_path / name)

    return parse


@pytest.mark.parametrize(
    "comment",
    [
        f"Lattice={CELL} {COLUMNS}",
        f"Lattice={CELL}",
        f'"Lattice" = {CELL}\t"Properties"="species:S:1:pos:R:3" pbc="T F T"',
        f"Lattice={CELL} pbc=[T, T, F] {COLUMNS}",
        f"Lattice={CELL} pbc=F {COLUMNS}",
        f"Lattice={{5 0 0 0 6 0 0 0 7}} pbc={{True False True}} {COLUMNS}",
        rf'Lattice={CELL} note="say \" pbc=F \" here" is_done {COLUMNS}',
        f'Lattice={CELL} lattice=fcc origin="a mine in Wales" time=12:30 free-pbc=F {COLUMNS}',
    ],
)
def test_the_comment_line_is_read_as_ase_reads_it(parse, tmp_path, comment):
    data, atoms = parse(f"1\n{comment}\nSi 1 2 3\n"), ase.io.read(tmp_path / "a.xyz")
    np.testing.assert_array_equal([data.r[0], data.box_length], [atoms.positions[0], atoms.cell.lengths()])
    assert data.periodic == tuple(atoms.pbc)


@pytest.mark.parametrize(
    "cell", ["[[5, 0, 0], [0, 6, 0], [0, 0, 7]]", "[5,0,0,0,6,0,0,0,0.7D1]", "[5, 6, 7]"]
)
def test_the_specifications_other_forms_of_a_cell(parse, cell):
    data = parse(f'1\nnames=["a ]", "pbc=F"] Lattice={cell} {COLUMNS}\nSi 1d0 2.0D+0 3\n')
    assert (data.r.tolist(), data.box_length.tolist()) == ([[1, 2, 3]], [5, 6, 7])
    assert data.periodic == (True, True, True)


def test_other_properties_are_not_taken_for_the_grains_own(parse):
    data = parse("1\nProperties=Z:I:1:pos:R:3:fixed:L:1:id:S:1:w:R:4:x:R:1\n14 1 2 3 T a#1 4 5 6 7 8\n")
    assert (data.r.tolist(), data.kind.tolist(), data.omega.any()) == ([[1, 2, 3]], [14], False)
    assert data.extra == {"Z": 14, "fixed": 1, "w_0": 4, "w_1": 5, "w_2": 6, "w_3": 7, "x": 8}


def test_momenta_of_ase_go_with_the_masses_of_its_elements(tmp_path):
    atoms = ase.Atoms("SiO", np.eye(3)[:2], velocities=[[1, 2, 3], [4, 5, 6]], cell=[0, 0, 9], pbc=[0, 0, 1])
    ase.io.write(tmp_path / "a.xyz", atoms)
    data = particles.read(tmp_path / "a.xyz")
    np.testing.assert_allclose(data.v, atoms.get_velocities(), rtol=1e-8)
    assert (data.box_length.tolist(), data.periodic) == ([1, 1, 9], (False, False, True))


def test_ase_gets_our_masses_velocities_and_other_columns(parse, tmp_path):
    data = parse(DUMP.format("x y z vx vy vz mass c_ke[1]", "1 2 3 7 8 9 3e-9 4"), "a.dump")
    particles.write(tmp_path / "a.xyz", data)
    atoms = ase.io.read(tmp_path / "a.xyz")
    np.testing.assert_allclose([*atoms.get_velocities()[0], *atoms.get_masses()], [7, 8, 9, 3e-9], rtol=1e-15)
    assert atoms.arrays["c_ke[1]"] == 4


@pytest.mark.parametrize(
    "comment",
    [
        "",
        "i = 40, time = 20.000, E = -1.25",
        "lattice = 3.61, pbc = yes",
        "it's 5\" [wide",
        "properties = poor",
    ],
)
def test_a_plain_xyz_file_may_say_anything_and_have_more_columns(parse, comment):
    data = parse(f"2\n{comment}\nC 0 0 0 0.5 fixed\nC 1 2 3 0.4\n")
    assert (data.r.tolist(), data.rad, data.periodic) == ([[0, 0, 0], [1, 2, 3]], None, None)
    np.testing.assert_equal(data.extra, {"column_5": [0.5, 0.4]})


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0 0.5\n1 2 3 0.4\n",
        "# a packing\n0, 0, 0, 0.5\n1,2,3,4e-1\n",
        "#format x_y_z_r\n0\t0\t0\t0.5\n1\t2\t3\t0.4\n",
        "#format id_x_y_z_r_matId\n8 1 2 3 0.4 0\n7 0 0 0 0.5 1\n",
        "#format x_y_z_r_attrs\n# x y z r speed\n0 0 0 0.5 1 2\n1 2 3 0.4 1 2\n",
        'A title\n#format x_y_z_r\n"0" "0" "0" "0.5"\n1 2 3 0.4 # small\n',
        "0 0 0 0.5 -1\n1 2 3 0.4 -1\n",
        "##PERIODIC:: 5 6 7\n0 0 0 0.5 0\n1 2 3 0.4 0\n",
    ],
)
def test_lists_of_spheres(parse, text):
    data = parse(text, "spheres.txt")
    assert (data.r.tolist(), data.rad.tolist()) == ([[0, 0, 0], [1, 2, 3]], [0.5, 0.4])
    if "PERIODIC" in text:
        assert (data.box_length.tolist(), data.periodic) == ([5, 6, 7], (True,) * 3)


def test_a_list_whose_columns_are_in_doubt_is_not_guessed_at(parse):
    for text in ("0 0 0.5\n", "1 0 0 0 0.5\n", "0,5 0,5 0,5\n0 0 0,1\n"):
        with pytest.raises(ValueError, match=r"spheres\.txt"):
            parse(text, "spheres.txt")
    with pytest.warns(UserWarning, match="counts the rows"):
        parse("1 0 0 1\n2 0 0 2\n3 0 0 3\n", "spheres.txt")


@pytest.mark.parametrize("text", ["x,y,z,r\n#DIV/0!,0,0,1\n1,2,3,4\n", "1 2 3 4\n#N/A 0 0 1\n"])
def test_a_spreadsheets_error_is_not_passed_over_as_a_comment(parse, text):
    with pytest.raises(ValueError, match=r"line 2: x is '#.*not a number"):
        parse(text, "a.txt")


def test_a_dump_of_liggghts_may_repeat_a_column_that_agrees(parse):
    data = parse(
        DUMP.format("id type type x y z f_Temp[0] q q radius", "4 2 2 1 2 3 300 5 6 0.1"), "dump7.hopper"
    )
    assert (data.kind, data.rad, data.extra) == (2, 0.1, {"f_Temp[0]": 300, "q": 5, "q_column_9": 6})
    with pytest.raises(ValueError, match="both give type, and differ"):
        parse(DUMP.format("type type x y z", "1 2 1 2 3"), "a.dump")


def test_a_dumps_variables_and_custom_properties_are_not_its_own_columns(parse, tmp_path):
    with pytest.warns(UserWarning, match="'v_x' and 'v_y' look like a velocity"):
        data = parse(DUMP.format("x y z v_x v_y v_z i_d", "1 2 3 7 8 9 5"), "a.dump")
    assert (data.v.any(), data.ID, data.extra) == (False, 1, {"v_x": 7, "v_y": 8, "v_z": 9, "i_d": 5})
    for name, key in (("b.dump", "v_x"), ("b.csv", "extra_v_x")):
        particles.write(tmp_path / name, data)
        with warnings.catch_warnings(action="ignore"):
            back = particles.read(tmp_path / name)
        assert (back.v.any(), back.extra[key]) == (False, 7)


@pytest.mark.parametrize(
    ("more", "rad", "others"),
    [
        ("r,g,b", None, "r g b"),
        ("r,diameter,m", 1, "r"),
        ("d,radius,w^2", 2, "d w^2"),
        ("omega,x',R", 3, "omega x'"),
    ],
)
def test_short_headings_give_way(parse, more, rad, others):
    data = parse(f"x,y,z,{more}\n0,0,0,1,2,3\n0,0,1,1,2,3\n", "a.csv")
    assert np.all(data.rad == rad) and not data.omega.any()
    assert set(data.extra) == set(others.split())


@pytest.mark.parametrize("names", ["u,v,w", "U:0,U:1,U:2", "u [m/s],v [m/s],w [m/s]", "x_vel,y_vel,z_vel"])
def test_columns_like_a_velocity_get_a_warning(parse, names):
    with pytest.warns(UserWarning, match=r"a\.csv: .* look like a velocity.*vx, vy and vz"):
        data = parse(f"x,y,z,{names}\n0,0,0,1,2,3\n", "a.csv")
    assert not data.v.any() and list(data.extra) == names.split(",")


def test_odd_arguments_are_refused(parse, tmp_path):
    data, path = parse("1\n\nC 1 2 3\n"), tmp_path / "a.xyz"
    for call in [
        lambda: particles.read(path, frame=True),
        lambda: particles.read(path, frame=1.0),
        lambda: particles.read(path, dim="2"),
        lambda: particles.read(0),
        lambda: particles.write(path, data, append="False"),
        lambda: particles.write(path, data, True),
        lambda: particles.write(path, data, extra=[1.0]),
        lambda: particles.write(path, data, extra={"q": np.ma.array([1.0], mask=[1])}),
        lambda: particles.write(path, dataclasses.replace(data, extra={1: [1.0]})),
        lambda: particles.read_mesh(path, scale=True),
        lambda: particles.Hooke(1.0).replace(kn="1e3"),
        lambda: particles.Hooke(1.0).replace(friction=True),
        lambda: particles.Hooke(1.0).replace(kn=np.array(1j)),
        lambda: particles.Law({"k": 1.0}, print),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"must|give|expected|takes|cannot"):
            call()


def test_yades_attributes_have_the_names_in_its_comment(parse):
    data = parse("#format x_y_z_r_attrs\n# x y z r vx vy vz\n0 0 0 0.5 1 2 3\n", "a.txt")
    assert (data.v.tolist(), data.rad.tolist()) == ([[1, 2, 3]], [0.5])


@pytest.mark.parametrize("names", ["cx cy cz diameter", "radius px py pz", "id, a, b, c"])
def test_a_list_whose_comment_gives_another_order_is_refused(parse, names):
    with pytest.raises(ValueError, match="line 3: the comment above has"):
        parse(f"# {names}\n\n1 2 3 4\n", "a.txt")
    assert parse("# cx cy cz radius\n1 2 3 4\n", "a.txt").rad.tolist() == [4]


@pytest.mark.parametrize("name", ["data.txt", "dump.dat"])
@pytest.mark.parametrize("headings", ["", "x y z radius\n"])
def test_a_list_may_be_called_data(parse, name, headings):
    assert parse(f"{headings}1 2 3 4\n", name).rad.tolist() == [4]


def test_an_xyz_file_without_a_count_is_not_called_empty(parse):
    with pytest.raises(ValueError, match="no line holds the number of atoms"):
        parse("1 2 3 0.5\n")


@pytest.mark.parametrize("cell", ["5,0,0,0,6,0,0,0,7", "5, 0, 0, 0, 6, 0, 0, 0, 7"])
def test_a_cell_may_have_commas_as_in_ase(parse, tmp_path, cell):
    data = parse(f'1\nLattice="{cell}" {COLUMNS}\nSi 1 2 3\n')
    np.testing.assert_array_equal(data.box_length, ase.io.read(tmp_path / "a.xyz").cell.lengths())


@pytest.mark.parametrize("names", ["v1,v2,v3", "v[1],v[2],v[3]", "u,w,q", "dx/dt,dy/dt,dz/dt", "vx0,vy0,vz0"])
def test_other_spellings_of_a_velocity_get_a_warning(parse, names):
    with pytest.warns(UserWarning, match="look like a velocity"):
        data = parse(f"x,y,z,{names}\n1,2,3,4,5,6\n", "a.csv")
    assert list(data.extra) == names.split(",")


def test_a_lone_numbered_heading_and_a_length_of_a_vector_are_other_columns(parse):
    data = parse("x,y,z,v0,w2,|r|\n1,2,3,4,5,6\n", "a.csv")
    assert list(data.extra) == ["v0", "w2", "|r|"] and data.rad is None
