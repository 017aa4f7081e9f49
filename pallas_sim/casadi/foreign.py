"""PyTorch and CuPy arrays, which enter and leave through DLPack.

The protocol makes the consumer's stream wait for the producer's, so neither side synchronises by hand.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY_TYPES = {"torch": "Tensor", "cupy": "ndarray"}


def library_of(x: Any) -> str | None:
    """Neither library is imported here: whoever holds one of its arrays has imported it."""
    for name, array_type in _ARRAY_TYPES.items():
        if isinstance(x, getattr(sys.modules.get(name), array_type, ())):
            return name
    return None


def to_jax(x: Any) -> jax.Array:
    """Shares the memory if that is contiguous and aligned as XLA needs, and copies it otherwise."""
    if library_of(x) == "torch":
        return jnp.from_dlpack(x.detach().resolve_conj().resolve_neg().contiguous())
    return jnp.from_dlpack(x if x.flags.c_contiguous else x.copy(order="C"))


class Bridge:
    """Calls a JAX function that returns a tuple of arrays, on arrays of another library."""

    def __init__(self, f: Callable[..., Sequence[jax.Array]]) -> None:
        self.f = f
        self._pullbacks: dict[tuple[int, tuple[int, ...]], Bridge] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        libraries = {library_of(x) for x in args} - {None}
        if len(libraries) > 1:
            raise TypeError("one call cannot mix PyTorch and CuPy arrays; convert some with from_dlpack")
        if len(devices := {str(x.device) for x in args if library_of(x)}) > 1:
            raise ValueError(f"the inputs are on the devices {sorted(devices)}; move them to one")
        return _autograd_function().apply(self, *args) if libraries == {"torch"} else self.run(args)

    def run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The foreign arrays set the precision, whatever jax_enable_x64 says."""
        theirs = [x for x in args if library_of(x)]
        library = sys.modules[library_of(theirs[0]) or ""]
        with jax.enable_x64(any(str(x.dtype).endswith("float64") for x in theirs)):
            results = self.f(*(to_jax(x) if library_of(x) else x for x in args))
        return tuple(library.from_dlpack(y) for y in results)

    def pullback(self, arity: int, moving: tuple[int, ...]) -> "Bridge":
        """From the inputs and the outputs' gradients to the gradients of the `moving` inputs."""

        def gradients(*args: Any) -> Sequence[jax.Array]:
            def partial(*values: jax.Array) -> Sequence[jax.Array]:
                given = dict(enumerate(args[:arity])) | dict(zip(moving, values))
                return self.f(*given.values())

            return jax.vjp(partial, *(args[k] for k in moving))[1](args[arity:])

        return self._pullbacks.setdefault((arity, moving), Bridge(jax.jit(gradients)))


@functools.cache
def _autograd_function() -> Any:
    torch = sys.modules["torch"]

    def forward(bridge: Bridge, *args: Any) -> tuple[Any, ...]:
        return bridge.run(args)

    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.bridge, *args = inputs
        # Autograd notices if a tensor changes before the backward pass. A NumPy array has to be copied.
        context.others = [None if library_of(x) else np.copy(x) if type(x) is np.ndarray else x for x in args]
        context.save_for_backward(*(x if library_of(x) else None for x in args))

    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        args = [other if x is None else x for x, other in zip(context.saved_tensors, context.others)]
        moving = tuple(k for k, needed in enumerate(context.needs_input_grad[1:]) if needed)
        found = dict(zip(moving, context.bridge.pullback(len(args), moving)(*args, *gradients)))
        return None, *map(found.get, range(len(args)))

    methods = {f.__name__: staticmethod(f) for f in (forward, setup_context, backward)}  # type: ignore[arg-type]
    return type("CasadiKernel", (torch.autograd.Function,), methods)
