"""Many grains against theory and measured laws. They are stated in `SI`'s units of a bead, and run in SI.

Each experiment has a `quick` form, with fewer grains and so wider tolerances.
"""

import jax
import numpy as np

import pallas_sim as ps
from bench.validation.heap import heap, poured
from bench.validation.results import Check, Plot
from bench.validation.units import SI
from pallas_sim import particles

SOLID = np.pi / 6  # the volume of a grain


def _gas(count, fraction, law, dt, rng):
    side = np.full(3, np.cbrt(count * SOLID / fraction))
    sites = particles.lattice(0 * side, side, side[0] / np.ceil(np.cbrt(count)))
    system = particles.make_system(dt * SI.time, SI.origin, side * SI.length, law)
    v = rng.normal(size=(count, 3))
    v -= v.mean(0)
    r = SI.place(rng.permutation(sites)[:count])
    return particles.make_state(system, r, SI.length / 2, SI.mass, SI.speed * v / v.std()), system


def _velocities(state):
    return np.asarray(state.v, float) / SI.speed


def _elastic_gas(steps):
    """After it has melted, after `steps` more, and its system."""
    law = particles.Hertz(young=1e4 * SI.stiffness / SI.length, poisson=0.3)
    state, system = _gas(150, 0.35, law, 1e-3, np.random.default_rng(0))
    state = particles.step(state, system, 1000)
    return state, particles.step(state, system, steps), system


def conservation(quick=False):
    """An elastic gas of Hertz spheres."""
    steps = 5000 if quick else 100_000
    state, final, system = _elastic_gas(steps)
    before, later = (float(particles.energies(x, system).total) for x in (state, final))
    yield Check(f"Elastic gas: energy after {steps:,} steps, J", later, before, 1e-3)
    # Momentum is kept to the rounding of the velocities, and float32 rounds each by far more than this bound.
    yield Check("Elastic gas: momentum, in m v", np.abs(_velocities(final).sum(0)).max(), 0, None, 1)
    with jax.enable_x64(True):
        momentum = np.abs(_velocities(_elastic_gas(steps)[1]).sum(0)).max()
    yield Check("Elastic gas: momentum in float64, in m v", momentum, 0, 1e-10, 1)
    counts = 100 * 2 ** np.arange(5)
    ends = [
        _velocities(particles.step(state, system.replace(dt=0.2 * SI.time / n), n)) for n in (*counts, 25_600)
    ]
    errors = np.array([np.sqrt(np.mean((v - ends[-1]) ** 2)) for v in ends[:-1]])
    yield Check("Order of convergence in dt", np.polyfit(-np.log(counts), np.log(errors), 1)[0], 2, 0.05)
    dt = 0.2 / counts
    second = dt, errors[2] * (dt / dt[2]) ** 2
    yield Plot("Convergence", ("dt", "error in velocity"), (dt, errors), second, "second order", True)


def cooling(quick=False):
    """Haff's law, in a box too small for clusters."""
    count, e, fraction, span = (500, 0.9, 0.1, 1) if quick else (1000, 0.9, 0.1, 5)
    law = particles.Hooke(kn=1e5 * SI.stiffness, restitution=1.0)
    state, system = _gas(count, fraction, law, 2e-4, np.random.default_rng(0))
    state = particles.step(state, system, 10_000)  # melts the lattice
    tau = np.sqrt(np.pi) * (1 - fraction) ** 3 / (4 * (1 - e * e) * fraction * (1 - fraction / 2))
    time, temperature = span * np.arange(21) / 20, [np.mean(_velocities(state) ** 2)]
    for _ in time[1:]:
        # The springs soften as the gas cools, which keeps the overlaps the same and lets the step grow.
        steps = int(span * tau / 20 * np.sqrt(temperature[-1]) / 2e-4)
        law = law.replace(kn=1e5 * SI.stiffness * temperature[-1], restitution=e)
        state = particles.step(state, system.replace(law=law, dt=SI.time * span * tau / 20 / steps), steps)
        temperature.append(np.mean(_velocities(state) ** 2))
    ps.check(state)
    cooled = np.array(temperature) / temperature[0]
    rate = np.polyfit(time, cooled**-0.5, 1)[0] / np.sqrt(temperature[0])
    yield Check("Haff's law: cooling time, over that of kinetic theory", 1 / rate, 1, 0.08 if quick else 0.05)
    yield Plot(
        "Haff's law", ("1 + t / τ", "T / T₀"), (1 + time, cooled), (1 + time, (1 + time) ** -2), log=True
    )


def jamming(quick=False):
    """Frictionless grains are relaxed from random places, then shrunk until little pressure is left."""
    for dim, sizes, expected in ((3, [0.5], 0.64), (2, [0.5, 0.7], 0.84)):
        fractions, pressures, contacts = _unjammed(dim, sizes, expected + 0.02, quick)
        jammed, case = _intercept(fractions, pressures), "equal spheres" if dim == 3 else "two sizes of disc"
        yield Check(f"Jamming of {case}: packing fraction", jammed, expected, 0.015 if quick else 0.01)
        yield Check(
            f"Jamming of {case}: contacts, without rattlers", contacts, 2 * dim, 0.06 if quick else 0.03
        )
        if dim == 3:
            line = [jammed, fractions[0]], [0, pressures[0]]
            yield Plot(
                "Jamming in 3D", ("packing fraction", "pressure"), (fractions, pressures), line, "linear"
            )


def _intercept(fractions, pressures):
    return np.polyfit(pressures[-2:], fractions[-2:], 1)[1]


def _unjammed(dim, sizes, fraction, quick):
    count, rng = 150 if quick else 1000, np.random.default_rng(0)
    rad = np.resize(sizes, count)
    side = np.full(dim, ((np.pi * rad**dim * (4 / 3 if dim == 3 else 1)).sum() / fraction) ** (1 / dim))
    system = particles.make_system(
        0.03 * SI.time, SI.origin[:dim], side * SI.length, particles.Hooke(SI.stiffness)
    )
    r, rad = SI.place(side * rng.random((count, dim))), rad * SI.length
    state = particles.make_state(system, r, rad, SI.mass, capacity=40)
    force = SI.stiffness * SI.length
    fractions, pressures = [fraction], []
    for k in range(5 if quick else 8):
        if k:
            fractions.append(
                fractions[0] - 0.005
                if k == 1
                else 0.4 * fractions[-1] + 0.6 * _intercept(fractions, pressures)
            )
        state = state.replace(rad=rad * (fractions[-1] / fraction) ** (1 / dim))
        # In float32 the largest net force settles at about 3e-7 of this one, and gets no smaller.
        state = particles.minimize(state, system, 200_000, 1e-6 * force)
        pressures.append(
            float(np.trace(particles.stress(state, system))) / dim * SI.length ** (dim - 1) / force
        )
    ps.check(state)
    return np.array(fractions), np.array(pressures), float(particles.coordination(state, system, dim + 1))


def hopper(quick=False):
    """Beverloo's law, W = C rho sqrt(g) (D - k d)^(5/2), at a round hole in a flat floor.

    The box is periodic every way, so what falls out lands on top again and the flow is steady.
    """
    side, fill, openings, time = (12, 14, [6, 8], 10) if quick else (22, 24, [6, 7, 8, 10, 12], 24)
    law = particles.Hooke(
        kn=1e4 * SI.stiffness, kt=2e4 / 7 * SI.stiffness, gamma_t=30 / SI.time, friction=0.5, restitution=0.5
    )
    anchor, size = np.array([-side / 2, -side / 2, -3]), np.array([side, side, fill + 4])
    r, rad, v = poured(np.random.default_rng(0), anchor * [1, 1, 0], [side, side, fill])

    def with_hole(diameter):
        plate = particles.Cone(SI.origin, [0, 0, 1], 0, diameter / 2 * SI.length, side * SI.length)
        box = SI.place(anchor), size * SI.length
        return particles.make_system(1.25e-3 * SI.time, *box, law, gravity=SI.gravity, walls=[plate])

    def heights(state):
        return SI.in_diameters(particles.positions(state))[:, 2]

    state = particles.make_state(with_hole(0), SI.place(r), rad * SI.length, SI.mass, v * SI.speed)
    state = particles.step(state, with_hole(0), 6000)
    height, rates = heights(state), []
    density = np.sum((height > 2) & (height < fill / 2)) / (side * side * (fill / 2 - 2))
    for system in map(with_hole, openings):
        state, passed = particles.step(state, system, 4000), 0
        for _ in range(2 * time):
            before, state = heights(state), particles.step(state, system, 400)
            passed += np.sum(heights(state) - before > fill / 2)
        rates.append(passed / time / density)
    ps.check(state)
    yield from _beverloo(np.array(openings), np.array(rates), quick)


def _beverloo(openings, rates, quick):
    """C and k depend on the grains, so they are fitted, and held against their usual ranges."""
    clear = openings - 1.4
    power, c = np.polyfit(np.log(clear), np.log(rates), 1)[0], np.mean(rates / clear**2.5)
    if quick:  # two openings are too few for a fit, so k is a typical one
        yield Check("Beverloo's law with k = 1.4: the power", power, 2.5, 0.2)
        yield Check("Beverloo's law with k = 1.4: C", c, 0.58, 0.3)
        return
    yield Check("Beverloo's law with k held at 1.4: the power", power, 2.5, None)
    yield Check("Beverloo's law with k held at 1.4: C", c, 0.58, None)
    slope, offset = np.polyfit(openings, rates**0.4, 1)
    fitted = (slope * openings + offset) ** 2.5
    yield Check("Beverloo's law with the power 5/2: fitted C", slope**2.5, 0.6, 0.05 / 0.6)
    yield Check("Beverloo's law with the power 5/2: fitted k", -offset / slope, 1.5, 0.5 / 1.5)
    yield Check("Beverloo's law with the power 5/2: discharge over the fit", rates / fitted, 1, 0.05)
    axes, clear = ("D / d - k", "discharge, in bulk volume"), openings + offset / slope
    yield Plot("Hopper", axes, (clear, rates), (clear, fitted), "power 5/2", True)


EXPERIMENTS = [conservation, cooling, jamming, hopper, heap]
