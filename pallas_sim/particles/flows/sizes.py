"""The sequence of grains that a source delivers. Every stretch of it follows the size distribution."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.vectors import root, vecmat
from pallas_sim.particles.model.flows import Source

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio, whose multiples spread most evenly
_PROBES = 4096  # points in each sphere of a clump, which measure its overlaps to about 0.1%
_SAMPLE = 4096  # grains that stand for the whole sequence


class Kinds(NamedTuple):
    """Some grains or clumps, of k spheres each."""

    rad: Array  # (m, k)
    mass: Array  # (m, k)
    arm: Array  # (m, k, dim) from the centre of mass

    @property
    def reach(self) -> Array:
        """(m,) from the centre of mass to the furthest surface."""
        return (self.rad + root((self.arm**2).sum(2))).max(1)


def check_sizes(sizes: Any, shares: Any, owner: str = "") -> None:
    """`sizes` and `shares` have at least one axis. Their names start with `owner`."""
    if sizes.ndim > 1 or not sizes.size or shares.shape not in (sizes.shape, (len(sizes) - 1,)):
        raise ValueError(
            f"{owner}rad has {sizes.size} radii and there are {shares.size} shares; give a share for each "
            "radius or for each bin between two"
        )
    checks.require(f"{owner}rad", sizes, *checks.POSITIVE)
    rule = "zero or more, and not all zero"
    checks.require(f"{owner}shares", shares, lambda x: (x >= 0) & (x.sum() > 0), rule)
    if (
        len(shares) < len(sizes)
        and (known := checks.known(sizes)) is not None
        and (np.diff(known) <= 0).any()
    ):
        raise ValueError(
            f"{owner}rad holds the edges of bins, so it must ascend; for separate sizes give each a share"
        )


def radii_at(quantiles: Any, sizes: Any, shares: Any, by: str, dim: int) -> Any:
    """The radii that such shares of all grains, by number, are smaller than. In NumPy or in JAX."""
    xp, binned = quantiles.__array_namespace__(), len(shares) < len(sizes)
    low, high = (sizes[:-1], sizes[1:]) if binned else (sizes, sizes)
    power = 1 if by == "number" else 1 - dim  # the number below a radius goes with this power of it
    numbers = shares
    if by == "mass":
        numbers = shares * ((low**power - high**power) / (high - low) if binned else low**-dim)
    edges = xp.concatenate([0 * numbers[:1], xp.cumsum(numbers)])
    k = xp.searchsorted(edges[1:-1], quantiles * edges[-1], side="right")
    if not binned:
        return low[k]
    within = (quantiles * edges[-1] - edges[k]) / numbers[k]
    return (low[k] ** power + within * (high[k] ** power - low[k] ** power)) ** (1 / power)


def distribution(source: Source) -> tuple[Array, Array]:
    """Its sizes and their shares."""
    sizes = jnp.atleast_1d(source.rad)
    if source.shares is None:
        return sizes, jnp.ones(max(1, len(sizes) - 1), sizes.dtype)
    return sizes, jnp.atleast_1d(source.shares)


def sphere_volume(rad: Any, dim: int) -> Any:
    return np.pi * rad**dim * (4 / 3 if dim == 3 else 1)


def mean_volume(source: Source, dim: int) -> float:
    """On the host, and exactly: a sample would miscount a size that is rare but holds much of the mass."""
    sizes, shares = (np.asarray(x, float) for x in distribution(source))
    power = dim if source.by == "number" else -dim
    means = sizes**power
    if len(shares) < len(sizes):
        means = np.diff(sizes * means) / np.diff(sizes) / (power + 1)
    return float(sphere_volume(np.average(means, weights=shares) ** (1 / power), dim))


def _probes(dim: int) -> np.ndarray:
    """Points that fill the unit ball evenly, on a spiral."""
    k = np.arange(_PROBES) + 0.5
    distance, angle = (k / _PROBES) ** (1 / dim), 2 * np.pi * (k * 0.7548776662 % 1)
    height = 2 * (k * 0.5698402910 % 1) - 1 if dim == 3 else 0 * k
    across = np.sqrt(1 - height**2)
    return (distance * np.stack([across * np.cos(angle), across * np.sin(angle), height])[:dim]).T


def _own_volumes(centers: Array, rad: Array) -> Array:
    """Of the spheres of a clump, which share equally what several of them cover."""
    dim = centers.shape[1]

    def share(k: Array) -> Array:
        points = centers[k][None] + rad[k] * jnp.asarray(_probes(dim), rad.dtype)
        covers = ((points[:, None] - centers[None]) ** 2).sum(2) <= rad[None] ** 2
        return (1 / jnp.maximum(covers.sum(1), 1).astype(rad.dtype)).mean()

    return sphere_volume(rad, dim) * jax.lax.map(share, jnp.arange(len(rad)))


def _kinds_at(source: Source, quantiles: Array, dim: int) -> Kinds:
    rad = None
    if source.rad is not None:
        sizes, shares = distribution(source)
        rad = sizes.max() * radii_at(quantiles, sizes / sizes.max(), shares, source.by, dim)
    if source.template is None:
        assert rad is not None
        arm, radii = jnp.zeros((len(rad), 1, dim), rad.dtype), rad[:, None]
        volumes = sphere_volume(radii, dim)
    else:
        centers, members = source.template[:, :-1], source.template[:, -1]
        own = _own_volumes(centers, members)
        scale = (
            jnp.ones_like(quantiles)
            if rad is None
            else rad * (sphere_volume(1, dim) / own.sum()) ** (1 / dim)
        )
        arm = scale[:, None, None] * (centers - (vecmat(own, centers) / own.sum())[None])[None]
        radii, volumes = scale[:, None] * members[None], scale[:, None] ** dim * own[None]
    density = source.mass / volumes.sum(1, keepdims=True) if source.density is None else source.density
    return Kinds(rad=radii, mass=density * volumes, arm=arm)


def kinds(source: Source, numbers: Array, start: Array, dim: int) -> Kinds:
    """The grains with these numbers in the sequence. `start`, a uint32, chooses one of many sequences."""
    dtype = (source.template if source.rad is None else source.rad).dtype
    turns = numbers.astype(np.uint32) * _GOLDEN + start
    return _kinds_at(source, ((turns >> 9).astype(dtype) + 0.5) / 2**23, dim)


@functools.partial(jax.jit, static_argnums=1)
def _sample(source: Source, dim: int) -> Kinds:
    dtype = (source.template if source.rad is None else source.rad).dtype
    quantiles = (jnp.arange(_SAMPLE, dtype=dtype) + 0.5) / _SAMPLE
    return _kinds_at(source, quantiles.at[0].set(2**-24).at[-1].set(1 - 2**-24), dim)


def sample(source: Source, dim: int) -> Kinds:
    """Grains that stand for all of a source's, from its smallest to its largest if the sizes ascend."""
    shape = dict.fromkeys(("region", "mass_rate", "total", "count", "until", "v", "v_spread", "omega"))
    return _sample(source.replace(**shape, material=None, active=None, fields=None, every=1), dim)
