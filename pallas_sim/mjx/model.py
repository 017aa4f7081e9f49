"""MJX's Model, and the System that it stands for."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.spatial.transform import Rotation

from pallas_sim.mjx import binding, enums
from pallas_sim.mjx.enums import BiasType, GainType, Impl, mujoco
from pallas_sim.mjx.node import PyTreeNode, lacking
from pallas_sim.mjx.structure import LEAVES, SIMULATED, STATIC, Choices, Structure
from pallas_sim.pytree import static
from pallas_sim.rigid.model.idle_leaves import SETTLED, check_used
from pallas_sim.rigid.model.system import CAMERA_LEAVES, Options, System, Weights, declared_leaves
from pallas_sim.rigid.smooth.invweight import with_actuator_shares

if TYPE_CHECKING:
    from mujoco import MjModel

# Leaves whose feature is left out of the step if they are all zero in the MjModel. The other optional leaves
# belong to a fluid or to a type of actuator or sensor, and mean nothing without it.
_OF_TYPES = ("wind", "actuator_lengthrange", "actuator_acc0", "actuator_cranklength", *CAMERA_LEAVES)
_SWITCHES = tuple(
    name
    for name, leaf in (declared_leaves(Options) | declared_leaves(System)).items()
    if leaf.is_optional and name not in _OF_TYPES
)
_NARROWER = ("actuator_gainprm", "actuator_biasprm", "actuator_dynprm", "geom_fluid")  # in a System


class Option(PyTreeNode):
    """MuJoCo's options, as `model.opt`. The arrays are leaves, and the rest is static.

    Attributes:
        timestep: () in s.
        gravity: (3,) in m/s^2.
        wind: (3,) in m/s.
        magnetic: (3,) in T.
        density: () of the fluid, in kg/m^3.
        viscosity: () of the fluid, in Pa s.
        impratio: () how much stiffer friction is than the normal force.
        tolerance: () at which the solver stops.
        ls_tolerance: () has no effect, since the line search runs to its end.
        o_margin: () in m. The four `o_` values replace every contact's if the model enables `override`.
        o_solref: (2,) as `geom_solref`.
        o_solimp: (5,) as `geom_solimp`.
        o_friction: (5,) as `pair_friction`.
        iterations: the most that the solver makes in a step.
        ls_iterations: has no effect, as `ls_tolerance`.
        noslip_iterations: the most sweeps of the noslip pass.
        noslip_tolerance: at which that pass stops.
        disableactuator: one bit for each group of actuators that is off.
        disableflags: bits of `DisableBit`.
        enableflags: bits of `EnableBit`.
        integrator: an `IntegratorType`.
        solver: a `SolverType`.
        cone: a `ConeType`.
        jacobian: a `JacobianType`, which has no effect on the result.
        fricmix: a `FricMix`.
        solmix: a `SolMix`.
    """

    timestep: Array
    gravity: Array
    wind: Array
    magnetic: Array
    density: Array
    viscosity: Array
    impratio: Array
    tolerance: Array
    ls_tolerance: Array
    o_margin: Array
    o_solref: Array
    o_solimp: Array
    o_friction: Array
    iterations: int = static()
    ls_iterations: int = static()
    noslip_iterations: int = static()
    noslip_tolerance: float = static()
    disableactuator: int = static()
    disableflags: enums.DisableBit = static()
    enableflags: enums.EnableBit = static()
    integrator: enums.IntegratorType = static()
    solver: enums.SolverType = static()
    cone: enums.ConeType = static()
    jacobian: enums.JacobianType = static()
    fricmix: enums.FricMix = static()
    solmix: enums.SolMix = static()

    @property
    def _choices(self) -> Choices:
        names = [field.name for field in Option.fields() if field.metadata]
        return tuple((name, getattr(self, name)) for name in names)


class Statistic(PyTreeNode):
    """MuJoCo's statistics of a model, as `model.stat`. The step does not use them.

    Attributes:
        meaninertia: () the mean of the mass matrix's diagonal.
        meanmass: () the bodies' mean mass, in kg.
        meansize: () their mean size, in m.
        extent: () the size of the scene, in m.
        center: (3,) its centre, in m.
    """

    meaninertia: Array
    meanmass: Array
    meansize: Array
    extent: Array
    center: Array


class _Leaves(PyTreeNode):
    __annotations__ = dict.fromkeys(LEAVES, Array)


class Model(_Leaves):
    """A model from `put_model`. It has the fields of `mujoco.MjModel`, in the same shapes.

    As in MJX, physical numbers are leaves, which can be batched and differentiated, and sizes and index
    arrays are static. What MuJoCo's compiler has derived, such as `body_invweight0`, does not follow when
    another field is replaced.

    Attributes:
        opt: MuJoCo's options.
        stat: MuJoCo's statistics of the model.
    """

    opt: Option
    stat: Statistic
    _structure: Structure = static()

    def __getattr__(self, name: str) -> Any:
        if name not in STATIC:
            raise lacking(self, name)
        return self._structure.field(name)

    @property
    def impl(self) -> Impl:
        """Always `Impl.JAX`."""
        return Impl.JAX

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: new values by field name. A static field takes a NumPy array, and compiles anew.

        Returns:
            The new model.

        Raises:
            NotImplementedError: the change asks for a feature that the MjModel was put without.
        """
        if fixed := {name: changes.pop(name) for name in changes.keys() & STATIC}:
            changes["_structure"] = self._structure.with_fields(fixed)
        changed = super().replace(**changes)
        loaded = changed._structure.system(changed.opt._choices)
        _refuse_switching_on(self, changed, loaded)
        _refuse_switching_on(self.opt, changed.opt, loaded.opt)
        for name in changes.keys() & SETTLED:
            if np.ndim(changes[name]):  # or else it is an entry of in_axes
                check_used(loaded.topology, name, changes[name])
        return changed

    def bind(self, obj: Any) -> binding.BoundModel:
        """The fields of some elements, such as `model.bind(spec.body("hand")).mass`.

        Args:
            obj: an element of the `mujoco.MjSpec` that the model was compiled from, or a list of one kind.

        Returns:
            An object whose attributes are the model's rows for those elements.
        """
        return binding.BoundModel(self, obj)

    def _headline(self) -> str:
        return f"{self.nbody - 1} bodies, {self.nv} DoFs, {self.nu} actuators, {self.ngeom} geoms"


def _refuse_switching_on(old: object, new: object, loaded: object) -> None:
    for name in _SWITCHES:
        value = getattr(new, name, None)
        if value is None or value is getattr(old, name) or getattr(loaded, name, None) is not None:
            continue
        if isinstance(value, jax.core.Tracer) or np.any(value):
            raise NotImplementedError(
                f"{name} cannot be changed in this model, because it was zero in the MjModel and is left out "
                "of the step; give it a value there, however small, and call put_model again"
            )


def check_impl(impl: Impl | str | None) -> None:
    if impl:
        Impl(impl)


def put_model(
    m: "MjModel",
    device: Any = None,
    impl: Impl | str | None = None,
    graph_mode: Any = None,
    keepalive_refs: Any = None,
    batch_sizes: Any = None,
) -> Model:
    """Copies a MuJoCo model to the device. Its precision follows `jax_enable_x64`.

    Args:
        m: the `mujoco.MjModel`.
        device: where the arrays go. By default, that is JAX's default device.
        impl: "jax", "warp" or "cpp". They all run on this library's kernels.
        graph_mode: has no effect; it is a setting of MJX's Warp engine.
        keepalive_refs: has no effect; it is a setting of MJX's C engine.
        batch_sizes: has no effect, since `vmap` can batch any leaf.

    Returns:
        The model.

    Raises:
        NotImplementedError: the model has features that are not simulated. The message lists them.
    """
    if not isinstance(m, mujoco.MjModel):
        raise TypeError(f"put_model needs a mujoco.MjModel, not {type(m).__name__}")
    check_impl(impl)
    structure = Structure(m)
    structure.system()  # refuses what is not simulated
    leaves = {name: copied(getattr(m, name)) for name in LEAVES}
    leaves["cam_mat0"] = leaves["cam_mat0"].reshape(-1, 3, 3)
    model = Model(opt=_filled(Option, m.opt), stat=_filled(Statistic, m.stat), _structure=structure, **leaves)
    return jax.device_put(model, device)


def copied(value: Any) -> np.ndarray:
    """A copy in JAX's default precision, which later edits of MuJoCo's array do not reach."""
    array = np.asarray(value)
    return np.array(array, jax.dtypes.canonicalize_dtype(float if array.dtype.kind == "f" else array.dtype))


def _filled(kind: Any, original: object) -> Any:
    converters = {field.name: field.type if field.metadata else copied for field in kind.fields()}
    return kind(**{name: convert(getattr(original, name)) for name, convert in converters.items()})


def system_of(m: Model) -> System:
    """The System with the model's leaves. It lacks the derived constants: see `with_constants`."""
    loaded = m._structure.system(m.opt._choices)
    real = jnp.result_type(m.qpos0, float)
    loaded = jax.tree.map(lambda x: x.astype(real) if x.dtype.kind == "f" else x, loaded)
    options = {name: getattr(m.opt, name) for name in _present(loaded.opt, declared_leaves(Options))}
    leaves = {name: getattr(m, name) for name in _present(loaded, SIMULATED)}
    for name in _present(loaded, _NARROWER):
        leaves[name] = jnp.asarray(leaves[name])[..., : getattr(loaded, name).shape[-1]]
    if loaded.cam_quat0 is not None:
        leaves["cam_quat0"] = jnp.roll(Rotation.from_matrix(m.cam_mat0).as_quat(), 1, axis=-1)
    opt = loaded.opt.replace(**options, _as_mjx=True)
    return _without_ignored_terms(m, dataclasses.replace(loaded, opt=opt, **leaves))


def _present(loaded: object, names: Any) -> list[str]:
    return [name for name in names if getattr(loaded, name) is not None]


def _without_ignored_terms(m: Model, system: System) -> System:
    """A System has zeros for the terms that an actuator's type ignores."""
    gain, bias = system.actuator_gainprm, system.actuator_biasprm
    is_fixed = (m.actuator_gaintype == GainType.FIXED)[:, None] & (np.arange(gain.shape[-1]) > 0)[None]
    is_unbiased = (m.actuator_biastype == BiasType.NONE)[:, None]
    return system.replace(
        actuator_gainprm=jnp.where(np.broadcast_to(is_fixed, gain.shape), 0, gain),
        actuator_biasprm=jnp.where(np.broadcast_to(is_unbiased, bias.shape), 0, bias),
    )


def with_constants(system: System, m: Model) -> System:
    """In place of `weighed`, which would derive them anew from the other leaves."""
    body = jnp.asarray(m.body_invweight0)
    added = jnp.asarray(m.geom_fluid)[..., np.asarray(system.topology.immersed_geoms.columns.geom), 6:]
    weights = Weights(
        body=body[..., 0],
        turning=body[..., 1],
        dof=m.dof_invweight0,
        tendon=m.tendon_invweight0,
        tendon_length=m.tendon_length0,
        subtree_mass=m.body_subtreemass,
        eq_data=system.eq_data.reshape(*system.eq_data.shape[:-2], 12 * m.neq),
        added_mass=added.reshape(*added.shape[:-2], -1) if added.size else None,
    )
    return with_actuator_shares(system).replace(_weights=jax.tree.map(jnp.asarray, weights))
