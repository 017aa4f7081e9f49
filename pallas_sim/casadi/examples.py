"""Two CasADi models to try the import on: a robot arm and an underwater vehicle."""

import math
from typing import Any

import numpy as np

from pallas_sim.casadi.library import casadi

# One row of Denavit-Hartenberg parameters per joint: offset d and length a in m, then twist in rad.
ARM_LINKS = np.array(
    [[0.046, 0.02, math.pi / 2], [0, 0.151, math.pi], [0, 0.02, -math.pi / 2], [-0.18, 0, math.pi / 2]]
)

# Roughly a small inspection robot, in SI units. Six values go with surge, sway, heave, roll, pitch and yaw.
_VEHICLE = {
    "mass": [13.5],
    "inertia": [0.26, 0.23, 0.37, 0.004, 0.006, 0.002],  # xx, yy, zz, xy, xz, yz
    "added_mass": [6.4, 7.1, 18.7, 0.19, 0.14, 0.22],
    "linear_drag": [13.7, 6.2, 33.0, 0.4, 0.8, 0.3],
    "quadratic_drag": [141.0, 217.0, 190.0, 1.2, 0.5, 1.5],
    "buoyancy": [133.0],
    "buoyancy_centre": [0.001, 0.001, -0.02],  # from the centre of mass
    "current": [0.1, -0.05, 0.01],  # in the world frame
    "thrust_gain": [1.0],
}
VEHICLE_PARAMETERS = np.concatenate(list(_VEHICLE.values()))

_GRAVITY = 9.81


def arm() -> Any:
    """Forward kinematics of four revolute joints: arm(q[4], links[4x3]) -> position[3], rotation[3x3]."""
    ca = casadi()
    q, links = ca.SX.sym("q", 4), ca.SX.sym("links", 4, 3)
    position, rotation = ca.SX.zeros(3), ca.SX.eye(3)
    for joint in range(4):
        offset, length, twist = ca.horzsplit(links[joint, :])
        turned = rotation @ _rotation(2, q[joint])
        position += turned @ ca.vertcat(length, 0, offset)
        rotation = turned @ _rotation(0, twist)
    return ca.Function("arm", [q, links], [position, rotation], ["q", "links"], ["position", "rotation"])


def vehicle() -> Any:
    """One Runge-Kutta step of an underwater vehicle: vehicle(x[12], u[6], p[33], dt) -> x_next[12].

    The state is position (north, east, down), roll, pitch and yaw, then linear and angular velocity in the
    body frame. `u` is the commanded force and torque, and `p` is ordered as `VEHICLE_PARAMETERS`.
    """
    ca = casadi()
    x, u, p, dt = (ca.SX.sym(*symbol) for symbol in (("x", 12), ("u", 6), ("p", 33), ("dt", 1)))
    edges = np.cumsum([0, *map(len, _VEHICLE.values())]).tolist()
    parameters = dict(zip(_VEHICLE, ca.vertsplit(p, edges)))
    slopes = [_vehicle_rates(x, u, parameters)]
    for fraction in (0.5, 0.5, 1):
        slopes.append(_vehicle_rates(x + fraction * dt * slopes[-1], u, parameters))
    after = x + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    return ca.Function("vehicle", [x, u, p, dt], [ca.cse(after)], ["x", "u", "p", "dt"], ["x_next"])


def vehicle_samples(count: int, spread: float = 0.05, seed: int = 0) -> np.ndarray:
    """Parameters (count, 33), each within the fraction `spread` of its nominal value."""
    return np.random.default_rng(seed).uniform(1 - spread, 1 + spread, (count, 33)) * VEHICLE_PARAMETERS


def _vehicle_rates(x: Any, u: Any, p: dict[str, Any]) -> Any:
    """Kirchhoff's equations for a body in a steady current, with drag and buoyancy."""
    ca = casadi()
    _, angles, velocity, spin = ca.vertsplit(x, 3)
    roll, pitch, yaw = ca.vertsplit(angles)
    to_world = _rotation(2, yaw) @ _rotation(1, pitch) @ _rotation(0, roll)
    current, down = to_world.T @ p["current"], to_world[2, :].T
    relative = ca.vertcat(velocity - current, spin)

    xx, yy, zz, xy, xz, yz = ca.vertsplit(p["inertia"])
    inertia = ca.blockcat([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]) + ca.diag(p["added_mass"][3:])
    mass = p["mass"] + p["added_mass"][:3]
    momentum, angular_momentum = mass * relative[:3], inertia @ spin

    load = p["thrust_gain"] * u - (p["linear_drag"] + p["quadratic_drag"] * ca.fabs(relative)) * relative
    force = load[:3] + (p["mass"] * _GRAVITY - p["buoyancy"]) * down - ca.cross(spin, momentum)
    torque = load[3:] - ca.cross(p["buoyancy_centre"], p["buoyancy"] * down)
    torque -= ca.cross(spin, angular_momentum) + ca.cross(relative[:3], momentum)

    yaw_rate = (spin[1] * ca.sin(roll) + spin[2] * ca.cos(roll)) / ca.cos(pitch)
    pitch_rate = spin[1] * ca.cos(roll) - spin[2] * ca.sin(roll)
    return ca.vertcat(
        to_world @ velocity,
        ca.vertcat(spin[0] + yaw_rate * ca.sin(pitch), pitch_rate, yaw_rate),
        force * (1 / mass) - ca.cross(spin, current),
        ca.inv_minor(inertia) @ torque,
    )


def _rotation(axis: int, angle: Any) -> Any:
    ca = casadi()
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrix = ca.SX.eye(3)
    matrix[i, i] = matrix[j, j] = ca.cos(angle)
    matrix[j, i] = ca.sin(angle)
    matrix[i, j] = -matrix[j, i]
    return matrix
