import shutil
import subprocess

import numpy as np
import pytest

from pallas_sim.io.lammps_data import read

DECK = """
atom_style sphere
region box block -3 5 0 7 1 10
create_box 2 box
create_atoms 1 random 40 1 NULL
create_atoms 2 random 20 2 NULL
set type 1 diameter 0.7 density 2.5 omega 0.1 -2 3
set type 2 diameter 1.3 density 0.4
set atom 7 diameter 0 mass 1.5
velocity all create 1.0 3
displace_atoms all move 9 -20 0
pair_style lj/cut 1
pair_coeff * * 1 1
run 0
write_data grains.data
write_dump all custom dump id type radius mass x y z vx vy vz omegax omegay omegaz &
    modify sort id format float %.17g
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("lmp"), reason="needs LAMMPS")
def test_write_data_reads_as_lammps_dumps_it(tmp_path):
    (tmp_path / "in").write_text(DECK)
    subprocess.run(["lmp", "-in", "in"], cwd=tmp_path, check=True, capture_output=True)
    data = read(tmp_path / "grains.data")
    ours = np.column_stack([data.ID, data.kind, data.rad, data.mass, data.r, data.v, data.omega])
    np.testing.assert_allclose(ours, np.loadtxt(tmp_path / "dump", skiprows=9), rtol=1e-14)
    assert (data.box_anchor.tolist(), data.box_length.tolist()) == ([-3, 0, 1], [8, 7, 9])
