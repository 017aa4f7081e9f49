"""Runs LAMMPS on a state of ours, and gives it the same contact laws. Debian: apt install lammps."""

import os
import pathlib
import re
import shutil
import subprocess
import tempfile

import numpy as np
from scipy.optimize import brentq

from pallas_sim import particles
from pallas_sim.particles.laws.elastic import pushing_damping_ratio

DECK = """
atom_style sphere
atom_modify sort 100 0
boundary {boundary}
newton off
comm_modify vel yes
{before}
read_data grains.data
{physics}
timestep {dt}
thermo_modify lost ignore
run {steps}
write_dump all custom final.dump id type x y z vx vy vz omegax omegay omegaz radius mass &
    modify format float %.17g
"""
_TSUJI = np.polynomial.Polynomial([1.2728, -4.2783, 11.087, -22.348, 27.467, -18.022, 4.8218])


def is_installed() -> bool:
    return bool(shutil.which("lmp"))


def stored_path(name: str) -> pathlib.Path:
    return pathlib.Path(__file__).parent / "validation" / "lammps" / f"{name.replace(' ', '_')}.npz"


def stored(name: str) -> dict[str, np.ndarray]:
    """What LAMMPS gave, as `python -m bench.validation.references` saved it."""
    with np.load(stored_path(name)) as arrays:
        return dict(arrays)


def launch(deck: str, folder: str, ranks: int = 1) -> str:
    """Runs an input script in a folder, and returns what LAMMPS printed."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "-n", str(ranks)] * (ranks > 1) + ["lmp", "-in", "in", "-log", "none"]
    pathlib.Path(folder, "in").write_text(deck)
    done = subprocess.run(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"LAMMPS failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def run(state, system, physics: str, steps: int, ranks: int = 1, before: str = ""):
    """The grains after `steps` steps, and the seconds that LAMMPS's loop took. Material k is type k + 1."""
    boundary = " ".join("p" if wraps else "f" for wraps in system.periodic)
    deck = DECK.format(boundary=boundary, before=before, physics=physics, dt=system.dt, steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        particles.write(pathlib.Path(folder, "grains.data"), state, system)
        seconds = float(re.findall(r"Loop time of (\S+)", launch(deck, folder, ranks))[-1])
        return particles.read(pathlib.Path(folder, "final.dump")), seconds


def hertz_mindlin(law: particles.Hertz) -> str:
    """The arguments of pair_style granular for one material.

    LAMMPS's `tsuji` damping has the form of ours, but its polynomial does not give the restitution that is
    asked for. So it gets whichever restitution gives our coefficient. Before version 2Sep2026 that is all.
    """
    young, poisson = float(law.young), float(law.poisson)
    wanted = 5**0.5 * pushing_damping_ratio(float(law.restitution))
    restitution = brentq(lambda e: _TSUJI(e) - wanted, 0, 1.01)
    normal, shear = 4 / 3 * young / (2 * (1 - poisson**2)), 8 * young / (4 * (1 + poisson) * (2 - poisson))
    style = "mindlin/force" if getattr(law, "history", "stretch") == "force" else "mindlin"
    tangential = f"tangential {style} {shear} 1 {law.friction}"
    return f"hertz {normal} {restitution} {tangential} damping tsuji limit_damping"


def hooke(law: particles.Hooke, reduced_mass: float) -> str:
    """The same for linear springs. LAMMPS damps rolling and twisting alike for all masses."""
    text = f"hooke {law.kn} {law.gamma_n} tangential linear_history {law.kt} {law.gamma_t / law.gamma_n} "
    text += f"{law.friction} damping mass_velocity"
    if law.rolling_friction is not None:
        text += f" rolling sds {law.kt} {reduced_mass * law.gamma_n} {law.rolling_friction}"
    return text
