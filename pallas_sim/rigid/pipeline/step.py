"""One time step of one environment, as the list of its stages."""

from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.model.state import State, Stepped
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.adhering import with_adhesion
from pallas_sim.rigid.pipeline.integrators import Rates, advance, euler, rates_of, runge_kutta
from pallas_sim.rigid.pipeline.stages import (
    Dynamics,
    Problem,
    factor_mass,
    make_constraints,
    solve_constraints,
    unconstrained_acceleration,
)
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics


def forward_dynamics(state: State, system: System, smooth: Smooth | None = None) -> Dynamics:
    """From positions, velocities and controls to accelerations, as MuJoCo's mj_forward."""
    if smooth is None:
        smooth = smooth_dynamics(state, system)  # kinematics; bias, passive, actuator and applied forces
    found = collide(system, smooth.poses, state.max_contacts)
    smooth = with_adhesion(state, system, smooth, found)
    constraints = make_constraints(state, system, smooth, found)
    mass = factor_mass(system, smooth)
    qacc_smooth = unconstrained_acceleration(system, smooth, mass)
    problem = Problem(smooth=smooth, found=found, constraints=constraints, mass=mass, qacc_smooth=qacc_smooth)
    solution = solve_constraints(state, system, problem)
    return Dynamics(problem=problem, solution=solution)


def step(state: State, system: System, smooth: Smooth | None = None) -> Stepped:
    """Forward dynamics and integration, as MuJoCo's mj_step. A caller may have `smooth` already."""
    if system.opt.integrator == "rk4":
        motion = runge_kutta(state, system, _rates)
    else:
        dynamics = forward_dynamics(state, system, smooth)
        motion = euler(state, system, dynamics)
    return advance(state, system, motion)


def _rates(state: State, system: System) -> Rates:
    return rates_of(state, system, forward_dynamics(state, system))


def set_up(state: State, system: System) -> Problem:
    return forward_dynamics(state, system).problem  # the solve is dead code here, and is not compiled


def solve(state: State, system: System, problem: Problem) -> Dynamics:
    return Dynamics(problem=problem, solution=solve_constraints(state, system, problem))


def integrate(state: State, system: System, dynamics: Dynamics) -> Stepped:
    return advance(state, system, euler(state, system, dynamics))


# The Euler and implicitfast steps cut into three kernels, each of which takes the result of the one before.
STAGED = (set_up, solve, integrate)
