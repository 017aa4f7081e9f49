"""The coupled system and state, and what a medium has to supply."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jax import Array

from pallas_sim import rigid
from pallas_sim.coupling.geoms import digest
from pallas_sim.pytree import Struct
from pallas_sim.rigid.api.step_forms import steps


class System(Struct):
    """A robot and a medium, from `make_system`. `replace` gives a changed copy.

    Attributes:
        robot: the `rigid.System`.
        medium: an `RFT`, a `particles.System` or an `mpm.System`.
    """

    robot: rigid.System
    medium: Any
    _interface: Any = None  # what the medium's `prepare` keeps of the options and of the two together

    def replace(self, **changes: Any) -> Self:
        """A copy with a changed robot or medium. For another model or kind of medium, call `make_system`.

        Args:
            **changes: new values of `robot` or `medium`.

        Returns:
            The new system.
        """
        if type(changes.get("medium", self.medium)) is not type(self.medium):
            raise TypeError("replace keeps the kind of medium; for another, call coupling.make_system")
        if _differ_in_geoms(changes.get("robot"), self.robot):
            raise ValueError("this robot is a model with other geoms; for that, call coupling.make_system")
        _require_fields(self, changes, "system.replace(medium=system.medium.replace({}=...))")
        robot, medium = changes.get("robot", self.robot), changes.get("medium", self.medium)
        if hasattr(self._interface, "_following") and isinstance(robot, rigid.System):
            changes.setdefault("_interface", self._interface._following(robot, medium))
        return super().replace(**changes)


def _differ_in_geoms(new: Any, old: Any) -> bool:
    """Either may be no model at all, as in a tree of `in_axes`."""
    if not (isinstance(new, rigid.System) and isinstance(old, rigid.System)):
        return False
    return new.topology.source is not old.topology.source and digest(new) != digest(old)


def _require_fields(owner: Struct, changes: dict[str, Any], cure: str) -> None:
    if unknown := sorted(changes.keys() - vars(owner).keys()):
        kind = type(owner).__name__
        raise TypeError(
            f"a coupling.{kind} has no {unknown[0]}; change a part, as in {cure.format(unknown[0])}"
        )


class State(Struct):
    """All that changes, from `make_state`. In a batch, every array leads with the environments.

    Attributes:
        robot: the `rigid.State`. Its `xfrc_applied` is the user's own, without the medium's load.
        medium: a `particles.State` or an `mpm.State`. It is None for resistive ground, which keeps no tracks.
        load: (nbody, 6) the force in N and the torque in N m of the medium on each body, as a mean over the
            last step. As in `xfrc_applied`, they are along the world's axes, at the body's centre of mass.
    """

    robot: rigid.State
    medium: Any
    load: Array
    # What the contact remembers. As a `Monitored` it has its own buffers and faults, and stays out of frames.
    _contact: Any = None

    @property
    def ctrl(self) -> Array:
        """(nu,) the robot's controls."""
        return self.robot.ctrl

    @property
    def time(self) -> Array:
        """() the robot's clock, in s."""
        return self.robot.time

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: new values by field name. `ctrl` sets the robot's controls.

        Returns:
            The new state.
        """
        if "ctrl" in changes:
            changes["robot"] = changes.get("robot", self.robot).replace(ctrl=changes.pop("ctrl"))
        _require_fields(self, changes, "state.replace(robot=state.robot.replace({}=...))")
        return super().replace(**changes)


def _shared(medium: Any, batch: tuple[int, ...]) -> None:
    return None


def _as_it_is(medium: Any, dtype: Any) -> Any:
    return medium


class Medium(NamedTuple):
    """How one kind of medium joins a robot. `start` and `advance` see one environment.

    Attributes:
        prepare: `prepare(robot_system, medium, **options)` checks the two, and returns the `System`.
        start: `start(system, robot_state, medium_state)` checks the states, and returns a `State` whose
            contact remembers nothing. In a batch it gets the first environment, and `_contact` is repeated.
        advance: `advance(state, system, n)` takes n steps of the robot, and sets `load`. It runs under `jit`,
            and under `vmap` for a batch. n is a Python integer above 0, or else traced and maybe 0; reverse
            mode needs only the first. The robot's system is `weighed`. It returns the types it was given.
        axes: `axes(medium, batch)` checks the medium's shapes, and returns its `in_axes` for this batch.
        checked: `checked(medium, dtype)` checks a medium that may have been changed, and gives it arrays.
    """

    prepare: Callable[..., System]
    start: Callable[[System, rigid.State, Any], State]
    advance: Callable[[State, System, Any], State]
    axes: Callable[[Any, tuple[int, ...]], Any] = _shared
    checked: Callable[[Any, Any], Any] = _as_it_is


def loaded(robot: rigid.State, load: Array) -> rigid.State:
    """The robot with a medium's load among its applied forces, where its sensors see it."""
    return robot.replace(xfrc_applied=robot.xfrc_applied + load)


def pushed(robot: rigid.State, system: rigid.System, load: Array) -> rigid.State:
    """One step of the robot under a load, (nbody, 6). Unlike `rigid.step`, it takes a `weighed` system."""
    return steps.run(loaded(robot, load), system, 1).into(robot)
