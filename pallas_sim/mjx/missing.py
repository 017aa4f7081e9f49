"""The functions of MJX that are not here. They can be imported, and raise an error when they are called."""

from collections.abc import Callable
from typing import Any, NoReturn

_ADVICE = {
    "call step or forward, which do the whole of it in one kernel": """
        euler implicit rungekutta4 solve make_constraint fwd_acceleration deriv_smooth_vel tendon_armature
        tendon_bias sensor_pos sensor_vel sensor_acc""",
    "use rigid.render, or render the result of get_data with MuJoCo": """
        create_render_context refit_bvh render render_with_segmentation get_depth get_rgb get_segmentation""",
    "time a jitted scan of step": "benchmark",
}


def _refusing(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"pallas_sim.mjx has no {name}; {advice}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


MISSING = {name: _refusing(name, advice) for advice, names in _ADVICE.items() for name in names.split()}
