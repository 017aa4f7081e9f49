"""The statistics of an A/B comparison: order of trials, interval, differential check and verdict."""

import itertools
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    median: float
    low: float
    high: float


class Difference(NamedTuple):
    what: str
    size: float  # relative; infinite where the two cannot be compared


def balanced_order(trials: int, seed: int) -> list[tuple[int, int]]:
    """Who runs first and second in each trial. Each side leads once in every two, so that drift cancels."""
    rng, both = random.Random(seed), [(0, 1), (1, 0)]
    return [order for _ in range(0, trials, 2) for order in rng.sample(both, 2)][:trials]


def require_trials(trials: int, confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"the confidence is {confidence:g}; give a number between 0 and 1, such as 0.95")
    # The widest interval, least to greatest, misses only when all samples fall on one side of the median.
    needed = next(n for n in itertools.count(1) if 2 / 2**n <= 1 - confidence)
    if trials < needed:
        raise ValueError(f"a {confidence * 100:g}% interval needs at least {needed} trials, not {trials}")


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> Interval:
    """The sign test's interval, which covers the median at least that often for any independent samples.

    The number of samples below the median is Binomial(n, 1/2). So the interval that is left after dropping
    k samples at each end misses with probability 2 P(Binomial <= k).
    """
    n, ranked = len(samples), sorted(samples)
    require_trials(n, confidence)
    tails = itertools.accumulate(math.comb(n, k) for k in range(n))
    dropped = sum(2 * tail / 2**n <= 1 - confidence for tail in tails) - 1
    return Interval(statistics.median(ranked), ranked[dropped], ranked[-1 - dropped])


def summarise(results: Mapping[str, np.ndarray]) -> dict[str, dict]:
    """The mean and spread over items of each column of each result, as plain data. A scalar is a count."""
    summary = {}
    for name, values in results.items():
        if np.ndim(values) == 0:
            summary[name] = {"count": int(values)}
            continue
        rows = np.asarray(values, np.float64).reshape(len(values), -1)
        summary[name] = {"mean": rows.mean(axis=0).tolist(), "spread": rows.std(axis=0).tolist()}
    return summary


def differences(a: Mapping[str, dict], b: Mapping[str, dict]) -> list[Difference]:
    """How far apart two summaries are, result by result."""
    return [Difference(name, _distance(a.get(name), b.get(name))) for name in {**a, **b}]


def _distance(a: dict | None, b: dict | None) -> float:
    if a is None or b is None or a.keys() != b.keys():
        return math.inf
    if "count" in a:
        least, most = sorted((a["count"], b["count"]))
        # Rounding decides whether a grazing pair touches, so forgive one contact, but not the only one.
        return (most - least - (0 < least < most)) / max(most, 1)
    x, y = (np.array([side["mean"], side["spread"]]) for side in (a, b))
    if x.shape != y.shape or not np.isfinite([x, y]).all():
        return math.inf
    # One scale for all columns: a column that should be zero holds nothing but round-off.
    scale = max(np.sqrt(np.mean(np.sum(side**2, axis=0))) for side in (x, y))
    return float(np.abs(x - y).max() / scale) if scale else 0.0


def verdict(speedup: Interval, *, identical: bool, agree: bool, margin: float) -> str:
    """`speedup` is A's time over B's. A difference counts only if the whole interval clears the margin."""
    if not agree:
        return "the results disagree, so no gain is reported"
    if identical:
        return "no difference (identical programs)"
    if speedup.low > 1 + margin:
        return f"B is faster: {speedup.median:.3f} times A's speed"
    if speedup.high < 1 / (1 + margin):
        return f"B is slower: {speedup.median:.3f} times A's speed"
    return "no difference"
