"""The objects that `start` and `step` receive: `p`, `rng` and `tallies`."""

from typing import NoReturn

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.fast_paths import is_kernel_value, select_rarely
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.binding import bind_parameters
from gpusample.distributions.evaluation import draw_sample, wrap_sample
from gpusample.distributions.parameters import get_operands, validate_float32
from gpusample.sequences.base import convert_to_uniform
from gpusample.walks.frame import Frame


class WalkState:
    """A walk's state. `start` creates its fields by assigning them, as in `p.weight = 1.0`."""

    __slots__ = ("_frame",)
    _frame: Frame

    def __init__(self, frame: Frame) -> None:
        object.__setattr__(self, "_frame", frame)

    def __getattr__(self, name: str) -> Value:
        return self._frame.read_field(name)

    def __setattr__(self, name: str, value: Value) -> None:
        self._frame.write_field(name, value)

    @property
    def step_index(self) -> Value:
        """The number of earlier steps."""
        frame = self._frame
        index = frame.domain.convert_value("p.step_index", frame.step_index, DType.INT64)
        return frame.domain.expose_value(index)

    def stop(self, condition: Value = True) -> None:
        """End the walks where `condition` holds. Later assignments and scores skip them."""
        self._frame.stop_walks(condition)

    def __repr__(self) -> str:
        return f"<walk state with fields {', '.join(self._frame.fields)}>"


class WalkRandom:
    """A walk's private random stream. Every call consumes its draws, used or not."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._domain = frame, frame.domain

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"rng has no {name!r}: it has random(), apply_roulette() and sample(dist), as in "
            "rng.sample(gpusample.Normal(0, 1))"
        )

    def _draw_uniform(self) -> Value:
        with self._domain.enter_library():
            return convert_to_uniform(
                self._frame.stream.draw_bits(self._domain.float_dtype.unsigned)
            )

    def random(self) -> Value:
        """A uniform number in [0, 1)."""
        return self._domain.expose_value(self._draw_uniform())

    def sample(self, dist: Distribution) -> Value:
        """A sample of `dist`, as an integrand receives it. Parameters may depend on the state."""
        domain = self._domain
        operands = get_operands(validate_distribution("the argument of rng.sample", dist))
        if domain.float_dtype is DType.FLOAT32:
            validate_float32(dist, with_density=False)
        bound = bind_parameters(dist, iter([domain.convert_operand(x) for x in operands]))
        u = [self._draw_uniform() for _ in range(dist.draws)]
        with domain.enter_library():
            point = draw_sample(bound, u, False)[0]
            components = [domain.convert_value("a sample", x, domain.float_dtype) for x in point]
        return wrap_sample(dist, [domain.expose_value(x) for x in components])

    def apply_roulette(self, weight: Value, threshold: Value, survival: Value = 0.1) -> Value:
        """Russian roulette, which keeps the expected weight. It consumes one draw.

        Where abs(weight) < threshold, the result is weight / survival with probability
        `survival`, and 0 otherwise. A traced `survival` outside (0, 1] gives NaN there.
        """
        is_valid = (survival > 0) & (survival <= 1)
        if isinstance(is_valid, bool | np.bool_):
            if not is_valid:
                raise MisuseError(f"survival must be in (0, 1], not {survival!r}")
            loss: Value = 0.0
        else:
            survival, loss = np.where(is_valid, survival, np.nan), np.where(is_valid, 0.0, np.nan)
        played = np.where(self.random() < survival, weight * (1 / survival), loss)
        is_played = abs(weight) < threshold
        if is_kernel_value(is_played) and is_kernel_value(weight) and weight.dtype == played.dtype:
            return select_rarely(is_played, [played], [weight])[0]
        return np.where(is_played, played, weight)


def _reject_assignment(name: str) -> NoReturn:
    raise MisuseError(f"tallies.{name} cannot be assigned: write tallies.{name}.add(value)")


class TallyHandle:
    """One tally, inside a step."""

    def __init__(self, frame: Frame, name: str) -> None:
        self._frame, self._name = frame, name

    def add(self, value: Value, at: Value = None, where: Value = True) -> None:
        """Add `value` to the bin at `at`, for the live walks where `where` holds."""
        self._frame.add_score(self._name, value, at, where)

    def __iadd__(self, value: Value) -> NoReturn:
        _reject_assignment(self._name)


class Tallies:
    """The tallies by name: `tallies.absorbed`, or `tallies["absorbed"]`."""

    _frame: Frame

    def __init__(self, frame: Frame) -> None:
        object.__setattr__(self, "_frame", frame)

    def __setattr__(self, name: str, value: Value) -> NoReturn:
        _reject_assignment(name)

    def __getattr__(self, name: str) -> TallyHandle:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> TallyHandle:
        declared = self._frame.tallies
        if declared is not None and name not in declared:
            raise MisuseError(
                f"there is no tally {name!r}: declare it in tallies=, which has "
                f"{', '.join(declared)}"
            )
        return TallyHandle(self._frame, name)
