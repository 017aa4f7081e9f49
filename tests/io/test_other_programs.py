"""Our files in the field's programs, and theirs in ours."""

import dataclasses
import shutil
import subprocess
from xml.etree import ElementTree

import ase.io
import meshio
import numpy as np
import pytest

from pallas_sim.io.formats import read, rewind, write
from pallas_sim.io.records import ParticleData

RNG = np.random.default_rng(0)
DATA = ParticleData(
    *RNG.uniform(0, 2, (3, 5, 3)),
    *RNG.uniform(0.1, 0.2, (2, 5)),
    np.array([1, 2, 1, 1, 2]),
    np.array([1, 2, 4, 8, 9]),
    np.array([-1.0, 0, 0]),
    np.array([3.0, 4, 5]),
    (True, False, True),
    step=7,
    time=0.25,
)
FIELDS = ("ID", "kind", "rad", "mass", "r", "v", "omega")


def test_ase_reads_our_xyz_and_dump(tmp_path):
    for name, kind in (("a.xyz", "extxyz"), ("a.dump", "lammps-dump-text")):
        write(tmp_path / name, DATA)
        write(tmp_path / name, DATA, append=True)
        first, second = ase.io.read(tmp_path / name, ":", kind)
        np.testing.assert_array_equal(second.positions, DATA.r)
        assert (first.cell.lengths().tolist(), tuple(first.pbc)) == ([3, 4, 5], DATA.periodic)
    np.testing.assert_array_equal(ase.io.read(tmp_path / "a.xyz").arrays["radius"], DATA.rad)


def test_we_read_the_xyz_of_ase(tmp_path):
    atoms = ase.Atoms("SiOSiSiO", DATA.r, masses=DATA.mass, velocities=DATA.v, cell=[3, 4, 5], pbc=[1, 0, 1])
    atoms.new_array("radius", DATA.rad)
    atoms.info["note"] = "pbc=F is no key here"
    ase.io.write(tmp_path / "a.xyz", [atoms, atoms])
    data = read(tmp_path / "a.xyz")
    for name in ("r", "v", "rad", "mass", "box_length"):  # it writes eight decimals
        np.testing.assert_allclose(getattr(data, name), getattr(DATA, name), atol=2e-7)
    assert (data.kind.tolist(), data.periodic) == ([2, 1, 2, 2, 1], DATA.periodic)


@pytest.fixture
def series(tmp_path):
    path, triangle = tmp_path / "a & <b>.pvd", (np.eye(3), np.array([[0, 1, 2]]), {})
    for k in range(4):
        data = dataclasses.replace(DATA, r=DATA.r + k, step=10 * k, time=k / 4)
        write(path, data if k else data.take(np.zeros(0, int)), True, [triangle])
    rewind(path, 20)
    return path


def test_a_series_lists_frames_that_hold_the_grains(series):
    entries = ElementTree.parse(series).findall("Collection/DataSet[@part='0']")
    assert [float(entry.get("timestep")) for entry in entries] == [0, 0.25, 0.5]
    frame = meshio.read(series.parent / entries[2].get("file"))
    np.testing.assert_array_equal(frame.points, DATA.r + 2)
    np.testing.assert_array_equal(frame.point_data["velocity"], DATA.v)


@pytest.mark.slow
def test_the_reader_of_paraview_opens_every_frame(series):
    xml = pytest.importorskip("vtkmodules.vtkIOXML")
    counts = []
    for entry in ElementTree.parse(series).iter("DataSet"):
        reader = xml.vtkXMLUnstructuredGridReader()
        reader.AddObserver("ErrorEvent", lambda *_: counts.append("error"))
        reader.SetFileName(str(series.parent / entry.get("file")))
        reader.Update()
        counts.append(reader.GetOutput().GetNumberOfCells())
        if counts[-1] == 5:
            assert reader.GetOutput().GetPointData().GetArray("radius").GetValue(3) == DATA.rad[3]
    assert counts == [0, 1, 5, 1, 5, 1]


DECK = """
atom_style sphere
boundary p f p
read_data ours.data
read_dump ours.dump 7 vx vy vz box no
pair_style lj/cut 1
pair_coeff * * 1 1
run 0
write_data theirs.data
write_dump all custom theirs.dump mass omegax omegay omegaz id type diameter xs ys zs ix iy iz vx vy vz &
    modify format float %.17g
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("lmp"), reason="needs LAMMPS")
def test_grains_pass_through_lammps_unchanged(tmp_path):
    write(tmp_path / "ours.data", dataclasses.replace(DATA, v=0 * DATA.v))
    write(tmp_path / "ours.dump", DATA)
    (tmp_path / "in").write_text(DECK)
    subprocess.run(["lmp", "-in", "in"], cwd=tmp_path, check=True, capture_output=True)
    for data in (read(tmp_path / "theirs.data"), read(tmp_path / "theirs.dump")):
        for name in (*FIELDS, "box_anchor", "box_length"):
            np.testing.assert_allclose(getattr(data, name), getattr(DATA, name), atol=1e-14, err_msg=name)
