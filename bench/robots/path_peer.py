"""OMPL's RRTConnect with MuJoCo as its collision checker, in one process of a pool."""

import time
from typing import NamedTuple

import numpy as np
from ompl import base, geometric, util

from bench.robots.path_problems import ARM, Checker

CHECKERS = {}


class Settings(NamedTuple):
    range: float  # the longest edge, in rad
    resolution: float  # between the tests of an edge, as a part of the space's diagonal; by default 0.01
    seconds: float = 5.0  # after which a problem counts as unsolved


class Answer(NamedTuple):
    path: np.ndarray | None  # (waypoints, ARM)
    seconds: float
    checks: int


def start_process(models):
    util.setLogLevel(util.LogLevel.LOG_NONE)
    util.RNG.setSeed(1)
    CHECKERS.update({kind: Checker(model) for kind, model in models.items()})


def _space(model):
    space, bounds = base.RealVectorStateSpace(ARM), base.RealVectorBounds(ARM)
    for k, (low, high) in enumerate(model.jnt_range[:ARM]):
        bounds.setLow(k, low - 1e-6)  # the problems are rounded to float32
        bounds.setHigh(k, high + 1e-6)
    space.setBounds(bounds)
    return space


def solve(kind, settings, problem):
    began, checker, checks = time.process_time(), CHECKERS[kind], 0
    checker.set_scene(problem)

    def is_valid(state):
        nonlocal checks
        checks += 1
        return checker.is_free(state[0:ARM])

    space = _space(checker.model)
    setup = geometric.SimpleSetup(space)
    setup.setStateValidityChecker(is_valid)
    information = setup.getSpaceInformation()
    information.setStateValidityCheckingResolution(settings.resolution)
    start, goal = space.allocState(), space.allocState()
    start[0:ARM], goal[0:ARM] = problem.start[:ARM].tolist(), problem.goal[:ARM].tolist()
    setup.setStartAndGoalStates(start, goal)
    planner = geometric.RRTConnect(information)
    planner.setRange(settings.range)
    setup.setPlanner(planner)
    setup.solve(settings.seconds)
    if not setup.haveExactSolutionPath():
        return Answer(path=None, seconds=time.process_time() - began, checks=checks)
    path = setup.getSolutionPath()
    # Shortcuts alone, as ours. simplifySolution would also fit a spline, and take longer.
    simplifier = geometric.PathSimplifier(information)
    simplifier.reduceVertices(path)
    simplifier.partialShortcutPath(path)
    simplifier.reduceVertices(path)
    waypoints = np.array([state[0:ARM] for state in path.getStates()])
    return Answer(path=waypoints, seconds=time.process_time() - began, checks=checks)
