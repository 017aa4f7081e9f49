"""Runs the experiments and prints their table for the docs. It takes some minutes."""

import argparse
import pathlib
import sys
import time

from bench import common
from bench.validation import bulk, impacts, plants
from bench.validation.results import Check, Plot


def draw(plots: list[Plot], path: pathlib.Path) -> None:
    from matplotlib import figure, ticker
    from PIL import Image

    sheet = figure.Figure((11, 2.7 * (rows := -(-len(plots) // 4))), layout="constrained")
    for k, plot in enumerate(plots):
        axes = sheet.add_subplot(rows, 4, k + 1, title=plot.title, xlabel=plot.axes[0], ylabel=plot.axes[1])
        axes.plot(*plot.reference, color="0.3", label=plot.source)
        axes.plot(*plot.ours, "o", color="tab:orange", markersize=3.5, label="pallas_sim")
        if plot.log:
            axes.loglog()
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.legend(frameon=False, fontsize=8)
    sheet.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(32).save(path, optimize=True)


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share >= 1e-4 else "< 0.01%"


def row(check: Check) -> list[str]:
    measured, expected, error = check.worst()
    share = "{:.2g}".format if check.scale is not None else percent
    allowed = "none" if check.tolerance is None else share(check.tolerance)
    verdict = allowed + ("" if check.holds else ", exceeded")
    return [check.name, f"{measured:.5g}", f"{expected:.5g}", share(error), verdict]


def main() -> None:
    experiments = {f.__name__: f for f in (*impacts.EXPERIMENTS, *bulk.EXPERIMENTS, *plants.EXPERIMENTS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(experiments)} (default: all)")
    parser.add_argument(
        "--plots", type=pathlib.Path, help="a PNG file to draw, such as docs/internals/validation.png"
    )
    args, results = parser.parse_args(), []
    if unknown := set(args.names) - set(experiments):
        parser.error(f"there is no experiment {min(unknown)!r}; choose from {', '.join(experiments)}")
    for name in args.names or experiments:
        start = time.process_time()
        results += experiments[name]()
        print(f"{name}: {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)
    checks = [x for x in results if isinstance(x, Check)]
    common.print_table(["Check", "Measured", "Reference", "Difference", "Allowed"], map(row, checks))
    if args.plots:
        draw([x for x in results if isinstance(x, Plot)], args.plots)
    sys.exit(not all(check.holds for check in checks))


if __name__ == "__main__":
    main()
