"""What `ps.show` costs, in CPU-seconds: a process's first picture, later ones, and a frame of a film.

With --stills it leaves out the film, and so also runs on releases that wrote none.
"""

import argparse
import functools
import pathlib
import tempfile
import time

import numpy as np

import pallas_sim as ps
from bench import common
from bench.costs.startup import launch
from pallas_sim import rigid

FRAMES = 10
FIRST = """
import time, numpy as np, pallas_sim as ps
show, grains = ps.show, dict(r=np.random.default_rng(0).normal(size=(500, 3)), rad=0.1)
start = time.process_time()
show(grains, None, {path!r}, size=(320, 200))
print(time.process_time() - start)
"""


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def scenes():
    r = np.random.default_rng(0).uniform(0, 1, (100_000, 3)).astype(np.float32)
    yield (
        "100,000 grains",
        {"r": r + 0.01 * np.arange(FRAMES, dtype=r.dtype)[:, None, None], "rad": 0.01},
        None,
    )
    for name, path in (("quadruped", "quadruped"), ("G1", common.DATA / "g1" / "scene.xml")):
        if isinstance(path, str) or path.exists():
            system = rigid.load(path)
            qpos = np.asarray(rigid.make_state(system, keyframe=0).qpos)
            yield (
                name,
                qpos + 0.02 * np.arange(FRAMES, dtype=qpos.dtype)[:, None] * (np.arange(system.nq) == 0),
                system,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stills", action="store_true")
    args = parser.parse_args()
    print(common.hardware())
    with tempfile.TemporaryDirectory() as folder:
        png, gif, mp4 = (pathlib.Path(folder, f"a.{suffix}") for suffix in ("png", "gif", "mp4"))
        cold, warm = (float(launch(FIRST.format(path=str(png)), folder)) for _ in range(2))
        print(f"The first picture, 320 x 200: {cold:.1f} s with an empty cache, {warm:.1f} s with a full one")
        for name, frames, system in scenes():
            show = functools.partial(ps.show, frames, system)
            show(png, size=(16, 16))
            films = {"GIF": gif} if args.stills else {"GIF": gif, "MP4": mp4}
            each = [
                f"{kind} {seconds(functools.partial(show, path)) / FRAMES:.2f} s"
                for kind, path in films.items()
            ]
            print(f"{name}, 720 x 480: PNG {seconds(functools.partial(show, png)):.1f} s; a frame of", *each)


if __name__ == "__main__":
    main()
