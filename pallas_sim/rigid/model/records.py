"""The columns of a model's index tables. Each class is one row of some `Records`.

Names are MuJoCo's where it has one: `qposadr` is an address in qpos, and `dofadr` is a joint's first DoF.
"""

from typing import NamedTuple

from pallas_sim.kernels import Index

# Bodies and joints


class Segment(NamedTuple):
    """A stage of forward kinematics: one joint, or a body that has none."""

    body: Index
    base: Index  # the body that it starts from: the parent, or for a later joint the body itself
    is_offset: Index  # whether body_pos and body_quat apply
    joint: Index  # njnt for none


class Branch(NamedTuple):
    """An edge of the tree of bodies, or of the tree of DoFs."""

    child: Index
    parent: Index


class MovingBody(NamedTuple):
    body: Index
    lastdof: Index  # the last DoF that moves it


class MocapBody(NamedTuple):
    body: Index
    mocapid: Index  # its row in mocap_pos


class Joint(NamedTuple):
    """A joint, or half of a free one."""

    joint: Index
    qposadr: Index
    dofadr: Index


class DofAxis(NamedTuple):
    joint: Index
    axis: Index  # which of x, y and z, or -1 for jnt_axis
    turns: Index
    in_world: Index  # whether the axis is the world's, not the body's


# Geoms


class GeomPair(NamedTuple):
    geom1: Index  # the simpler shape
    geom2: Index
    explicit: Index  # the <pair> that asks for it, or -1


class Immersed(NamedTuple):
    """A moving geom that the ellipsoid fluid model acts on."""

    geom: Index
    body: Index
    lastdof: Index
    is_loose: Index  # whether its body has a free joint with no joint below it


class HeightGrid(NamedTuple):
    hfield: Index
    address: Index  # in hfield_data
    rows: Index
    columns: Index


class CubeMap(NamedTuple):
    """Where a mesh's guesses for its furthest vertex are."""

    address: Index  # in `Hulls.guide`
    cells: Index  # along a side


class Neighbor(NamedTuple):
    """A vertex at the other end of an edge. All columns are floats, so that one lookup gives them all."""

    x: Index
    y: Index
    z: Index
    vertex: Index


class FaceCorner(NamedTuple):
    """A face at some vertex, and the vertices on either side of that one."""

    face: Index
    before: Index
    after: Index


# Sparse Jacobians


class Entry(NamedTuple):
    row: Index
    dof: Index


class Push(NamedTuple):
    """An entry gains the power of a load along its DoF."""

    entry: Index
    dof: Index
    load: Index
    sign: Index


class Term(NamedTuple):
    """An entry gains a factor."""

    entry: Index
    factor: Index


class Copy(NamedTuple):
    """An entry gains a factor times an entry of the tendons' Jacobian."""

    entry: Index
    source: Index
    factor: Index


class BodyLoad(NamedTuple):
    """A body takes one of a row's loads."""

    row: Index
    load: Index
    body: Index
    sign: Index


class TendonPull(NamedTuple):
    """A row pulls on a tendon, by a factor."""

    row: Index
    tendon: Index
    factor: Index


class Coupling(NamedTuple):
    """Two entries of a row, and the place of their product in the mass matrix."""

    row: Index
    entry1: Index
    entry2: Index
    dof: Index
    level: Index
    is_off_simple: Index  # whether that place is off the diagonal where the mass matrix is diagonal


# Tendons and actuators


class TendonJoint(NamedTuple):
    """A term of a fixed tendon's length."""

    tendon: Index
    qposadr: Index
    wrap: Index  # its coefficient in wrap_prm


class Stretch(NamedTuple):
    """A straight part of a spatial tendon."""

    tendon: Index
    site1: Index
    site2: Index
    pulley: Index  # its divisor in wrap_prm, or -1
    load: Index


class Wrap(NamedTuple):
    """A part of a spatial tendon that may wrap around a geom. It has a load for each of its straight ends."""

    tendon: Index
    site1: Index
    site2: Index
    pulley: Index
    load: Index  # the first
    geom: Index
    sidesite: Index  # or -1


class JointDrive(NamedTuple):
    actuator: Index
    joint: Index
    qposadr: Index
    dofadr: Index


class TendonDrive(NamedTuple):
    actuator: Index
    tendon: Index


class SiteDrive(NamedTuple):
    row: Index  # of the drives' Jacobian
    actuator: Index
    site: Index
    refsite: Index  # or -1


class CrankDrive(NamedTuple):
    row: Index  # of the drives' Jacobian
    actuator: Index
    crank: Index  # a site
    slider: Index  # likewise


class BodyDrive(NamedTuple):
    """An adhesion actuator."""

    actuator: Index
    body: Index


class Muscle(NamedTuple):
    """An actuator of which the gain, the bias or both are a muscle's."""

    actuator: Index
    has_gain: Index
    has_bias: Index


class CircularServo(NamedTuple):
    """A servo whose setpoint lies on a circle."""

    actuator: Index
    is_between_sites: Index  # or else on a ball joint


class Activation(NamedTuple):
    actuator: Index
    address: Index  # in act
    dyntype: Index
    is_limited: Index
    is_early: Index


class Reflection(NamedTuple):
    """An actuator whose armature and damping count for a DoF or a tendon."""

    actuator: Index
    driven: Index


# Constraints. `row` is the first of the sparse rows that each has.


class BodyEquality(NamedTuple):
    """A connect or a weld between bodies, not sites."""

    eq: Index
    is_weld: Index
    body1: Index
    body2: Index


class Joining(NamedTuple):
    """A connect or a weld."""

    row: Index
    eq: Index
    body1: Index
    body2: Index
    site1: Index  # or -1
    site2: Index


class Coupler(NamedTuple):
    """An equality of joints or tendons. The second of each pair of columns may be -1."""

    row: Index
    eq: Index
    coordinate1: Index  # counts through qpos, and then the tendons
    coordinate2: Index
    weight1: Index  # counts through the DoFs, and then the tendons
    weight2: Index


class TendonFriction(NamedTuple):
    row: Index
    tendon: Index


class TendonLimit(NamedTuple):
    row: Index
    tendon: Index
    end: Index  # of its range


class BallLimit(NamedTuple):
    row: Index
    joint: Index
    qposadr: Index
    dofadr: Index


# Sensors. `address` is in sensordata.


class Sensor(NamedTuple):
    address: Index
    source: Index  # what it reads: a site, or an address in the array that its group is named for


class FrameSensor(NamedTuple):
    address: Index
    frame: Index  # as `SensorTables.frame_bodyid` counts them
    reference: Index
    axis: Index  # for those that report one


class JointLimitSensor(NamedTuple):
    """On a hinge or a slide."""

    address: Index
    quantity: Index  # 0 for the violation, 1 for its rate, 2 for the force
    joint: Index
    qposadr: Index
    dofadr: Index


class RowLimitSensor(NamedTuple):
    """On a tendon or a ball joint, whose limits are sparse rows."""

    address: Index
    quantity: Index
    row: Index


class ContactSlot(NamedTuple):
    """One of the `num` parts of a contact sensor. It sees the contacts between two spans of geoms."""

    address: Index
    start1: Index
    stop1: Index
    start2: Index
    stop2: Index
    site: Index  # that a contact must be inside, or -1
    fields: Index  # a bit for each of `CONTACT_FIELDS`
    reduce: Index
    rank: Index  # among the sensor's slots


class RaySensor(NamedTuple):
    """One ray of a rangefinder."""

    address: Index
    fields: Index  # a bit for each of `RAY_FIELDS`
    frame: Index
    camera: Index  # or -1 on a site
    column: Index  # of its pixel
    row: Index


class Projection(NamedTuple):
    address: Index
    site: Index
    frame: Index  # the camera's
    camera: Index


class InsideSensor(NamedTuple):
    address: Index
    frame: Index
    site: Index
    body: Index  # whose subtree's centre of mass stands in if it has no mass itself, or 0


class Enclosure(NamedTuple):
    """One of the shapes that a site is to enclose, as `Probes` counts them."""

    address: Index
    inner: Index
    outer: Index
    is_first: Index  # of its sensor


class DistanceSensor(NamedTuple):
    address: Index
    size: Index  # 1 for the distance, 3 for the normal, 6 for the two points
    sensor: Index
    start: Index  # the span of the shapes from which it measures, as `Probes` counts them
    stop: Index


class TactileSensor(NamedTuple):
    address: Index
    geom: Index
    start: Index  # in `Pads.taxels`
    points: Index  # how many


class Camera(NamedTuple):
    camera: Index
    body: Index
    mode: Index
    target: Index  # a body, or -1
    width: Index  # in pixels
    height: Index
    is_orthographic: Index


class HistoryBuffer(NamedTuple):
    element: Index  # an actuator or a sensor
    address: Index  # in history
    samples: Index
    interp: Index
    target: Index  # its address in ctrl or in sensordata
    size: Index  # of a sample


class HistoryEntry(NamedTuple):
    """One number in history."""

    source: Index  # of its next value, counted through history, ctrl, sensordata, and a last zero
    sensor: Index  # whose buffer it is in, or nsensor for an actuator's
    is_tick: Index
    is_time: Index
    rank: Index  # for a sample's time, how many are newer; for any other, its first value


class Cutoff(NamedTuple):
    address: Index
    sensor: Index
    is_signed: Index  # whether it is cut off from below too
