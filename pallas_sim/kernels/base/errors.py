"""The error of a kernel that a back end cannot compile."""


class Unsupported(NotImplementedError):
    """`what` has no translation. backend="auto" turns this into a warning and runs the kernel under XLA."""

    def __init__(self, what: str, line: str | None = None) -> None:
        super().__init__(f"{what}, at {line}" if line else what)
        self.what, self.line = what, line
