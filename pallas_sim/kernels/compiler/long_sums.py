"""How a long sum is cut into blocks, which are summed alone and then added.

Term after term, the rounding error grows with the number of terms: a million tenths are 1% off in float32.
In blocks of blocks it grows with the logarithm, as in XLA, for one more addition in every 32.
"""

SHORT = 64  # terms: so few are added in order
BLOCK = 32


def block_size(terms: int) -> int:
    """The largest power of `BLOCK` below `terms`, so that whole blocks divide without a remainder."""
    size = 1
    while size * BLOCK < terms:
        size *= BLOCK
    return size
