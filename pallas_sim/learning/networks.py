"""The network of a policy or a critic."""

import flax.linen as nn
from jax import Array


class Perceptron(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, rows: Array) -> Array:
        for width in self.widths[:-1]:
            rows = nn.silu(nn.Dense(width, kernel_init=nn.initializers.orthogonal(2**0.5))(rows))
        # A small last layer starts a policy at the middle of its range of actions.
        return nn.Dense(self.widths[-1], kernel_init=nn.initializers.orthogonal(0.01))(rows)
