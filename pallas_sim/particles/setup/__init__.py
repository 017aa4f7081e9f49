"""Making and changing systems and states."""
