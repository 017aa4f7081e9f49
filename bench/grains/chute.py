"""500 steps of the 32,000-grain chute flow, against LAMMPS under MPI on all cores.

Needs `lmp` and `mpirun` (Debian: apt install lammps), and bench/data.chute from LAMMPS's sources.
"""

import argparse
import os
import pathlib
import re
import shutil
import subprocess
import tempfile

import numpy as np

import pallas_sim as ps
from bench import common
from bench.grains.scenes import set_up
from pallas_sim import particles

DATA = common.DATA / "chute" / "data.chute"
STEPS, CHECK_STEP = 500, 100
DT, SLOPE, KN, GAMMA_N, FRICTION = 1e-4, 26, 2e5, 50, 0.5
FLOOR = 2  # the atom type of the frozen grains

# LAMMPS rotates the friction history and takes the torque arm in its own way, so the two codes slowly drift
# apart. In 100 steps the translational energy grows by 153 and the rotational energy falls by 30.
ENERGY_TOLERANCE = 3

DECK = f"""
atom_style sphere
atom_modify sort 100 1.0
boundary p p fs
newton {{newton}}
comm_modify vel yes
processors * * 1
read_data chute.data
group floor type {FLOOR}
group flow subtract all floor

pair_style gran/hooke/history {KN} {2 / 7 * KN} {GAMMA_N} 0 {FRICTION} 0
pair_coeff * *
neighbor {{skin}} bin
neigh_modify delay 0 every 1 check yes exclude group floor floor
fix weight all gravity 1 chute {SLOPE}
fix hold floor freeze
fix move flow nve/sphere
timestep {DT}

compute translation flow ke
compute rotation flow erotate/sphere
thermo_style custom step c_translation c_rotation
thermo_modify norm no format float %.12g
thermo {CHECK_STEP}
run {STEPS}
"""


def run_lammps(data: pathlib.Path, skin: float, newton: str) -> tuple[common.Seconds, dict[int, np.ndarray]]:
    """The time of LAMMPS's own loop, without start-up and reading, and its two energies by step."""
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        # Open MPI: count cores as we do, hardware threads included, and run inside a container as root.
        "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    command = ["mpirun", "-n", str(common.cores()), "lmp", "-in", "chute.in", "-log", "none"]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "chute.data").symlink_to(data.resolve())
        pathlib.Path(folder, "chute.in").write_text(DECK.format(skin=skin, newton=newton))
        run = subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    loop = re.search(rf"Loop time of (\S+) on {common.cores()} procs", run.stdout)
    if run.returncode or not loop:
        raise SystemExit(f"LAMMPS failed:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
    thermo = re.findall(r"^ *(\d+) +([\d.e+]+) +([\d.e+]+) *$", run.stdout, re.MULTILINE)
    return common.Seconds(loop[1]), {int(step): np.array(pair, float) for step, *pair in thermo}


def make_chute(data):
    slope = np.radians(SLOPE)
    system = particles.make_system(
        dt=DT,
        box_anchor=data.box_anchor,
        box_length=data.box_length,
        periodic=(True, True, False),
        gravity=(np.sin(slope), 0, -np.cos(slope)),
        law=particles.Hooke(kn=KN, kt=2 / 7 * KN, gamma_n=GAMMA_N, friction=FRICTION),
    )
    state = particles.make_state(
        system, r=data.r, v=data.v, omega=data.omega, rad=data.rad, mass=data.mass, frozen=data.kind == FLOOR
    )
    return state, system


def energies(state, data) -> tuple[float, float]:
    flow = data.kind != FLOOR
    v2, omega2 = (np.sum(np.asarray(x, np.float64) ** 2, axis=1) for x in (state.v, state.omega))
    return np.sum((data.mass * v2)[flow]) / 2, np.sum((data.mass * data.rad**2 * omega2)[flow]) / 5


def prepare(data, precision: str, expected: dict[int, np.ndarray]):
    """Checks our energies against LAMMPS's. Returns the compile time and a function that runs the steps."""
    seconds, state, advance = set_up(lambda: make_chute(data), precision)
    early, final = advance(state, CHECK_STEP), advance(state, STEPS)
    ps.check(final)
    for name, ours, theirs in zip(
        ("translational", "rotational"), energies(early, data), expected[CHECK_STEP]
    ):
        common.require_close(f"{precision} {name} energy, step {CHECK_STEP}", ours, theirs, ENERGY_TOLERANCE)
    ours, theirs = np.round([energies(final, data), expected[STEPS]], 2).tolist()
    print(f"{precision} energies, step {STEPS}: {ours} against {theirs}")
    return seconds, lambda: advance(state, STEPS)


def race(rounds, path=DATA, skin=0.1, newton="off"):
    data, (_, expected) = particles.read(path), run_lammps(path, skin, newton)
    contenders = {f"LAMMPS, float64, {common.cores()} ranks": lambda: run_lammps(path, skin, newton)[0]}
    compile_times = {}
    for precision in ("float32", "float64"):
        name = f"pallas_sim, {precision}"
        compile_times[name], contenders[name] = prepare(data, precision, expected)
    return common.interleave(contenders, rounds), compile_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=pathlib.Path, default=DATA, help="the path of data.chute")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skin", type=float, default=0.1, help="LAMMPS's neighbour skin")
    parser.add_argument("--newton", choices=("on", "off"), default="off", help="LAMMPS's newton setting")
    args = parser.parse_args()
    missing = [name for name in ("lmp", "mpirun") if not shutil.which(name)]
    missing += [] if args.data.exists() else [str(args.data)]
    if missing:
        print(f"Skipped: cannot find {' or '.join(missing)}. {__doc__.splitlines()[-1]}")
        return

    print(common.hardware())
    timings, compile_times = race(args.rounds, args.data, args.skin, args.newton)
    common.print_comparison(
        timings, compile_times, STEPS * len(particles.read(args.data).r), "particle-steps"
    )


if __name__ == "__main__":
    main()
