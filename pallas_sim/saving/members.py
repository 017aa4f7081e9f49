"""Arrays as .npy members of a zip archive. A sharded one passes through a host's memory shard by shard."""

import struct
import tokenize
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np

from pallas_sim.health import on_host
from pallas_sim.hosts import shared

Array = jax.Array | np.ndarray | np.generic


def pieces(x: Array) -> Iterator[np.ndarray]:
    """Runs of rows that make up `x`. Every host must go through all of them."""
    shape = x.sharding.shard_shape(x.shape) if isinstance(x, jax.Array) else x.shape
    if not isinstance(x, jax.Array) or shape == x.shape or shape[1:] != x.shape[1:]:
        yield on_host(x)
        return
    holders = {index[0].start: device for device, index in x.sharding.devices_indices_map(x.shape).items()}
    local = {shard.device: shard for shard in x.addressable_shards}
    for _, device in sorted(holders.items()):
        data = np.asarray(local[device].data) if device in local else np.zeros(shape, x.dtype)
        yield data if x.is_fully_addressable else shared(data, device in local)


def write(archive: zipfile.ZipFile, name: str, x: Array) -> None:
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        write_array(member, x)


def write_array(file: IO[bytes], x: Array) -> None:
    write_header(file, x.shape, x.dtype)
    for piece in pieces(x):
        file.write(as_bytes(piece))


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    layout = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, layout)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the array is transposed, and the dtype."""
    np.lib.format.read_magic(file)
    try:
        shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
    except (SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"an array's header makes no sense: {error}") from None
    if dtype.hasobject:
        raise ValueError("an array holds Python objects")
    return shape, is_transposed, dtype


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """As `read_header` gives it back, which for one such as bfloat16 is only so many bytes."""
    return np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(dtype))


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ravel(array).view(np.uint8).data


def read(archive: zipfile.ZipFile, name: str, mapped: bool) -> np.ndarray:
    """Either way the member is read to its end, where its checksum is tested."""
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as member:
        shape, is_transposed, dtype = read_header(member)
        start = member.tell()
        if start + dtype.itemsize * np.prod(shape, dtype=object) != info.file_size:
            raise ValueError(f"{name} is not the array that it claims to be")
        if not mapped or is_transposed or info.compress_type != zipfile.ZIP_STORED or 0 in shape:
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
        while member.read(2**24):
            pass
    file: Any = archive.fp
    file.seek(info.header_offset + 26)  # to the lengths of the two fields that precede the member's data
    offset = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + start
    return np.memmap(file, dtype, "r", offset, shape)
