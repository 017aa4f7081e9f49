"""Makes the links' masses and inertias those of bodies that can exist, changing as little as it can."""

import collections

import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.urdf.primitives import has_volume, shape_of
from pallas_sim.rigid.loading.urdf.robot import Link

_NEGLIGIBLE = 1e-12  # kg and kg m^2: MuJoCo needs some, even where later links carry all the mass
_TOKEN_MASS, _TOKEN_RADIUS = 0.01, 0.01  # kg and m, for what moves but has no mass or no extent


def repair_inertias(links: list[Link], notes: list[str]) -> None:
    """`links` are in depth-first order."""
    heads: dict[Link | None, Link | None] = {None: None}
    welded = collections.defaultdict(list)  # the links that move as one, by the first; None is the world
    for link in links:
        heads[link] = heads[link.parent] if link.joint.type == "fixed" else link
        welded[heads[link]].append(link)
        if link.mass < 0:
            notes.append(f"link {link.name!r} has the mass {link.mass:g} kg, which was set to 0")
            link.mass = 0

    carrying: set[Link | None] = set()
    for link in links[::-1]:
        if link.mass > 0 or link in carrying:
            carrying |= {link, link.parent}
    for head, group in welded.items():
        for link in group:
            _make_possible(link, group, notes)
        if head is not None:
            # A free base with no mass could spin about the next joint, whatever lies beyond that.
            is_free = head.joint.type == "floating"
            _make_movable(group, any(x.mass > 0 for x in group) if is_free else head in carrying, notes)


def _possible(inertia: np.ndarray) -> np.ndarray:
    """An inertia can exist if the mass's second moment along each axis is not negative."""
    spreads, axes = np.linalg.eigh(np.trace(inertia) / 2 * np.eye(3) - inertia)
    if spreads[0] >= 0:
        return inertia
    moments = axes @ np.diag(np.maximum(spreads, 0)) @ axes.T
    return np.trace(moments) * np.eye(3) - moments


def _moments(inertia: np.ndarray) -> str:
    return ", ".join(f"{x:.3g}" for x in np.linalg.eigvalsh(inertia))


def _orientation(link: Link) -> Rotation:
    """Relative to the first of the links that it is fixed to."""
    turn = Rotation.identity()
    while link.parent is not None and link.joint.type == "fixed":
        turn, link = link.joint.origin.turn * turn, link.parent
    return turn


def _make_possible(link: Link, group: list[Link], notes: list[str]) -> None:
    given, link.inertia = link.inertia, _possible(link.inertia)
    added = link.inertia - given
    if np.abs(added).max() <= 1e-9 * np.abs(given).max():
        return
    note = (
        f"link {link.name!r} has an impossible inertia, with the principal moments {_moments(given)} kg m^2; "
        f"they were changed to {_moments(link.inertia)}"
    )
    # Links that are fixed to each other move by the sum of their inertias, so that sum is kept if it can be.
    for host in sorted(group, key=lambda other: -np.trace(other.inertia)):
        turn = (_orientation(host).inv() * _orientation(link)).as_matrix()
        if host is not link and _possible(rest := host.inertia - turn @ added @ turn.T) is rest:
            host.inertia = rest
            note += f", at the expense of {host.name!r}, to which it is fixed"
            break
    notes.append(note)


def _has_volume(link: Link) -> bool:
    return any(has_volume(shape_of(collision)) for collision in link.element.all("collision"))


def _make_movable(group: list[Link], carries_mass: bool, notes: list[str]) -> None:
    """Keeps the mass matrix from being singular."""
    heaviest = max(group, key=lambda link: link.mass)
    if not carries_mass and (solid := [link for link in group if _has_volume(link)]):
        for link in solid:
            notes.append(f"link {link.name!r} moves but has no mass, so its shapes weigh 1000 kg/m^3")
            link.weighed_by_shape = True
        return
    if not carries_mass:
        notes.append(f"link {heaviest.name!r} moves but has no mass, so it was given {_TOKEN_MASS:g} kg")
        heaviest.mass = _TOKEN_MASS
    elif heaviest.mass < _NEGLIGIBLE:
        heaviest.mass, heaviest.inertia = _NEGLIGIBLE, heaviest.inertia + _NEGLIGIBLE * np.eye(3)
        return
    if np.linalg.eigvalsh(sum(link.inertia for link in group))[0] < _NEGLIGIBLE:
        heaviest.inertia = heaviest.inertia + max(
            0.4 * heaviest.mass * _TOKEN_RADIUS**2, _NEGLIGIBLE
        ) * np.eye(3)
        if carries_mass:
            notes.append(
                f"link {heaviest.name!r} moves but has no inertia about some axis; "
                f"its principal moments were raised to {_moments(heaviest.inertia)} kg m^2"
            )
    elif np.linalg.eigvalsh(heaviest.inertia)[0] < _NEGLIGIBLE:
        heaviest.inertia = heaviest.inertia + _NEGLIGIBLE * np.eye(3)


def principal_axes(inertia: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The moments, safe from rounding in MuJoCo's check of them, and their axes as a rotation matrix."""
    is_diagonal = not np.any(inertia - np.diag(np.diag(inertia)))
    moments, axes = (np.diag(inertia), np.eye(3)) if is_diagonal else np.linalg.eigh(inertia)
    moments = np.maximum(moments, 0)
    shortfall = 2 * moments.max() * (1 + 1e-14) - moments.sum()
    return moments + max(shortfall, 0), axes * np.linalg.det(axes)
