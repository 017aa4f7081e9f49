"""Which back end a kernel gets."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax

from pallas_sim.kernels.base import compat, gc_pause
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.base.flat import WARP, FlatKernel

if TYPE_CHECKING:
    from pallas_sim.kernels.targets.cpu.machine import Processor

BACKENDS = ("auto", "cpu", "triton", "mosaic_gpu", "interpret", "xla")
_NATIVE = {"cpu": ("cpu",), "cuda": ("mosaic_gpu", "triton"), "rocm": ("triton",)}  # the preferred one first
GET_TRITON = "this JAX has no Triton; pip install 'pallas-sim[triton]' brings one that has"

# Part of jit's cache key, so a function traced under one back end is traced again under another.
_ambient = jax.make_user_context("auto")
width = jax.make_user_context(1)  # the `Options.width` of the kernels that are called inside
cooperates = jax.make_user_context(False)  # and their `Options.cooperates`


class FallbackWarning(UserWarning):
    """A kernel with backend="auto" runs under plain XLA, which is slower."""


def check_backend(name: str) -> None:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(map(repr, BACKENDS))}")


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Within this context, kernels left at backend="auto" use `name`, the built-in ones included.

    Args:
        name: one of "auto", "cpu", "mosaic_gpu", "triton", "interpret" and "xla".
    """
    check_backend(name)
    with _ambient(name):
        yield


def requested(name: str) -> str:
    """The back end that is asked for now, while tracing."""
    return _ambient.value if name == "auto" else name


def is_on_cpu() -> bool:
    return requested("auto") in ("auto", "cpu") and jax.default_backend() == "cpu"


def has_warps() -> bool:
    """Whether kernels now get a GPU's form."""
    chosen = requested("auto")
    return jax.default_backend() == "gpu" if chosen == "auto" else chosen not in ("cpu", "xla")


@dataclasses.dataclass(frozen=True)
class Options:
    name: str  # of the kernel
    backend: str
    may_fall_back: bool = True
    width: float = 1  # of a block on a CPU, in vector registers
    cooperates: bool = False  # whether a warp takes over each item where `cooperative.together` allows it


@gc_pause.paused()
def run(options: Options, platform: str, launch_on: Callable[[str], list[Any]]) -> list[Any] | None:
    """Calls `launch_on(backend)` while lowering for a platform. None means: use XLA instead."""
    usable = [name for name in _NATIVE.get(platform, ()) if name != "triton" or compat.has_triton()]
    native = usable[0] if usable else "xla"
    chosen = native if options.backend == "auto" else options.backend
    lacks_triton = "triton" in _NATIVE.get(platform, ()) and "triton" not in usable
    if chosen not in (native, *usable, "interpret"):
        why = (
            f"because {GET_TRITON}"
            if lacks_triton and chosen == "triton"
            else f"on the platform {platform!r}"
        )
        raise ValueError(
            f"backend={chosen!r} cannot run {why}; use 'auto', which here means "
            f"{native!r}, or 'interpret', which runs the GPU's kernel anywhere"
        )
    if chosen == "xla":
        problem = f"there are no kernels for the platform {platform!r}, so XLA runs them"
        warnings.warn(f"{problem}: {GET_TRITON}" if lacks_triton else problem, FallbackWarning, stacklevel=1)
        return None
    try:
        return launch_on(chosen)
    except Unsupported as error:
        refuse_or_warn(error, options, chosen)
    return None


def gpu_lanes(platform: str) -> int:
    """One item for each thread of a warp, so that a thread only ever reads its own scratch memory."""
    return 2 * WARP if platform == "rocm" else WARP


def launch(backend: str, platform: str, kernel: FlatKernel, inputs: Sequence[Any]) -> list[Any]:
    # All are imported late: LLVM and Pallas load with the first kernel, not with the package.
    if backend == "cpu":
        from pallas_sim.kernels.targets import cpu

        return cpu.launch(kernel, inputs)
    if backend == "mosaic_gpu":
        from pallas_sim.kernels.targets import mosaic

        return mosaic.launch(kernel, inputs)
    from pallas_sim.kernels.targets.triton import launch as pallas

    return pallas.launch(kernel, inputs, None if backend == "interpret" else platform)


def refuse_or_warn(error: Unsupported, options: Options, chosen: str) -> None:
    """Returns only if the kernel may run under XLA instead."""
    problem = f"the kernel {options.name} cannot be compiled for backend={chosen!r}: it uses {error}"
    if options.backend != "auto" or not options.may_fall_back:
        raise NotImplementedError(f"{problem}. Do without it, or run under ps.backend('xla').") from None
    message = f"{problem}. It runs under XLA instead, which is slower; backend='xla' silences this warning."
    warnings.warn(message, FallbackWarning, stacklevel=1)


def host_processor() -> "Processor":
    from pallas_sim.kernels.targets import cpu  # LLVM takes long to import

    return cpu.host()
