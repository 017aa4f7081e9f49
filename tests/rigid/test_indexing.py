"""An array that is not `indexed` gives the right result slowly, so only its trace can show the slip."""

import jax
import pytest
from jax.extend.core import Var, jaxprs_in_params

from pallas_sim import rigid
from pallas_sim.kernels import indexed, plain
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.pipeline import data, step
from tests.rigid.oracle import by_islands
from tests.rigid.scenes import FLOOR, model_of, workshop


def mesh_on_terrain():
    assets = """<asset><hfield name="hills" size="1 1 .1 .1" nrow="3" ncol="3"/>
        <mesh name="chip" vertex="0 0 0 .1 0 0 0 .1 0 0 0 .1"/></asset>
        <sensor><rangefinder site="eye"/></sensor>"""
    body = '<body><freejoint/><geom type="mesh" mesh="chip"/><site name="eye"/></body>'
    return rigid.load(model_of(FLOOR + '<geom type="hfield" hfield="hills"/>' + body, assets))


CASES = {
    "step": (step.step, lambda: rigid.load(workshop(integrator=3))),
    "sensors and islands": (data.observe, lambda: by_islands(rigid.load(workshop(solver=1)))),
    "meshes": (data.observe, mesh_on_terrain),
}


def slow_accesses(jaxpr):
    """Where a scatter is, or a lookup at an index that JAX has wrapped around."""
    wrapped = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "select_n"}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        is_wrapped = name == "dynamic_slice" and any(
            isinstance(x, Var) and x in wrapped for x in eqn.invars[1:]
        )
        if is_wrapped or name.startswith("scatter"):
            yield next(line for line in str(eqn.source_info.traceback).splitlines() if "/rigid/" in line)
        for inner in jaxprs_in_params(eqn.params):
            yield from slow_accesses(inner)


def trace(function, system, wrap=indexed):
    weighed = jax.eval_shape(launch.weighed, system)
    return jax.make_jaxpr(lambda *args: plain(function(*wrap(args))))(rigid.make_state(system), weighed).jaxpr


@pytest.mark.parametrize("name", CASES)
def test_every_traced_index_is_a_bare_load_or_store(name):
    function, load = CASES[name]
    assert not set(slow_accesses(trace(function, load())))


def test_plain_arrays_are_noticed():
    assert set(slow_accesses(trace(step.step, rigid.load("cartpole"), wrap=plain)))
