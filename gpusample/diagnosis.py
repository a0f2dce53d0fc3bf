"""Why an estimate's error bar was widened, or its tolerance was not met."""

from enum import IntEnum


class Diagnosis(IntEnum):
    """Checkpoints and pickles store these values, so they never change."""

    NONE = 0
    CAP_REACHED = 1
    BELOW_ROUNDING = 2
    NO_HITS = 3
    FEW_HITS = 4
    HEAVY_TAIL = 5

    @property
    def cause(self) -> str:
        """A few words, for the printed estimate."""
        return _MESSAGES[self][0]

    @property
    def explanation(self) -> str:
        """The cause in full, and the remedy."""
        return ": ".join(_MESSAGES[self])


_MESSAGES = {
    Diagnosis.NONE: ("no finding", "the samples support the standard error."),
    Diagnosis.CAP_REACHED: (
        "cap reached",
        "stderr was still above the tolerance after n samples. Raise n, or loosen rtol or atol. "
        "A value near 0 needs atol.",
    ),
    Diagnosis.BELOW_ROUNDING: (
        "tolerance below rounding",
        "the rounding error of the values exceeds the tolerance. Loosen rtol or atol, use "
        "dtype='float64', or subtract a constant offset from f.",
    ),
    Diagnosis.NO_HITS: (
        "no hits",
        "every sample gave the same value, so stderr only bounds an event that none hit. If "
        "f is constant, the value is exact; a constant 0 needs atol to converge. Otherwise raise "
        "n, or sample the event with a Mixture.",
    ),
    Diagnosis.FEW_HITS: (
        "too few hits",
        "a few samples carry most of the variance, so stderr was widened. Raise n, or sample the "
        "event with a Mixture.",
    ),
    Diagnosis.HEAVY_TAIL: (
        "heavy tail",
        "the largest values dominate the variance, which may be infinite, so the samples do not "
        "bound the error. Sample from a distribution that is at least as wide as f, such as a "
        "Mixture with a uniform component, or remove a singularity by a change of variables.",
    ),
}
