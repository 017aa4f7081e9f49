"""Instructions of an NVIDIA GPU under Triton, spelt as PTX.

Triton's own float32 division and square root are approximate. Its loads and stores would do, but for each
of them it searches the whole kernel for a better layout, in time that grows with the cube of the kernel's
size: 7 minutes for a robot's step. With one lane for each thread there is none to find.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.targets.triton.substitutes import SUBSTITUTES

_instruction = compat.triton_instruction()
_CONSTRAINTS = {"f4": "f", "f8": "d", "i4": "r", "u4": "r", "i8": "l", "u8": "l", "b1": "b"}
_WORD = np.dtype(np.int32)


def takes(dtype: Any, shape: tuple[int, ...]) -> bool:
    return bool(shape) and (dtype.itemsize >= 4 or dtype.kind in "biu")


def _access(
    ref: Any, index: Any, text: str, result: np.dtype, value: Any, mask: Any, before: str = ""
) -> Any:
    """$0 is the result, $1 the address and $2 the value."""
    operands = [x for x in (value, mask) if x is not None]
    guard = "" if mask is None else f"@${1 + len(operands)} "
    kinds = [f"={_CONSTRAINTS[result.str[1:]]}", "l", *(_CONSTRAINTS[x.dtype.str[1:]] for x in operands)]
    return _instruction(
        ref, index, *operands, text=f"{before}{guard}{text};", constraints=",".join(kinds), dtype=result
    )


def _lanes(index: Any, shape: tuple[int, ...]) -> jax.Array:
    return index if np.shape(index) else lax.iota(jnp.int32, shape[0]) + index


def load(
    ref: Any, index: Any, offset: int, shape: tuple[int, ...], mask: Any, is_constant: bool
) -> jax.Array:
    size, is_narrow = ref.dtype.itemsize, ref.dtype.itemsize < 4  # then it passes through a whole register
    text = f"ld.global{'.nc' * is_constant}.{'u' if is_narrow else 'b'}{8 * size} $0, [$1+{offset * size}]"
    clear = "" if mask is None else f"mov.b{8 * max(size, 4)} $0, 0; "
    value = _access(ref, _lanes(index, shape), text, _WORD if is_narrow else ref.dtype, None, mask, clear)
    return value != 0 if ref.dtype == bool else value.astype(ref.dtype)


def store(ref: Any, index: Any, offset: int, value: jax.Array, mask: Any) -> None:
    size, is_narrow = ref.dtype.itemsize, ref.dtype.itemsize < 4
    text = f"st.global.{'u' if is_narrow else 'b'}{8 * size} [$1+{offset * size}], $2"
    _access(ref, _lanes(index, value.shape), text, _WORD, value.astype(_WORD) if is_narrow else value, mask)


def combine(how: str, ref: Any, index: Any, value: jax.Array, mask: Any) -> None:
    """An atomic "add" of integers, or a "peak": floats that are not negative compare as their bits do."""
    whole = lax.bitcast_convert_type(value, f"u{value.dtype.itemsize}")
    text = f"red.global.{'max' if how == 'peak' else how}.u{8 * value.dtype.itemsize} [$1], $2"
    _access(ref, _lanes(index, value.shape), text, _WORD, whole, mask)


def _correctly_rounded(name: str, *operands: Any) -> jax.Array:
    operands = tuple(jnp.broadcast_arrays(*operands))
    if not operands[0].shape:  # Pallas cannot type the result for a scalar
        return lax.reduce_sum(_correctly_rounded(name, *(lax.broadcast(x, (1,)) for x in operands)), (0,))
    registers = ", ".join(f"${k}" for k in range(1 + len(operands)))
    return compat.triton().elementwise_inline_asm(
        f"{name}.rn.f32 {registers};",
        args=operands,
        constraints="=f" + ",f" * len(operands),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(operands[0].shape, np.float32)],
    )[0]


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return _correctly_rounded("div", a, b) if a.dtype == np.float32 else SUBSTITUTES["div"](a, b)


def _sqrt(x: jax.Array) -> jax.Array:
    return _correctly_rounded("sqrt", x) if x.dtype == np.float32 else lax.sqrt(x)


EXACT: dict[str, Callable[..., jax.Array]] = {
    "div": _divide,
    "sqrt": _sqrt,
    "rsqrt": lambda x: _divide(x.dtype.type(1), _sqrt(x)),
}
