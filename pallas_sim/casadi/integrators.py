"""CasADi's integrator plugin "rk", unrolled into the fixed number of Runge-Kutta steps that it takes.

CasADi differentiates an integrator by making another, which carries tangents forwards and adjoints
backwards through the same steps. Those are unrolled too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_sim.casadi.graph import ZERO, Node, const, total
from pallas_sim.casadi.stream import Fields

Matrices = Sequence[Sequence[Node]]
Jet = list[list[Node]]  # a vector, and then each of its tangents


class _Step(NamedTuple):
    interval: int  # of the grid of output times
    inputs: list[Jet]  # t, h, x0, v0, p, u
    outputs: list[Jet]  # xf, vf, qf


def _parts(values: Sequence[Node], count: int) -> list[list[Node]]:
    size = len(values) // count
    return [list(values[k * size : (k + 1) * size]) for k in range(count)]


def _joined(jets: Sequence[Jet]) -> list[Node]:
    return [node for jet in jets for vector in jet for node in vector]


def _added(one: Jet, other: Jet) -> Jet:
    return [[total(pair) for pair in zip(*vectors, strict=True)] for vectors in zip(one, other)]


class RungeKutta:
    """`call` expands a call of one of the integrator's own functions, from nonzeros to nonzeros."""

    def __init__(self, integrator: Any, call: Callable[[Any, Matrices], Matrices]) -> None:
        fields = Fields(integrator)
        self.integrator, self.call = integrator, call
        self.times = [fields.real("Integrator::t0"), *fields.vector("Integrator::tout", float, last=True)]
        self.counts = np.diff(fields.vector("FixedStepIntegrator::disc", int, last=True)).tolist()
        self.tangents = fields.integer("Integrator::nfwd", last=True)
        self.adjoints = fields.integer("Integrator::nadj", last=True)

    def unrolled(self, args: Matrices) -> Matrices:
        given = dict(zip(self.integrator.name_in(), args))
        steps, results = self._forwards(given)
        if self.adjoints:
            results |= self._backwards(given, steps)
        return [_joined(results.get(name, [])) for name in self.integrator.name_out()]

    def _forwards(self, given: dict[str, Sequence[Node]]) -> tuple[list[_Step], dict[str, list[Jet]]]:
        step = self.integrator.get_function("step")
        x, p, controls = self._jet(given["x0"]), self._jet(given["p"]), self._series(given["u"])
        stages, quadrature = self._zeros(step.numel_in("v0")), self._zeros(step.numel_out("qf"))
        steps, states, quadratures = [], [], []
        for k, (start, end) in enumerate(itertools.pairwise(self.times)):
            for j in range(self.counts[k]):
                h = (end - start) / self.counts[k]
                inputs = [self._constant(start + j * h), self._constant(h), x, stages, p, controls[k]]
                steps.append(_Step(interval=k, inputs=inputs, outputs=self._applied("step", inputs)))
                x, _, gained = steps[-1].outputs
                quadrature = _added(quadrature, gained)
            states.append(x)
            quadratures.append(quadrature)
        return steps, {"xf": states, "qf": quadratures}

    def _backwards(self, given: dict[str, Sequence[Node]], steps: list[_Step]) -> dict[str, list[Jet]]:
        x_seeds, q_seeds = self._series(given["adj_xf"]), self._series(given["adj_qf"])
        step = self.integrator.get_function("step")
        x, stages, p, no_u = (self._zeros(self.adjoints * step.numel_in(n)) for n in ("x0", "v0", "p", "u"))
        q, controls = self._zeros(len(q_seeds[0][0])), [no_u] * len(self.counts)
        for k in reversed(range(len(self.counts))):
            x, q = _added(x, x_seeds[k]), _added(q, q_seeds[k])
            for each in reversed([each for each in steps if each.interval == k]):
                inputs = [*each.inputs, *each.outputs, x, stages, q]
                _, _, x, _, by_p, by_u = self._applied(f"adj{self.adjoints}_step", inputs)
                p, controls[k] = _added(p, by_p), _added(controls[k], by_u)
        return {"adj_x0": [x], "adj_p": [p], "adj_u": controls}

    def _applied(self, name: str, inputs: list[Jet]) -> list[Jet]:
        values = [jet[0] for jet in inputs]
        results = self._dense_call(name, values)
        if not self.tangents:
            return [[y] for y in results]
        seeds = [_joined([jet[1:]]) for jet in inputs]
        slopes = self._dense_call(f"fwd{self.tangents}_{name}", [*values, *results, *seeds])
        return [[y, *_parts(dy, self.tangents)] for y, dy in zip(results, slopes)]

    def _dense_call(self, name: str, args: Matrices) -> list[list[Node]]:
        f = self.integrator.get_function(name)
        nonzeros = [[x[place] for place in f.sparsity_in(k).find()] for k, x in enumerate(args)]
        results = []
        for k, y in enumerate(self.call(f, nonzeros)):
            known = dict(zip(f.sparsity_out(k).find(), y))
            results.append([known.get(place, ZERO) for place in range(f.numel_out(k))])
        return results

    def _jet(self, values: Sequence[Node]) -> Jet:
        return _parts(values, 1 + self.tangents)

    def _series(self, values: Sequence[Node]) -> list[Jet]:
        """One for each output time."""
        return [self._jet(part) for part in _parts(values, len(self.counts))]

    def _zeros(self, size: int) -> Jet:
        return [[ZERO] * size] * (1 + self.tangents)

    def _constant(self, value: float) -> Jet:
        return [[const(value)], *self._zeros(1)[1:]]
