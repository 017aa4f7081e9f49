"""The example scenes, run by the command as they ship. A quick version has fewer grains, or less time.

LAMMPS gets the same walls, law, time step and feed, and places the grains with its own `fix pour`.
"""

import contextlib
import io
import itertools
import pathlib
import re
import tempfile
import tomllib
import warnings

import meshio
import numpy as np
from scipy.spatial.distance import pdist

from bench import lmp
from bench.validation.results import Check, Plot
from pallas_sim import particles
from pallas_sim.cli import example, main

G = 9.81
FEW, SHORT = 800, 2.0  # the grains of a quick pour or hopper, and the seconds of a quick belt
SETTLING = 0.7  # s, for LAMMPS
FILLING = """
units si
atom_style sphere
boundary f f f
newton off
comm_modify vel yes
region box block {box}
create_box 1 box
pair_style granular
pair_coeff * * {law}
neighbor 0.0015 bin
neigh_modify delay 0
timestep {dt}
thermo_modify lost ignore
fix move all nve/sphere
fix weight all gravity 9.81 vector 0 0 -1
{walls}
region feed cylinder z 0 0 {radius} {low} {high}
fix feed all pour {total} 1 {seed} region feed diam range {diameters} dens {density} {density} &
    vol {fraction} 200 vel 0 0 0 0 {speed}
run {steps}
write_dump all custom settled.dump id type x y z radius mass modify format float %.17g
"""
BIN = """
fix floor all wall/gran granular {law} zplane 0 NULL
fix side all wall/gran granular {law} zcylinder {walls[1][radius]}
"""
HOPPER = """
region cone cone z 0 0 {walls[0][radius]} {walls[0][end_radius]} 0 {walls[0][length]} side in open 1 open 2
fix hopper all wall/gran/region granular {law} region cone
fix gate all wall/gran granular {law} zplane 0 NULL
"""
DISCHARGE = """
unfix gate
unfix feed
reset_timestep 0
region above block INF INF INF INF 0 INF
variable left equal mass(all,above)
variable time equal time
fix log all print 500 "${time} ${left}" file left.txt screen no
fix stop all halt 500 v_left < 0.01
run 100000
"""


def _text(name: str, quick: bool) -> str:
    text = (example.FOLDER / f"{name}.toml").read_text(encoding="utf-8")
    if quick:
        text = re.sub(r"total = \d+", f"total = {FEW}", text)
        text = re.sub(r"\[run\]\ntime = \S+", f"[run]\ntime = {SHORT}", text)
    return text


@contextlib.contextmanager
def _ran(name: str, text: str):
    """In the folder of a finished run, with its table. Any warning, such as of a shortfall, is an error."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            main(["example", name, "--traceback"])
            pathlib.Path(f"{name}.toml").write_text(text, encoding="utf-8")
            main(["run", f"{name}.toml", "--traceback"])
        yield np.genfromtxt(f"{name}.csv", delimiter=",", names=True)


def _filling(scene: dict, walls: str, seed: int) -> str:
    """`fix pour` fills its region with centres whenever the last have fallen out, which sets its rate."""
    system, feed = scene["system"], scene["sources"][0]
    law = lmp.hertz_mindlin(particles.Hertz(**{key: x for key, x in scene["law"].items() if key != "kind"}))
    (small, large), speed = feed["rad"], -feed["v"][2]
    radius, height = feed["radius"] - (small + large) / 2, feed["length"] - (small + large)
    mean_mass = feed["density"] * np.pi / 3 * (large**4 - small**4) / (large - small)
    rate, fall = feed["mass_rate"] / mean_mass, (np.sqrt(speed**2 + 2 * G * height) - speed) / G
    corners = np.transpose([system["box_anchor"], np.add(system["box_anchor"], system["box_length"])])
    return FILLING.format(
        box=" ".join(map(str, corners.ravel())),
        law=law,
        dt=system["dt"],
        walls=walls.format(law=law, walls=scene["walls"]),
        radius=radius,
        low=feed["point"][2] - height / 2,
        high=feed["point"][2] + height / 2,
        total=feed["total"],
        seed=seed,
        diameters=f"{2 * small} {2 * large}",
        density=feed["density"],
        fraction=(rate * fall + 0.5) * (4 / 3 * large**3) / (radius**2 * height),
        speed=-speed,
        steps=round((feed["total"] / rate + SETTLING) / system["dt"]),
    )


def _bed(data) -> dict[str, np.ndarray]:
    """The height is over the mass, since the sizes that LAMMPS draws add up to a slightly different one."""
    i, j = np.triu_indices(len(data.r), 1)
    contacts = 2 * np.sum(pdist(data.r) < data.rad[i] + data.rad[j]) / len(data.r)
    height = data.mass @ data.r[:, 2] / data.mass.sum() ** 2
    return {"count": np.array(len(data.r)), "height": height, "contacts": contacts}


RUNS = ("pour", "small pour", "gate", "small gate")


def of_lammps(name: str, seed: int = 1) -> dict[str, np.ndarray]:
    is_pour = name.endswith("pour")
    scene = tomllib.loads(_text("pour" if is_pour else "hopper", quick=name.startswith("small")))
    with tempfile.TemporaryDirectory() as folder:
        lmp.launch(
            _filling(scene, BIN, seed) if is_pour else _filling(scene, HOPPER, seed) + DISCHARGE, folder
        )
        settled = particles.read(pathlib.Path(folder, "settled.dump"))
        if is_pour:
            return _bed(settled)
        time, left = np.loadtxt(pathlib.Path(folder, "left.txt")).T
    return {"count": np.array(len(settled.r)), "time": time - time[0], "out": settled.mass.sum() - left}


def discharge_rate(time: np.ndarray, out: np.ndarray) -> float:
    """While the middle three fifths of the mass leave."""
    steady = (out > 0.2 * out[-1]) & (out < 0.8 * out[-1])
    return np.polyfit(time[steady], out[steady], 1)[0]


def pour(quick=False):
    scene, theirs = tomllib.loads(text := _text("pour", quick)), lmp.stored("small " * quick + "pour")
    with _ran("pour", text) as table:
        ours = _bed(particles.read("pour.data"))
    feeding = table[table["stage"] == 1][:-1]
    rate, feed = np.polyfit(feeding["time"], feeding["feed_mass"], 1)[0], scene["sources"][0]
    borne = -table["floor_force_z"][-1] - table["side_force_z"][-1]
    yield Check("Pour: grains in the bin", ours["count"], feed["total"], 0)
    yield Check("Pour: mass rate, kg/s", rate, feed["mass_rate"], 0.01)
    yield Check("Pour: load on the bin at rest, N", borne, G * table["feed_mass"][-1], 0.02)
    name = "Pour beside LAMMPS: "
    yield Check(
        f"{name}mean height over mass, m/kg", ours["height"], theirs["height"], 0.04 if quick else 0.02
    )
    yield Check(f"{name}contacts of a grain", ours["contacts"], theirs["contacts"], 0.1 if quick else 0.05)


def gate(quick=False):
    theirs = lmp.stored("small " * quick + "gate")
    with _ran("hopper", _text("hopper", quick)) as table:
        shut, last = table[table["stage"] < 3], table[-1]
    flowing = table[len(shut) - 1 :]
    time, out = flowing["time"] - flowing["time"][0], flowing["outlet_mass"]
    yield Check("Hopper: grains through the shut gate", shut["outlet_count"][-1], 0, 0, scale=1)
    yield Check(
        "Hopper: grains metered and removed", [last["outlet_count"], last["away_count"]], theirs["count"], 0
    )
    rates = discharge_rate(time, out), discharge_rate(theirs["time"], theirs["out"])
    yield Check("Hopper beside LAMMPS: discharge, kg/s", *rates, 0.1 if quick else 0.05)
    axes = "time since the gate opened, s", "discharged, kg"
    yield Plot("Hopper with a gate", axes, (time[::4], out[::4]), (theirs["time"], theirs["out"]), "LAMMPS")


def _leavers(frames, beyond: float):
    """The radii and masses of the grains that leave after passing an x. Their rows may be in use again."""
    for before, after in itertools.pairwise(frames):
        gone = (before.r[:, 0] > beyond) & ~np.isin(before.ID, after.ID[after.r[:, 0] > beyond])
        yield np.column_stack([before.rad[gone], before.mass[gone]])


def _landing(scene: dict) -> float:
    """The x at which a grain in free flight from the belt's end meets the bottom of the chute."""
    speed, slope = scene["walls"][0]["surface_velocity"][0], np.tan(np.radians(40))
    drop = 0.3 - (0.24 - slope * (0.25 - 0.22))
    return 0.25 + speed * np.roots([G / 2, -slope * speed, -drop]).max()


def belt(quick=False):
    scene = tomllib.loads(text := _text("belt", quick))
    with _ran("belt", text + '[[outputs]]\nfile = "grains.dump"\ninterval = 0.04\n') as table:
        frames = particles.read("grains.dump", slice(None))
        chute = meshio.read(max(pathlib.Path("belt_frames").glob("mesh2_*.vtu")))
    feed, steady = scene["sources"][0], table[table["time"] >= 1]
    rate = np.polyfit(steady["time"], steady["outlet_mass"], 1)[0]
    late = [frame for frame in frames if frame.step >= steady["step"][0]]
    rad, mass = np.concatenate(list(_leavers(late, 0.4))).T
    shares = [100 * mass[np.isclose(rad, size)].sum() / mass.sum() for size in feed["rad"]]
    # A quick run sees some 70 of the largest pellets leave, give or take 3 that are early or late.
    yield Check("Belt: mass rate out of the chute, kg/s", rate, feed["mass_rate"], 0.04 if quick else 0.02)
    yield Check("Belt: size shares out of the chute, %", shares, feed["shares"], 0.1 if quick else 0.02)
    worst = chute.points[chute.cells[0].data[np.argmax(chute.cell_data["finnie"][0])]].mean(0)
    yield Check("Belt: x of the deepest wear by impact, m", worst[0], _landing(scene), 0.02, scale=1)


EXPERIMENTS = [pour, gate, belt]
