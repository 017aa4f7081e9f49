"""A list or a tuple in a system stands for one array, in every call."""

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, rigid
from tests.rigid.scenes import model_of


@pytest.fixture(scope="module")
def on_the_moon():
    body = '<body><joint name="lift" type="slide" axis="0 0 1"/><geom size="0.1" mass="1"/></body>'
    system = rigid.load(model_of(body))
    return system.replace(opt=system.opt.replace(gravity=(0, 0, -1.6)), body_mass=[0.0, 2.0])


def test_a_force_can_be_added(on_the_moon):
    system = rigid.add_force(on_the_moon, lambda now, thrust: thrust, thrust=[4.0])
    state = rigid.step(rigid.make_state(system), system)
    np.testing.assert_allclose(state.qvel / system.opt.timestep, 4 / 2 - 1.6, rtol=1e-5)


def test_it_can_be_shown(on_the_moon, tmp_path):
    with_arrays = jax.tree.map(np.asarray, on_the_moon, is_leaf=lambda x: isinstance(x, list | tuple))
    for name, system in ("lists", on_the_moon), ("arrays", with_arrays):
        ps.show(rigid.make_state(system), system, tmp_path / f"{name}.html")
    assert (tmp_path / "lists.html").read_bytes() == (tmp_path / "arrays.html").read_bytes()


def test_it_can_be_shown_on_sand(on_the_moon, tmp_path):
    system = coupling.make_system(on_the_moon, coupling.RFT(stiffness=1e6, friction=0.6))
    ps.show(coupling.make_state(system, rigid.make_state(on_the_moon)), system, tmp_path / "sand.html")
    assert "<canvas" in (tmp_path / "sand.html").read_text(encoding="utf-8")
