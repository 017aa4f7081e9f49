"""MLS-MPM in Taichi and in Warp, with the same equations as pallas_sim's, for `bench.continua.mpm_speed`.

Each is written as those libraries' own examples are: a dense grid, atomic additions and float32, with fast
maths. The sand needs no SVD, just as ours does not. The grid has one node beyond each of six slipping walls,
which mirrors the node before the wall.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    """A cube of `cells` cells with its corner at the origin, with gravity along -z."""

    r: np.ndarray
    cells: int
    cell: float
    dt: float
    density: float
    bulk: float
    shear: float  # 0 for a fluid
    friction: float
    gravity: float = 9.81


class Peer(NamedTuple):
    run: Callable[[int], None]  # so many steps
    restart: Callable[[], None]
    positions: Callable[[], np.ndarray]


def in_taichi(p: Problem, threads: int) -> Peer:
    import taichi as ti

    ti.init(arch=ti.cpu, cpu_max_num_threads=threads, fast_math=True, offline_cache=False)
    n, nodes, h, dt, is_sand = len(p.r), p.cells + 3, p.cell, p.dt, p.shear > 0
    x, v = ti.Vector.field(3, ti.f32, n), ti.Vector.field(3, ti.f32, n)
    affine = ti.Matrix.field(3, 3, ti.f32, n)
    memory = ti.Matrix.field(3, 3, ti.f32, n) if is_sand else ti.field(ti.f32, n)
    grid, velocities = (ti.Vector.field(size, ti.f32, (nodes,) * 3) for size in (4, 3))

    @ti.func
    def stress_of(i):
        one, step = ti.Matrix.identity(ti.f32, 3), dt * affine[i]
        stress = ti.Matrix.zero(ti.f32, 3, 3)
        if ti.static(is_sand):
            turned = 0.5 * (step - step.transpose()) @ memory[i]
            strain = memory[i] + 0.5 * (step + step.transpose()) + turned + turned.transpose()
            growth = strain.trace()
            shape = strain - growth / 3 * one
            pressure, trial = ti.max(-p.bulk * growth, 0), p.shear * ti.sqrt(2 * shape.norm_sqr())
            if trial > p.friction * pressure:
                shape *= p.friction * pressure / trial
            memory[i] = shape + growth / 3 * one
            stress = 2 * p.shear * shape - pressure * one
        else:
            memory[i] += (1 + memory[i]) * step.trace()
            stress = p.bulk * memory[i] * one
        return stress

    @ti.func
    def stencil(i):
        base = ti.cast(x[i] / h + 0.5, ti.i32)
        f = x[i] / h + 1 - base
        return base, f, ti.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])

    @ti.func
    def unheld(node):
        return grid[node].xyz / ti.max(grid[node][3], 1e-30) - ti.Vector([0, 0, dt * p.gravity])

    @ti.kernel
    def step():
        for node in ti.grouped(grid):
            grid[node] = ti.Vector.zero(ti.f32, 4)
        for i in x:
            base, f, w = stencil(i)
            slope = h * affine[i] - 4 * dt / (h * p.density) * stress_of(i)
            for a, b, c in ti.static(ti.ndrange(3, 3, 3)):
                q = v[i] + slope @ (ti.Vector([a, b, c]) - f)
                grid[base + ti.Vector([a, b, c])] += (
                    w[a, 0] * w[b, 1] * w[c, 2] * ti.Vector([q[0], q[1], q[2], 1])
                )
        for node in ti.grouped(grid):
            if grid[node][3] > 0:
                u = unheld(node)
                for k, side in ti.static(ti.ndrange(3, 2)):
                    sign = 1 - 2 * side
                    inwards, depth = sign * ti.Vector.unit(3, k), sign * (node[k] - 1 - side * p.cells)
                    if depth == 0:
                        u[k] = sign * ti.max(sign * u[k], 0)
                    elif depth * depth == 1:
                        behind, before = node - (depth + 1) * inwards, node - (depth - 1) * inwards
                        into, away = -sign * unheld(behind)[k], sign * unheld(before)[k]
                        away += ti.max(into - away, 0) * grid[behind][3] / ti.max(grid[before][3], 1e-30)
                        u[k] = sign * (away if depth == 1 else -ti.min(into, away))
                velocities[node] = u
        for i in x:
            base, f, w = stencil(i)
            velocity, moment = ti.Vector.zero(ti.f32, 3), ti.Matrix.zero(ti.f32, 3, 3)
            for a, b, c in ti.static(ti.ndrange(3, 3, 3)):
                u = w[a, 0] * w[b, 1] * w[c, 2] * velocities[base + ti.Vector([a, b, c])]
                velocity += u
                moment += u.outer_product(ti.Vector([a, b, c]) - f)
            v[i], affine[i] = velocity, 4 / h * moment
            x[i] = ti.math.clamp(x[i] + dt * velocity, 0, p.cells * h)

    def run(steps: int) -> None:
        for _ in range(steps):
            step()
        ti.sync()

    def restart() -> None:
        x.from_numpy(p.r.astype(np.float32))
        for field in (v, affine, memory):
            field.fill(0)

    return Peer(run, restart, x.to_numpy)


def in_warp(p: Problem) -> Peer:
    """Warp runs a kernel on one core."""
    import warp as wp

    wp.init()
    wp.set_module_options({"enable_backward": False, "fast_math": True})
    n, nodes, is_sand = len(p.r), p.cells + 3, p.shear > 0
    h, dt, bulk, shear, friction, gravity, density = map(
        float, (p.cell, p.dt, p.bulk, p.shear, p.friction, p.gravity, p.density)
    )
    side, last, kind = float(p.cells * h), nodes - 2, wp.mat33 if is_sand else float
    vectors, matrices, records = wp.array(dtype=wp.vec3), wp.array(dtype=wp.mat33), wp.array3d(dtype=wp.vec4)

    @wp.func
    def splines(f: wp.vec3):
        before, at, after = wp.vec3(1.5) - f, f - wp.vec3(1.0), f - wp.vec3(0.5)
        return wp.matrix_from_rows(
            0.5 * wp.cw_mul(before, before), wp.vec3(0.75) - wp.cw_mul(at, at), 0.5 * wp.cw_mul(after, after)
        )

    @wp.func
    def base_of(x: wp.vec3):
        return wp.vec3i(int(x[0] / h + 0.5), int(x[1] / h + 0.5), int(x[2] / h + 0.5))

    @wp.kernel
    def to_grid(x: vectors, v: vectors, affine: matrices, memory: wp.array(dtype=kind), grid: records):
        i = wp.tid()
        one, step = wp.identity(3, dtype=float), dt * affine[i]
        if wp.static(is_sand):
            turned = 0.5 * (step - wp.transpose(step)) * memory[i]
            strain = memory[i] + 0.5 * (step + wp.transpose(step)) + turned + wp.transpose(turned)
            growth = wp.trace(strain)
            shape = strain - growth / 3.0 * one
            pressure, trial = wp.max(-bulk * growth, 0.0), shear * wp.sqrt(2.0 * wp.ddot(shape, shape))
            if trial > friction * pressure:
                shape = friction * pressure / trial * shape
            memory[i] = shape + growth / 3.0 * one
            stress = 2.0 * shear * shape - pressure * one
        else:
            memory[i] = memory[i] + (1.0 + memory[i]) * wp.trace(step)
            stress = bulk * memory[i] * one
        base, velocity = base_of(x[i]), v[i]
        f = x[i] / h + wp.vec3(1.0) - wp.vec3(base)
        w, slope = splines(f), h * affine[i] - 4.0 * dt / (h * density) * stress
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    q = velocity + slope * (wp.vec3(float(a), float(b), float(c)) - f)
                    term = w[a, 0] * w[b, 1] * w[c, 2] * wp.vec4(q[0], q[1], q[2], 1.0)
                    wp.atomic_add(grid, base[0] + a, base[1] + b, base[2] + c, term)

    @wp.func
    def unheld(record: wp.vec4):
        velocity = wp.vec3(record[0], record[1], record[2]) / wp.max(record[3], 1e-30)
        return velocity - wp.vec3(0.0, 0.0, dt * gravity)

    @wp.func
    def mirrored(behind: wp.vec4, before: wp.vec4, k: int, sign: float, depth: int):
        into, away = -sign * unheld(behind)[k], sign * unheld(before)[k]
        away = away + wp.max(into - away, 0.0) * behind[3] / wp.max(before[3], 1e-30)
        return wp.where(depth == 1, away, -wp.min(into, away))

    @wp.kernel
    def on_grid(grid: records, velocities: wp.array3d(dtype=wp.vec3)):
        a, b, c = wp.tid()
        if grid[a, b, c][3] > 0.0:
            node, u = wp.vec3i(a, b, c), unheld(grid[a, b, c])
            for k in range(3):
                inwards = wp.vec3i()
                inwards[k] = wp.where(node[k] < 3, 1, -1)
                sign, depth = float(inwards[k]), wp.min(node[k] - 1, last - node[k])
                if depth == 0:
                    u[k] = sign * wp.max(sign * u[k], 0.0)
                elif depth < 2:
                    i, j = node - (depth + 1) * inwards, node - (depth - 1) * inwards
                    u[k] = sign * mirrored(grid[i[0], i[1], i[2]], grid[j[0], j[1], j[2]], k, sign, depth)
            velocities[a, b, c] = u

    @wp.kernel
    def to_particles(x: vectors, v: vectors, affine: matrices, velocities: wp.array3d(dtype=wp.vec3)):
        i = wp.tid()
        base = base_of(x[i])
        f = x[i] / h + wp.vec3(1.0) - wp.vec3(base)
        w, velocity, moment = splines(f), wp.vec3(), wp.mat33()
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    u = w[a, 0] * w[b, 1] * w[c, 2] * velocities[base[0] + a, base[1] + b, base[2] + c]
                    velocity += u
                    moment += wp.outer(u, wp.vec3(float(a), float(b), float(c)) - f)
        v[i] = velocity
        affine[i] = 4.0 / h * moment
        x[i] = wp.min(wp.max(x[i] + dt * velocity, wp.vec3()), wp.vec3(side))

    x, v, affine, memory = (
        wp.zeros(n, dtype=one, device="cpu") for one in (wp.vec3, wp.vec3, wp.mat33, kind)
    )
    grid, velocities = (wp.zeros((nodes,) * 3, dtype=one, device="cpu") for one in (wp.vec4, wp.vec3))

    def run(steps: int) -> None:
        for _ in range(steps):
            grid.zero_()
            wp.launch(to_grid, n, [x, v, affine, memory, grid], device="cpu")
            wp.launch(on_grid, grid.shape, [grid, velocities], device="cpu")
            wp.launch(to_particles, n, [x, v, affine, velocities], device="cpu")

    def restart() -> None:
        x.assign(p.r.astype(np.float32))
        for array in (v, affine, memory):
            array.zero_()

    return Peer(run, restart, lambda: x.numpy().copy())
