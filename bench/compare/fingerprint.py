"""What a side of an A/B comparison executes, as hashes that ignore names, comments and source locations."""

import ast
import hashlib
import importlib.metadata
import os
import pathlib
import re
from collections.abc import Iterable, Mapping

import numpy as np

LIBRARIES = ("jax", "jaxlib", "llvmlite")

# These act after lowering. Any other variable counts only through its effect on the program.
RUNTIME_VARIABLES = re.compile(
    r"(XLA|CUDA|OMP|MALLOC|JAX_CPU)_\w+|(PJRT_)?NPROC|LD_PRELOAD|GLIBC_TUNABLES"
    r"|JAX_(DISABLE_MOST_OPTIMIZATIONS|OPTIMIZATION_LEVEL|MEMORY_FITTING_LEVEL)"
)


def canonical_program(text: str) -> str:
    """StableHLO, printed without locations, with the names of its module, functions and kernels removed."""
    text = re.sub(r"^module @\S+", "module", text)
    text = re.sub(r'@"?pallas_sim_[^\s(]*_([0-9a-f]{16,})"?\(', r"@kernel_\1(", text)
    text = re.sub(r'jax\.(result|arg)_info = "[^"]*"', "", text)
    symbol = r'@(?:"[^"]*"|[\w.$-]+)'
    functions = re.findall(rf"func\.func (?:\w+ )?({symbol})", text)
    numbers = {name: f"@{k}" for k, name in enumerate(functions)}
    return re.sub(symbol, lambda found: numbers.get(found[0], found[0]), text)


def _python_code(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)


def _llvm_code(source: str) -> str:
    return " ".join(re.sub(r'("[^"\n]*")|;.*', lambda found: found[1] or "", source).split())


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def fingerprint(
    program: str,
    parameters: Iterable[np.ndarray],
    package: pathlib.Path,
    environment: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """A hash for each thing that decides the speed. `parameters` are run-time values, such as the skin."""
    variables = {
        name: value.split() for name, value in environment.items() if RUNTIME_VARIABLES.fullmatch(name)
    }
    parts = {
        "program": canonical_program(program),
        "parameters": [np.asarray(value).tobytes() for value in parameters],
        "environment": sorted((name, words) for name, words in variables.items() if words),
        "libraries": [importlib.metadata.version(name) for name in LIBRARIES],
    }
    # A kernel's target name covers its LLVM IR, but not how that is optimised or launched.
    for name, code_of in (("runtime.ll", _llvm_code), ("machine.py", _python_code)):
        path = next(package.glob(f"kernels/**/cpu/{name}"), package / name)  # revisions differ in layout
        parts[name] = code_of(path.read_text(encoding="utf-8")) if path.exists() else None
    return {name: _hash(value) for name, value in parts.items()}


def changed(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    """The parts in which two fingerprints differ."""
    return [name for name in a if a[name] != b[name]]
