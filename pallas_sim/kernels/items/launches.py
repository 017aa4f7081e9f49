"""From an item and its arrays to a call of compiled code, which comes from the disk cache if it can."""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache.entries import Entry, key_of, settings
from pallas_sim.kernels.cache.trust import Unkeyable
from pallas_sim.kernels.compiler.pipeline import Compiled, Form, Signature, compile_items, instantiate
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.targets import backends
from pallas_sim.kernels.targets.backends import Options


@dataclasses.dataclass(frozen=True)
class Launch:
    item: Item
    signature: Signature
    options: Options
    platform: str
    args: Sequence[Any]

    def __call__(self, backend: str) -> list[Any]:
        return self._on_cpu() if backend == "cpu" else self._through_pallas(backend)

    def _entry(self, *parts: Any) -> Entry:
        try:
            key = key_of(self.item.key, self.options, self.platform, settings(), *parts)
        except Unkeyable as problem:
            return Entry(self.options.name, "launch", None, f"it {problem}")
        return Entry(self.options.name, "launch", key)

    def _compile(self, choose_lanes: Any, sums_in_order: bool = False) -> Compiled:
        name, jaxpr = self.options.name, self.item.jaxpr
        return compile_items(name, jaxpr, self.signature, self.platform, choose_lanes, sums_in_order)

    def _on_cpu(self) -> list[Any]:
        """The entry holds for any number of items."""
        from pallas_sim.kernels.targets import cpu

        shared = [x for x, layout in zip(self.args, self.signature.inputs) if layout is None]

        def operands(form: Form, extras: list[Any]) -> Any:
            parts = cpu.parts_of_sums(form, self.signature)
            return instantiate(self.options.name, form, self.signature, [*self.args, *extras], parts)

        def reuse(notes: Any, hoisted: bytes) -> list[Any]:
            code = cpu.loaded(self.options.name, cpu.Code(*notes["code"]))
            tables = [np.frombuffer(base64.b64decode(data), dtype) for dtype, data in notes["tables"]]
            extras = compat.call_module(hoisted, notes["hoisted"], shared) if hoisted else []
            return cpu.call(code, *operands(Form(*notes["form"]), extras + tables))

        entry = self._entry(dataclasses.replace(self.signature, count=0), cpu.host())
        if (found := entry.load(reuse)) is not None:
            return found
        compiled = self._compile(
            functools.partial(cpu.choose_lanes, width=self.options.width), sums_in_order=True
        )
        keeps = entry.key and compiled.hoists
        module, types = compat.lower_module(compiled.hoisted, shared, self.platform) if keeps else (None, [])
        extras = compat.call_module(module, types, shared) if module else compiled.hoisted(*shared)
        kernel, inputs = operands(compiled.form, extras + compiled.tables)
        code = cpu.generate(compiled.complete(kernel), inputs)
        tables = [(x.dtype.name, base64.b64encode(x.tobytes()).decode()) for x in compiled.tables]
        notes = {"code": code, "form": compiled.form, "tables": tables, "hoisted": types}
        entry.save(notes if module or not compiled.hoists else None, module or b"")
        return cpu.call(code, kernel, inputs)

    def _through_pallas(self, backend: str) -> list[Any]:
        """The entry is the lowered call, for one number of items."""

        def run(*args: Any) -> list[Any]:
            compiled = self._compile(lambda *_: backends.gpu_lanes(self.platform))
            shared = [x for x, layout in zip(args, self.signature.inputs) if layout is None]
            arrays = [*args, *compiled.hoisted(*shared), *compiled.tables]
            kernel, inputs = instantiate(self.options.name, compiled.form, self.signature, arrays, 1)
            return backends.launch(backend, self.platform, compiled.complete(kernel), inputs)

        entry = self._entry(self.signature, compat.described_devices())
        if (
            found := entry.load(lambda types, module: compat.call_module(module, types, self.args))
        ) is not None:
            return found
        module, types = compat.lower_module(run, self.args, self.platform) if entry.key else (None, [])
        results = compat.call_module(module, types, self.args) if module else run(*self.args)
        entry.save(types if module else None, module or b"")
        return results
