"""Friction loss in float32, against a closed form."""

import numpy as np

from pallas_sim import rigid
from tests.rigid.scenes import model_of


def test_newton_goes_on_when_friction_changes_direction():
    """A stiff limit reverses a light slider's friction, and a heavy body hides that from the line search."""
    bodies = """
        <body><joint type="slide" range="0.1 1"/><geom size="0.1" mass="1e5" contype="0"/></body>
        <body><joint type="slide" range="0.1 1" frictionloss="1"/>
            <geom size="0.1" mass="1" contype="0"/></body>"""
    system = rigid.load(model_of(bodies))
    state = rigid.make_state(system).replace(qacc_warmstart=[np.nan, np.nan])
    # With MuJoCo's defaults, the limit's impedance is 0.95 and its time constant 0.02 s.
    aim, free = 0.1 / (0.95 * 0.02**2), np.array([-9.81, -9.81 - 1])
    np.testing.assert_allclose(rigid.step(state, system).qacc_warmstart, 0.95 * aim + 0.05 * free, rtol=1e-5)
