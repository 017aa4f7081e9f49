"""The simulator must see the faults that it is trusted to find."""

import numpy as np
import pytest

from tests.kernels.gpu.simulator import Fault, simulate

KERNEL = """
func.func @kernel(%argument: !llvm.ptr) {{
  %out = llvm.addrspacecast %argument : !llvm.ptr to !llvm.ptr<1>
  %t = llvm.call_intrinsic "llvm.nvvm.read.ptx.sreg.tid.x"() : () -> i32
  %one = arith.constant 1 : i32
  %all = arith.constant -1 : i32
  %other = arith.xori %t, %one : i32
  %next = arith.addi %t, %one : i32
  %is_first = arith.cmpi slt, %t, %one : i32
  %own = llvm.getelementptr %out[%t] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32
  llvm.store %t, %own : i32, !llvm.ptr<1>
  {between}
  %there = llvm.getelementptr %out[{index}] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32
  %seen = llvm.load %there : !llvm.ptr<1> -> i32
  {between}
  llvm.store %seen, %own : i32, !llvm.ptr<1>
  func.return
}}
"""
BARRIER = 'llvm.call_intrinsic "llvm.nvvm.bar.warp.sync"(%all) : (i32) -> ()'


def run(index, between):
    out = np.zeros(32, np.uint32)
    simulate(KERNEL.format(index=index, between=between), 1, 32, [out])
    return out


def test_lanes_may_swap_values_between_barriers():
    np.testing.assert_array_equal(run("%other", BARRIER), np.arange(32) ^ 1)


@pytest.mark.parametrize(
    ("index", "between", "message"),
    [
        ("%other", "", "races for element"),
        ("%next", BARRIER, "elements 1 to 32 of 32"),
        ("%other", f"scf.if %is_first {{ {BARRIER} }}", "only part of a warp"),
    ],
)
def test_faults_are_found(index, between, message):
    with pytest.raises(Fault, match=message):
        run(index, between)
