"""The errors that tracing raises."""


class UntraceableError(TypeError):
    """The function needs arrays. An integrand then runs in chunks instead."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} cannot be compiled. Write the distribution with arithmetic, "
            "np.where and NumPy's real ufuncs, tabulate it with gpusample.Axial, or use "
            "device='numpy'"
        )


class MisuseError(TypeError):
    """The function would be wrong on arrays too, so it must not fall back to chunks."""


class BranchError(MisuseError):
    """Python's `if`, `while`, `and`, `or` or `not` tested a traced value."""
