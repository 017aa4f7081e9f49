"""What a piece of compiled Python says, and which outside names it reads."""

import dis
import functools
import types
from typing import Any, NamedTuple

# With these, code has an effect, reads what its names do not show, or acts otherwise in each process.
_DOUBTFUL = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"), "changes {}"),
    **dict.fromkeys(("LOAD_BUILD_CLASS", "LOAD_NAME"), "defines a class"),
    "IMPORT_NAME": "imports {}",
    "BUILD_SET": "makes a set",
}
_REFLECTION = ("__", "gi_", "cr_", "ag_", "tb_")  # how the names of the interpreter's own attributes start


class Read(NamedTuple):
    is_global: bool  # or else enclosed
    name: str
    attributes: tuple[str, ...] = ()  # taken of it at once, one of the other


def content(code: types.CodeType) -> tuple[Any, ...]:
    """All but the file, the line numbers and the name of the enclosing scope."""
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0x2AF
    return code.co_code, code.co_exceptiontable, repr((names, counts)), code.co_consts


@functools.lru_cache(maxsize=4096)
def scan(code: types.CodeType) -> tuple[list[Read], list[str]]:
    """What the code and its inner functions read, and any reasons to doubt that this is all that they do."""
    reads: list[Read] = []
    doubts, following = [], False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        is_enclosed = operation.endswith("_DEREF") and name in code.co_freevars
        if operation in _DOUBTFUL or (is_enclosed and operation != "LOAD_DEREF"):
            doubts.append(_DOUBTFUL.get(operation, "changes {}").format(name))
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            doubts += [f"reads {name}"] if name.startswith(_REFLECTION) else []
            if following:
                reads[-1] = reads[-1]._replace(attributes=(*reads[-1].attributes, name))
        elif operation != "EXTENDED_ARG":
            following = is_enclosed or operation == "LOAD_GLOBAL"
            reads += [Read(not is_enclosed, name)] if following else []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_reads, inner_doubts = scan(inner)
            reads += [read for read in inner_reads if read.is_global or read.name in code.co_freevars]
            doubts += inner_doubts
    return sorted(set(reads)), doubts
