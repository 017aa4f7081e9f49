"""Lights, and what a surface sends back of them: the Blinn-Phong model, with MuJoCo's parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.shading.textures import Paint
from pallas_sim.geometry.vectors import dot, unit

FAR = 1e9  # m to a directional light


class Light(NamedTuple):
    """One light, or with a leading axis many. All are floats."""

    pos: Any  # (3,)
    way: Any  # (3,) the unit direction in which it shines
    ambient: Any  # (3,)
    diffuse: Any  # (3,)
    specular: Any  # (3,)
    is_directional: Any = 1.0  # then the last three do not apply
    casts_shadow: Any = 0.0
    cutoff: Any = -1.0  # the cosine of the half angle of its cone
    exponent: Any = 0.0  # of the cosine of the angle from its axis
    attenuation: Any = (1.0, 0.0, 0.0)  # (3,) it is divided by a polynomial in the distance


def _power(base: Array, exponent: Array) -> Array:
    return jnp.exp(exponent * jnp.log(jnp.maximum(base, 1e-6)))


def reaching(light: Light, point: Array) -> tuple[Array, Array, Array]:
    """The direction to the light, its distance, and the share of its strength that arrives."""
    towards, distance = unit(light.pos - point)
    on_axis = -dot(towards, light.way)
    spot = jnp.where(on_axis >= light.cutoff, _power(on_axis, light.exponent), 0)
    constant, linear, quadratic = light.attenuation
    share = spot / jnp.maximum(constant + distance * (linear + distance * quadratic), 1e-6)
    is_far = light.is_directional > 0
    return (
        jnp.where(is_far, -light.way, towards),
        jnp.where(is_far, FAR, distance),
        jnp.where(is_far, 1, share),
    )


def reflected(paint: Paint, normal: Array, way: Array, towards: Array) -> tuple[Array, Array]:
    """The matt and the glossy share of the light from `towards` that goes back along the ray `way`."""
    facing = dot(normal, towards)
    gloss = paint.specular * _power(dot(normal, unit(towards - way)[0]), 128 * paint.shininess)
    return jnp.maximum(facing, 0), jnp.where(facing > 0, gloss, 0)


def lit_by(
    light: Light,
    paint: Paint,
    point: Array,
    normal: Array,
    way: Array,
    is_hidden: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """(3,) what one light adds to the colour. The sum over the lights goes to `finished`.

    Args:
        light: in the same frame as the point.
        paint: of the surface.
        point: (3,) on the surface.
        normal: (3,) of unit length, on the side from which the ray comes.
        way: (3,) the ray's unit direction.
        is_hidden: whether anything lies within a distance of the point along a direction, as a function of
            `(direction, distance)`. The distance is negative where the answer does not matter.
    """
    towards, distance, share = reaching(light, point)
    matt, gloss = reflected(paint, normal, way, towards)
    direct = matt * light.diffuse * paint.rgba[:3] + gloss * light.specular
    if is_hidden is not None:
        matters = (light.casts_shadow > 0) & (share * matt > 0)
        direct = jnp.where(matters & is_hidden(towards, jnp.where(matters, distance, -1)), 0, direct)
    return share * (direct + light.ambient * paint.rgba[:3])


def finished(paint: Paint, light: Array, texture: Array) -> Array:
    """(3,) from 0 to 1: the colour on the screen, from the sum of `lit_by` and from `texture_at`."""
    return jnp.clip(light + paint.emission * paint.rgba[:3], 0, 1) * texture
