"""A walk's functions, and the rules that are the same on tracers and on arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpusample.compiler.errors import BranchError, MisuseError
from gpusample.compiler.ops import Value
from gpusample.estimation.batch import Batch
from gpusample.estimation.code_names import collect_names
from gpusample.walks.frame import Frame, Score
from gpusample.walks.handles import Tallies, WalkRandom, WalkState
from gpusample.walks.tally import Location, Tally

OWN_RANDOMNESS = (
    "start or step gives different values on each call, as if it drew its own random numbers or "
    "used a second Sampler. Draw them from rng, with rng.random() or rng.sample(dist)"
)
_INDEX_ADVICE = (
    "A walk that has stopped still runs the rest of its step. Index a gpusample.Table, which "
    "clamps the index and is compiled into the kernel"
)
_ADVICE_BY_ERROR_TEXT = {
    "positional argument": "Define start(p, rng, *args) and step(p, rng, tallies, *args)",
    "has no setter": "Assign the whole field, as in p.r = gpusample.Vec3(p.r.x, p.r.y, 1.0)",
    "scalar index": "To index a list by a field, wrap it in gpusample.Table",
    "Python scalar": "A field stands for many walks at once: write np.exp for math.exp",
}
_BRANCH_ADVICE = (
    "a field stands for many walks at once, so Python's if, while, and, or, not, min and max "
    "cannot test it. Write np.where(p.z > 0, a, b) to choose a value, p.stop(p.z > 0) to end "
    "walks, add(value, where=p.z > 0) to score, and & | ~ for and, or and not"
)


@dataclass
class Walk:
    """What the user defined. `tallies` is None if scores are ignored."""

    start: Callable[..., object]
    step: Callable[..., object]
    arguments: Batch
    tallies: Mapping[str, Tally] | None
    max_steps: int
    host: bool

    def run_frame(self, frame: Frame, args: Sequence[object]) -> None:
        """Call `start` or `step`, which records its effects in `frame`."""
        handles = WalkState(frame), WalkRandom(frame)
        try:
            if frame.is_start:
                result = self.start(*handles, *args)
            else:
                result = self.step(*handles, Tallies(frame), *args)
        except IndexError as error:
            error.add_note(_INDEX_ADVICE)
            raise
        except (TypeError, ValueError, AttributeError) as error:
            if isinstance(error, BranchError) or "truth value of an array" in str(error):
                raise MisuseError(_BRANCH_ADVICE).with_traceback(error.__traceback__) from None
            for text, advice in _ADVICE_BY_ERROR_TEXT.items():
                if text in str(error):
                    error.add_note(advice)
            raise
        if result is not None:
            raise MisuseError(
                f"{'start' if frame.is_start else 'step'} returned {result!r:.100}, which would be "
                "ignored: assign fields of p, and call p.stop(condition)"
            )

    def collect_code_names(self) -> frozenset[str]:
        """Return the names in the user's code, without those that draw from the walk's `rng`."""
        names = collect_names([self.start, self.step, *self.arguments.args])
        return names - {"rng", "random", "sample"}

    def locate_scores(self, frame: Frame) -> list[tuple[Score, Location]]:
        if self.tallies is None:
            return []
        return [(x, self.tallies[x.tally_name].locate_cell(x.coordinates)) for x in frame.scores]


def find_failures(
    frame: Frame, scores: Sequence[tuple[Score, Location]], max_steps: Value
) -> Iterator[tuple[str, Value]]:
    """Each error that a step can end in, and the walks for which it did."""
    for score, location in scores:
        name = f"tallies.{score.tally_name}"
        yield f"a score of {name} is NaN or infinite", score.enabled & ~np.isfinite(score.value)
        yield (
            f"a coordinate of {name} is NaN, or is fractional on an axis of integer indices",
            score.enabled & location.is_invalid,
        )
        yield f"where= or at= of {name} was computed from a NaN", score.is_unknown
    yield "the condition of p.stop compared a NaN", frame.has_unknown_stop
    for name, is_invalid in frame.find_invalid_fields():
        yield f"p.{name} was computed from a NaN", is_invalid
    if frame.is_start:
        return
    for name, field in frame.fields.items():
        for component in field.components:
            if component.dtype.kind == "f":
                yield f"p.{name} is NaN", frame.is_live & (component != component)
    yield (
        "it reached max_steps without stopping, and truncating it would bias the result. Raise "
        "max_steps, or end long walks with rng.apply_roulette",
        frame.is_live & (frame.step_index + 1 >= max_steps),
    )
