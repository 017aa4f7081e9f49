"""Runs one experiment in many worlds, each with its own parameters and its own random key."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks, health, kernels

Experiment = Callable[[dict[str, Any], Array], Any]
Columns = dict[str, np.ndarray]  # by name, with a row for each world


def keys_of(seed: int, stream: int, worlds: int) -> Array:
    checks.require_count("seed", seed, 0)
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), stream), worlds)


class Runner:
    """Compiles an experiment once, for any number of batches of one size."""

    def __init__(self, experiment: Experiment, batch: bool) -> None:
        if not callable(experiment):
            raise TypeError(f"experiment is {experiment!r:.60} but must be a function of (params, key)")
        if kernels.is_tracing():
            raise TypeError("an ensemble is run from the host; inside jit or grad, use jax.vmap(experiment)")
        self.experiment, self.batch = experiment, checks.flag("batch", batch)
        self.compiled: Any = None

    def __call__(self, params: Columns, keys: Array) -> Columns:
        run = self._in_batches if self.batch else self._one_by_one
        measured, *states = run(params, keys)
        _check(states, params)
        return {name: np.asarray(x, float) for name, x in measured.items()}

    def _world(self, params: dict[str, Any], key: Array) -> tuple[Any, ...]:
        result = self.experiment(params, key)
        measured, *states = result if isinstance(result, tuple) and result else (result,)
        if not isinstance(measured, Mapping):
            raise TypeError(
                f"the experiment returns a {type(measured).__name__} but must return a dict of measurements, "
                "such as {'angle': angle}; final states may follow it"
            )
        as_array = jnp.asarray if self.batch else np.asarray
        return {name: as_array(x, float) for name, x in measured.items()}, *states

    def _one_by_one(self, params: Columns, keys: Array) -> tuple[Any, ...]:
        found = []
        for k, key in enumerate(keys):
            own = {name: x[k].tolist() for name, x in params.items()}
            measured, *states = self._world(own, key)
            _check_world(states, own)  # at once, since their sizes may differ between worlds
            found.append(measured)
        return (jax.tree.map(lambda *x: np.stack(x), *found),)

    def _in_batches(self, params: Columns, keys: Array) -> tuple[Any, ...]:
        """A small world cannot keep several cores busy, so each core gets a share of the batch."""
        count = len(keys)
        cores = kernels.thread_count() if jax.default_backend() == "cpu" else 1
        size = -(-count // cores)
        rows = np.resize(np.arange(count), (-(-count // size), size))
        shares = [({name: jnp.asarray(x[own]) for name, x in params.items()}, keys[own]) for own in rows]
        if self.compiled is None:
            self.compiled = self._compiled(*shares[0])
        with ThreadPoolExecutor(len(shares)) as pool:
            results = list(pool.map(lambda share: jax.device_get(self.compiled(*share)), shares))
        return jax.tree.map(lambda *x: np.concatenate(x)[:count], *results)

    def _compiled(self, params: dict[str, Array], keys: Array) -> Any:
        try:
            return jax.jit(jax.vmap(self._world)).lower(params, keys).compile()
        except (TypeError, IndexError) as error:
            if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or "jit" in str(error):
                error.add_note("The experiment runs under jit and vmap. If it cannot, give batch=False.")
            raise


def _check_world(states: list[Any], params: Mapping[str, Any]) -> None:
    try:
        for state in states:
            health.check(state)
    except health.SimulationError as error:
        where = ", ".join(f"{name} = {np.round(x, 12)}" for name, x in params.items())
        raise health.SimulationError(f"in the world with {where or 'no parameters'}:\n{error}") from None


def _check(states: list[Any], params: Columns) -> None:
    try:
        health.check(states)
    except health.SimulationError:
        for k in range(len(jax.tree.leaves(states)[0])):
            _check_world(*jax.tree.map(lambda x, k=k: x[k], (states, params)))
        raise


def ensemble(
    experiment: Experiment,
    params: Mapping[str, Any],
    worlds: int = 16,
    *,
    seed: int = 0,
    batch: bool = True,
) -> dict[str, np.ndarray]:
    """Repeats an experiment in many worlds, each with a random key of its own, on all cores or on a GPU.

    Args:
        experiment: a function `experiment(params, key)` for one world, as for `calibrate`.
        params: numbers by name: one for all worlds, or (worlds,) one for each.
        worlds: how many.
        seed: of the keys. They are never those that `calibrate` uses.
        batch: whether the worlds run under `jax.jit` and `jax.vmap`. Otherwise the experiment is called for
            one after another, with Python numbers.

    Returns:
        Each measurement by name, as a NumPy array with a row for each world.

    Raises:
        SimulationError: a state that the experiment has returned fails `check`.
    """
    checks.require_count("worlds", worlds)
    runner, columns = Runner(experiment, batch), {}
    if not isinstance(params, Mapping):
        raise TypeError(f"params is {params!r:.60} but must be a dict, such as {{'friction': 0.5}}")
    for name, value in params.items():
        checks.require(label := f"params[{name!r}]", checks.quantity(label, value))
        checks.require_shape(
            label, value, (worlds,)[: np.ndim(value)], "it is one number, or one for each world"
        )
        columns[name] = np.broadcast_to(np.asarray(value, float), (worlds,))
    return runner(columns, keys_of(seed, 0, worlds))
