import os
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.loading.mjcf import read_model

STATE = {"r": jnp.arange(6000.0).reshape(-1, 3), "on": jnp.ones(9, bool), "key": jax.random.key(3), "n": 5}


def test_numpy_shares_the_memory():
    plain = ps.to_numpy(STATE)
    assert plain["r"].ctypes.data == STATE["r"].unsafe_buffer_pointer() and not plain["r"].flags.writeable
    assert plain["key"].tolist() == [0, 3] and plain["n"] == 5


def test_torch_shares_the_memory():
    torch = __import__("torch") if os.environ.get("REQUIRE_TORCH") else pytest.importorskip("torch")
    tensors = ps.to_torch(STATE)
    assert tensors["r"].data_ptr() == STATE["r"].unsafe_buffer_pointer() and tensors["on"].dtype == torch.bool
    spread = jax.device_put(STATE["r"], jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x")))
    assert torch.equal(ps.to_torch(spread), tensors["r"])


def test_a_missing_torch_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        ps.to_torch(STATE)


def test_mujoco_goes_on_from_a_state_as_from_its_own_data(x64):
    model, rng = read_model("quadruped"), np.random.default_rng(0)
    system, originals = rigid.load(model), [mujoco.MjData(model) for _ in range(2)]
    for data in originals:
        data.ctrl, data.qfrc_applied = rng.normal(size=model.nu), rng.normal(size=model.nv)
        data.xfrc_applied = rng.normal(size=(model.nbody, 6))
        mujoco.mj_step(model, data, 60)
    copies = rigid.to_mujoco(rigid.from_mujoco(originals, system), model)
    copies.append(rigid.to_mujoco(rigid.from_mujoco(originals[1], system), "quadruped"))
    for data in originals + copies:
        mujoco.mj_step(model, data, 20)
    for copy, original in zip(copies, [*originals, originals[1]]):
        assert copy.time == original.time
        np.testing.assert_array_equal(copy.qpos, original.qpos)

    with pytest.raises(ValueError, match=r"state.qpos has shape \(19,\), but this model's has \(2,\)"):
        rigid.to_mujoco(rigid.make_state(system), "cartpole")
    with pytest.raises(ValueError, match=r"data.qpos has shape \(2,\)"):
        rigid.from_mujoco(mujoco.MjData(read_model("cartpole")), system)
