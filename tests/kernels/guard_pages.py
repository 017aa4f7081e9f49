"""Runs CPU kernels with every buffer against a page that may not be touched, so that a stray access crashes.

XLA's own buffers cannot be placed, so the kernel's machine code is called directly, from a callback.
"""

import contextlib
import ctypes
import mmap
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.kernels.targets.cpu import machine
from tests.kernels.processors import LAUNCH, without_cache

_GUARD = 2**26  # bytes on each side, which cost only addresses
_POISON = 0x55
_PROGRAMS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)


def guarded(size, at_end):
    """So many bytes, whose first or last is next to a guard page."""
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, _GUARD + usable):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_GUARD), 0) == 0
    inside = memory[_GUARD + (usable - size) * at_end :][:size]
    inside[:] = _POISON
    return inside


def _call(text, outputs, input_output_aliases):
    scratch_bytes = int(re.search(r"call ptr @pallas_sim_launch\(.*i64 (\d+)\)", text)[1])
    text = text.replace("internal void @programs", "void @programs")
    text = re.sub(r"call ptr @pallas_sim_launch\(.*", "inttoptr i64 0 to ptr", text)
    programs = _PROGRAMS(
        machine.load(machine.compile_object(text, machine.host(), lambda *_: None), "programs")
    )

    def run(inputs, at_end):
        ins = [guarded(x.size, at_end) for x in inputs]
        for buffer, x in zip(ins, inputs):
            buffer[:] = x
        outs = [guarded(x.size, at_end) for x in output_bytes]
        for source, target in input_output_aliases.items():
            outs[target] = ins[source]
        table, scratch = np.array([x.ctypes.data for x in ins + outs]), guarded(scratch_bytes, at_end)
        programs(table.ctypes.data, scratch.ctypes.data, 0, int(ins[0].view(np.int32)[0]))
        for k, (buffer, x) in enumerate(zip(ins, inputs)):
            assert k in input_output_aliases or np.array_equal(buffer, x), "an input was overwritten"
        return [buffer.copy() for buffer in outs]

    def on_both_sides(*inputs):
        first, second = (run([np.asarray(x) for x in inputs], at_end) for at_end in (False, True))
        np.testing.assert_equal(first, second)
        return first

    def call(*inputs):
        # As bytes, because a callback on another thread would narrow 64-bit arrays.
        flat = (jnp.ravel(x).view(np.uint8) for x in inputs)
        results = jax.pure_callback(on_both_sides, output_bytes, *flat)
        return [x.view(out.dtype).reshape(out.shape) for x, out in zip(results, outputs)]

    output_bytes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in outputs]
    return call


@contextlib.contextmanager
def behind_guard_pages():
    """Applies to the kernels that are lowered inside."""
    with (
        mock.patch.object(LAUNCH, "_target", lambda _, text: text),
        mock.patch.object(jax.ffi, "ffi_call", _call),
        without_cache(),
    ):
        yield
