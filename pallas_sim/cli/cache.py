"""Show the cache of compiled kernels, or clear it.

PALLAS_SIM_CACHE_DIR moves the folder, and PALLAS_SIM_CACHE_MB sets its size; 0 keeps nothing.
"""

import argparse

from pallas_sim.kernels import disk_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "clear"),
        default="show",
        help="clear removes every entry, and no other file (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    if args.action == "clear":
        contents = _contents()
        disk_cache.clear()
        print(f"{disk_cache.folder()}: removed {contents}")
    else:
        print(described())


def described() -> str:
    return f"{disk_cache.folder()}: {_contents()} of at most {disk_cache.limit() / 1e6:g} MB"


def _contents() -> str:
    sizes = [status.st_size for _, status in disk_cache.files()]
    return f"{len(sizes):,} entries, {sum(sizes) / 1e6:.1f} MB"
