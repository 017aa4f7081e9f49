"""The conditions that end a stage. They are traced, and so are looked at on the device."""

import dataclasses
import difflib
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.io.table import quote
from pallas_sim.particles import State, System
from pallas_sim.particles.flows.sources import has_finished
from pallas_sim.particles.model.flows import EVERY
from pallas_sim.scenes.outputs import MEASURES, renamed
from pallas_sim.scenes.sections import Section, suggestion

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_REST_SPEED = 0.01  # times the square root of g d
_REST_ACCELERATION = 0.1  # times g: grains at the top of their flight are slow too
_LEAST_REST_STEPS = 10 * EVERY  # without gravity

Test = Callable[[State, System, Array], Array]  # it also gets the steps since the stage began


@dataclasses.dataclass(frozen=True, eq=False)
class Ending:
    words: str
    test: Test


def _moving(state: State) -> Array:
    return ~state.frozen if state.active is None else ~state.frozen & state.active


def _delivered(state: State, system: System, _: Array) -> Array:
    pairs = zip(state.sources or (), system.sources or ())
    return jnp.array([True, *(has_finished(state, supply, source) for supply, source in pairs)]).all()


def _rest(speed: float | None) -> Test:
    def test(state: State, system: System, elapsed: Array) -> Array:
        moving = _moving(state)
        weight = jnp.where(moving, state.mass, 0)
        weight /= jnp.where(moving.any(), weight.sum(), 1)
        g, size = jnp.linalg.norm(system.gravity), 2 * weight @ state.rad
        limit = _REST_SPEED**2 * g * size if speed is None else speed**2
        is_slow = weight @ (state.v**2).sum(1) <= limit
        is_borne = (g == 0) | (jnp.linalg.norm(weight @ state.a) <= _REST_ACCELERATION * g)
        # What the stage has set free must have had the time to fall by two diameters.
        has_waited = jnp.where(
            g > 0, g * (elapsed * system.dt) ** 2 >= 4 * size, elapsed >= _LEAST_REST_STEPS
        )
        return is_slow & is_borne & has_waited & _delivered(state, system, elapsed)

    return test


def _empty(state: State, system: System, elapsed: Array) -> Array:
    return ~_moving(state).any() & _delivered(state, system, elapsed)


def _column(stage: Section, heading: str, state: State, system: System, names: dict[str, str]) -> Any:
    """The function that measures it. Tracing a measure takes time, so the likeliest are tried first."""
    known: list[str] = []
    for name in sorted(MEASURES, key=lambda name: -difflib.SequenceMatcher(None, name, heading).ratio()):
        try:
            columns = jax.eval_shape(MEASURES[name], state, system)
        except ValueError:  # it makes no sense for this scene
            continue
        for column in [column for column, x in columns.items() if not x.shape]:
            if heading in (column, renamed(column, names)):
                return lambda state, system: MEASURES[name](state, system)[column]
            known.append(renamed(column, names))
    raise stage.bad("until", f"no measure has a column {quote(heading)}; {suggestion(heading, known)}")


def _comparison(stage: Section, state: State, system: System, names: dict[str, str]) -> Test:
    found = re.fullmatch(
        r"\s*(\S.*?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", stage.values["until"]
    )
    if not found:
        raise stage.wrong("until", "a column, then < or >, then a number without units, as in 'count < 10'")
    measure, compare, limit = (
        _column(stage, found[1], state, system, names),
        _COMPARISONS[found[2]],
        float(found[3]),
    )
    return lambda state, system, _: compare(measure(state, system), limit)


def _require_an_end(stage: Section, system: System) -> None:
    for k, source in enumerate(system.sources or ()):
        if source.active and source.mass_rate and source.total is None and source.until is None:
            raise stage.bad(
                "until",
                f"this stage waits for the sources to finish, but sources[{k}] never does; give that a "
                f"`total` or an `until`, or add `sources.{k}.active = false` here",
            )


def ending_of(stage: Section, state: State, system: System, names: dict[str, str]) -> Ending | None:
    """None if only time ends the stage."""
    words = stage.values.get("until")
    if not isinstance(words, str):
        kind = None
    else:
        kind = "" if re.search("[<>=]", words) else stage.choice("until", ("rest", "delivered", "empty"))
    if "speed" in stage and kind != "rest":
        raise stage.bad("speed", 'speed goes with `until = "rest"`; add that, or leave this out')
    if kind is None:
        return None
    if not kind:
        return Ending(str(words).strip(), _comparison(stage, state, system, names))
    _require_an_end(stage, system)
    if kind == "rest" and "speed" not in stage and not system.gravity.any():
        raise stage.bad("until", "without gravity no speed is slow by nature; add `speed = ...`, in m/s")
    if (kind == "delivered" and not system.sources) or (kind == "empty" and not system.sinks):
        raise stage.bad("until", f"{kind} needs {'[[sinks]]' if kind == 'empty' else '[[sources]]'}; add one")
    tests = {"rest": _rest(stage.positive("speed", None)), "delivered": _delivered, "empty": _empty}
    return Ending(kind, tests[kind])
