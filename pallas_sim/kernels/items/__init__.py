"""`kernel`: from a function of one item to a call of compiled code."""
