"""LLVM itself: the processor to compile for, the optimiser, and loading machine code into this process."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

_LONG_PROGRAM = 6000  # instructions: beyond this the full optimiser costs far more time than it gains

_lock = threading.RLock()
_engines: list[llvm.ExecutionEngine] = []  # compiled XLA programs may call their code at any later time


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        enabled = self.features.split(",")
        return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16

    @property
    def has_fma(self) -> bool:
        return "+fma" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them, and the processor's name then implies them
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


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
        report("optimise", lambda: module)
        report("assemble", lambda: machine.emit_assembly(module.clone()))
        return machine.emit_object(module)


def load(code: bytes, symbol: str) -> int:
    """Links object code into the process, and returns the address of one of its functions."""
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(symbol)


def export(symbol: str, address: int) -> None:
    """Lets code that is loaded later call a function by name."""
    llvm.add_symbol(symbol, address)
