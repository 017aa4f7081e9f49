"""LLVM itself: the processor to compile for, the optimiser, and loading machine code into this process."""

import functools
import mmap
import os
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from pallas_sim.kernels.targets.cpu import masks
from pallas_sim.kernels.targets.cpu.symbols import imported_symbols

_LONG_PROGRAM = 6000  # instructions: beyond this the full optimiser costs far more time than it gains
_RESERVE = 2**20  # bytes of address space that are taken at a time, for code and for its constants

_X86_LEVELS = {
    "SSE4_2": ("x86-64-v2", "+sse2,+sse4.2"),
    "AVX": ("sandybridge", "+sse2,+sse4.2,+avx"),
    "AVX2": ("haswell", "+sse2,+sse4.2,+avx,+avx2,+fma"),
}

# To align a section, LLVM maps that much more than it needs. It then puts later sections into the rest.
_RESERVATION = f"""
@constants = constant i8 0, align {_RESERVE}
define void @code() nounwind align {_RESERVE} {{
  ret void
}}
"""

_lock = threading.RLock()


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        enabled = self.features.split(",")
        return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    @property
    def system(self) -> str:
        return next((name for name in ("linux", "windows", "apple") if name in self.triple), "other")

    @property
    def has_fma(self) -> bool:
        return "+fma" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them, and the processor's name then implies them
        features = ""
    return _capped(Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features))


def _capped(processor: Processor) -> Processor:
    """Kernels keep to the instructions that XLA's own code is held to."""
    asked = re.findall(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    name, features = _X86_LEVELS.get(asked[-1].upper() if asked else "", ("", ""))
    is_lower = name and set(features.split(",")) <= set(processor.features.split(","))
    return Processor(processor.triple, name, features) if is_lower else processor


def _target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=2, codemodel="jitdefault", jit=True
    )


def compile_object(
    text: str, processor: Processor, report: Callable[[str, Callable[[], object]], None]
) -> bytes:
    with _lock:
        machine = _target_machine(processor)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
        if text.count("\n") > _LONG_PROGRAM:
            passes = llvm.create_new_module_pass_manager()
            passes.add_aggressive_dce_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
        else:
            passes = builder.getModulePassManager()
        passes.run(module, builder)
        if processor.triple.startswith("x86") and processor.vector_bytes < 64:
            widened = masks.widened(str(module), processor.vector_bytes)
            module = llvm.parse_assembly(widened, llvm.create_context())
        report("optimise", lambda: module)
        report("assemble", lambda: machine.emit_assembly(module.clone()))
        return machine.emit_object(module)


def _can_reserve(processor: Processor) -> bool:
    """On Arm, llvmlite places each object by itself, and aborts at so large an alignment."""
    return processor.system == "linux" and processor.triple.startswith("x86_64")


class _Linker:
    """Holds all loaded code for good, since a compiled XLA program may call it at any later time.

    Linux allows a process some 65,000 memory maps. Left alone, LLVM would take two for each kernel.
    """

    def __init__(self) -> None:
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
        self.room = 0

    def add(self, code: bytes) -> None:
        # LLVM would leave such a call pointing nowhere, and the process would crash in the kernel.
        if missing := [name for name in imported_symbols(code) if not llvm.address_of_symbol(name)]:
            raise OSError(
                f"a kernel's machine code calls {', '.join(missing)}, which this process does not have. "
                "Run under ps.backend('xla'), and report this with the output of `pallas-sim doctor`."
            )
        size = -(-len(code) // mmap.PAGESIZE) * mmap.PAGESIZE
        if self.room < size < _RESERVE and _can_reserve(host()):
            self._link(_target_machine(host()).emit_object(llvm.parse_assembly(_RESERVATION)))
            self.room = _RESERVE - mmap.PAGESIZE
        self.room -= size
        self._link(code)

    def _link(self, code: bytes) -> None:
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()


_linker = functools.cache(_Linker)


def load(code: bytes, symbol: str) -> int:
    """Links object code into the process, and returns the address of one of its functions."""
    with _lock:
        _linker().add(code)
        return _linker().engine.get_function_address(symbol)  # the latest definition of that name


def export(symbol: str, address: int) -> None:
    """Lets code that is loaded later call a function by name."""
    llvm.add_symbol(symbol, address)
