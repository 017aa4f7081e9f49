"""Which outside functions a piece of object code calls. llvmlite has no way to ask.

It emits ELF on every system but macOS, Windows included, and always little-endian and for 64 bits.
"""

import struct
from collections.abc import Iterator

# An object names these, but the linker supplies the first, and the second only marks the use of floats.
_NOT_CALLED = {"", "_GLOBAL_OFFSET_TABLE_", "_fltused"}
_SYMBOL_TABLE = 2  # the type of that section in ELF, and of that command in Mach-O


def imported_symbols(code: bytes) -> list[str]:
    names = _undefined_in_elf(code) if code.startswith(b"\x7fELF") else _undefined_in_mach_o(code)
    return sorted(set(names) - _NOT_CALLED)


def _name_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _undefined_in_elf(code: bytes) -> Iterator[str]:
    first, stride, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + k * stride) for k in range(count)]
    for kind, start, size, strings in sections:
        if kind == _SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if not section:
                    yield _name_at(code, sections[strings][1] + name)


def _undefined_in_mach_o(code: bytes) -> Iterator[str]:
    (commands,) = struct.unpack_from("<I", code, 16)
    position = 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, position)
        if kind == _SYMBOL_TABLE:
            start, count, strings = struct.unpack_from("<III", code, position + 8)
            for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
                if not section:
                    yield _name_at(code, strings + name).removeprefix("_")
        position += size
