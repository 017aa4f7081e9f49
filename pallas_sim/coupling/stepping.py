"""The public step, and what the robot observes in its medium."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim import checks, health, rigid
from pallas_sim.checks import kind_of, wrong_pair
from pallas_sim.coupling.media import checked_system, mapped, medium_of
from pallas_sim.coupling.touch import with_touches
from pallas_sim.coupling.types import State, System, loaded
from pallas_sim.rigid.api.arguments import step_count
from pallas_sim.rigid.api.launch import weighed
from pallas_sim.running import repeats


@repeats
def step(state: State, system: System, n: int | Array = 1) -> State:
    """Advances robot and medium by `n` of the robot's time steps. It works under `jit`, `vmap` and `grad`.

    Controls and applied forces are held meanwhile. Outside `jit`, a medium that runs out of room gets more.

    Args:
        state: one environment or many, from `make_state`.
        system: from `make_system`.
        n: the number of steps. It may be traced, except for reverse-mode gradients.

    Returns:
        The state `n * system.robot.opt.timestep` later. Pass it to `ps.check`.
    """
    count = step_count(n)
    state, system = _checked(state, system)
    if isinstance(count, int) and not count:
        return state
    after = (_fixed_steps if isinstance(count, int) else _traced_steps)(state, system, count)
    if checks.is_traced(after) or not _lacks_room(after) or _lacks_room(state):
        return after
    return step(health.grown(state, after), system, n)  # type: ignore[arg-type]


def step_with_data(state: State, system: System, n: int | Array = 1) -> tuple[State, rigid.Data]:
    """`step`, which also reports the robot's poses, sensors and contacts, as `rigid.step_with_data` does.

    Args:
        state: one environment or many.
        system: from `make_system`.
        n: the number of steps, as for `step`. For 0, the data is that of `forward`.

    Returns:
        The state `n` steps later, and the robot's `Data` at the start of the last step, under its load.
    """
    count = step_count(n)
    last = min(count, 1) if isinstance(count, int) else jnp.minimum(count, 1)
    before = step(state, system, count - last)
    after = step(before, system, last)
    return after, forward(before.replace(load=after.load), system)


def forward(state: State, system: System) -> rigid.Data:
    """The robot's poses, accelerations and sensors, as `rigid.forward` gives them, under the medium's load.

    Accelerometers and force and torque sensors feel `state.load`. A touch sensor adds the size of the force
    on its body, if the force's line of action meets its site. Contacts are only those between geoms.

    Args:
        state: one environment or many.
        system: from `make_system`.

    Returns:
        The robot's `Data` in each environment.
    """
    state, system = _checked(state, system)
    data = rigid.forward(loaded(state.robot, state.load), system.robot)
    return with_touches(data, state.robot, system.robot, state.load)


def _checked(state: State, system: System) -> tuple[State, System]:
    if not (isinstance(state, State) and isinstance(system, System)):
        raise wrong_pair("coupling", state, system)
    kind = kind_of(system.medium)
    if kind_of(state.medium) != (kind.replace("System", "State") if kind.endswith("System") else "NoneType"):
        raise TypeError(
            f"the state was not made for a {kind}; to move the robot into this medium, call "
            "coupling.make_state(system, state.robot, ...)"
        )
    robot, system = checked_system(system, state.robot)
    if jnp.shape(state.load) != robot.xfrc_applied.shape:
        raise ValueError(
            f"the state was made for robots whose loads have shape {jnp.shape(state.load)}, but those of "
            f"state.robot have shape {robot.xfrc_applied.shape}; call coupling.make_state with this robot"
        )
    batch = robot.diverged.shape
    if state.medium is not None and (own := jnp.shape(state.medium.r)[:-2]) != batch:
        raise ValueError(
            f"state.medium is a batch of shape {own}, but state.robot is one of shape {batch}; to give every "
            "robot this medium, call coupling.make_state(system, state.robot, medium_state)"
        )
    return state.replace(robot=robot), system


def _lacks_room(state: State) -> bool:
    return any(health.lacking_room((state.medium, state._contact)))


def _steps(state: State, system: System, n: int | Array) -> State:
    system = system.replace(robot=weighed(system.robot))
    advance = medium_of(system.medium).advance
    batch, sharding = state.load.shape[:-2], jax.typeof(state.robot.diverged).sharding
    run = mapped(lambda state, system: advance(state, system, n), system, batch)
    if state.medium is None or not any(sharding.spec):
        return run(state, system)
    # Under an explicit mesh, `vmap` of a gradient refuses to mix divided arrays with broadcast ones.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(run, out_sharding=sharding)(state, system)


_fixed_steps = jax.jit(_steps, static_argnums=2)
_traced_steps = jax.jit(_steps)
