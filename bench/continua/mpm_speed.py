"""The material point method against Taichi and Warp, its gradient, and a million particles.

    python -m bench.continua.mpm_speed [peers] [gradient] [million]

A cube of sand or water, 110,592 particles, collapses in a corner of a box of 64^3 cells. The peers need
`pip install taichi warp-lang`.
"""

import functools
import resource
import subprocess
import sys

import jax
import numpy as np

import pallas_sim as ps
from bench import common
from bench.continua import peers
from pallas_sim import mpm

CELLS, SIDE, DENSITY, DT = 64, 24, 1500.0, 2e-4
CELL = 1 / CELLS
MATERIALS = {
    "sand": mpm.Sand(young=1e6, poisson=0.3, friction_angle=np.radians(30)),
    "fluid": mpm.Fluid(bulk_modulus=4e5, damping=0.0),
}
STEPS = 200  # after which the foot of the cube has begun to spread


def scene(name: str, side: int = SIDE, cells: int = CELLS) -> tuple[mpm.State, mpm.System]:
    box = np.zeros(3), np.full(3, cells * CELL)
    system = mpm.make_system(DT, *box, CELL, MATERIALS[name], gravity=[0, 0, -9.81], walls=[mpm.Box(*box)])
    return mpm.make_state(system, *mpm.fill(system, box[0], np.full(3, side * CELL)), DENSITY), system


def problem(name: str, state: mpm.State) -> peers.Problem:
    material, given = MATERIALS[name], (mpm.positions(state), CELLS, CELL, DT, DENSITY)
    if name == "fluid":
        return peers.Problem(*given, bulk=material.bulk_modulus, shear=0.0, friction=0.0)
    young, poisson = material.young, material.poisson
    bulk, shear = young / (3 * (1 - 2 * poisson)), young / (2 * (1 + poisson))
    return peers.Problem(*given, bulk=bulk, shear=shear, friction=float(np.tan(material.friction_angle)))


def against_peers(name: str, steps: int = 100) -> None:
    """Timed from the moving state that the check ends in."""
    start, system = scene(name)
    state = mpm.step(start, system, STEPS)
    ps.check(state)
    travel = np.linalg.norm(state.r - start.r, axis=1).mean()
    others = {
        "Taichi": peers.in_taichi(problem(name, start), common.cores()),
        "Warp": peers.in_warp(problem(name, start)),
    }
    for other, peer in others.items():
        peer.restart()
        peer.run(STEPS)
        apart = np.linalg.norm(peer.positions() - state.r, axis=1).mean()
        common.require_close(
            f"{name}: distance from {other}'s particles, over their travel", apart / travel, 0, 0.01
        )
    runs = {other: functools.partial(peer.run, steps) for other, peer in others.items()}
    timings = common.interleave(runs | {"pallas_sim": lambda: mpm.step(state, system, steps)}, rounds=3)
    common.print_comparison(timings, {}, len(state.r) * steps, "particle-steps")
    lead = min(timings["pallas_sim"].speedup(timings[other]) for other in others)
    common.target(f"{name}, against the faster peer", lead, at_least=4)


def gradient(name: str, steps: int = 100) -> None:
    state, system = scene(name)

    def loss(material, v):
        return mpm.step(state.replace(v=v), system.replace(material=material), steps).r[:, 2].mean()

    functions = {"value": loss, "value and gradient": jax.value_and_grad(loss, (0, 1))}
    built = {what: common.compiled(f, system.material, state.v) for what, f in functions.items()}
    runs = {what: functools.partial(f, system.material, state.v) for what, (_, f) in built.items()}
    common.interleave(runs, rounds=1)
    timings = common.interleave(runs, rounds=3)
    common.print_comparison(
        timings, {what: x[0] for what, x in built.items()}, len(state.r) * steps, "particle-steps"
    )
    common.target(
        f"{name}, value and gradient over value",
        timings["value"].speedup(timings["value and gradient"]),
        at_most=6,
    )


def million(steps: int = 50) -> None:
    """In a process of its own, so that the peak memory is that of this run."""
    scenes = {"110,592": scene("sand"), "1,000,000": scene("sand", side=50, cells=128)}
    runs = {size: functools.partial(mpm.step, *pair, steps) for size, pair in scenes.items()}
    for run in runs.values():
        ps.check(run())
    timings = common.interleave(runs, rounds=3)
    each = [1e9 * timings[size].seconds / (steps * len(state.r)) for size, (state, _) in scenes.items()]
    common.print_table(["Particles", "ns a particle-step"], zip(scenes, each))
    common.target("time per particle, a million over 110,592", each[1] / each[0], at_most=1.5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    common.target("peak memory of the process in GB", peak / 1e9, at_most=2)


def main(parts: list[str]) -> None:
    if parts == ["million"]:
        return million()
    print(common.hardware())
    for part, run in {"peers": against_peers, "gradient": gradient}.items():
        for name in MATERIALS if part in parts else ():
            run(name)
    if "million" in parts:
        subprocess.run([sys.executable, "-m", "bench.continua.mpm_speed", "million"], check=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["peers", "gradient", "million"])
