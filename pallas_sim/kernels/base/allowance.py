"""The cores and the memory that this process may use, within any limits of its container or its job."""

import contextlib
import functools
import math
import os
import pathlib
from collections.abc import Iterator

_ROOT = pathlib.Path("/")


def _control_groups(controller: str) -> Iterator[pathlib.Path]:
    """The folders of this process's group and of all above it, any of which may set a limit."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 has one tree for all
                group = pathlib.PurePosixPath(path.lstrip("/"))
                tree = _ROOT / "sys/fs/cgroup" / controllers
                yield from (tree / folder for folder in (group, *group.parents))


def _numbers(*files: pathlib.Path) -> list[int]:
    """Empty for a file that is absent, or that says there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if min(numbers, default=0) > 0 else []


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def _cpu_quotas() -> Iterator[int]:
    for group in _control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if numbers := _numbers(*(group / name for name in files)):
                quota, period = numbers
                yield math.ceil(quota / period)


@functools.cache
def thread_count() -> int:
    """The most threads for a kernel. XLA sizes its pool by the same variables, but sees no quota."""
    if asked := _setting("PJRT_NPROC") or _setting("NPROC"):
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_quotas(), _setting("SLURM_CPUS_ON_NODE") or cores])


def _slurm_memory() -> float:
    """Some clusters enforce it by watching the job, with no control group."""
    per_cpu, cpus = _setting("SLURM_MEM_PER_CPU"), _setting("SLURM_CPUS_ON_NODE")
    megabytes = _setting("SLURM_MEM_PER_NODE") or (per_cpu and cpus and per_cpu * cpus)
    return 2**20 * (megabytes or math.inf)


def host_memory() -> float:
    """In bytes."""
    limits = [_slurm_memory()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)
