"""The rows of equalities, friction loss, limits and contacts."""
