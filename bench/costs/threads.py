"""Two threads against one, with both cores free and with one of them taken by another process. Linux only.

XLA starts a thread for each core that the process may use, so each count has a process of its own.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import subprocess
import sys

from bench import common
from bench.grains import chute
from bench.robots import rigid as robots
from pallas_sim import particles
from pallas_sim.rigid.loading.mjcf import read_model

worker = {}  # what a worker process keeps between calls


def robot():
    model = read_model(robots.ROBOTS[robots.FIRST])
    return robots.our_run(model, robots.controls(model, 1024, 100), "float32")[1]


def flow():
    state, system = chute.make_chute(particles.read(chute.DATA))
    return lambda: particles.step(state, system, 1000)


WORK = {robots.FIRST: robot} | ({"chute": flow} if chute.DATA.exists() else {})


def start(name):
    worker["run"] = WORK[name]()
    run()


def run():
    return common.Seconds(common.timed(worker["run"])[0])


@contextlib.contextmanager
def confined(cores):
    """Processes that start inside may use only these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextlib.contextmanager
def taken(core):
    with confined({core}):
        hog = subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        )
    with hog:
        try:
            hog.stdout.readline()
            yield
        finally:
            hog.kill()


def race(name, rounds=5):
    cores, spawn = sorted(os.sched_getaffinity(0))[:2], multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        one, other, two = (
            stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, spawn)) for _ in range(3)
        )
        started = []
        for pool, own in ((one, cores[:1]), (other, cores[1:]), (two, cores)):
            with confined(own):
                started.append(pool.submit(start, name))
        for future in started:
            future.result()

        def crowded():
            with taken(cores[1]):
                return two.submit(run).result()

        def apart():
            """The most that two threads could gain: virtual cores may share a real one."""
            futures = [pool.submit(run) for pool in (one, other)]
            return common.Seconds(1 / sum(1 / future.result() for future in futures))

        runs = {"1 thread": lambda: one.submit(run).result(), "2 threads": lambda: two.submit(run).result()}
        return common.interleave(runs | {"2 processes": apart, "2 threads, one core taken": crowded}, rounds)


def main():
    print(common.hardware())
    for name in WORK:
        timings = race(name)
        rows = [[label, timing, timing.speedup(timings["1 thread"])] for label, timing in timings.items()]
        common.print_table([name, "Seconds (range)", "Speed-up"], rows)


if __name__ == "__main__":
    main()
