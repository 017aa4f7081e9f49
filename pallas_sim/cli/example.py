"""Copy an example scene to this folder, to run and to change.

Without a name, it lists them.
"""

import argparse
import pathlib
import shutil
import tomllib

from pallas_sim.scenes.sections import suggestion

FOLDER = pathlib.Path(__file__).parents[1] / "scenes" / "examples"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help=f"one of {', '.join(_scenes())}")


def _scenes() -> dict[str, pathlib.Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def run(args: argparse.Namespace) -> None:
    scenes = _scenes()
    if args.name is None:
        for name, path in scenes.items():
            print(f"{name:12}{path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")
        return
    if (name := args.name.removesuffix(".toml")) not in scenes:
        raise ValueError(f"there is no example {name!r}; {suggestion(name, scenes)}")
    walls = tomllib.loads(scenes[name].read_text(encoding="utf-8")).get("walls", [])
    files = [
        pathlib.Path(x) for x in (scenes[name].name, *(wall["file"] for wall in walls if "file" in wall))
    ]
    for path in files:
        if path.exists() and path.read_bytes() != (FOLDER / path).read_bytes():
            raise ValueError(f"{path} is here already, and differs from the example's; move it away first")
    for path in files:
        shutil.copyfile(FOLDER / path, path)
        print(f"wrote {path}")
    print(f"run it with: pallas-sim run {files[0]}")
