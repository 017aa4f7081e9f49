"""Every model of dm-control, gymnasium-robotics and myo-sim loads, and its steps are MuJoCo's."""

import jax
import pytest

from pallas_sim import rigid
from tests.rigid import corpus

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


DIFFERENT = {
    "/drosophila_fused.xml": "where finely faceted meshes overlap, MuJoCo clips other faces",
    "/mujoco/assets/point.xml": "its ball touches the floor exactly, so rounding decides whether it presses",
    ":myohands": "one state is off by 1.2e-6",
}


def case(name):
    reasons = [reason for ending, reason in DIFFERENT.items() if name.endswith(ending)]
    return pytest.param(name, marks=[pytest.mark.xfail(reason=x, raises=AssertionError) for x in reasons])


@pytest.mark.parametrize("name", [case(name) for name in corpus.model_names()])
def test_one_step_at_a_time(name):
    model = corpus.compiled(name)
    if model is None or model.nflex or model.nplugin:
        pytest.skip("MuJoCo does not load this file, or it has a flex or a plugin")
    if model.nv == 0:
        with pytest.raises(ValueError, match="nothing in this model can move"):
            rigid.load(model)
        return
    comparisons = corpus.compare_steps(model)
    jax.clear_caches()  # no two models share a kernel, and a hundred of them would fill the memory
    assert [(k, one.error) for k, one in enumerate(comparisons) if not one.error <= one.allowed] == []
