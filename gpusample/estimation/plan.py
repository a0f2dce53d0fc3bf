"""The sample counts of an integral, and its schedule of convergence checks."""

from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.estimation.options import MAX_SAMPLE_COUNT, IntegralOptions
from gpusample.sequences.sobol import MAX_POINTS
from gpusample.util.integers import floor_power_of_two

DEFAULT_MIN_N = 2**20
#: The default cap, divided among a batch's rows. It is one part in 2^23 of XorShift64's period.
DEFAULT_BUDGET = 2**40
#: Stopping selects errors that are low by chance, so a tolerance takes twice the replicates.
_FIXED_REPLICATE_COUNT, _ADAPTIVE_REPLICATE_COUNT = 16, 32


class Plan(NamedTuple):
    """When convergence is checked, and against which tolerances.

    Attributes:
        replicate_count: The substreams of each row: Sobol's independent scrambles, else 1.
        check_schedule: The samples per substream at each check, ascending.
        warmup_check_count: The number of leading checks that never stop a row.
    """

    replicate_count: int
    check_schedule: tuple[int, ...]
    warmup_check_count: int = 0
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def is_adaptive(self) -> bool:
        return self.rtol > 0 or self.atol > 0

    @property
    def min_samples_per_stream(self) -> int:
        return self.check_schedule[self.warmup_check_count]

    @property
    def max_samples_per_stream(self) -> int:
        return self.check_schedule[-1]


def _make_pseudorandom_plan(min_n: int, max_n: int) -> Plan:
    """Check four times per doubling of n, so that n exceeds the required count by at most 25%."""
    grid = {
        quarters << power >> 2 for power in range(max_n.bit_length()) for quarters in (4, 5, 6, 7)
    }
    return Plan(1, (*sorted(count for count in grid if min_n <= count < max_n), max_n))


def _make_replicated_plan(min_n: int, max_n: int, replicate_count: int) -> Plan:
    """Give each replicate the same power of two, since only those Sobol prefixes are balanced."""
    last = min(floor_power_of_two(max_n // replicate_count), MAX_POINTS)
    if min_n == max_n or last in (1, MAX_POINTS):
        replicate_count = max_n // last
    first = min(floor_power_of_two(2 * -(-min_n // replicate_count) - 1), last)
    warmup_checks = sorted({first // 16, first // 4} - {0})  # They measure the convergence rate.
    checks = (first << power for power in range((last // first).bit_length()))
    return Plan(replicate_count, (*warmup_checks, *checks), len(warmup_checks))


def _validate_rtol(rtol: float, float_dtype: DType) -> None:
    min_rtol = 2 * float_dtype.epsilon
    if rtol < min_rtol:
        alternative = ", or dtype='float64'" if float_dtype is DType.FLOAT32 else ""
        raise ValueError(
            f"rtol={rtol!r} is below the rounding of {float_dtype.numpy}: use at least "
            f"{min_rtol:.1e}{alternative}"
        )


def make_plan(
    options: IntegralOptions, row_count: int, float_dtype: DType, is_replicated: bool
) -> Plan:
    n = options.n
    if n is not None and not (options.rtol or options.atol):
        if is_replicated:
            return _make_replicated_plan(n, n, _FIXED_REPLICATE_COUNT)
        return Plan(1, (n,))

    if not options.atol:
        _validate_rtol(options.rtol, float_dtype)
    min_n = options.min_n or min(DEFAULT_MIN_N, n or MAX_SAMPLE_COUNT)
    max_n = n or max(floor_power_of_two(DEFAULT_BUDGET // max(row_count, 1)), 16 * min_n)
    if min_n > max_n:
        raise ValueError(f"min_n={min_n} is more than the cap n={max_n}: lower it, or raise n")
    if is_replicated:
        plan = _make_replicated_plan(min_n, max_n, _ADAPTIVE_REPLICATE_COUNT)
    else:
        plan = _make_pseudorandom_plan(min_n, max_n)
    return plan._replace(rtol=options.rtol, atol=options.atol)
