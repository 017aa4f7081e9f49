"""Hertz-Mindlin grains that flow in a rotating drum, against LAMMPS under MPI on all cores.

Needs `lmp` and `mpirun` (Debian: apt install lammps).
"""

import argparse
import functools
import shutil

import jax
import numpy as np

import pallas_sim as ps
from bench import common, lmp
from bench.grains.scenes import set_up
from pallas_sim import particles

RADIUS, LENGTH, RAD, DENSITY = 0.06, 0.08, (0.0018, 0.0022), 2500  # m and kg; the axis is z, and periodic
DT, OMEGA, GRAVITY = 2e-5, 5.0, 9.81  # a Froude number of 0.15: the bed cascades
LAW = particles.Hertz(young=5e6, poisson=0.3, restitution=0.5, friction=0.5)
LEAD_IN, STEPS = 20_000, 1000
SKIN = 6e-4  # LAMMPS's; as thick as ours

# The wall is a region, because LAMMPS's own `zcylinder` throws grains about when it turns.
DECK = f"""
pair_style granular
pair_coeff * * {lmp.hertz_mindlin(LAW)}
neighbor {{skin}} bin
neigh_modify delay 0 every 1 check yes
fix weight all gravity {GRAVITY} vector 0 -1 0
variable turned equal {OMEGA}*step*dt
region drum cylinder z 0 0 {RADIUS} -1 1 side in units box rotate v_turned 0 0 0 0 0 1
fix drum all wall/gran/region granular {lmp.hertz_mindlin(LAW)} region drum
fix move all nve/sphere
"""


def make_drum(r, rad, v=None, omega=None):
    drum = particles.Cylinder([0, 0, 0], RADIUS, omega=[0, 0, OMEGA])
    box = [-RADIUS, -RADIUS, 0], [2 * RADIUS, 2 * RADIUS, LENGTH]
    system = particles.make_system(DT, *box, LAW, (False, False, True), [0, -GRAVITY, 0], [drum])
    return particles.make_state(system, r, rad, DENSITY * 4 / 3 * np.pi * rad**3, v, omega), system


@functools.cache
def flowing() -> list[np.ndarray]:
    """The grains once they flow. Both codes start from them, without contact history."""
    r = particles.lattice([-RADIUS, -RADIUS, 0], [2 * RADIUS, 1.3 * RADIUS, LENGTH], 2 * RAD[1], "hcp")
    r = r[np.linalg.norm(r[:, :2], axis=1) < RADIUS - RAD[1]]
    state, system = make_drum(r, particles.sample_radii(len(r), RAD))
    state = particles.step(state, system, LEAD_IN)
    ps.check(state)
    return [np.asarray(x, float) for x in (state.r, state.rad, state.v, state.omega)]


def summary(grains) -> dict[str, tuple[float, float]]:
    """Measures of the bulk, since single grains soon part ways; each with its relative tolerance."""
    r, v, omega, rad, mass = (
        np.asarray(getattr(grains, x), float) for x in ("r", "v", "omega", "rad", "mass")
    )
    center = mass @ r
    return {
        "translational energy, J": (mass @ (v**2).sum(1) / 2, 0.02),
        "rotational energy, J": (mass * rad**2 @ (omega**2).sum(1) / 5, 0.1),
        "angle of the centre of mass, degrees": (np.degrees(np.arctan2(center[0], -center[1])), 0.005),
    }


def scene():
    return make_drum(*flowing())


def race(rounds: int, skin: float = SKIN):
    """Checks that both codes give the same flow. Returns timings, LAMMPS's first, and compile times."""
    start, deck = flowing(), DECK.format(skin=skin)
    state, system = make_drum(*start)

    def run_lammps():
        return lmp.run(state, system, deck, STEPS, common.cores(), "processors 1 1 *")  # it is even along z

    expected, compile_times = summary(run_lammps()[0]), {}
    contenders = {f"LAMMPS, float64, {common.cores()} ranks": lambda: common.Seconds(run_lammps()[1])}
    for precision in ("float32", "float64"):
        name = f"pallas_sim, {precision}"
        jax.clear_caches()  # the lead-in has compiled this step
        compile_times[name], first, advance = set_up(lambda: make_drum(*start), precision)
        contenders[name] = functools.partial(advance, first, STEPS)
        ps.check(final := contenders[name]())
        for what, (ours, share) in summary(final).items():
            common.require_close(f"{precision} {what}", ours, expected[what][0], share * abs(ours))
    contenders["pallas_sim, float32"]()  # its compiled step was cleared
    return common.interleave(contenders, rounds), compile_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skin", type=float, default=SKIN, help="LAMMPS's neighbour skin")
    args = parser.parse_args()
    if not (lmp.is_installed() and shutil.which("mpirun")):
        print(f"Skipped. {__doc__.splitlines()[-1]}")
        return
    print(common.hardware())
    (timings, compile_times), count = race(args.rounds, args.skin), len(flowing()[0])
    print(f"{count:,} grains, {STEPS:,} steps")
    common.print_comparison(timings, compile_times, STEPS * count, "particle-steps")
    for name, least in zip(compile_times, (2, 1.2)):
        common.target(
            f"{name} over LAMMPS", timings[name].speedup(next(iter(timings.values()))), at_least=least
        )


if __name__ == "__main__":
    main()
