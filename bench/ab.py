"""Is B faster than A? Compares two variants or two git revisions; docs/internals/comparing.md is the manual.

    python bench/ab.py robot chute -a rev=HEAD           the working tree against the last commit
    python bench/ab.py gas -a search=cells -b search=sap
    python bench/ab.py                                   a small A/A run

A side is any of rev=, precision=, backend=, solver=, search=, skin= and environment variables in capitals.
The exit status is 1 if the results disagree, and 2 if the comparison could not be made.
"""

import argparse
import contextlib
import math
import pathlib
import signal
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))  # a plain checkout needs no install

from bench import common
from bench.compare import fingerprint, stats
from bench.compare.sides import Failure, Variant, Worker, library, parse_variant, worker
from bench.compare.workloads import WORKLOADS

WARM_UP_CALLS = 2


class Side(NamedTuple):
    name: str
    variant: Variant
    package: pathlib.Path


def set_up_request(workload: str, side: Side, args: argparse.Namespace, folder: str) -> dict:
    defaults, variant = WORKLOADS[workload], side.variant
    options = {"size": args.size or defaults.size, "steps": args.steps or defaults.steps}
    options |= {name: value for name, value in variant.options.items() if name in defaults.settings}
    if workload == "robot" and args.model:
        options["model"] = args.model
    if workload == "drum":
        options["folder"] = folder
    settings = {"precision": variant.precision, "backend": variant.backend}
    return {"workload": workload, "package": str(side.package), "options": options, **settings}


def run_trials(workers: Sequence[Worker], args: argparse.Namespace) -> list[common.Timing]:
    fastest = min(each.ask(calls=WARM_UP_CALLS)["seconds"] for each in workers)
    calls = math.ceil(args.seconds / fastest)
    samples: list[list[float]] = [[], []]
    for order in stats.balanced_order(args.trials, args.seed):
        for k in order:
            samples[k].append(workers[k].ask(calls=calls)["seconds"])
    return [common.Timing(tuple(seconds)) for seconds in samples]


def report(facts: Sequence[dict], timings: Sequence[common.Timing], args, tolerance: float) -> bool:
    """Prints the evidence and the verdict. Returns whether the results agree."""
    changed = fingerprint.changed(*(side["fingerprint"] for side in facts))
    differences = stats.differences(*(side["summary"] for side in facts))
    agree = all(size <= tolerance for _, size in differences)
    ratios = [a / b for a, b in zip(*(timing.samples for timing in timings))]
    speedup = stats.median_interval(ratios, args.confidence)

    rows = []
    for name, side, timing in zip("AB", facts, timings):
        contacts = side["summary"].get("contacts", {}).get("count", "")
        rows.append([name, timing if agree else "", side["set_up"], contacts, side["fingerprint"]["program"]])
    common.print_table(["", "Seconds (range)", "Set-up and compile s", "Contacts", "Program"], rows)
    print("Fingerprints:", f"differ in {', '.join(changed)}" if changed else "equal")
    sizes = ", ".join(f"{what} {size:.2g}" for what, size in differences)
    print(
        f"Results {'agree' if agree else 'DISAGREE'}: relative differences {sizes}; tolerance {tolerance:g}"
    )
    if agree:
        print(
            f"{'Speed of B over A' if changed else 'Noise alone'}: {speedup.median:.3f}, "
            f"{args.confidence * 100:g}% interval {speedup.low:.3f} to {speedup.high:.3f}, "
            f"{len(ratios)} trials"
        )
    print("Verdict:", stats.verdict(speedup, identical=not changed, agree=agree, margin=args.margin))
    return agree


def compare(workload: str, sides: Sequence[Side], args: argparse.Namespace) -> bool:
    """Returns False if the results disagree."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pallas-sim-ab-"))
        requests = [set_up_request(workload, side, args, folder) for side in sides]
        print(f"\n{workload}:", "size {size:,}, {steps} steps".format(**requests[0]["options"]), flush=True)
        workers, facts = [], []
        for side, request in zip(sides, requests):
            workers.append(stack.enter_context(worker(*side, args.timeout)))
            facts.append(workers[-1].ask(**request))
            if "skipped" in facts[-1]:
                print("Skipped:", facts[-1]["skipped"])
                return True
        print(" against ".join(dict.fromkeys(side["hardware"] for side in facts)), flush=True)
        timings = run_trials(workers, args)
    tolerance = WORKLOADS[workload].tolerance if args.tolerance is None else args.tolerance
    return report(facts, timings, args, tolerance)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", default=["gas"], help=f"any of {', '.join(WORKLOADS)}; gas by default")
    for flag, whose in (("-a", "the baseline"), ("-b", "the candidate"), ("--both", "both sides")):
        add(flag, nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=f"settings of {whose}")
    add("--model", help="the robot: a model file or a bundled name; quadruped by default")
    add("--size", type=int, help="environments, grains or samples")
    add("--steps", type=int, help="time steps in one call")
    add("--trials", type=int, default=20, help="pairs of timings")
    add("--seconds", type=float, default=0.1, help="a timing repeats the call for about this long")
    add("--confidence", type=float, default=0.95)
    add("--margin", type=float, default=0.02, help="a relative difference in speed too small to report")
    add("--tolerance", type=float, help="the relative difference that the results may have")
    add("--seed", type=int, default=0, help="of the order of trials")
    add("--timeout", type=float, default=900, help="seconds to wait for a worker's answer")
    return parser.parse_args(argv)


def check_arguments(args: argparse.Namespace, variants: Sequence[Variant]) -> None:
    for name in args.workloads:
        if name not in WORKLOADS:
            raise Failure(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    for name in ("size", "steps", "seconds", "timeout", "margin", "tolerance"):
        value, may_be_zero = getattr(args, name), name in ("margin", "tolerance")
        if value is not None and not (0 < value < math.inf or (value == 0 and may_be_zero)):
            raise Failure(f"--{name} is {value}; give a finite number {'from' if may_be_zero else 'above'} 0")
    if args.model and "robot" not in args.workloads:
        raise Failure("--model has no effect here; name the workload robot")
    for setting in (name for variant in variants for name in variant.options):
        takers = [name for name, workload in WORKLOADS.items() if setting in workload.settings]
        if not set(takers) & set(args.workloads):
            raise Failure(f"{setting}= has no effect here; name the workload {' or '.join(takers)}")
    try:
        stats.require_trials(args.trials, args.confidence)
    except ValueError as error:
        raise Failure(f"{error} (see --trials and --confidence)") from None


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        variants = [parse_variant(args.both + words) for words in (args.a, args.b)]
        check_arguments(args, variants)
        with contextlib.ExitStack() as stack:
            sides = [
                Side(name, variant, stack.enter_context(library(variant.rev)))
                for name, variant in zip("AB", variants)
            ]
            for side in sides:
                print(f"{side.name}: {side.variant}")
            agreed = [compare(workload, sides, args) for workload in args.workloads]
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    # As exceptions, these unwind the stack, which ends the workers and removes the copies.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
