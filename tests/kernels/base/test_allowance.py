"""Limits as Docker, Kubernetes and Slurm set them, in a folder that stands in for the root."""

import os

import pytest

from pallas_sim.kernels.base import allowance

GIB = 2**30
JOB = "system.slice/slurmstepd.scope/job_7"
MACHINES = {
    "no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 128, 512 * GIB),
    "container": ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 3, GIB),
    "job": (
        f"0::/{JOB}/step_0/task_0",
        {f"{JOB}/memory.max": 2 * GIB, f"{JOB}/step_0/memory.max": "max", f"{JOB}/cpu.max": "800000 100000"},
        8,
        2 * GIB,
    ),
    "version 1": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/docker/unseen\n1:name=systemd:/",
        {
            "memory/slurm/job_7/memory.limit_in_bytes": 3 * GIB,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        4,
        3 * GIB,
    ),
    "version 1, no quota": (
        "3:cpu:/",
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1},
        128,
        512 * GIB,
    ),
}


@pytest.fixture(autouse=True)
def large_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SLURM_") or name.endswith("NPROC")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(allowance, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 512, "SC_PAGE_SIZE": GIB}.get, raising=False)


def limits():
    return allowance.thread_count.__wrapped__(), allowance.host_memory()


@pytest.mark.parametrize("name", MACHINES)
def test_control_groups(name, tmp_path):
    groups, files, threads, memory = MACHINES[name]
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in contents.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert limits() == (threads, memory)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "4096", "SLURM_CPUS_ON_NODE": "6"}, (6, 4 * GIB)),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"}, (6, 6 * GIB)),
        ({"SLURM_MEM_PER_NODE": "0"}, (128, 512 * GIB)),
        ({"PJRT_NPROC": "12", "SLURM_CPUS_ON_NODE": "6"}, (12, 512 * GIB)),
    ],
)
def test_variables(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert limits() == expected
