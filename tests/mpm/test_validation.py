"""Closed forms and experiments, in default precision. Run with -s to see the figures."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import mpm

pytestmark = pytest.mark.slow

G = 9.81
FLOOR, BACK = mpm.Plane([0, 0], [0, 1]), mpm.Plane([0, 0], [1, 0])


def started(system, upper, density):
    state = mpm.make_state(system, *mpm.fill(system, np.zeros(len(upper)), upper), density)
    return state, system.replace(dt=mpm.suggest_dt(state, system))


def after(state, system, seconds):
    state = mpm.step(state, system, round(seconds / float(system.dt)))
    ps.check(state)
    return state


def test_a_bar_vibrates_in_its_first_mode():
    """Bardenhagen (2002): its centre of mass moves at 0.063662 cos(2π t / 10)."""
    system = mpm.make_system(
        5e-3, [0, -1], [26, 3], 0.125, mpm.Elastic(100.0, 0.0), walls=[BACK], sticky=True
    )
    r, volume = mpm.fill(system, [0, 0], [25, 0.5])
    state = mpm.make_state(system, r, volume, 1.0, v=0.1 * np.sin(np.pi * r[:, :1] / 50) * [1, 0])
    final, (time, speed) = ps.rollout(
        mpm.step, state, system, 2000, 20, record=lambda s: (s.time, s.v[:, 0].mean())
    )
    ps.check(final)
    error = np.abs(speed / 0.063662 - np.cos(2 * np.pi * time / 10)).max()
    print(f"bar: largest error over a period {error:.2%}")
    assert error < 0.01


@pytest.mark.parametrize("dim", [2, 3])
def test_a_steel_column_carries_its_weight(dim):
    """Its strain is 4e-7 at most, and it stands 100 m from the origin."""
    height, density, poisson, up = 1.0, 7850.0, 0.3, np.eye(dim)[-1]
    lower = np.full(dim, 100.0)
    upper = lower + np.where(up, height, 0.1)
    walls = [mpm.Box(lower, upper + up)]
    system = mpm.make_system(
        1.5e-6, lower, upper + up - lower, 0.025, mpm.Elastic(2e11, poisson), walls=walls
    )
    r, volume = mpm.fill(system, lower, upper)
    state = mpm.make_state(system, r, volume, density)

    def loading(state, system, share):  # over ten periods, so that it does not ring
        return mpm.step(state, system.replace(gravity=-G * share * up), 10)

    ramp = np.linspace(0, 1, 460)
    state, _ = ps.rollout(loading, state, system, len(ramp), len(ramp), control=ramp**2 * (3 - 2 * ramp))
    system = system.replace(gravity=-G * up)
    ps.check(state)
    depth, stress = upper[-1] - r[:, -1], mpm.stress(state, system) / (density * G * height)
    errors = np.stack([stress[:, -1, -1] + depth, stress[:, 0, 0] + poisson / (1 - poisson) * depth])
    load = -mpm.wall_loads(state, system).force[0, -1] / (G * state.mass.sum())
    inner, rms = np.abs(errors[:, depth < 0.9]).max(), np.sqrt(np.mean(errors**2))
    print(
        f"column, {dim}D: largest error above four cells {inner:.2%}, rms {rms:.2%}; load over weight "
        f"{load:.4f}"
    )
    assert inner < 0.01 and rms < 0.02
    np.testing.assert_allclose(load, 1, rtol=0.01)


def collapsed(width, height, cell, angle, seconds):
    """A block of aluminium rods, released beside a smooth wall on a rough floor."""
    sand = mpm.Sand(young=0.84e6, poisson=0.3, friction_angle=np.radians(angle))
    box = [width + 8 * height, 1.2 * height]
    system = mpm.make_system(1e-9, [0, 0], box, cell, sand, [0, -G], [FLOOR, BACK], sticky=[True, False])
    return np.asarray(after(*started(system, [width, height], 2650.0), seconds).r)


def test_a_block_of_rods_collapses_to_the_measured_surface():
    """Bui, Fukagawa, Sako and Ohno (2008), as digitised by the authors of MaterialPointSolver.jl."""
    x = np.array([0, 40, 80, 120, 160, 200, 241, 282, 322, 362, 402, 442])
    measured = np.array([99.2, 95.9, 84.4, 72.2, 61.6, 47.4, 34.8, 26.5, 18.9, 10.9, 3.7, 1.5])
    r = 1000 * collapsed(0.2, 0.1, 0.0025, 19.8, 1.0)
    surface = np.array([(r[np.abs(r[:, 0] - place) < 2.5, 1] + 0.625).max(initial=0) for place in x])
    rms, worst = np.sqrt(np.mean((surface - measured) ** 2)), np.abs(surface - measured).max()
    print(f"rods: surface {surface.round(1)} mm, rms error {rms:.1f} mm, largest {worst:.1f} mm")
    assert rms < 5 and worst < 10


@functools.cache
def reaches(aspect):
    """Of each particle, in widths of the column. The shorter side has 20 cells or more, and the height 40."""
    height = max(0.1, 0.05 * aspect)
    r = collapsed(height / aspect, height, 0.0025, 21.9, 0.6 + 0.1 * aspect)
    return np.sort(r[:, 0]) / (height / aspect) - 1, 0.0025 / (height / aspect)


def nearly_all(x, cell):
    return np.quantile(x, 0.998)


def deposit(x, cell):
    """It ends at the first gap of two cells."""
    return x[np.argmax(np.append(np.diff(x), np.inf) > 2 * cell)]


LOW, HIGH = ((0.65, 1.0, 1.5), 0.96), ((3.0, 5.0, 8.0), 0.73)
SPRAY = pytest.mark.xfail(strict=True, reason="0.3% of the particles slide on alone, far past the deposit")


@pytest.mark.parametrize(
    ("aspects", "measured", "front"),
    [(*LOW, nearly_all), pytest.param(*HIGH, nearly_all, marks=SPRAY), (*LOW, deposit), (*HIGH, deposit)],
)
def test_run_out_follows_the_measured_power_laws(aspects, measured, front):
    """Nguyen, Bui and Fukagawa (arXiv 1512.05180) for rods. Sand in a channel gives 1 and 2/3."""
    run_out = np.array([front(*reaches(aspect)) for aspect in aspects])
    exponent = np.polyfit(np.log(aspects), np.log(run_out), 1)[0]
    print(f"run-out of {front.__name__} at {aspects}: {run_out.round(2)}, exponent {exponent:.2f}")
    np.testing.assert_allclose(exponent, measured, atol=0.15)


def test_a_dam_breaks_as_martin_and_moyce_saw():
    """A simulation has no gate to lift and no drag on the floor, and so leads their front by 10 to 15%."""
    width, times = 0.05715, np.array([0.832, 1.219, 1.997, 2.547, 3.345, 4.034, 5.091])
    measured = np.array([1.217, 1.474, 2.292, 2.995, 4.134, 4.944, 6.980])
    water = mpm.Fluid(bulk_modulus=4e5, viscosity=1e-3)
    system = mpm.make_system(1e-9, [0, 0], [12 * width, 3 * width], width / 32, water, [0, -G], [FLOOR, BACK])
    state, system = started(system, [width, 2 * width], 1000.0)
    fronts = []
    for interval in np.diff(times, prepend=0) / np.sqrt(2 * G / width):
        state = after(state, system, interval)
        fronts.append(np.quantile(state.r[:, 0], 0.998) / width)
    lead = fronts / measured - 1
    print(f"dam break: fronts {np.round(fronts, 2)}, ahead by {lead.min():.1%} to {lead.max():.1%}")
    assert lead.min() > -0.05 and lead.max() < 0.2


def test_a_layer_flows_down_a_slope_with_bagnolds_profile():
    depth, diameter, angle, packing, cell = 0.02, 1e-3, np.radians(25), 0.6, 1e-3
    sand = mpm.MuI(young=2e5, poisson=0.3, grain_diameter=diameter, grain_density=2500.0)
    gravity = G * np.array([np.sin(angle), -np.cos(angle)])
    box = [4 * cell, 2 * depth]
    system = mpm.make_system(
        1e-9, [0, 0], box, cell, sand, gravity, [FLOOR], sticky=True, periodic=[True, False]
    )
    state = after(*started(system, [4 * cell, depth], packing * 2500.0), 6.0)
    inertial = 0.279 * (np.tan(angle) - 0.38) / (0.64 - np.tan(angle))
    scale = 2 * inertial / (3 * diameter) * np.sqrt(packing * G * np.cos(angle))
    expected = scale * (depth**1.5 - jnp.maximum(depth - state.r[:, 1], 0) ** 1.5)
    error = np.abs(state.v[:, 0] - expected).max() / (scale * depth**1.5)
    print(
        f"Bagnold: surface speed {state.v[:, 0].max():.4f} against {scale * depth**1.5:.4f}, largest error "
        f"{error:.1%}"
    )
    assert error < 0.05


@pytest.mark.parametrize("dim", [2, 3])
def test_a_slope_stands_up_to_the_friction_angle(dim):
    """Half a degree beyond it, a plug would gain 0.099 m/s^2, and a layer that shears evenly 0.074."""
    up, cell = np.eye(dim)[-1], 0.005
    box, sand = np.where(up, 0.1, 4 * cell), mpm.Sand(young=1e6, poisson=0.3, friction_angle=np.radians(30))
    floor = mpm.Plane(np.zeros(dim), up)
    system = mpm.make_system(1e-9, 0 * box, box, cell, sand, walls=[floor], sticky=True, periodic=up == 0)
    state, system = started(system, box * np.where(up, 0.5, 1), 1500.0)

    def gain(degrees):
        angle = np.radians(degrees)
        tilted = system.replace(gravity=G * (np.sin(angle) * np.eye(dim)[0] - np.cos(angle) * up))
        early = after(state, tilted, 0.3)
        return (after(early, tilted, 0.3).v - early.v)[:, 0].mean() / 0.3

    standing, flowing = gain(29.5), gain(30.5)
    print(f"slope, {dim}D: gains {standing:.4f} m/s^2 at 29.5 degrees, and {flowing:.4f} at 30.5")
    assert abs(standing) < 0.01 and 0.05 < flowing < 0.1
