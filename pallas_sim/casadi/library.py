"""CasADi itself, which is an optional extra."""

from typing import Any


def casadi() -> Any:
    """The `casadi` module, imported on first use."""
    try:
        import casadi
    except ImportError as error:
        raise ImportError(
            f"this needs CasADi ({error}); install it with: pip install 'pallas-sim[casadi]'"
        ) from error
    return casadi
