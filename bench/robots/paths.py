"""rigid.plan_path against OMPL's RRTConnect with MuJoCo as its collision checker, on problems for the Panda.

Both sides search and then shorten, on all cores. OMPL tests an edge at points, so it is timed twice: at its
default spacing, at which many of its paths collide, and at the widest spacing at which nearly all are free.
Its range is the fastest of several, on other problems.
"""

import argparse
import functools
import multiprocessing
import warnings

import jax
import numpy as np

from bench import common
from bench.robots import path_peer
from bench.robots.path_problems import ARM, make_model, make_problems
from pallas_sim import rigid

RANGES = (0.35, 0.5, 0.7, 1.0, 1.5, 2.6)  # rad; the last is OMPL's default
RESOLUTIONS = (0.01, 0.005, 0.002, 0.001, 0.0005)
STRIDE = 0.005  # rad between the points at which MuJoCo checks a path
SOUND = 0.98  # the share of OMPL's paths that must pass that check


def _is_free(kind, problem, path):
    checker = path_peer.CHECKERS[kind]
    checker.set_scene(problem)
    has_ends = np.allclose(path[[0, -1], :ARM], [problem.start[:ARM], problem.goal[:ARM]], rtol=0, atol=1e-6)
    low, high = checker.model.jnt_range[:ARM].T
    in_range = ((path[:, :ARM] >= low[None] - 1e-6) & (path[:, :ARM] <= high[None] + 1e-6)).all()
    return bool(has_ends and in_range and checker.is_path_free(path, STRIDE))


class Peer:
    """OMPL and MuJoCo's check on one set of problems, with a process on each core."""

    def __init__(self, pool, kind, problems):
        self.pool, self.kind = pool, kind
        self.problems = [problems.one(k) for k in range(len(problems.start))]

    def solve(self, settings):
        return self.pool.map(functools.partial(path_peer.solve, self.kind, settings), self.problems, 4)

    def are_free(self, paths):
        """For those paths that are not None."""
        cases = [
            (self.kind, problem, path) for problem, path in zip(self.problems, paths) if path is not None
        ]
        return np.array(self.pool.starmap(_is_free, cases))

    def fastest(self, resolution):
        choices = [path_peer.Settings(range=x, resolution=resolution) for x in RANGES]
        return min(choices, key=lambda settings: sum(answer.seconds for answer in self.solve(settings)))

    def widest_sound_resolution(self):
        for resolution in RESOLUTIONS:
            if self.are_free(self.solve_paths(path_peer.Settings(1.0, resolution))).mean() >= SOUND:
                break
        return resolution

    def solve_paths(self, settings):
        return [answer.path for answer in self.solve(settings)]


def our_planner(model, problems):
    """The seconds that compiling takes, and the call."""
    system = rigid.load(model)
    state = rigid.make_state(system, len(problems.start))
    state = state.replace(qpos=problems.start, mocap_pos=problems.mocap_pos, mocap_quat=problems.mocap_quat)
    args = jax.device_put((state, problems.goal, system, jax.random.key(0)))

    def plan(state, goal, system, key):
        return rigid.plan_path(state, goal, system, key=key, joints=range(ARM))

    seconds, run = common.compiled(plan, *args)
    return seconds, lambda: run(*args)


def mean_length(paths):
    legs = (np.diff(x[:, :ARM], axis=0) for x in paths if x is not None)
    return float(np.mean([np.linalg.norm(x, axis=1).sum() for x in legs]))


def compare(pool, kind, model, args):
    trial = Peer(pool, kind, make_problems(kind, model, args.count // 8, args.seed + 1))
    resolutions = dict.fromkeys((RESOLUTIONS[0], trial.widest_sound_resolution()))
    settings = {
        f"OMPL, resolution {x.resolution:g}, range {x.range:g}": x for x in map(trial.fastest, resolutions)
    }
    problems = make_problems(kind, model, args.count, args.seed)
    peer, (compile_seconds, ours) = Peer(pool, kind, problems), our_planner(model, problems)

    plan = jax.device_get(ours())
    paths = {name: peer.solve_paths(x) for name, x in settings.items()}
    paths["plan_path"] = [qpos[:count] if count else None for qpos, count in zip(plan.qpos, plan.count)]
    free = {name: peer.are_free(x) for name, x in paths.items()}
    solved = {name: np.array([path is not None for path in x]) for name, x in paths.items()}
    common.require_close(f"{kind}: our paths that MuJoCo rejects", (~free["plan_path"]).sum(), 0, 0)
    by_peer = np.any([solved[name] for name in settings], axis=0)
    common.target(
        f"{kind}: % solved of those that OMPL solves", 100 * plan.found[by_peer].mean(), at_least=98
    )

    runs = {name: functools.partial(peer.solve, x) for name, x in settings.items()}
    timings = common.interleave(runs | {"plan_path": ours}, args.rounds)
    rows = [
        [
            name,
            int(solved[name].sum()),
            int((~free[name]).sum()),
            mean_length(paths[name]),
            x,
            args.count / x.seconds,
        ]
        for name, x in timings.items()
    ]
    common.print_table([kind, "Solved", "Collide", "Length, rad", "Seconds (range)", "Problems/s"], rows)
    for name in settings:
        common.target(
            f"{kind}: speed-up over {name}", timings["plan_path"].speedup(timings[name]), at_least=10
        )
    print(f"{kind}: compiling took {compile_seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["shelf", "table"])
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "panda.urdf")  # it has tags for other simulators
    models = {kind: make_model(kind) for kind in args.kinds}
    print(common.hardware())
    with multiprocessing.get_context("spawn").Pool(
        common.cores(), path_peer.start_process, (models,)
    ) as pool:
        for kind, model in models.items():
            compare(pool, kind, model, args)


if __name__ == "__main__":
    main()
