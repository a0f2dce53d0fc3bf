"""The interface of a sequence: the position of a sample's draws, and their formula."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value
from gpusample.kernel.formula import SampleContext
from gpusample.kernel.signature import GeneratorSpec, InputSpec

MAX_SHORT_COUNT = 2**32


class BitGenerator(Protocol):
    """The formula for one sample's draws. Equal bit generators share a kernel."""

    def __hash__(self) -> int: ...

    @property
    def generator_spec(self) -> GeneratorSpec | None: ...

    def generate_draws(
        self, context: SampleContext, key: tuple[Value, ...], dtype: DType
    ) -> list[Value]:
        """Return the draws for UINT64, or their high halves for UINT32."""


def draw_uniforms(
    bit_generator: BitGenerator, context: SampleContext, key: tuple[Value, ...], float_dtype: DType
) -> list[Value]:
    """Return one sample's uniforms."""
    draws = bit_generator.generate_draws(context, key, float_dtype.unsigned)
    return [convert_to_uniform(bits) for bits in draws]


def convert_to_uniform(bits: Value) -> Value:
    """Return a float64 in [0, 1) from a uint64, or a float32 in (0, 1) from a uint32."""
    if bits.dtype == np.uint64:
        return (bits >> 11).astype(np.float64) * 2.0**-53
    # All 32 bits are converted, so the grid is fine near 0, where a lobe has its axis.
    return clamp_below_one((bits | 1).astype(np.float32) * 2.0**-32)


@dataclass(frozen=True)
class Sequence(ABC):
    """A sequence of `limit` draws, determined by `key`, that has spawned `child_count` others."""

    key: tuple[int, ...]
    limit: int = 2**64 - 1
    child_count: int = 0

    name: ClassVar[str]
    key_word_count: ClassVar[int] = 2
    #: Whether its samples are dependent, so that errors must come from independent replicates.
    replicated: ClassVar[bool] = False
    exhaustion_hint: ClassVar[str] = "Call spawn for children, each with 2^64 - 1 draws of its own"

    @classmethod
    def from_seed(cls, seed: np.random.SeedSequence) -> Self:
        return cls(tuple(seed.generate_state(cls.key_word_count, np.uint64).tolist()))

    @property
    def state(self) -> int:
        """The XorShift64 state before draw 0, where there is one."""
        return 0

    def locate_sample(self, position: int, draw_count: int) -> tuple[int, int]:
        """Return the origin of the next sample of `draw_count` draws, and its index from there."""
        return position, 0

    @abstractmethod
    def get_bit_generator(self, draw_count: int, origin: int) -> BitGenerator: ...

    def get_short_bit_generator(self, draw_count: int, origin: int) -> BitGenerator:
        """As `get_bit_generator`, for sample indices below `MAX_SHORT_COUNT` only."""
        return self.get_bit_generator(draw_count, origin)

    @abstractmethod
    def get_key_input(
        self, draw_count: int, origins: NDArray[np.uint64] | None
    ) -> tuple[InputSpec, Value]:
        """Return the bit generator's `key`: for `sample`, or for the rows at `origins`."""

    def spawn(self, count: int, position: int) -> tuple[Self, list[Self]]:
        """Return the remainder of this sequence, and `count` children disjoint from it."""
        indices = range(self.child_count, self.child_count + count)
        seeds = (np.random.SeedSequence(self.key, spawn_key=(index,)) for index in indices)
        return replace(self, child_count=indices.stop), [self.from_seed(seed) for seed in seeds]

    def check_capacity(self, position: int, draw_count: int) -> None:
        if position + draw_count > self.limit:
            raise ValueError(
                f"this call needs {draw_count:,} draws, and the sampler has only "
                f"{self.limit - position:,} left in its substream. {self.exhaustion_hint}"
            )
