"""Reverse mode through many steps, on a tape that is written in place.

JAX's derivative of a checkpointed `scan` clears a new tape for each stretch, copies each state twice on its
way there, and compiles the step eight times. Here one tape serves all stretches, and the step is compiled
three times. The `scan` still gives forward mode and the higher derivatives.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pallas_sim import kernels
from pallas_sim.loops import alike, differentiated_as

Leaves = list[Array]
_CACHED_BYTES = 2**23  # a tape may always be so long, since it then stays in the processor's cache


@dataclasses.dataclass(frozen=True)
class _Run:
    """Steps `first` to `n`, on flat lists. Known arrays are the carry, what the steps share, and `first`."""

    step: Callable[[Array, Leaves, Leaves], Leaves]  # of its number, the carry, and what is shared
    twin: Callable[[Leaves], Leaves]  # from the known arrays to the last carry
    n: int
    carried: int
    stretch: int

    @property
    def stretches(self) -> int:
        return self.n // self.stretch + 1

    def split(self, known: Leaves) -> tuple[Leaves, Leaves, Array]:
        return known[: self.carried], known[self.carried : -1], known[-1]

    def steps_of(self, stretch: Array, first: Array) -> tuple[Array, Array]:
        start = stretch * self.stretch
        return jnp.maximum(start, first), jnp.minimum(start + self.stretch, self.n + 1)

    def between(self, start: Array, stop: Array, carry: Leaves, shared: Leaves) -> Leaves:
        return lax.fori_loop(start, stop, lambda t, carry: self.step(t, carry, shared), carry)


def taped(
    step: Callable[[Array, Any, Any], Any],
    twin: Callable[[Any, Any, Array], Any],
    carry: Any,
    shared: Any,
    first: Array,
    n: int,
    in_turn: bool,
) -> Any:
    """The carry after `carry = step(t, carry, shared)` for t from `first`, which is 0 or 1, to `n`.

    `twin(carry, shared, first)` must give the same, in a form that JAX can differentiate. `in_turn` is as
    for `kernels.independent`. Neither function may close over a traced value.
    """
    (carried, carry_tree), (common, shared_tree) = kernels.flatten(carry), kernels.flatten(shared)

    def flat_step(t: Array, carry: Leaves, shared: Leaves) -> Leaves:
        after = step(t, carry_tree.unflatten(carry), shared_tree.unflatten(shared))
        return alike(jax.tree.leaves(after), carry)

    def flat_twin(known: Leaves) -> Leaves:
        carry, shared, first = run.split(known)
        return jax.tree.leaves(twin(carry_tree.unflatten(carry), shared_tree.unflatten(shared), first))

    longest = max(math.isqrt(n), _CACHED_BYTES // kernels.bytes_of(carried), 2)
    stretch = math.ceil((n + 1) / math.ceil((n + 1) / longest))
    run = _Run(flat_step, flat_twin, n, len(carried), stretch)
    result: Any = jax.custom_jvp(flat_twin)
    result.defjvp(lambda known, tangents: _jvp(run, in_turn, *known, *tangents), symbolic_zeros=True)
    return carry_tree.unflatten(result(alike([*carried, *common, first])))


def _jvp(run: _Run, in_turn: bool, known: Leaves, tangents: Sequence[Any]) -> tuple[Leaves, list[Any]]:
    given = [k for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
    moved = _moved(run, known, given)
    results, count = [k for k in moved if k < run.carried], len(known)

    def twin_of_given(known: Leaves, values: Leaves) -> Leaves:
        last = run.twin(_with(known[:count], given, values))
        return [last[k] for k in results]

    def pushed(known: Leaves, tangents: Leaves) -> Leaves:
        return jax.jvp(functools.partial(twin_of_given, known), ([known[k] for k in given],), (tangents,))[1]

    def pulled_by_twin(known: Leaves, cotangents: Leaves) -> Leaves:
        return jax.vjp(functools.partial(twin_of_given, known), [known[k] for k in given])[1](cotangents)[0]

    def pulled(known: Leaves, cotangents: Leaves) -> Leaves:
        found = dict(zip(moved, _backward(run, moved, known[:count], known[count:], cotangents)))
        return [found[k] for k in given]

    forward = kernels.independent(functools.partial(_forward, run), in_turn)
    last, marks = differentiated_as(lambda known: (run.twin(known), _marks(run, known)), forward, True)(known)
    transpose = differentiated_as(pulled_by_twin, kernels.independent(pulled, in_turn), keep=True)
    found = kernels.with_transpose(pushed, transpose, known + marks, [tangents[k] for k in given], results)
    zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in last]
    return last, _with(zeros, results, found)


def _with(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, values))
    return [changed.get(k, x) for k, x in enumerate(leaves)]


def _moved(run: _Run, known: Leaves, given: list[int]) -> list[int]:
    """The places of the known arrays that have a tangent at some step. The others cost nothing."""
    reached = set(given)

    def note(primals: Any, tangents: Any) -> Any:
        reached.update(k for k, t in enumerate(*tangents) if not isinstance(t, SymbolicZero))
        return (), ()

    def one_step(known: Leaves) -> None:
        probe: Any = jax.custom_jvp(lambda _: ())
        probe.defjvp(note, symbolic_zeros=True)

        def stepped(values: Leaves) -> None:
            carry, shared, first = run.split(_with(known, given, values))
            probe(run.step(first, carry, shared))

        values = [known[k] for k in given]
        jax.jvp(stepped, (values,), (values,))

    jax.eval_shape(one_step, known)
    return given if len(reached) == len(given) else _moved(run, known, sorted(reached))


def _blank(name: str, length: int, carry: Leaves) -> Leaves:
    """A large tape comes from a kernel that writes nothing. So it is not cleared, and lies in huge pages."""
    shapes = [jax.ShapeDtypeStruct((length, *x.shape), x.dtype) for x in carry]
    large = [
        k for k, x in enumerate(shapes) if kernels.is_on_cpu() and kernels.bytes_of(x) >= _CACHED_BYTES // 2
    ]
    tape = [jnp.zeros(x.shape, x.dtype) for x in shapes]
    if large:
        tape = _with(
            tape, large, kernels.pallas_call(lambda *_: None, [shapes[k] for k in large], name=name)()
        )
    return alike(tape, carry)


def _written(tape: Leaves, k: Array, carry: Leaves) -> Leaves:
    return [
        lax.dynamic_update_index_in_dim(rows, x, k, 0, allow_negative_indices=False)
        for rows, x in zip(tape, carry)
    ]


def _read(tape: Leaves, k: Array) -> Leaves:
    return [lax.dynamic_index_in_dim(rows, k, keepdims=False, allow_negative_indices=False) for rows in tape]


def _marks(run: _Run, known: Leaves) -> Leaves:
    """Room for the carry at the start of each stretch. That of a single stretch is known already."""
    return _blank("marks", run.stretches, known[: run.carried]) if run.stretches > 1 else []


def _forward(run: _Run, known: Leaves) -> tuple[Leaves, Leaves]:
    carry, shared, first = run.split(known)

    def stretch(s: Array, both: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        carry, marks = both
        return run.between(*run.steps_of(s, first), carry, shared), _written(marks, s, carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(run.stretches), stretch, (carry, _marks(run, known)))


def _retaped(run: _Run, tape: Leaves, carry: Leaves, shared: Leaves, start: Array, stop: Array) -> Leaves:
    """The tape with the carry before each step from `start` to `stop`."""

    def one(k: Array, both: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        # Writing comes after the step. If it came before, XLA would copy what the step updates in place.
        t = start + k
        carry = run.between(jnp.maximum(t - 1, start), jnp.minimum(t, stop - 1), both[0], shared)
        return carry, _written(both[1], k, carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(run.stretch), one, (carry, tape))[1]


def _backward(run: _Run, moved: list[int], known: Leaves, marks: Leaves, cotangents: Leaves) -> Leaves:
    """The cotangents of the moved arrays, from those of the last carry's."""
    carry, shared, first = run.split(known)
    carried = len(cotangents)

    def undone(t: Array, before: Leaves, sums: Leaves) -> Leaves:
        inputs = [*before, *shared, first]

        def stepped(values: Leaves) -> Leaves:
            after = run.step(t, *run.split(_with(inputs, moved, values))[:2])
            return [after[k] for k in moved[:carried]]

        (found,) = jax.vjp(stepped, [inputs[k] for k in moved])[1](sums[:carried])
        return found[:carried] + list(map(jnp.add, found[carried:], sums[carried:]))

    def stretch(back: Array, both: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        s = run.stretches - 1 - back
        start, stop = run.steps_of(s, first)
        marked = _read(marks, s) if marks else carry
        tape = both[0] and _retaped(run, both[0], marked, shared, start, stop)

        def one(back: Array, sums: Leaves) -> Leaves:
            t = stop - 1 - back
            return undone(t, _read(tape, t - start) if tape else run.between(start, t, marked, shared), sums)

        return tape, lax.fori_loop(jnp.int32(0), stop - start, one, both[1])

    sums = cotangents + [jnp.zeros_like(known[k]) for k in moved[carried:]]
    # One step usually starts from the carry itself.
    tape = _blank("tape", run.stretch, carry) if run.n > 1 else []
    return lax.fori_loop(jnp.int32(0), jnp.int32(run.stretches), stretch, (tape, sums))[1]
