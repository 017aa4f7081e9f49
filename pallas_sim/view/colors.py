"""A field of the grains as shades of a palette."""

from typing import Any

import numpy as np

from pallas_sim.view.scene import Legend

SHADES = 256
RAMP = np.array([[38, 84, 110], [42, 157, 143], [240, 228, 200], [238, 186, 80], [226, 98, 66]]) / 255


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


def shades(values: np.ndarray, shown: np.ndarray, label: str, limits: Any) -> tuple[np.ndarray, Legend]:
    """Without `limits`, a few extreme values are left out of the range, so that they do not flatten it."""
    found, given = _range(values[shown & np.isfinite(values)]), (None, None) if limits is None else limits
    low, high = (x if limit is None else float(limit) for x, limit in zip(found, given))
    scaled = np.nan_to_num((values - low) / (high - low)) if high != low else np.zeros(values.shape)
    return np.rint(np.clip(scaled, 0, 1) * (SHADES - 1)).astype(np.uint8), Legend(label, low, high)


def _range(values: np.ndarray) -> tuple[float, float]:
    if not values.size:
        return 0.0, 0.0
    if values.size > 1000 and (values % 1).any():
        low, high = np.percentile(values[:: 1 + values.size // 10**6], [0.2, 99.8])
        if low < high:
            return float(low), float(high)
    return float(values.min()), float(values.max())
