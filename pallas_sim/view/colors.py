"""A field of the grains as shades of a palette."""

from typing import Any

import numpy as np

SHADES = 256
RAMP = np.array([[50, 104, 146], [42, 157, 143], [240, 228, 200], [238, 186, 80], [226, 98, 66]]) / 255


def palette(cmap: Any) -> np.ndarray:
    steps = np.linspace(0, 1, SHADES)
    if cmap is None:
        return np.stack([np.interp(steps, np.linspace(0, 1, len(RAMP)), channel) for channel in RAMP.T], 1)
    try:
        import matplotlib
    except ImportError as error:
        raise ImportError(
            "cmap= needs Matplotlib; install it with: pip install 'pallas-sim[view]'"
        ) from error
    return matplotlib.colormaps.get_cmap(cmap)(steps)[:, :3]


def limits_of(values: np.ndarray, given: Any) -> tuple[float, float]:
    """Where none is given, a few extreme values are left out of the range, so that they do not flatten it."""
    found = _range(values[np.isfinite(values)])
    low, high = (
        x if end is None else float(end) for x, end in zip(found, (None, None) if given is None else given)
    )
    return low, high


def shades(values: np.ndarray, low: float, high: float) -> np.ndarray:
    scaled = np.nan_to_num((values - low) / (high - low)) if high != low else np.zeros(values.shape)
    return np.rint(np.clip(scaled, 0, 1) * (SHADES - 1)).astype(np.uint8)


def _range(values: np.ndarray) -> tuple[float, float]:
    if not values.size:
        return 0.0, 0.0
    if values.size > 1000 and (values % 1).any():
        low, high = np.percentile(values[:: 1 + values.size // 10**6], [0.2, 99.8])
        if low < high:
            return float(low), float(high)
    return float(values.min()), float(values.max())
