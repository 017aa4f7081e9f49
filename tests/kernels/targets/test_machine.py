"""Loading machine code into the process."""

import ctypes
import pathlib

import pytest

from pallas_sim.kernels.targets.cpu import machine

SCALE = "define float @scale(float %x) {{\n %y = fmul float %x, {}.5\n ret float %y\n}}"


def count_maps():
    return len(pathlib.Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.skipif(not machine._can_reserve(machine.host()), reason="pages are reserved on Linux and x86")
def test_thousands_of_kernels_share_a_few_memory_maps_and_keep_their_own_code():
    objects = [machine.compile_object(SCALE.format(k), machine.host(), lambda *_: None) for k in range(3)]
    before = count_maps()
    addresses = [machine.load(objects[k % 3], "scale") for k in range(2000)]
    assert count_maps() - before < 100
    results = [ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(address)(2) for address in addresses]
    assert results == [2 * (k % 3) + 1 for k in range(2000)]
