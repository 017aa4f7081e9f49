"""Finds the files that a URDF names."""

import itertools
import os
import pathlib
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

Path = pathlib.Path
Folder = str | os.PathLike[str]
Packages = Folder | Sequence[Folder] | Mapping[str, Folder] | None


class Finder(NamedTuple):
    above: list[Path]  # the URDF's folder, and those above it
    named: dict[str, Path]  # packages
    given: list[Path]  # folders that are packages, or hold them
    meshdir: str | None  # of a <mujoco> element

    def find(self, name: str) -> Path:
        tried = list(dict.fromkeys(self._places(name)))
        # Files from Windows and macOS often differ from their names in case.
        for found in itertools.chain(filter(os.path.isfile, tried), filter(None, map(_in_any_case, tried))):
            return found
        if not tried:
            raise FileNotFoundError(
                f"{name} is an address, and nothing is downloaded; name a local copy instead"
            )
        places = "".join(f"\n  {path}" for path in tried)
        raise FileNotFoundError(
            f"{name} was not found. It was looked for at:{places}\n"
            'Say where it is with packages={"name": "folder"}, or packages="a folder that holds the package"'
        )

    def _places(self, name: str) -> Iterator[Path]:
        name = re.sub(r"^(?:file://)?\$\(find\s+([^)]+)\)", r"package://\1", name.replace("\\", "/"))
        scheme, _, rest = name.rpartition("://")
        for spelling in dict.fromkeys([rest, urllib.parse.unquote(rest)]):
            if scheme in ("package", "model"):
                package, _, inside = spelling.lstrip("/").partition("/")
                yield from self._in_package(package, Path(inside))
            elif scheme in ("", "file"):
                yield from (folder / spelling for folder in [self.above[0], *self.given, *self.above])
            else:
                return
            yield from self._moved(Path(spelling))

    def _in_package(self, package: str, inside: Path) -> Iterator[Path]:
        if package in self.named:
            yield self.named[package] / inside
        for folder in self.given:
            yield from (folder / package / inside, folder / inside)
        yield from (folder / inside for folder in self.above if folder.name == package)
        yield from (folder / package / inside for folder in [*self.above, *_ros_folders()])
        yield from (folder / inside for folder in self.above)  # the package's folder may have been renamed

    def _moved(self, path: Path) -> Iterator[Path]:
        """For a part of a package that was copied out of it, or a path on the author's machine."""
        for folder in [*self.given, *self.above]:
            yield from (
                folder.joinpath(*path.parts[k + 1 :]) for k, x in enumerate(path.parts) if x == folder.name
            )
        if self.meshdir is not None:
            yield from (self.above[0] / self.meshdir / tail for tail in (path, path.name))


def make_finder(urdf: Path, packages: Packages, meshdir: str | None) -> Finder:
    def folder(path: Folder) -> Path:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"packages has {path!r}; give a folder, a list of them, or a dict of them by name"
            )
        if not (found := Path(path).expanduser().absolute()).is_dir():
            raise FileNotFoundError(f"packages names {found}, which is not a folder")
        return found

    above = list(dict.fromkeys([*Path(os.path.abspath(urdf)).parents, *urdf.resolve().parents]))
    if isinstance(packages, Mapping):
        return Finder(above, {name: folder(path) for name, path in packages.items()}, [], meshdir)
    if packages is None:
        return Finder(above, {}, [], meshdir)
    given = (
        packages if isinstance(packages, Iterable) and not isinstance(packages, str | bytes) else [packages]
    )
    return Finder(above, {}, [folder(path) for path in given], meshdir)


def _ros_folders() -> Iterator[Path]:
    for variable, below in (("ROS_PACKAGE_PATH", ""), ("AMENT_PREFIX_PATH", "share")):
        yield from (
            Path(folder, below) for folder in os.environ.get(variable, "").split(os.pathsep) if folder
        )


def _in_any_case(path: Path) -> Path | None:
    try:
        found = [other for other in path.parent.iterdir() if other.name.lower() == path.name.lower()]
    except OSError:
        return None
    return found[0] if len(found) == 1 and found[0].is_file() else None
