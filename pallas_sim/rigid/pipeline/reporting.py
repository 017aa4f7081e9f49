"""A time step that also reports what it has solved for."""

from collections.abc import Callable

import jax

from pallas_sim.kernels import indexed, plain
from pallas_sim.rigid.model.state import State, Stepped
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.data import Data, report
from pallas_sim.rigid.pipeline.integrators import Rates, advance, rates_of, runge_kutta
from pallas_sim.rigid.pipeline.stages import Dynamics
from pallas_sim.rigid.pipeline.step import forward_dynamics, integrate, set_up, solve


def step_with_data(state: State, system: System, as_mujoco: bool) -> tuple[Stepped, Data]:
    """The step, and the Data of its start. For `as_mujoco`, see `runge_kutta_with_data`."""
    if system.opt.integrator == "rk4":
        return runge_kutta_with_data(state, system, _rates_with_data, as_mujoco)
    return _integrate_with_data(state, system, forward_dynamics(state, system))


def runge_kutta_with_data(
    state: State, system: System, rates_at: Callable[[State, System], Rates], as_mujoco: bool
) -> tuple[Stepped, Data]:
    """With `as_mujoco`, the sensors are of the first evaluation, and the poses and forces of the last."""
    like = jax.eval_shape(lambda *args: plain(rates_at(*indexed(args)).report), *plain((state, system)))
    motion = runge_kutta(state, system, rates_at, like)
    assert motion.reports is not None
    data, last, mean_qacc = motion.reports
    if as_mujoco:
        data = last.replace(sensordata=data.sensordata, actuator_length=data.actuator_length, qacc=mean_qacc)
    return advance(state, system, motion), data


def _rates_with_data(state: State, system: System) -> Rates:
    dynamics = forward_dynamics(state, system)
    return rates_of(state, system, dynamics)._replace(report=report(state, system, dynamics))


def _integrate_with_data(state: State, system: System, dynamics: Dynamics) -> tuple[Stepped, Data]:
    return integrate(state, system, dynamics), report(state, system, dynamics)


STAGED = (set_up, solve, _integrate_with_data)  # as `step.STAGED`
