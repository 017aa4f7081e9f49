"""What a piece of compiled Python says, and which outside names it reads."""

import dis
import functools
import itertools
import types
from typing import Any

from pallas_sim.kernels.cache.trust import Unkeyable

_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ENCLOSED = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_REFLECTION = {"__builtins__", "__globals__", "__subclasses__", "__module__", "__code__", "f_globals"}

Read = tuple[bool, tuple[str, ...]]  # whether the name is global; then that name, and attributes taken of it


def content(code: types.CodeType) -> tuple[Any, ...]:
    """All but the file, the line numbers and the name of the enclosing scope."""
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0x2AF
    return code.co_code, code.co_exceptiontable, repr((names, counts)), _constants(code)


def _constants(code: types.CodeType) -> tuple[Any, ...]:
    """A set that only serves `in` tests is sorted, since its order differs from process to process."""
    if not any(isinstance(x, frozenset) for x in code.co_consts):
        return code.co_consts
    pairs = itertools.pairwise(dis.get_instructions(code))
    iterated = {id(this.argval) for this, following in pairs if following.opname != "CONTAINS_OP"}
    return tuple(
        sorted(map(repr, x)) if isinstance(x, frozenset) and id(x) not in iterated else x
        for x in code.co_consts
    )


@functools.lru_cache(maxsize=4096)
def reads(code: types.CodeType) -> tuple[Read, ...]:
    """With those of the functions and classes that it defines."""
    found: list[Read] = []
    following = False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
            raise Unkeyable(f"{'imports' if name == 'IMPORT_NAME' else 'assigns'} {value} in {code.co_name}")
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            if value in _REFLECTION:
                raise Unkeyable(f"reads {value} in {code.co_name}")
            if following:
                found[-1] = found[-1][0], (*found[-1][1], value)
        elif name != "EXTENDED_ARG":
            following = name in _GLOBAL or (name in _ENCLOSED and value in code.co_freevars)
            found += [(name in _GLOBAL, (value,))] if following else []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += [read for read in reads(inner) if read[0] or read[1][0] in code.co_freevars]
    return tuple(sorted(set(found)))
