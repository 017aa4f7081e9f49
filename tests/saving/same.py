import jax
import numpy as np


def assert_same(found, expected):
    """The same structure, types and bits."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        assert type(x) is type(y), path
        if isinstance(x, jax.Array):
            assert jax.typeof(x) == jax.typeof(y), path
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                x, y = jax.random.key_data(x), jax.random.key_data(y)
        if hasattr(x, "dtype"):
            assert (x.dtype, x.shape) == (y.dtype, y.shape), path
            assert np.asarray(x).tobytes() == np.asarray(y).tobytes(), path
        else:
            assert x == y, path
