"""Many time steps, in each of the forms that `dispatch` chooses from."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.dispatching.steps import StepDispatcher, for_gpu, one_item_at_a_time
from pallas_sim.kernels import CholeskySolve
from pallas_sim.loops import checkpointed_scan
from pallas_sim.rigid.api.bundles import checked_for_step, ready
from pallas_sim.rigid.api.launch import computing_dtype, run_with_twin
from pallas_sim.rigid.model.state import State, Stepped
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.topology import TILE
from pallas_sim.rigid.pipeline import derivatives, reporting
from pallas_sim.rigid.pipeline.data import Data
from pallas_sim.rigid.pipeline.step import STAGED, step
from pallas_sim.rigid.smooth import inertia

# Which evaluation of RK4 a step reports: its first, or the mixture that MuJoCo leaves behind.
Report = Literal["start", "mujoco"]


@functools.partial(jax.jit, static_argnames="staged")
def one_step(state: State, system: System, staged: bool = False) -> Stepped:
    """As one kernel, or `staged` as three. The system must be `weighed`."""
    function = STAGED if staged and not _is_widened(state, system) else step
    return run_with_twin(function, state, system, twin=derivatives.step, twin_items=_with_solution)


def _with_solution(state: State, after: Stepped) -> State:
    return state.replace(qacc_warmstart=after.qacc_warmstart, diverged=after.diverged)


def _is_widened(state: State, system: System) -> bool:
    """What passes between kernels is in the state's precision, which is too little for such a model."""
    return computing_dtype(state.qpos, system) != state.qpos.dtype


def _one_step_with_data(state: State, system: System, report: Report, staged: bool) -> tuple[Stepped, Data]:
    fused = functools.partial(reporting.step_with_data, as_mujoco=report == "mujoco")
    twin = functools.partial(derivatives.step_with_data, as_mujoco=report == "mujoco")
    function = reporting.STAGED if staged and not _is_widened(state, system) else fused

    def with_solution(state: State, results: tuple[Stepped, Data]) -> State:
        return _with_solution(state, results[0])

    return run_with_twin(function, state, system, twin=twin, twin_items=with_solution)


@functools.partial(jax.jit, static_argnames=("n", "staged"))
def _fixed_steps(state: State, system: System, n: int, staged: bool) -> Stepped:
    """A count that is known when tracing makes a scan, which reverse mode needs."""
    system = ready(system)
    if n == 1:
        return one_step(state, system, staged)

    def follow(now: Stepped, _: Array) -> tuple[Stepped, None]:
        return one_step(now.into(state), system, staged), None

    return checkpointed_scan(follow, Stepped.of(state), n)[0]


@functools.partial(jax.jit, static_argnames="staged")
def _traced_steps(state: State, system: System, n: Array, staged: bool) -> Stepped:
    system = ready(system)
    return lax.fori_loop(0, n, lambda _, now: one_step(now.into(state), system, staged), Stepped.of(state))


@functools.partial(jax.jit, static_argnames=("n", "report", "staged"))
def _fixed_steps_with_data(
    state: State, system: System, n: int, report: Report, staged: bool
) -> tuple[Stepped, Data]:
    """Only the last step runs the kernel that reports."""
    system = ready(system)
    before = _fixed_steps(state, system, n - 1, staged).into(state) if n > 1 else state
    after, data = _one_step_with_data(before, system, report, staged)
    return after if n else Stepped.of(state), data


@functools.partial(jax.jit, static_argnames=("report", "staged"))
def _traced_steps_with_data(
    state: State, system: System, n: Array, report: Report, staged: bool
) -> tuple[Stepped, Data]:
    system = ready(system)
    before = _traced_steps(state, system, jnp.maximum(n, 1) - 1, staged)
    after, data = _one_step_with_data(before.into(state), system, report, staged)
    return jax.tree.map(functools.partial(jnp.where, n > 0), after, before), data


def _steps(
    state: State, system: System, n: int | Array, report: Report | None = None, staged: bool = False
) -> Any:
    """The Stepped, and with a `report` the Data too."""
    if report is None:
        return (_fixed_steps if isinstance(n, int) else _traced_steps)(state, system, n, staged)
    with_data = _fixed_steps_with_data if isinstance(n, int) else _traced_steps_with_data
    return with_data(state, system, n, report, staged)


def _environments(state: State) -> int:
    return math.prod(state.qpos.shape[:-1])


def _geometry(state: State, system: System) -> dict[str, Hashable]:
    return {
        "model": system.topology,
        "environments": state.qpos.shape[:-1],
        "room": state.max_contacts,
        "in": computing_dtype(state.qpos, system).name,
        "by": system.opt.solver,
        "and": system.opt.integrator,
    }


def _trial(run: Callable[[State, System, int], Stepped], state: State, system: System) -> tuple[Array, Array]:
    """Enough steps that the call itself does not decide, and too few for chaos to pull the results apart."""
    count = 256 // max(_environments(state), 1)
    after = run(state, system, min(max(count, 1), 16))
    return after.qpos, after.qvel


def _are_few(state: State, system: System) -> bool:
    return _environments(state) <= 8


def _can_stage(state: State, system: System) -> bool:
    return system.opt.integrator != "rk4"


def _warp_can_solve(state: State, system: System) -> bool:
    tree = system.topology
    if tree.islands:
        return False
    solve = CholeskySolve(tree.padded_nv, TILE) if system.opt.solver == "newton" else inertia.warp_solve(tree)
    return solve.applies(computing_dtype(state.qpos, system))


steps = StepDispatcher(
    "rigid.step",
    {
        "fused": _steps,
        "single": one_item_at_a_time(_steps, _are_few),
        "staged": (functools.partial(_steps, staged=True), _can_stage),
        **for_gpu("cooperative", _steps, _warp_can_solve),
    },
    _geometry,
    _trial,
    former_names={"narrow": "fused", "wide": "fused", "staged_batch_last": "staged"},
)


def checked_steps(state: State, system: System, n: int | Array, report: Report | None = None) -> Any:
    """Checks the arguments, and runs the chosen form."""
    state, passed = checked_for_step(state, system)
    return steps.implementation(state, system)(state, passed, n, report)
