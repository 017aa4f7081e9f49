"""What the heading of a column means."""

import re
from collections.abc import Iterable

# Each of LAMMPS's names, and what else it is called in lower case without punctuation.
_SCALARS = {
    "id": "ids identifier particleidentifier particleid atomid",
    "type": "kind types particletype atomtype",
    "species": "element",
    "radius": "rad radii r",
    "diameter": "diam d",
    "mass": "masses m",
    "density": "rho",
}
_VECTORS = {
    "": "pos position positions points",
    "v": "vel velo velocity velocities",
    "omega": "w angvel angularvelocity",
    "momentum": "momenta",
}
_NAMES = {word: name for name, words in _SCALARS.items() for word in (name, *words.split())} | {
    word + end: name + axis
    for name, words in _VECTORS.items()
    for word in (name, *words.split())
    for k, axis in enumerate("xyz")
    for end in (axis, str(k))[: 1 + bool(word)]
}
_NAMES |= {"omega": "omegaz"} | {axis + form: axis + form for axis in "xyz" for form in ("u", "s", "su")}
_LENGTHS = ("x", "y", "z", "radius", "diameter")
_UNIT = re.compile(r"(.*[^\s])\s*[\[(]([^\d\])][^\])]*)[\])]")
# With these, a heading is computed from the quantity that it names, as x', w^2 and |r| are.
_DERIVED = re.compile(r"[\^'*|\u2032]")
# Headings that also stand for other things: each yields to a column that has any of these meanings.
SHORT = {
    "r": ("radius", "diameter"),
    "d": ("radius", "diameter"),
    "m": ("mass",),
    "rho": ("density",),
    "omega": ("omegax", "omegaz"),
}
# The first two components of what is often a velocity, and as often something else.
_LIKE_VELOCITY = [
    {"u", "v"},
    {"u", "w"},
    {"u0", "u1"},
    *({f"{name}1", f"{name}2"} for name in ("u", "v", "vel", "velocity")),
    *(
        {form.format("x"), form.format("y")}
        for form in ("u{}", "v{}", "{}vel", "{}velocity", "{}dot", "speed{}", "v{}0", "d{}dt")
    ),
]


def word(heading: str) -> str:
    """In lower case, without punctuation or a unit."""
    with_unit = _UNIT.fullmatch(heading := heading.strip()[:100])
    name = with_unit[1] if with_unit else heading
    return name if _DERIVED.search(name) else re.sub(r"[\W_]", "", name.lower())


def meaning(heading: str) -> str | None:
    """LAMMPS's name for a column, if it is one that grains have."""
    return _NAMES.get(word(heading))


def length_units(headings: Iterable[str]) -> set[str]:
    units = [_UNIT.fullmatch(heading.strip()) for heading in headings if meaning(heading) in _LENGTHS]
    return {unit[2].strip().lower() for unit in units if unit}


def like_velocity(headings: Iterable[str]) -> list[str]:
    words = {word(heading): heading for heading in headings}
    pair = next((pair for pair in _LIKE_VELOCITY if pair <= words.keys()), set())
    return [words[name] for name in sorted(pair)]
