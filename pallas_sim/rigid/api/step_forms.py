"""Many time steps, in each of the forms that `dispatch` chooses from."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_sim.dispatching.steps import StepDispatcher, at_width, for_gpu
from pallas_sim.kernels import CholeskySolve
from pallas_sim.loops import checkpointed_scan
from pallas_sim.rigid.api.launch import Stages, run_implicit, weighed
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import TILE, System
from pallas_sim.rigid.pipeline import derivatives
from pallas_sim.rigid.pipeline.forward import Dynamics, constrain, pose
from pallas_sim.rigid.pipeline.integrators import Stepped, advance, euler, finish
from pallas_sim.rigid.smooth import inertia


def integrate(state: State, system: System, dynamics: Dynamics) -> Stepped:
    return finish(state, system, euler(state, system, dynamics))


@functools.partial(jax.jit, static_argnums=2)
def one_step(state: State, system: System, layout: str | None = None) -> Stepped:
    """As one kernel, or as three with `layout` between them. The system must be `weighed`."""

    def solved(after: Stepped, state: State) -> State:
        return state.replace(qacc_warmstart=after.qacc_warmstart, diverged=after.diverged)

    function = Stages((pose, constrain, integrate), layout) if layout else advance
    return run_implicit(function, derivatives.advance, solved, state, system)


def _steps(layout: str | None, state: State, system: System, n: Any) -> Stepped:
    system = weighed(system)
    if isinstance(n, int) and n == 1:
        return one_step(state, system, layout)

    def follow(now: Stepped) -> Stepped:
        return one_step(state.replace(**now._asdict()), system, layout)

    start = Stepped(*(getattr(state, name) for name in Stepped._fields))
    if isinstance(n, int):
        return checkpointed_scan(lambda now, _: (follow(now), None), start, n)[0]
    return lax.fori_loop(0, n, lambda _, now: follow(now), start)


_traced_steps = jax.jit(_steps, static_argnums=0)
_counted_steps = jax.jit(
    _steps, static_argnums=(0, 3)
)  # a fixed count makes a scan, which reverse mode needs


def _form(layout: str | None) -> Callable[[State, System, Any], Stepped]:
    return lambda state, system, n: (_counted_steps if isinstance(n, int) else _traced_steps)(
        layout, state, system, n
    )


def _geometry(state: State, system: System) -> dict[str, Any]:
    sizes = {"model": system.topology, "environments": state.qpos.shape[:-1], "room": state.max_contacts}
    return sizes | {"in": state.qpos.dtype.name, "by": system.opt.solver, "and": system.opt.integrator}


def _environments(state: State) -> int:
    return state.qpos.size // state.qpos.shape[-1]


def _trial(run: Callable[..., Stepped], state: State, system: System) -> Any:
    """Enough steps that the call itself does not decide, and too few for chaos to pull the results apart."""
    after = run(state, system, min(max(256 // max(_environments(state), 1), 1), 16))
    return after.qpos, after.qvel


def _can_stage(state: State, system: System) -> bool:
    return system.opt.integrator != "rk4"


def _warp_can_solve(state: State, system: System) -> bool:
    tree, newton = system.topology, system.opt.solver == "newton"
    return not tree.islands and (
        CholeskySolve(tree.padded_nv, TILE) if newton else inertia.warp_solve(tree)
    ).applies(state.qpos.dtype)


_fused = _form(None)
steps = StepDispatcher(
    "rigid.step",
    {
        "fused": _fused,
        "single": at_width(0, _fused, lambda state, _: _environments(state) <= 8),
        "narrow": at_width(0.5, _fused),
        "wide": at_width(2, _fused, lambda state, _: _environments(state) >= 32),
        "staged": (_form("blocks"), _can_stage),
        "staged_batch_last": (_form("batch_last"), _can_stage),
        **for_gpu("cooperative", _fused, _warp_can_solve),
    },
    _geometry,
    _trial,
)
