"""The disk cache, through which a later process skips tracing, vectorising and code generation."""
