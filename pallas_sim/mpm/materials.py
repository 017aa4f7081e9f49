"""Materials: from a particle's memory and its velocity gradient to its stress.

Every memory is zero at rest, and holds a strain rather than a deformation. So float32 keeps seven digits of
the strain, however small that is. Two dimensions mean plane strain.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks
from pallas_sim.geometry.vectors import ratio, root
from pallas_sim.mpm.tensors import (
    deviator,
    identity,
    spectral_clip,
    symmetric,
    trace,
    triangle,
    volume_change,
)
from pallas_sim.toolkit import Struct, static

_CRACKED = 0.1  # the growth in volume over which a cohesive sand loses its tension


class Motion(NamedTuple):
    """What one step does to a particle."""

    gradient: Array  # (d, d) of the velocity
    dt: Array
    density: Array  # at rest
    cell: Any = 0.0  # of the grid


class Response(NamedTuple):
    memory: Array
    stress: Array  # (d, d) Kirchhoff's
    volume: Array  # over that at rest
    stiffness: Array  # d λ + 2 μ, which sets the fastest vibration of a particle
    viscosity: Any = 0.0


class Base(Struct):
    """What all materials share."""

    _RULES: ClassVar[dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]]] = {
        "poisson": (lambda x: (x > -1) & (x < 0.5), "above -1 and below 0.5"),
        "friction_angle": (lambda x: (x >= 0) & (x < 90), "from 0 to below 90 degrees"),
        "compression": (lambda x: (x > 0) & (x < 1), "between 0 and 1"),
        **dict.fromkeys(("cohesion", "viscosity", "damping"), checks.NOT_NEGATIVE),
        **dict.fromkeys(("hardening", "static_friction"), checks.NOT_NEGATIVE),
    }

    def _checked(self, name: str) -> Self:
        numbers = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            label = f"{name}.{field.name}"
            numbers[field.name] = value = checks.quantity(label, getattr(self, field.name))
            checks.require_shape(label, value, (), "for several materials, give a list of them")
            checks.require(label, value, *self._RULES.get(field.name, checks.POSITIVE))
        return self.replace(**numbers)

    def _memory_size(self, dim: int) -> int:
        return dim * (dim + 1) // 2

    def _constants(self, dim: int) -> Any:
        """What `_respond` needs of the parameters, worked out once for all particles."""
        return None

    def _respond(self, constants: Any, memory: Array, motion: Motion) -> Response:
        raise NotImplementedError


class _Moduli(NamedTuple):
    shear: Array
    lame: Array
    bulk: Array  # in the space's own dimension

    @classmethod
    def of(cls, material: Any, dim: int) -> "_Moduli":
        shear = material.young / (2 * (1 + material.poisson))
        lame = 2 * shear * material.poisson / (1 - 2 * material.poisson)
        return cls(shear=shear, lame=lame, bulk=lame + 2 * shear / dim)


class Elastic(Base):
    """A neo-Hookean solid, τ = μ (F Fᵀ - I) + λ ln J I, which is Hooke's at small strains.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, below 0.5.
    """

    young: Any
    poisson: Any

    def _constants(self, dim: int) -> _Moduli:
        return _Moduli.of(self, dim)

    def _respond(self, moduli: _Moduli, memory: Array, motion: Motion) -> Response:
        """The memory is F Fᵀ - I, which a rigid turn leaves small."""
        step, before = motion.gradient * motion.dt, symmetric(memory)
        pushed = step @ before
        memory = triangle(before + ((step + step.T) + (pushed + pushed.T) + (step + pushed) @ step.T))
        strain, dim = symmetric(memory), len(step)
        log_volume = jnp.log1p(jnp.maximum(volume_change(strain), -1 + 1e-6)) / 2
        stress = moduli.shear * strain + moduli.lame * log_volume * identity(strain)
        return Response(memory, stress, volume=jnp.exp(log_volume), stiffness=dim * moduli.bulk)


def _trial_strain(memory: Array, motion: Motion) -> Array:
    """The elastic strain if nothing yields. It turns with the material, by Jaumann's rate."""
    step, before = motion.gradient * (motion.dt / 2), symmetric(memory)
    turned = (step - step.T) @ before
    return symmetric(triangle(before + ((step + step.T) + (turned + turned.T))))


def _granular(
    moduli: _Moduli,
    memory: Array,
    motion: Motion,
    strength: Callable[[Array, Array], Array],
    tension: Callable[[Array], Array] | None = None,
) -> Response:
    """Shear stress is held to `strength(pressure, trial stress)`, and flow changes no volume.

    Grains that are pulled apart remember by how much. Otherwise each such step would add to their volume.
    """
    strain = _trial_strain(memory, motion)
    growth, shape = trace(strain), deviator(strain)
    least = 0.0 if tension is None else -tension(growth)
    # At rest the pressure is at its bound, and takes the slope of the side on which it acts.
    pressure = jnp.where(-moduli.bulk * growth >= least, -moduli.bulk * growth, least)
    trial = moduli.shear * root(2 * jnp.sum(shape * shape))
    allowed = strength(pressure, trial)
    yields = trial > allowed
    shape *= jnp.where(yields, allowed / jnp.where(yields, trial, 1), 1)
    dim, one = len(strain), identity(strain)
    return Response(
        memory=triangle(shape + growth / dim * one),
        stress=2 * moduli.shear * shape - pressure * one,
        volume=jnp.exp(growth),
        stiffness=dim * moduli.bulk,
    )


class Sand(Base):
    """Drucker and Prager's sand, which yields at a shear stress of c + p tan φ and flows without dilating.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, below 0.5.
        friction_angle: φ, the steepest slope that stands and the angle that a shear box shows. A value up to
            π/2 is read as radians, and a larger one as degrees.
        cohesion: c, the shear strength under no pressure, in Pa.
    """

    young: Any
    poisson: Any
    friction_angle: Any
    cohesion: Any = 0.0

    def _constants(self, dim: int) -> tuple[_Moduli, Array, Array, Array]:
        angle, moduli = self.friction_angle, _Moduli.of(self, dim)
        friction = jnp.tan(jnp.where(angle > np.pi / 2, jnp.deg2rad(angle), angle))
        apex = self.cohesion / jnp.maximum(friction, 0.1)
        return moduli, friction, apex, apex / moduli.bulk + _CRACKED

    def _respond(self, constants: Any, memory: Array, motion: Motion) -> Response:
        moduli, friction, apex, parted = constants

        def tension(growth: Array) -> Array:
            return apex * jnp.clip((parted - growth) * (1 / _CRACKED), 0, 1)

        def strength(pressure: Array, _: Array) -> Array:
            # Where the tension has faded, so has the cohesion.
            whole = jnp.clip((parted - trace(symmetric(memory))) * (1 / _CRACKED), 0, 1)
            limit = friction * pressure + whole * self.cohesion
            return jnp.where(limit >= 0, limit, 0)

        return _granular(moduli, memory, motion, strength, tension)


class MuI(Base):
    """Sand whose friction grows with the rate of shear: μ(I) = μs + (μ2 - μs) / (1 + I0 / I).

    The inertial number I is the shear rate times d √(grain_density / p). The defaults are those of glass
    beads. After Dunatunga and Kamrin (2015), Continuum modelling and simulation of granular flows through
    their many phases.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, below 0.5.
        grain_diameter: d, in m.
        grain_density: that of the grains' own material, in kg/m^3.
        static_friction: μs, the tangent of the steepest slope that stands.
        limit_friction: μ2, the tangent of the steepest slope on which a flow is steady.
        inertial_number: I0, at which the friction is halfway between the two.
    """

    young: Any
    poisson: Any
    grain_diameter: Any
    grain_density: Any
    static_friction: Any = 0.38
    limit_friction: Any = 0.64
    inertial_number: Any = 0.279

    def _checked(self, name: str) -> Self:
        checked = super()._checked(name)
        rise = checked.limit_friction - checked.static_friction
        checks.require(f"({name}.limit_friction - {name}.static_friction)", rise, *checks.POSITIVE)
        return checked

    def _constants(self, dim: int) -> tuple[_Moduli, Array]:
        moduli = _Moduli.of(self, dim)
        return moduli, moduli.shear * self.inertial_number / (self.grain_diameter * self.grain_density**0.5)

    def _respond(self, constants: Any, memory: Array, motion: Motion) -> Response:
        moduli, rate = constants

        def strength(pressure: Array, trial: Array) -> Array:
            """The implicit step of the flow rule: a quadratic in the stress above the static one."""
            static = self.static_friction * pressure
            span = (self.limit_friction - self.static_friction) * pressure
            excess, relief = jnp.maximum(trial - static, 0), rate * motion.dt * root(pressure)
            # In shares of their sum, the squares can neither overflow nor vanish.
            total = span + excess + relief
            scale = ratio(1, jnp.where(total > 1e-12 * moduli.shear, total, 0))
            a, b, c = span * scale, excess * scale, relief * scale
            return static + 2 * span * b / (1 + root((a - b) ** 2 + c * (2 - c)))

        return _granular(moduli, memory, motion, strength)


class Fluid(Base):
    """A weakly compressible Newtonian fluid, τ = (K (J - 1) + ζ tr D) I + 2 η J dev D.

    Attributes:
        bulk_modulus: K, in Pa. To keep the density within 1%, let sound be ten times as fast as the flow.
        viscosity: η, the dynamic one, in Pa s.
        damping: of sound, without which the pressure rings for minutes. The bulk viscosity ζ is this times
            the density, the speed of sound and the cell, or as much of that as the time step allows.
    """

    bulk_modulus: Any
    viscosity: Any = 0.0
    damping: Any = 0.2

    def _completed(self) -> Self:
        """Files that lack `damping` were run without it."""
        return self.replace(damping=jnp.zeros_like(self.viscosity))

    def _bulk_viscosity(self, motion: Motion) -> Array:
        """It takes at most half of the room that sound and viscosity leave in a stable step."""
        (_, dt, density, cell), dim = motion, len(motion.gradient)
        sound = jnp.sqrt(dim * self.bulk_modulus / density)
        courant = (sound + 4 * self.viscosity * ratio(1, cell) / density) * ratio(dt, cell)
        most = jnp.maximum(1 - courant * courant, 0) * (cell / (4 * dim * dt))
        return density * cell * jnp.minimum(self.damping * dim**-0.5 * sound, most)

    def _memory_size(self, dim: int) -> int:
        return 1

    def _respond(self, constants: None, memory: Array, motion: Motion) -> Response:
        """The memory is J - 1."""
        gradient = motion.gradient
        growth = memory[0] + (1 + memory[0]) * (motion.dt * trace(gradient))
        viscous = self.viscosity * (1 + growth) * deviator(gradient + gradient.T)
        tension = self.bulk_modulus * growth + self._bulk_viscosity(motion) * trace(gradient)
        return Response(
            memory=growth[None],
            stress=tension * identity(gradient) + viscous,
            volume=1 + growth,
            stiffness=len(gradient) * self.bulk_modulus,
            viscosity=self.viscosity,
        )


class Snow(Base):
    """Snow, which gives way beyond a small compression or stretch, and hardens as it is packed.

    After Stomakhin and others (2013), A material point method for snow simulation.

    Attributes:
        young: Young's modulus as it lies, in Pa.
        poisson: Poisson's ratio, below 0.5.
        compression: the share by which it can be pressed in any direction before it gives way.
        stretch: the same for pulling.
        hardening: ξ. Packed for good to Jp of its volume, it is exp(ξ (1 - Jp)) times as stiff, with Jp kept
            between 0.6 and 20. So it may come to need a shorter time step than at the start.
    """

    young: Any
    poisson: Any
    compression: Any = 0.025
    stretch: Any = 0.0075
    hardening: Any = 10.0

    def _memory_size(self, dim: int) -> int:
        return super()._memory_size(dim) + 1

    def _constants(self, dim: int) -> tuple[_Moduli, Array, Array]:
        return _Moduli.of(self, dim), jnp.log1p(-self.compression), jnp.log1p(self.stretch)

    def _respond(self, constants: Any, memory: Array, motion: Motion) -> Response:
        """The memory is the elastic strain, and then ln Jp."""
        moduli, least, most = constants
        trial = _trial_strain(memory[:-1], motion)
        may_yield = jnp.sum(trial * trial) > jnp.minimum(least * least, most * most)
        strain = lax.cond(may_yield, lambda: spectral_clip(trial, least, most), lambda: trial)
        packed = jnp.clip(memory[-1] + (trace(trial) - trace(strain)), np.log(0.6), np.log(20)).astype(
            trial.dtype
        )
        hardness = jnp.exp(-self.hardening * jnp.expm1(packed))
        return Response(
            memory=jnp.concatenate([triangle(strain), packed[None]]),
            stress=hardness * (2 * moduli.shear * strain + moduli.lame * trace(strain) * identity(strain)),
            volume=jnp.exp(packed + trace(strain)),
            stiffness=hardness * len(strain) * moduli.bulk,
        )


class Point(NamedTuple):
    """What a material of your own sees of one particle.

    Attributes:
        F: (dim, dim) the deformation gradient since the start.
        H: (dim, dim) F - I, with all its digits. Use it for stiff materials, whose F is 1 to rounding.
        L: (dim, dim) the velocity gradient, d v_i / d x_j, in 1/s.
        dt: () the time step, in s.
        density: () at rest, in kg/m^3.
        memory: (size,) what the function returned at the last step; zeros at first.
    """

    F: Array
    H: Array
    L: Array
    dt: Array
    density: Array
    memory: Array


def _without_params(point: Point, function: "_Bare") -> Any:
    return function.function(point)


class _Bare(Struct):
    function: Callable[[Point], Any] = static()


class Material(Base):
    """A material of your own. One with no parameters and no memory may be given as `function(point)` alone.

    Attributes:
        function: `function(point, params)` gives the Kirchhoff stress of a `Point`: (dim, dim) in Pa,
            positive in tension, det F times the true stress. With a memory it gives the stress and the new
            memory.
        params: any pytree of numbers. They can be differentiated by, and varied across a batch.
        memory: how many numbers each particle remembers.
    """

    function: Callable[[Point, Any], Any] = static()
    params: Any = None
    memory: int = static(default=0)

    @classmethod
    def _of(cls, function: Callable[[Point], Any]) -> "Material":
        return cls(_without_params, _Bare(function))

    def _checked(self, name: str) -> Self:
        checks.require_count(f"{name}.memory", self.memory, 0)
        if not callable(self.function):
            raise TypeError(f"{name}.function is {self.function!r} but must be a function of (point, params)")
        return self.replace(params=jax.tree.map(jnp.asarray, self.params))

    def _memory_size(self, dim: int) -> int:
        return dim * dim + self.memory

    def _respond(self, constants: None, memory: Array, motion: Motion) -> Response:
        dim = len(motion.gradient)
        before, own = memory[: dim * dim].reshape(dim, dim), memory[dim * dim :]
        step = motion.gradient * motion.dt
        shift = before + (step + step @ before)
        stress, own = self._stress(shift, own, motion)
        return Response(
            memory=jnp.concatenate([shift.ravel(), own]),
            stress=stress,
            volume=1 + volume_change(shift),
            stiffness=self._stiffness(motion),
        )

    def _stress(self, shift: Array, memory: Array, motion: Motion) -> tuple[Array, Array]:
        gradient, dt, density, _ = motion
        point = Point(F=identity(shift) + shift, H=shift, L=gradient, dt=dt, density=density, memory=memory)
        result = self.function(point, self.params)
        parts = result if self.memory else (result, memory)
        shapes = [getattr(x, "shape", None) for x in parts] if isinstance(parts, tuple | list) else None
        if shapes != [shift.shape, memory.shape]:
            wanted = f"the stress, {shift.shape}" + f", and the memory, {memory.shape}" * bool(self.memory)
            found = jax.tree.map(jnp.shape, result)
            raise ValueError(f"a material's function must return {wanted}, but returned the shapes {found}")
        return parts[0].astype(shift.dtype), parts[1].astype(shift.dtype)

    def _stiffness(self, motion: Motion) -> Array:
        """Found by pressing the material at rest a little, from all sides."""
        strain, (gradient, dt, density, _) = 1e-3, lax.stop_gradient(motion)
        shift, fresh = -strain * identity(gradient), jnp.zeros(self.memory, gradient.dtype)
        pressed, _ = self._stress(shift, fresh, Motion(shift / dt, dt, density))
        rest, _ = self._stress(0 * shift, fresh, Motion(0 * shift, dt, density))
        return lax.stop_gradient(jnp.abs(trace(pressed - rest)) / (strain * len(shift)))
