"""All that acts on a grain."""
