"""The two XorShift64 sequences. The back ends step the state; this module splits substreams."""

from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.kernel.formula import SampleContext
from gpusample.kernel.signature import GeneratorSpec, InputRole, InputSpec
from gpusample.sequences import xorshift_jumps
from gpusample.sequences.base import Sequence

_ZERO_STATE_REPLACEMENT = 0x9E3779B97F4A7C15  # 0 is the step's fixed point.
_NO_KEY = (InputSpec(InputRole.SCALAR, DType.UINT32, 0), ())


class _XorShiftGenerator(NamedTuple):
    generator_spec: GeneratorSpec

    def generate_draws(
        self, context: SampleContext, key: tuple[Value, ...], dtype: DType
    ) -> list[Value]:
        return [context.get_draw(index, dtype) for index in range(self.generator_spec.draws)]


class XorShift64(Sequence):
    name = "xorshift64"
    key_word_count = 1
    exhaustion_hint = (
        "Use sequence='philox', where every spawned child has 2^64 - 1 draws of its own"
    )
    multiplier: ClassVar[int] = 1

    @property
    def state(self) -> int:
        return self.key[0] or _ZERO_STATE_REPLACEMENT

    def get_bit_generator(self, draw_count: int, origin: int) -> _XorShiftGenerator:
        return _XorShiftGenerator(GeneratorSpec(draw_count, self.multiplier))

    def get_key_input(
        self, draw_count: int, origins: NDArray[np.uint64] | None
    ) -> tuple[InputSpec, Value]:
        return _NO_KEY

    def spawn(self, count: int, position: int) -> tuple[Self, list[Self]]:
        """Split substreams off the end. Together they take at most half of the remaining draws.

        Lengths are powers of two, because substreams a third of the period apart XOR to zero.
        They shrink with the number of children, so that repeated calls do not exhaust the period.
        """
        if count == 0:
            return self, []
        child_count = self.child_count + count
        self.check_capacity(position, 2 * child_count)
        substream_length = 1 << ((self.limit - position) // (2 * child_count)).bit_length() - 1
        offsets = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(substream_length)
        starts = np.uint64(self.limit) - offsets
        states = xorshift_jumps.jump_by_each(self.state, starts).tolist()
        remainder = replace(
            self, limit=self.limit - count * substream_length, child_count=child_count
        )
        return remainder, [type(self)((state,), substream_length) for state in states]


class XorShift64Star(XorShift64):
    name = "xorshift64*"
    multiplier = xorshift_jumps.STAR_MULTIPLIER
