"""Runs a function of one environment as a kernel, over any batch of states and systems."""

import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import kernels
from pallas_sim.kernels import builtin_kernel, first_order_only, indexed, name_of, plain
from pallas_sim.loops import sparse_jvp
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.precision import in_float64
from pallas_sim.rigid.smooth.ellipsoids import added_masses
from pallas_sim.rigid.smooth.invweight import inverse_weights, sources_of, with_actuator_shares

Items = TypeVar("Items")  # a pytree that begins with a State or with qpos
Result = TypeVar("Result")
# Functions of (item, system), each a kernel of its own. A later one also gets the result of the one before.
Stages = tuple[Callable[..., Any], ...]

_NO_SECOND_DERIVATIVES = (
    "rigid.step, forward and solve_mass have first derivatives only; for curvature, use the Gauss-Newton "
    "product of their Jacobians, or finite differences of the gradient"
)
# Fewer iterations than these may stop a solver short of the minimum, at which it is differentiated.
_ENOUGH_ITERATIONS = {"newton": 20, "cg": 100}


def computing_dtype(qpos: Array, system: System) -> np.dtype:
    """The precision inside kernels. Their arguments and results are in that of qpos."""
    return np.dtype(np.float64) if system.opt.float64 else qpos.dtype


def _leader(items: object) -> State | Array:
    return jax.tree.leaves(items, is_leaf=lambda x: isinstance(x, State))[0]


def run(function: Callable[..., Result] | Stages, items: object, system: System, *shared: object) -> Result:
    """Maps `function(item, system, *shared)` over the environments."""
    leader = _leader(items)
    qpos = leader.qpos if isinstance(leader, State) else leader
    batch = qpos.shape[:-1]

    def in_one_axis(x: Array) -> Array:
        return x.reshape(math.prod(batch), *x.shape[len(batch) :])

    leaves, structure = kernels.flatten(system)
    axes = [0 if own else None for own in batch_shapes(system)]
    leaves = [x if axis is None else in_one_axis(x) for x, axis in zip(leaves, axes)]
    system = structure.unflatten([x.astype(qpos.dtype) for x in leaves])
    items = jax.tree.map(in_one_axis, items)
    in_axes = (0, structure.unflatten(axes), *[None] * len(shared))

    *earlier, last = map(_on_indexed, function if isinstance(function, tuple) else (function,))
    passed: tuple[kernels.Packed, ...] = ()
    for stage in earlier:
        kernel = builtin_kernel(stage, in_axes + (0,) * len(passed), out_layout="blocks")
        passed = (kernel(items, system, *shared, *passed),)
    if computing_dtype(qpos, system) == qpos.dtype:
        results = builtin_kernel(last, in_axes + (0,) * len(passed))(items, system, *shared, *passed)
    else:
        with jax.enable_x64(True):
            results = builtin_kernel(in_float64(last), in_axes)(items, system, *shared)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)


def run_with_twin(
    function: Callable[..., Result] | Stages,
    items: Items,
    system: System,
    *shared: object,
    twin: Callable[..., Result],
    twin_items: Callable[[Items, Result], object],
) -> Result:
    """`run`, with the derivative of `twin`, which runs on `twin_items(items, results)`."""

    @jax.custom_jvp
    def call(items: Items, system: System, *shared: object) -> Result:
        return run(function, items, system, *shared)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Result, Result]:
        primals = first_order_only(primals, _NO_SECOND_DERIVATIVES)
        if isinstance(_leader(items), State):  # the calls on a whole state solve the constraints
            _warn_if_cut_short(system)
        results = run(function, *primals)

        def run_twin(items: Items, system: System, *shared: object) -> Result:
            return run(twin, twin_items(items, results), system, *shared)

        _, slopes = sparse_jvp(run_twin, primals, tangents)
        return results, slopes

    call.defjvp(jvp, symbolic_zeros=True)
    return call(items, system, *shared)


def _warn_if_cut_short(system: System) -> None:
    """Called outside the twin, which does not run at all if its kernel is in the cache."""
    opt = system.opt
    if opt.iterations < _ENOUGH_ITERATIONS[opt.solver] and system.topology.enabled("constraint"):
        warnings.warn(
            f"opt.iterations is {opt.iterations}, which may stop the constraint solver early. The gradient "
            "is that of the converged solution, so it can be far from the slope of this step. Allow more, "
            "with system.replace(opt=system.opt.replace(iterations=100)), or model.opt.iterations = 100 "
            "before loading; the solver stops by itself once it has converged",
            RuntimeWarning,
            stacklevel=1,
        )


@jax.jit
def weighed(system: System) -> System:
    """The system with its inverse weights: once for all environments, unless what they depend on varies."""
    if system._weights is not None:
        return system
    system = with_actuator_shares(system)
    leaves, structure = kernels.flatten(system)
    of_first = [x[(0,) * len(own)] if own else x for x, own in zip(leaves, batch_shapes(system))]
    sources = structure.unflatten(of_first).replace(
        **{name: getattr(system, name) for name in sources_of(system)}
    )
    batch = max(batch_shapes(sources), key=len)
    qpos0 = jnp.broadcast_to(system.qpos0.astype(float), (*batch, system.nq))
    weights = run(inverse_weights, qpos0, sources)
    return system.replace(_weights=weights._replace(added_mass=added_masses(system)))


def _on_indexed(function: Callable[..., Result]) -> Callable[..., Result]:
    """The function of one environment gets `indexed` arrays, and the kernel gives plain ones."""

    def one_environment(*args: object) -> Result:
        return plain(function(*indexed(args)))

    one_environment.__name__ = name_of(function)
    return one_environment


def batch_shapes(system: System) -> list[tuple[int, ...]]:
    """Each leaf's leading axes, which are none if the environments share it."""
    ranks = [len(shape) for shape in system.topology.leaf_shapes]
    ranks += [1] * len(jax.tree.leaves(system._weights))  # the weights are vectors
    return [x.shape[: x.ndim - rank] for x, rank in zip(jax.tree.leaves(system), ranks, strict=True)]
