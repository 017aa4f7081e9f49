"""Two real processes of two devices each, on loopback."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[3]


@pytest.mark.parametrize("jobs", ["batch slabs saved", pytest.param("local_grains", marks=pytest.mark.slow)])
def test_two_processes_give_what_one_device_gives(jobs, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "tests.particles.slabs.host", str(probe.getsockname()[1])]
    logs = [tmp_path / f"{k}.log" for k in range(2)]
    hosts, env = [], os.environ | {"SHARED_FOLDER": str(tmp_path)}
    try:
        for k, log in enumerate(logs):
            with log.open("w") as out:
                hosts.append(
                    subprocess.Popen(
                        [*command, str(k), *jobs.split()], cwd=ROOT, env=env, stdout=out, stderr=out
                    )
                )
        for host, log in zip(hosts, logs):
            assert host.wait(timeout=600) == 0, "\n".join(log.read_text()[-3000:] for log in logs)
            assert all(f"{job} agrees" in log.read_text() for job in jobs.split())
    finally:
        for host in hosts:
            host.kill()
