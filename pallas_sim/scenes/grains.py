"""The grains that a scene starts with."""

import itertools
import warnings
from typing import Any

import jax
import numpy as np

from pallas_sim import checks, particles
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.io.records import ParticleData
from pallas_sim.particles.integrate import consistency
from pallas_sim.particles.setup import packings
from pallas_sim.particles.setup.create import checked_grains
from pallas_sim.scenes import fields
from pallas_sim.scenes.sections import REQUIRED, Section

REGION_KEYS = ("box_anchor", "box_length")
GRAIN_KEYS = ("rad", "shares", "by", "density", "mass", "v", "v_spread", "omega", "material")
GROUP_KEYS = (
    "file",
    "frame",
    "r",
    "lattice",
    "spacing",
    "count",
    "frozen",
    "frozen_kinds",
    "clump",
    "fields",
)
_LATTICES = ("square", "hexagonal", "cubic", "bcc", "fcc", "hcp")
_ONLY_WITH = {"frame": "file", "frozen_kinds": "file", "spacing": "lattice"}

Grains = dict[str, Any]  # the arguments of make_state


def region(section: Section, system: particles.System) -> tuple[np.ndarray, np.ndarray]:
    """By default the whole box."""
    anchor, length = (
        section.numbers(key, system._precise(key).on_host(), (len(system.periodic),)) for key in REGION_KEYS
    )
    if not (length > 0).all():
        raise section.wrong("box_length", "positive")
    return anchor, length


def file_of(section: Section, dim: int) -> ParticleData | None:
    if "file" not in section:
        return None
    with section.blamed():
        return particles.read(section.file(), section.count("frame", -1, least=-(2**31)), dim)


def sampled_radii(section: Section, count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    sizes = section.numbers("rad"), section.numbers("shares", None)
    by = section.choice("by", ("number", "mass"), "number")
    return particles.sample_radii(count, *sizes, by=by, dim=dim, seed=int(rng.integers(2**31)))


def _each(section: Section, key: str, default: Any, shape: tuple[int, ...]) -> np.ndarray:
    """One value for all grains, or one for each."""
    values = np.asarray(section.numbers(key, default))
    if key in section and values.shape not in (shape, shape[1:]):
        one = f"{shape[1]} numbers" if shape[1:] else "one number"
        raise section.wrong(key, f"{one}, or a list of such for each of the {shape[0]} grains")
    return np.broadcast_to(values, shape)


def described(section: Section, rad: np.ndarray, system: particles.System, known: Grains) -> Grains:
    """All but the positions. The section's keys take the place of what is `known` from a file."""
    count, dim = len(rad), len(system.periodic)
    if section.one_of("density", "mass", needed=known.get("mass") is None) == "density":
        mass = section.positive("density") * np.pi * rad**dim * (4 / 3 if dim == 3 else 1)
    else:
        mass = _each(section, "mass", known.get("mass"), (count,))
    shapes = {"v": (count, dim), "omega": (count, *spin_shape(dim)), "material": (count,)}
    grains: dict[str, Any] = {
        key: _each(section, key, known.get(key, 0), shape) for key, shape in shapes.items()
    }
    checked_grains(system, r=np.zeros((count, dim)), rad=rad, mass=mass, **grains)
    return grains | {"rad": rad, "mass": mass}


def _from_file(section: Section, data: ParticleData, system: particles.System) -> Grains:
    # Types become materials, if only so that the output keeps them apart.
    material = data.kind - min(1, data.kind.min(initial=1))
    if "material" not in section and material.max(initial=0) >= (
        consistency.material_count(system) or np.inf
    ):
        raise section.bad(
            "file", "the file has more types than the law has materials; add `material = 0` here"
        )
    frozen = np.isin(data.kind, section.numbers("frozen_kinds", [])) | (data.extra.get("frozen", 0) != 0)
    known = {name: getattr(data, name) for name in ("r", "rad", "mass", "v", "omega")}
    return known | {"material": material, "frozen": frozen, "clump": data.extra.get("clump", -1)}


def _sites(section: Section, system: particles.System) -> np.ndarray:
    largest = float(np.max(section.numbers("rad"), initial=0))
    checks.require("rad", largest, *checks.POSITIVE)
    spacing, kind = section.positive("spacing", 2 * largest), section.choice("lattice", _LATTICES)
    r = particles.lattice(*region(section, system), spacing, kind)
    r = r[packings.clearances(system, r) >= (1 - 1e-4) * largest]
    if not 0 < (count := section.count("count", len(r))) <= len(r):
        raise section.bad("count", f"the lattice has {len(r)} sites clear of the walls; enlarge its box")
    return r[:count]


def _fitting(section: Section, system: particles.System) -> int:
    """The count, unless even the smallest size rules it out."""
    count, length = section.count("count", most=packings.MOST_GRAINS), region(section, system)[1]
    smallest = np.abs(section.numbers("rad")).min(initial=np.inf)
    if count * np.pi * smallest ** len(length) > length.prod():
        raise section.bad(
            "count", f"{count:,} such grains do not fit; use fewer, smaller ones or a larger box"
        )
    return count


def _group(section: Section, data: ParticleData | None, system: particles.System, rng: Any) -> Grains:
    """Grains that are to be placed at random have no positions yet."""
    dim = len(system.periodic)
    source = section.one_of("file", "r", "count" if "lattice" not in section else "lattice")
    for key, needs in _ONLY_WITH.items():
        if key in section and needs not in section:
            raise section.bad(key, f"{key} goes with `{needs} = ...`; add that, or leave this out")
    known = _from_file(section, data, system) if data else {"r": section.numbers("r", None)}
    if source in ("file", "r"):
        if unused := [key for key in (*REGION_KEYS, "shares", "by") if key in section]:
            raise section.bad(
                unused[0], f"{unused[0]} has no effect on grains given by {source}; leave it out"
            )
        if known["r"].shape[1:] != (dim,):
            raise section.wrong("r", f"a list of positions, such as [{[0] * dim}, {[1] * dim}]")
        rad = _each(
            section, "rad", REQUIRED if known.get("rad") is None else known["rad"], known["r"].shape[:1]
        )
    else:
        known["r"] = _sites(section, system) if source == "lattice" else None
        count = _fitting(section, system) if known["r"] is None else len(known["r"])
        rad = sampled_radii(section, count, dim, rng)
    grains = described(section, rad, system, known)
    grains["v"] = grains["v"] + section.positive("v_spread", 0) * rng.normal(size=grains["v"].shape)
    frozen = np.broadcast_to(section.flag("frozen", known.get("frozen", False), len(rad)), rad.shape)
    clump = _each(section, "clump", known.get("clump", -1), rad.shape)
    checks.require("clump", clump, lambda x: (x % 1 == 0) & (x >= -1) & (x < 2**31), "a whole number, or -1")
    carried = fields.of_group(section, data, system, len(rad))
    return grains | {"r": known["r"], "frozen": frozen, "clump": clump, "fields": carried}


def _scatter(sections: list[Section], groups: list[Grains], system: particles.System, rng: Any) -> None:
    """Groups that have the same region are packed together, and so are mixed."""
    regions: dict[tuple[float, ...], list[int]] = {}
    for k, section in enumerate(sections):
        if groups[k]["r"] is None:
            regions.setdefault(tuple(np.concatenate(region(section, system))), []).append(k)
    for members in regions.values():
        section, radii = sections[members[0]], [groups[k]["rad"] for k in members]
        anchor, length = region(section, system)
        periodic = np.array(system.periodic) & np.isclose(length, system.box_length, atol=0)
        with section.blamed():
            seed = int(rng.integers(2**31))
            r = particles.random_packing(
                anchor, length, np.concatenate(radii), list(periodic), system.walls, seed=seed
            )
        for k, part in zip(members, np.split(r, np.cumsum([len(rad) for rad in radii]))):
            groups[k]["r"] = part


def _warn_of_overlaps(sections: list[Section], groups: list[Grains]) -> None:
    for (_, one), (section, other) in itertools.combinations(zip(sections, groups), 2):
        from scipy.spatial import KDTree  # slow to import, and most scenes have one group

        if not len(one["r"]) or (one["frozen"].all() and other["frozen"].all()):
            continue
        distance, nearest = KDTree(one["r"]).query(other["r"])
        apart = (other["clump"] < 0) | (other["clump"] != one["clump"][nearest])
        if count := np.sum(apart & (distance < 0.9 * (one["rad"][nearest] + other["rad"]))):
            where = f"{section.path}, line {section.bad('', '').number}"
            problem = f"{count} of these grains overlap earlier ones deeply, and will be thrown apart"
            warnings.warn(
                f"{where}: {problem}; give the groups separate regions, or the same one", stacklevel=1
            )


def grains_of(
    sections: list[Section], files: list[ParticleData | None], system: particles.System, seed: int
) -> Grains:
    rng, groups = np.random.default_rng(seed), []
    for section, data in zip(sections, files):
        with section.blamed():
            groups.append(_group(section, data, system, rng))
    if not groups:
        return {"r": np.zeros((0, len(system.periodic))), "rad": 1.0, "mass": 1.0}
    _scatter(sections, groups, system, rng)
    _warn_of_overlaps(sections, groups)
    grains = jax.tree.map(lambda *parts: np.concatenate(parts), *groups)
    return grains | {
        name: None for name, usual in (("material", 0), ("clump", -1)) if (grains[name] == usual).all()
    }
