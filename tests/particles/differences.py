"""Gradients against central differences, in float64."""

import jax
import numpy as np


def check_each_leaf(loss, parameters, idle_share=0.0):
    """At most `idle_share` of the leaves may have no effect, such as the ends of a rod that nothing meets."""
    value, gradient = jax.jit(jax.value_and_grad(loss))(parameters)
    loss, (leaves, tree), rng = jax.jit(loss), jax.tree.flatten(parameters), np.random.default_rng(0)
    np.testing.assert_allclose(value, loss(parameters), rtol=1e-12)
    idle = []
    for k, (path, slope) in enumerate(jax.tree.leaves_with_path(gradient)):
        step = 1e-7 * rng.normal(size=slope.shape) * np.abs(leaves[k]).max()
        ends = [
            loss(tree.unflatten([x + sign * step if j == k else x for j, x in enumerate(leaves)]))
            for sign in (1, -1)
        ]
        idle += [] if np.any(slope != 0) else [path]
        # The difference of two losses of order 100 carries rounding errors near 1e-13.
        np.testing.assert_allclose(
            ends[0] - ends[1], 2 * np.sum(slope * step), 1e-5, 1e-12, err_msg=str(path)
        )
    assert len(idle) <= idle_share * len(leaves), f"the scene does not exercise {idle}"
