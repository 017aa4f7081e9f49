"""Runs a function of one environment as a kernel, over any batch of states and systems."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_sim import kernels
from pallas_sim.kernels import builtin_kernel, first_order_only
from pallas_sim.loops import sparse_jvp
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.invweight import SOURCES, inverse_weights, with_actuator_shares

Array = jax.Array
PerEnv = Callable[..., Any]


class Stages(NamedTuple):
    """Functions of (item, system), each a kernel of its own. A later one also gets the last result."""

    functions: tuple[PerEnv, ...]
    layout: str  # of the results between them


_NO_SECOND_DERIVATIVES = (
    "rigid.step, forward and solve_mass have first derivatives only; for curvature, use the Gauss-Newton "
    "product of their Jacobians, or finite differences of the gradient"
)


def _batches(system: System) -> list[tuple[int, ...]]:
    """Each leaf's leading axes, which are none if the environments share it."""
    ranks = [*map(len, system.topology.leaf_shapes), *[1] * len(jax.tree.leaves(system._weights))]
    return [x.shape[: x.ndim - rank] for x, rank in zip(jax.tree.leaves(system), ranks, strict=True)]


def run(function: PerEnv | Stages, items: Any, system: System) -> Any:
    """Maps `function(item, system)` over the environments. `items` is a State, or starts with qpos."""
    qpos = items.qpos if isinstance(items, State) else jax.tree.leaves(items)[0]
    batch = qpos.shape[:-1]

    def flatten(x: Array) -> Array:
        return x.reshape(math.prod(batch), *x.shape[len(batch) :])

    leaves, structure = kernels.flatten(system)
    axes = [0 if own else None for own in _batches(system)]
    leaves = [(x if axis is None else flatten(x)).astype(qpos.dtype) for x, axis in zip(leaves, axes)]
    args, in_axes = (
        (jax.tree.map(flatten, items), structure.unflatten(leaves)),
        (0, structure.unflatten(axes)),
    )
    functions, layout = function if isinstance(function, Stages) else ((function,), "")
    passed: tuple[Any, ...] = ()
    for left, stage in zip(range(len(functions))[::-1], functions):
        kernel = builtin_kernel(
            stage, in_axes + (0,) * len(passed), out_layout=layout if left else "batch_first"
        )
        passed = (kernel(*args, *passed),)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), passed[0])


@jax.jit
def weighed(system: System) -> System:
    """The system with its derived constants: once for all, unless what they depend on varies."""
    system = with_actuator_shares(system)
    leaves, structure = kernels.flatten(system)
    first = structure.unflatten(
        [x[(0,) * len(own)] if own else x for x, own in zip(leaves, _batches(system))]
    )
    sources = first.replace(**{name: getattr(system, name) for name in SOURCES})
    qpos0 = jnp.broadcast_to(system.qpos0.astype(float), (*max(_batches(sources), key=len), system.nq))
    return system.replace(_weights=run(inverse_weights, qpos0, sources))


def run_implicit(
    function: PerEnv | Stages, twin: PerEnv, solved: Callable[[Any, Any], Any], items: Any, system: System
) -> Any:
    """`run`, with the derivative of `twin`, whose items are `solved(results, items)`."""

    @jax.custom_jvp
    def call(items: Any, system: System) -> Any:
        return run(function, items, system)

    def jvp(primals: tuple[Any, System], tangents: tuple[Any, System]) -> tuple[Any, Any]:
        primals = first_order_only(primals, _NO_SECOND_DERIVATIVES)
        results = run(function, *primals)
        _, slopes = sparse_jvp(lambda x, system: run(twin, solved(results, x), system), primals, tangents)
        return results, slopes

    call.defjvp(jvp, symbolic_zeros=True)
    return call(items, system)
