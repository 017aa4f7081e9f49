"""Pass: scalar program to Pallas kernel. Varying values become lane vectors and divergence becomes masks.

A branch or loop runs only while some lane of the block takes it. Lanes that do not take it compute too, but
their writes are masked and their results are not selected.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base.flat import Dialect, Memory
from pallas_sim.kernels.compiler.addressing import Address, Block
from pallas_sim.kernels.compiler.scalar.ir import Buffer, Op, Region, Value, walk
from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS, SCALAR_OPS

_CHEAP_BRANCH = 6  # operations: fewer cost less than the test that would skip them
_MOVE_RUN = 16  # elements copied per trip, so that batch-first rows move as whole records

# Binding a primitive traces twice as fast as calling its function.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, f"{name}_p").bind for name in SCALAR_OPS},
    **{name: getattr(lax, name) for name in (*FUNCTIONS, "mul", "sqrt", "rsqrt")},
    "rounded_mul": lax.mul,
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": lax.round,
}
_ZERO = np.int32(0)


def vectorise(
    program: Region, varying: set[Value], dialect: Dialect, block: Block, memories: Mapping[Buffer, Memory]
) -> None:
    """Traces the program, for one block, into the Pallas kernel being built."""
    vectoriser = _Vectoriser(program, varying, dialect, block, memories)
    vectoriser.run(program, block.valid)
    vectoriser.clear_padding()


class _Vectoriser:
    def __init__(
        self,
        program: Region,
        varying: set[Value],
        dialect: Dialect,
        block: Block,
        memories: Mapping[Buffer, Memory],
    ) -> None:
        self.varying, self.dialect, self.block = varying, dialect, block
        self.operations = {**_OPERATIONS, **dialect.substitutes}
        self.env: dict[Value, Any] = {}
        self.masks: dict[Region | None, Any] = {}
        self.remembered: collections.ChainMap[Any, Any] = collections.ChainMap()
        self.addresses = {
            buffer: Address(block, buffer, memory, self.memo) for buffer, memory in memories.items()
        }
        self.used = {v for op in walk(program) for v in op.args + [r for x in op.regions for r in x.results]}

    def memo(self, key: Any, keep_alive: Any, compute: Callable[[], Any]) -> Any:
        if key not in self.remembered:
            self.remembered[key] = compute(), keep_alive
        return self.remembered[key][0]

    def scoped(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f` as the body of a branch or loop, whose values must not be reused outside it."""

        def body(*args: Any) -> Any:
            self.remembered = self.remembered.new_child()
            results = f(*args)
            self.remembered = self.remembered.parents
            return results

        return body

    def get(self, value: Value) -> Any:
        if value.region is not None:
            return self.env[value]
        if value.high < 2**63:
            return value.const
        half = value.const // np.uint64(2)  # Triton cannot spell so large a constant
        return lax.add(lax.add(half, half), value.const % np.uint64(2))

    def spread(self, x: Any) -> Any:
        return x if x.shape == self.block.shape else self.memo(id(x), x, lambda: self.block.spread(x))

    def shaped(self, values: Sequence[Any], like: Sequence[Value]) -> list[Any]:
        return [self.spread(x) if value in self.varying else x for x, value in zip(values, like)]

    def yielded(self, values: Sequence[Any], like: Sequence[Value]) -> list[Any]:
        return [_computed(x) if isinstance(x, np.generic) else x for x in self.shaped(values, like)]

    def run(self, region: Region, mask: Any) -> list[Any]:
        self.masks[region] = mask
        for op in region.ops:
            args = [self.get(arg) for arg in op.args]
            if op.name in self.operations:
                self.env[op.results[0]] = self.operations[op.name](*args)
            else:
                self.env.update(zip(op.results, getattr(self, f"_{op.name}")(op, mask, *args) or ()))
        return [self.get(value) for value in region.results]

    def clear_padding(self) -> None:
        """Masked writes skip the spare lanes of the last tile, which would keep whatever was in memory."""
        if not (skipped := [address for address in self.addresses.values() if address.skips_padding]):
            return
        spare = lax.bitwise_not(self.block.valid)

        def clear() -> None:
            for address in skipped:
                repeat(address.buffer.size, self.scoped(functools.partial(address.clear, spare)), None)

        lax.cond(self.dialect.any(spare), clear, lambda: None)

    def _program_id(self, op: Op, mask: Any) -> list[Any]:
        return [self.block.program_id]

    def _lowest_in_block(self, op: Op, mask: Any, x: Any) -> list[Any]:
        return [jnp.min(jnp.where(mask, x, np.iinfo(x.dtype).max)) if x.shape else x]

    def _plus_lane(self, op: Op, mask: Any, x: Any) -> list[Any]:
        return [lax.add(x, self.block.lane)]

    def _plus_lanes(self, op: Op, mask: Any, x: Any) -> list[Any]:
        return [lax.add(x, np.int32(self.block.lanes))]

    def _from_lane(self, op: Op, mask: Any, x: Any, lane: Any) -> list[Any]:
        return [self.dialect.pick(x, lane) if x.shape else x]

    def _convert(self, op: Op, mask: Any, x: Any) -> list[Any]:
        dtype = op.results[0].dtype
        if dtype.kind == "b":
            return [lax.ne(x, x.dtype.type(0))]
        return [lax.convert_element_type(x, dtype)]

    def _bitcast(self, op: Op, mask: Any, x: Any) -> list[Any]:
        return [lax.bitcast_convert_type(x, op.results[0].dtype)]

    def _select(self, op: Op, mask: Any, condition: Any, *cases: Any) -> list[Any]:
        yes, no = self.shaped(cases, op.results * 2)
        return [lax.select_n_p.bind(condition, no, yes)]

    def _read(self, op: Op, mask: Any, index: Any) -> list[Any]:
        buffer, offset = op.attr
        value = self.addresses[buffer].read(index, offset)
        return [value if op.results[0] in self.varying or not value.shape else jnp.min(value)]

    def _write_mask(self, buffer: Buffer, mask: Any) -> Any:
        # Lanes that were already inactive where a scratch buffer came to life have nothing in it to lose.
        return None if buffer.kind == "scratch" and self.masks[buffer.scope] is mask else mask

    def _write(self, op: Op, mask: Any, index: Any, value: Any, enabled: Any) -> None:
        buffer, offset = op.attr
        mask = self._write_mask(buffer, mask)
        if op.args[2].region is not None or not enabled:
            outer = mask
            mask = self.memo(
                (id(outer), id(enabled)), (outer, enabled), lambda: _both(outer, self.spread(enabled))
            )
        self.addresses[buffer].write(index, offset, self.spread(value), mask)

    def _accumulate(self, op: Op, mask: Any, index: Any, value: Any) -> None:
        buffer, offset = op.attr
        value = lax.select_n_p.bind(mask, self.spread(buffer.dtype.type(0)), self.spread(value))
        self.addresses[buffer].add(index, offset, value if index.shape else lax.reduce_sum(value, (0,)))

    def _put(self, op: Op, mask: Any, value: Any) -> None:
        buffer, offset = op.attr
        self.addresses[buffer].write(_ZERO, offset, self.spread(value), mask)

    def _move(self, op: Op, mask: Any) -> None:
        target, source = op.attr
        mask = self._write_mask(target, mask)
        run = _MOVE_RUN if "batch_first" in (target.layout, source.layout) else 1

        def copy(index: Any, offsets: range) -> None:
            for offset, value in [(offset, self.addresses[source].read(index, offset)) for offset in offsets]:
                self.addresses[target].write(index, offset, value, mask)

        trips = target.size // run if target.size >= 2 * run else 0
        if trips:
            repeat(trips, self.scoped(lambda t, _: copy(lax.mul(t, np.int32(run)), range(run))), None)
        copy(_ZERO, range(trips * run, target.size))

    def _if(self, op: Op, mask: Any, condition: Any) -> list[Any]:
        if op.args[0] not in self.varying:
            then, otherwise = (
                self.scoped(lambda r=r: self.yielded(self.run(r, mask), op.results)) for r in op.regions
            )
            return lax.cond(condition, then, otherwise)
        yes = self._masked(op.regions[0], lambda: lax.bitwise_and(mask, condition))
        no = self._masked(op.regions[1], lambda: lax.bitwise_and(mask, lax.bitwise_not(condition)))
        return [lax.select_n_p.bind(condition, self.spread(b), self.spread(a)) for a, b in zip(yes, no)]

    def _masked(self, region: Region, narrow: Callable[[], Any]) -> list[Any]:
        mask: Any = narrow() if region.ops else None
        if len(region.ops) <= _CHEAP_BRANCH and not any(op.regions or op.name == "move" for op in region.ops):
            return self.run(region, mask)
        zeros = [value.dtype.type(0) for value in region.results]
        skip = self.scoped(lambda: self.yielded(zeros, region.results))
        return lax.cond(
            self.dialect.any(mask),
            self.scoped(lambda: self.yielded(self.run(region, mask), region.results)),
            skip,
        )

    def _advance(
        self, body: Region, mask: Any, counter: Any, carries: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        self.env.update(zip(body.params, [counter, *carries]))
        go, *after = self.run(body, mask)
        return go, self.yielded(after, body.params[1:])

    def _loop(self, op: Op, mask: Any, go: Any, *inits: Any) -> list[Any]:
        (body,) = op.regions
        carries = self.shaped(inits, body.params[1:])
        if op.attr is not None:
            return repeat(op.attr, self.scoped(lambda t, now: self._advance(body, mask, t, now)[1]), carries)
        if op.args[0] in self.varying or body.results[0] in self.varying:
            return self._divergent_loop(op, lax.bitwise_and(mask, self.spread(go)), carries)
        carried = self.dialect.mask_dtype

        def step(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            go, after = self._advance(body, mask, *state[1:])
            return _continued(state[0], go), lax.add(state[1], np.int32(1)), after

        start = _cast(go, carried), _ZERO, carries
        return lax.while_loop(lambda state: _cast(state[0], bool), self.scoped(step), start)[2]

    def _divergent_loop(self, op: Op, mask: Any, carries: list[Any]) -> list[Any]:
        """A lane that has finished keeps the results that it had then."""
        (body,) = op.regions
        carried = self.dialect.mask_dtype
        kept = [slot for slot, result in enumerate(op.results) if result in self.used]
        uniform = [slot for slot in kept if body.params[1 + slot] not in self.varying]

        def step(state: tuple[Any, Any, list[Any], dict[int, Any]]) -> tuple[Any, ...]:
            active, (counter, before, finals) = _cast(state[0], bool), state[1:]
            go, after = self._advance(body, active, counter, before)
            for slot in kept:
                new = lax.select_n_p.bind(active, finals.get(slot, before[slot]), self.spread(after[slot]))
                (finals if slot in finals else after)[slot] = new
            return _continued(state[0], self.spread(go)), lax.add(counter, np.int32(1)), after, finals

        start = _cast(mask, carried), _ZERO, carries, {slot: self.spread(carries[slot]) for slot in uniform}
        *_, results, finals = lax.while_loop(
            lambda state: self.dialect.any(state[0]), self.scoped(step), start
        )
        return [finals.get(slot, result) for slot, result in enumerate(results)]


def _computed(constant: Any) -> Any:
    """Triton cannot yield a literal from a loop or branch."""
    return (
        lax.gt(np.int32(constant), _ZERO)
        if constant.dtype == bool
        else lax.add(constant, constant.dtype.type(-0.0))
    )


def _both(mask: Any, condition: Any) -> Any:
    return condition if mask is None else lax.bitwise_and(mask, condition)


def _continued(flag: Any, go: Any) -> Any:
    """`flag & go`. Triton crashes if a loop's body ignores its flag, as it may for a constant `go`."""
    if flag.dtype == bool:
        return lax.bitwise_and(flag, go)
    return lax.sub(flag, lax.bitwise_and(flag, lax.sub(np.int32(1), _cast(go, flag.dtype))))


def _cast(flag: Any, dtype: Any) -> Any:
    if flag.dtype == dtype:
        return flag
    return lax.gt(flag, _ZERO) if dtype is bool else jnp.asarray(flag, dtype)


def repeat(trips: int, body: Callable[[Any, Any], Any], carries: Any) -> Any:
    """`lax.fori_loop` with an int32 counter, which that makes int64 under x64."""

    def step(state: tuple[Any, Any], _: None) -> tuple[Any, None]:
        return (lax.add(state[0], np.int32(1)), body(*state)), None

    return lax.scan(step, (_ZERO, carries), length=trips)[0][1]
