"""A state's arrays as NumPy's or PyTorch's, in the same memory."""

from typing import Any

import jax
import numpy as np

from pallas_sim import kernels
from pallas_sim.health import on_host


def to_numpy(tree: Any) -> Any:
    """Turns the JAX arrays of a state, or of any pytree, into NumPy arrays.

    Args:
        tree: any pytree. Random keys become their raw bits, and leaves that are not JAX arrays are kept.

    Returns:
        The same structure with read-only NumPy arrays. They share the memory of arrays that are on one CPU
        device, and are copies of the others.
    """
    return jax.tree.map(lambda x: on_host(_plain(x)) if isinstance(x, jax.Array) else x, tree)


def to_torch(tree: Any) -> Any:
    """Turns the arrays of a state, or of any pytree, into PyTorch tensors.

    Args:
        tree: any pytree. Random keys become their raw bits, and leaves that are not arrays are kept.

    Returns:
        The same structure with tensors that share the arrays' memory, on the same device. Clone a tensor
        before writing to it, because JAX assumes that its arrays never change. An array that is spread over
        several devices is gathered first.
    """
    try:
        import torch
    except ImportError as error:
        raise ImportError("ps.to_torch needs PyTorch; install it with: pip install torch") from error

    def tensor(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return torch.as_tensor(x if x.flags.writeable else x.copy())
        if not isinstance(x, jax.Array):
            return x
        x = _plain(x)
        return torch.from_dlpack(x if len(x.sharding.device_set) == 1 else jax.device_put(on_host(x)))

    return jax.tree.map(tensor, tree)


def _plain(x: jax.Array) -> jax.Array:
    if isinstance(x, jax.core.Tracer):
        raise TypeError("only results can be converted; do it outside jit, grad and vmap")
    return jax.random.key_data(x) if kernels.is_key(x.dtype) else x
