"""The description of a scene: physical numbers as leaves, with MuJoCo's names, and a static topology."""

import dataclasses
import difflib
import numbers
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self, get_args, get_origin

import jax
from jax.typing import ArrayLike

from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.appearance import Appearance, appearance_of
from pallas_sim.rigid.model.idle_leaves import SETTLED, check_used
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.topology import Topology

Array = jax.Array

INDEXED = {"qpos": "joint", "qvel": "joint", "act": "actuator", "sensordata": "sensor"}
CAMERA_LEAVES = ("cam_pos0", "cam_poscom0", "cam_quat0", "cam_fovy", "cam_sensorsize", "cam_intrinsic")
DELAY_LEAVES = ("sensor_delay", "sensor_interval", "actuator_delay")
CHOICES = {
    "integrator": ("euler", "implicitfast", "implicit", "rk4"),
    "solver": ("newton", "cg"),
    "cone": ("pyramidal", "elliptic"),
    "fricmix": ("max", "geometric", "min"),
    "solmix": ("average", "series"),
}
IMPLICIT = ("implicitfast", "implicit")  # the integrators that take all damping implicitly


def _absent() -> Any:
    """The default of an optional leaf that older files lack. It keeps the leaf's place before `params`."""
    return dataclasses.field(default=None, kw_only=True)


class Options(Struct):
    """MuJoCo's <option>, as `system.opt`. Changing anything but an array compiles anew.

    Attributes:
        timestep: () in s.
        gravity: (3,) in m/s^2.
        impratio: () how much stiffer friction is than the normal force.
        tolerance: () at which the solver stops.
        o_margin: () in m. The four `o_` values replace every contact's if the model enables `override`.
        o_solref: (2,) as `geom_solref`.
        o_solimp: (5,) as `geom_solimp`.
        o_friction: (5,) as `pair_friction`.
        magnetic: (3,) the field that magnetometers read, in T.
        density: () of the fluid, in kg/m^3. None if the model was loaded without a fluid.
        viscosity: () of the fluid, in Pa s, or None likewise.
        wind: (3,) the fluid's velocity, in m/s, or None likewise.
        cone: of friction: "pyramidal" or "elliptic".
        integrator: "euler", "implicitfast", "implicit" or "rk4".
        solver: "newton" or "cg".
        iterations: the most that the solver makes in a step.
        fricmix: how two geoms' friction combines: "max", "geometric" or "min".
        solmix: how two geoms' softness combines: "average" or "series".
        float64: whether kernels compute in float64 although the state is float32. `load` sets it for a model
            whose mass matrix is too ill-conditioned for float32, such as a long light chain.
        noslip_iterations: the most sweeps of the noslip pass, which stops friction from creeping. 0 for none.
        noslip_tolerance: at which that pass stops.
    """

    timestep: Annotated[Array, ()]
    gravity: Annotated[Array, (3,)]
    impratio: Annotated[Array, ()]
    tolerance: Annotated[Array, ()]
    o_margin: Annotated[Array, ()]
    o_solref: Annotated[Array, (2,)]
    o_solimp: Annotated[Array, (5,)]
    o_friction: Annotated[Array, (5,)]
    magnetic: Annotated[Array, (3,)]
    density: Annotated[Array | None, ()]
    viscosity: Annotated[Array | None, ()]
    wind: Annotated[Array | None, (3,)]
    cone: str = static()
    integrator: str = static()
    solver: str = static()
    iterations: int = static()
    fricmix: str = static()
    solmix: str = static()
    float64: bool = static(default=False)
    noslip_iterations: int = static(default=0)
    noslip_tolerance: float = static(default=1e-6)
    _as_mjx: bool = static(default=False)  # for pallas_sim.mjx: see `collision.as_mjx`

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"opt.{name} is {getattr(self, name)!r}; choose one of {choices}")
        if not isinstance(self.float64, bool):
            raise ValueError(f"opt.float64 is {self.float64!r}, but must be True or False")
        for name in ("iterations", "noslip_iterations"):
            count = getattr(self, name)
            if not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**31:
                raise ValueError(f"opt.{name} is {count!r}, but must be a whole number, 0 or more")


class Weights(NamedTuple):
    """Vectors that follow from the other leaves at qpos0. Inverse inertias scale constraints' softness."""

    body: Array  # (nbody,) MuJoCo's body_invweight0[:, 0]
    dof: Array  # (nv,) MuJoCo's dof_invweight0
    # These are None in a model that has no use for them.
    turning: Array | None = None  # (nbody,) body_invweight0[:, 1]
    tendon: Array | None = None  # (ntendon,) tendon_invweight0
    tendon_length: Array | None = None  # (ntendon,) tendon_length0
    eq_data: Array | None = None  # (12 neq,) with the anchors and the relative poses that follow from qpos0
    added_mass: Array | None = None  # geom_fluid[:, 6:] of the immersed geoms, in one row
    subtree_mass: Array | None = None  # (nbody,) body_subtreemass, if it is not to follow from the masses


class Custom(NamedTuple):
    """A user's force, or with `actuators` the law of those."""

    function: Callable[..., ArrayLike]
    params: tuple[str, ...]
    actuators: tuple[int, ...] | None


class System(Struct):
    """A robot or a scene, from `rigid.load`. Each array means what the mjModel field of its name does.

    Shapes are those of one environment. Any array may also lead with the state's `n_envs`, to give each
    environment its own value. Angles are in rad, and quaternions are (w, x, y, z). In the units, `q` is m for
    a coordinate that slides and rad for one that turns, and `F` is N or N m to match.

    Attributes:
        opt: the time step, gravity and the solver's settings.
        qpos0: (nq,) the default pose, in q.
        qpos_spring: (nq,) the pose in which the joints' springs are at rest, in q.
        body_pos: (nbody, 3) in the parent's frame, in m.
        body_quat: (nbody, 4) the orientation in the parent's frame.
        body_ipos: (nbody, 3) the centre of mass, in the body's frame, in m.
        body_iquat: (nbody, 4) the principal axes of inertia, in the body's frame.
        body_mass: (nbody,) in kg.
        body_inertia: (nbody, 3) the principal moments, in kg m^2.
        body_gravcomp: (nbody,) the fraction of the body's weight that is cancelled.
        jnt_pos: (njnt, 3) in the body's frame, in m.
        jnt_axis: (njnt, 3) a unit vector in the body's frame.
        jnt_stiffness: (njnt,) in F/q.
        jnt_stiffnesspoly: (njnt, 2) the spring's quadratic and cubic coefficients, in F/q^2 and F/q^3.
        jnt_range: (njnt, 2) the limits of a limited joint, in q.
        jnt_margin: (njnt,) how near to a limit it starts to act, in q.
        jnt_solref: (njnt, 2) of the limits, as `geom_solref`.
        jnt_solimp: (njnt, 5) of the limits, as `geom_solimp`.
        jnt_actfrcrange: (njnt, 2) the bounds on the actuators' total force at the joint, in F.
        dof_armature: (nv,) added inertia, such as a rotor's, in kg or kg m^2.
        dof_damping: (nv,) in F s/q.
        dof_dampingpoly: (nv, 2) the damper's quadratic and cubic coefficients, in F (s/q)^2 and F (s/q)^3.
        dof_frictionloss: (nv,) dry friction, in F.
        dof_solref: (nv, 2) of that friction, as `geom_solref`.
        dof_solimp: (nv, 5) of that friction, as `geom_solimp`.
        geom_pos: (ngeom, 3) in the body's frame, in m.
        geom_quat: (ngeom, 4) the orientation in the body's frame.
        geom_size: (ngeom, 3) radii and half-lengths, in m. A mesh is stretched to these half-widths.
        geom_friction: (ngeom, 3) the coefficients of sliding friction, and of twisting and rolling in m.
        geom_margin: (ngeom,) MuJoCo's contact margin, in m.
        geom_gap: (ngeom,) MuJoCo's contact gap, in m.
        geom_solref: (ngeom, 2) a contact's time constant in s and its damping ratio. If negative, they are
            minus its stiffness in 1/s^2 and minus its damping in 1/s.
        geom_solimp: (ngeom, 5) a contact's impedance: the least, the most, the width in m over which it
            grows, and that curve's midpoint and power.
        geom_fluid: (ngeom, 6) a factor on the ellipsoid fluid model's forces, and then its coefficients of
            blunt, slender and angular drag and of Kutta and Magnus lift. It counts for the geoms with
            `fluidshape="ellipsoid"`, and is None without any. Their added mass follows from `geom_size`.
        geom_surfacevel: (ngeom, 6) how the surface moves while the geom rests, as a belt's does: in m/s and
            then in rad/s, in the geom's frame. None if it was zero when the model was loaded.
        geom_adhesion: (ngeom,) the force in N with which each contact can pull. This and `pair_adhesion` are
            None if both were zero when the model was loaded.
        hfield_size: (nhfield, 4) the half-widths in x and y, the height and the depth of the base, in m.
        hfield_data: (nhfielddata,) the heights of all fields, row by row, from 0 to 1.
        site_pos: (nsite, 3) in the body's frame, in m.
        site_quat: (nsite, 4) the orientation in the body's frame.
        site_size: (nsite, 3) as `geom_size`.
        cam_pos: (ncam, 3) in the body's frame, in m.
        cam_quat: (ncam, 4) the orientation in the body's frame.
        cam_pos0: (ncam, 3) the offset, along the world's axes, that a tracking camera keeps from its body, in
            m. This and the next five are None unless a sensor uses an image, or a camera that is not fixed.
        cam_poscom0: (ncam, 3) likewise from the centre of mass of that body's subtree, for mode="trackcom".
        cam_quat0: (ncam, 4) the orientation in the world that a tracking camera keeps.
        cam_fovy: (ncam,) the vertical field of view: in degrees, or in m for an orthographic camera.
        cam_sensorsize: (ncam, 2) the width and the height of the image sensor, in m; zeros to use `cam_fovy`.
        cam_intrinsic: (ncam, 4) with a sensor size: two focal lengths and the principal point, in m.
        pair_friction: (npair, 5) of an explicit pair of geoms: two coefficients of sliding friction, then in
            m one of twisting and two of rolling.
        pair_margin: (npair,) as `geom_margin`.
        pair_gap: (npair,) as `geom_gap`.
        pair_solref: (npair, 2) as `geom_solref`.
        pair_solreffriction: (npair, 2) the same for friction in an elliptic cone; zeros mean `pair_solref`.
        pair_solimp: (npair, 5) as `geom_solimp`.
        pair_adhesion: (npair,) as `geom_adhesion`.
        eq_data: (neq, 12) an equality's anchors in m and relative orientation, or its polynomial.
        eq_solref: (neq, 2) as `geom_solref`.
        eq_solimp: (neq, 5) as `geom_solimp`.
        wrap_prm: (nwrap,) the coefficients of fixed tendons, and the divisors of pulleys.
        tendon_stiffness: (ntendon,) in N/m.
        tendon_stiffnesspoly: (ntendon, 2) the spring's quadratic and cubic coefficients, in N/m^2 and N/m^3.
        tendon_lengthspring: (ntendon, 2) the lengths between which the spring is slack, in m.
        tendon_damping: (ntendon,) in N s/m.
        tendon_dampingpoly: (ntendon, 2) the damper's quadratic and cubic coefficients, in N (s/m)^2 and
            N (s/m)^3.
        tendon_armature: (ntendon,) inertia in kg along a tendon that does not wrap. None if the model was
            loaded without any.
        tendon_frictionloss: (ntendon,) dry friction, in N.
        tendon_range: (ntendon, 2) the limits of a limited tendon's length, in m.
        tendon_margin: (ntendon,) how near to a limit it starts to act, in m.
        tendon_actfrcrange: (ntendon, 2) the bounds on the actuators' total force on the tendon, in N.
        tendon_solref_lim: (ntendon, 2) of the limits, as `geom_solref`.
        tendon_solimp_lim: (ntendon, 5) of the limits, as `geom_solimp`.
        tendon_solref_fri: (ntendon, 2) of the friction, as `geom_solref`.
        tendon_solimp_fri: (ntendon, 5) of the friction, as `geom_solimp`.
        actuator_gear: (nu, 6) scales an actuator's length and force. On a hinge, a slide or a tendon, only
            the first number counts.
        actuator_gainprm: (nu, 3) the force in F per unit of input: `[0] + [1] * length + [2] * velocity`.
            In a model with muscles it is (nu, 9), and a muscle's row holds its `range` (two numbers), `force`
            in N, `scale`, `lmin`, `lmax`, `vmax`, `fpmax` and `fvmax`.
        actuator_biasprm: (nu, 3) or (nu, 9), the force without any input, likewise.
        actuator_ctrlrange: (nu, 2) the bounds on a limited control, in its own unit.
        actuator_forcerange: (nu, 2) the bounds on a limited force, in F.
        actuator_dynprm: (nu, 1) a filter's time constant, in s. In a model with muscles it is (nu, 3): a
            muscle's time constants of activation and of deactivation, and its `tausmooth`.
        actuator_actrange: (nu, 2) the bounds on a limited activation, in the control's unit.
        actuator_armature: (nu,) as `dof_armature`, before the gear. This and the next two are None if all
            three were zero when the model was loaded.
        actuator_damping: (nu,) as `dof_damping`, before the gear.
        actuator_dampingpoly: (nu, 2) as `dof_dampingpoly`, before the gear.
        actuator_lengthrange: (nu, 2) the lengths in m that a muscle's `range` stands for. This and the next
            are None in a model without muscles.
        actuator_acc0: (nu,) the acceleration that a unit force gave when the model was loaded. A muscle whose
            `force` is negative has the peak force `scale / actuator_acc0`.
        actuator_cranklength: (nu,) the rod of a slider-crank, in m. None in a model without one.
        sensor_cutoff: (nsensor,) the largest reading, in the sensor's unit; 0 for no bound.
        sensor_delay: (nsensor,) how old a reading is, in s. This and the next two are None unless a sensor or
            an actuator has an `nsample`, and only those that have one can be delayed.
        sensor_interval: (nsensor, 2) the time between samples, or 0 for every step, and the phase, in s.
        actuator_delay: (nu,) how long a control takes to act, in s.
        key_time: (nkey,) each keyframe's time, in s.
        key_qpos: (nkey, nq) its pose, in q.
        key_qvel: (nkey, nv) its velocities, in q/s.
        key_ctrl: (nkey, nu) its controls.
        key_act: (nkey, na) its activations.
        key_mpos: (nkey, 3 nmocap) its mocap bodies' positions, in m.
        key_mquat: (nkey, 4 nmocap) their orientations.
        params: the parameters given to `add_force` and `set_actuator`, by name.
        topology: Internal.
    """

    _: dataclasses.KW_ONLY
    opt: Options
    qpos0: Annotated[Array, ("nq",)]
    qpos_spring: Annotated[Array, ("nq",)]

    body_pos: Annotated[Array, ("nbody", 3)]
    body_quat: Annotated[Array, ("nbody", 4)]
    body_ipos: Annotated[Array, ("nbody", 3)]
    body_iquat: Annotated[Array, ("nbody", 4)]
    body_mass: Annotated[Array, ("nbody",)]
    body_inertia: Annotated[Array, ("nbody", 3)]
    body_gravcomp: Annotated[Array, ("nbody",)]

    jnt_pos: Annotated[Array, ("njnt", 3)]
    jnt_axis: Annotated[Array, ("njnt", 3)]
    jnt_stiffness: Annotated[Array, ("njnt",)]
    jnt_stiffnesspoly: Annotated[Array, ("njnt", 2)]
    jnt_range: Annotated[Array, ("njnt", 2)]
    jnt_margin: Annotated[Array, ("njnt",)]
    jnt_solref: Annotated[Array, ("njnt", 2)]
    jnt_solimp: Annotated[Array, ("njnt", 5)]
    jnt_actfrcrange: Annotated[Array, ("njnt", 2)]

    dof_armature: Annotated[Array, ("nv",)]
    dof_damping: Annotated[Array, ("nv",)]
    dof_dampingpoly: Annotated[Array, ("nv", 2)]
    dof_frictionloss: Annotated[Array, ("nv",)]
    dof_solref: Annotated[Array, ("nv", 2)]
    dof_solimp: Annotated[Array, ("nv", 5)]

    geom_pos: Annotated[Array, ("ngeom", 3)]
    geom_quat: Annotated[Array, ("ngeom", 4)]
    geom_size: Annotated[Array, ("ngeom", 3)]
    geom_friction: Annotated[Array, ("ngeom", 3)]
    geom_margin: Annotated[Array, ("ngeom",)]
    geom_gap: Annotated[Array, ("ngeom",)]
    geom_solref: Annotated[Array, ("ngeom", 2)]
    geom_solimp: Annotated[Array, ("ngeom", 5)]
    geom_fluid: Annotated[Array | None, ("ngeom", 6)] = _absent()
    geom_surfacevel: Annotated[Array | None, ("ngeom", 6)] = _absent()
    geom_adhesion: Annotated[Array | None, ("ngeom",)] = _absent()

    hfield_size: Annotated[Array, ("nhfield", 4)]
    hfield_data: Annotated[Array, ("nhfielddata",)]

    site_pos: Annotated[Array, ("nsite", 3)]
    site_quat: Annotated[Array, ("nsite", 4)]
    site_size: Annotated[Array, ("nsite", 3)]
    cam_pos: Annotated[Array, ("ncam", 3)]
    cam_quat: Annotated[Array, ("ncam", 4)]
    cam_pos0: Annotated[Array | None, ("ncam", 3)] = _absent()
    cam_poscom0: Annotated[Array | None, ("ncam", 3)] = _absent()
    cam_quat0: Annotated[Array | None, ("ncam", 4)] = _absent()
    cam_fovy: Annotated[Array | None, ("ncam",)] = _absent()
    cam_sensorsize: Annotated[Array | None, ("ncam", 2)] = _absent()
    cam_intrinsic: Annotated[Array | None, ("ncam", 4)] = _absent()

    pair_friction: Annotated[Array, ("npair", 5)]
    pair_margin: Annotated[Array, ("npair",)]
    pair_gap: Annotated[Array, ("npair",)]
    pair_solref: Annotated[Array, ("npair", 2)]
    pair_solreffriction: Annotated[Array, ("npair", 2)]
    pair_solimp: Annotated[Array, ("npair", 5)]
    pair_adhesion: Annotated[Array | None, ("npair",)] = _absent()

    eq_data: Annotated[Array, ("neq", 12)]
    eq_solref: Annotated[Array, ("neq", 2)]
    eq_solimp: Annotated[Array, ("neq", 5)]

    wrap_prm: Annotated[Array, ("nwrap",)]
    tendon_stiffness: Annotated[Array, ("ntendon",)]
    tendon_stiffnesspoly: Annotated[Array, ("ntendon", 2)]
    tendon_lengthspring: Annotated[Array, ("ntendon", 2)]
    tendon_damping: Annotated[Array, ("ntendon",)]
    tendon_dampingpoly: Annotated[Array, ("ntendon", 2)]
    tendon_armature: Annotated[Array | None, ("ntendon",)] = _absent()
    tendon_frictionloss: Annotated[Array, ("ntendon",)]
    tendon_range: Annotated[Array, ("ntendon", 2)]
    tendon_margin: Annotated[Array, ("ntendon",)]
    tendon_actfrcrange: Annotated[Array, ("ntendon", 2)]
    tendon_solref_lim: Annotated[Array, ("ntendon", 2)]
    tendon_solimp_lim: Annotated[Array, ("ntendon", 5)]
    tendon_solref_fri: Annotated[Array, ("ntendon", 2)]
    tendon_solimp_fri: Annotated[Array, ("ntendon", 5)]

    actuator_gear: Annotated[Array, ("nu", 6)]
    actuator_gainprm: Annotated[Array, ("nu", "ngain")]
    actuator_biasprm: Annotated[Array, ("nu", "ngain")]
    actuator_ctrlrange: Annotated[Array, ("nu", 2)]
    actuator_forcerange: Annotated[Array, ("nu", 2)]
    actuator_dynprm: Annotated[Array, ("nu", "ndyn")]
    actuator_actrange: Annotated[Array, ("nu", 2)]
    actuator_armature: Annotated[Array | None, ("nu",)]
    actuator_damping: Annotated[Array | None, ("nu",)]
    actuator_dampingpoly: Annotated[Array | None, ("nu", 2)]
    actuator_lengthrange: Annotated[Array | None, ("nu", 2)] = _absent()
    actuator_acc0: Annotated[Array | None, ("nu",)] = _absent()
    actuator_cranklength: Annotated[Array | None, ("nu",)] = _absent()

    sensor_cutoff: Annotated[Array, ("nsensor",)]
    sensor_delay: Annotated[Array | None, ("nsensor",)] = _absent()
    sensor_interval: Annotated[Array | None, ("nsensor", 2)] = _absent()
    actuator_delay: Annotated[Array | None, ("nu",)] = _absent()

    key_time: Annotated[Array, ("nkey",)]
    key_qpos: Annotated[Array, ("nkey", "nq")]
    key_qvel: Annotated[Array, ("nkey", "nv")]
    key_ctrl: Annotated[Array, ("nkey", "nu")]
    key_act: Annotated[Array, ("nkey", "na")]
    key_mpos: Annotated[Array, ("nkey", "nmpos")]
    key_mquat: Annotated[Array, ("nkey", "nmquat")]

    # In a stack of models whose geoms differ, the number of each environment's variant.
    _variant: Annotated[Array | None, ()] = _absent()

    params: dict[str, Any]
    topology: Topology = static()
    _custom: tuple[Custom, ...] = static(default=())
    # Only inside a call. They are derived there, so that they follow the other leaves.
    _weights: Weights | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: new values by field name.

        Returns:
            The new system.

        Raises:
            ValueError: a range is set for a joint or a tendon that was loaded without limits, a delay for
                a sensor or an actuator that was loaded without `nsample`, or armature for a tendon that can
                have none.
        """
        system = super().replace(**changes)
        for name in changes.keys() & SETTLED:
            check_used(system.topology, name, changes[name])
        return system

    @property
    def _invweight(self) -> Weights:
        assert self._weights is not None, "the system must come from launch.weighed"
        return self._weights

    @property
    def nq(self) -> int:
        """The length of `qpos`."""
        return self.topology.nq

    @property
    def nv(self) -> int:
        """The number of degrees of freedom, which is the length of `qvel`."""
        return self.topology.nv

    @property
    def nu(self) -> int:
        """The number of actuators, which is the length of `ctrl`."""
        return self.topology.nu

    @property
    def nbody(self) -> int:
        """The number of bodies, of which the world is the first."""
        return self.topology.nbody

    @property
    def _appearance(self) -> Appearance:
        """Of one environment, or else of the first."""
        source = self.topology.source
        return appearance_of(
            source if self._variant is None else source.variant(int(self._variant.ravel()[0]))
        )

    def _headline(self) -> str:
        sizes = f"{self.nbody - 1} bodies, {self.nv} DoFs, {self.nu} actuators, {self.topology.ngeom} geoms"
        return f"{sizes}; {self.opt.integrator} at {float(self.opt.timestep):g} s"

    def names(self, kind: str) -> tuple[str, ...]:
        """The names of all elements of a kind, in order.

        Args:
            kind: "body", "joint", "geom", "site", "camera", "hfield", "pair", "equality", "tendon",
                "actuator", "sensor", "key" or "mocap".

        Returns:
            One name for each element. One without a name has "".
        """
        if kind not in self.topology.names:
            raise ValueError(
                f"{kind!r} is no kind of element; choose one of {', '.join(self.topology.names)}"
            )
        return self.topology.names[kind]

    def index(self, kind: str, name: str) -> Any:
        """The number of a named element, such as `index("body", "hand")`.

        Args:
            kind: a kind of element, as for `names`, or an array: "qpos", "qvel", "act" or "sensordata".
            name: of the element. For those arrays, it is that of a joint, an actuator or a sensor.

        Returns:
            The element's number, or its slice of the array.
        """
        names = self.names(INDEXED.get(kind, kind))
        if not name or name not in names:
            known = [x for x in names if x]
            near = difflib.get_close_matches(str(name), known, 6, 0) if len(known) > 6 else known
            hint = "the nearest are " if len(known) > 6 else "the model has "
            hint += ", ".join(near) or "none with a name"
            raise ValueError(f"there is no {INDEXED.get(kind, kind)} named {name!r}; {hint}")
        k = names.index(name)
        return slice(*self.topology.spans[kind][k].tolist()) if kind in INDEXED else k


class Leaf(NamedTuple):
    """What the annotation of an array in System or Options says."""

    shape: tuple[str | int, ...]  # for one environment; a string is the name of a size in the Source
    is_optional: bool  # it is None in a model without the feature


def declared_leaves(kind: type) -> dict[str, Leaf]:
    leaves = {}
    for field in dataclasses.fields(kind):
        if get_origin(field.type) is Annotated:
            array, shape = get_args(field.type)
            leaves[field.name] = Leaf(shape=shape, is_optional=array is not Array)
    return leaves


def leaf_shapes(source: Source, optional_leaves: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """For one environment, in the order of the System's leaves. Those of its `params` would follow."""
    shapes = []
    for name, leaf in (declared_leaves(Options) | declared_leaves(System)).items():
        if name in optional_leaves or not leaf.is_optional:
            shapes.append(tuple(getattr(source, x) if isinstance(x, str) else x for x in leaf.shape))
    return tuple(shapes)
