"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

Draws 2c and 2c + 1 are words (0, 1) and (2, 3), high word first, of the block whose counter is
(c, substream), low words first.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.kernel.formula import SampleContext
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.sequences.base import Sequence

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)


def _multiply_wide(word: Value, multiplier: int) -> tuple[Value, Value]:
    # The low half is a separate product, or LLVM would keep every word 64 bits wide.
    return (word.astype(np.uint64) * multiplier >> 32).astype(np.uint32), word * multiplier


def compute_philox_block(counter: tuple[Value, ...], key: tuple[Value, ...]) -> tuple[Value, ...]:
    """Return four uint32 words, for a four-word `counter` and a two-word `key`."""
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = map(_multiply_wide, (a, c), _MULTIPLIERS)
        a, b, c, d = high_c ^ b ^ key0, low_c, high_a ^ d ^ key1, low_a
        key0, key1 = key0 + _KEY_INCREMENTS[0], key1 + _KEY_INCREMENTS[1]
    return a, b, c, d


@dataclass(frozen=True)
class _PhiloxGenerator:
    draw_count: int
    is_aligned: bool  # whether every sample starts a block
    generator_spec: None = None

    def generate_draws(
        self, context: SampleContext, key: tuple[Value, ...], dtype: DType
    ) -> list[Value]:
        start = context.origin + context.index * self.draw_count
        draws: list[Value] = []
        for block in range(self.draw_count // 2 + (not self.is_aligned)):
            counter = (start >> 1) + block
            low, high = counter.astype(np.uint32), (counter >> 32).astype(np.uint32)
            words = compute_philox_block((low, high, *key[2:]), key[:2])
            for high, low in (words[:2], words[2:]):
                draws.append(high if dtype is DType.UINT32 else high.astype(np.uint64) << 32 | low)
        if self.is_aligned:
            return draws
        is_odd = start.astype(np.uint32) & 1 != 0
        return [np.where(is_odd, draws[i + 1], draws[i]) for i in range(self.draw_count)]


class Philox(Sequence):
    """`key` is the cipher's key and the substream: the high half of every counter."""

    name = "philox"

    def get_bit_generator(self, draw_count: int, origin: int) -> _PhiloxGenerator:
        return _PhiloxGenerator(draw_count, draw_count % 2 == origin % 2 == 0)

    def get_key_input(
        self, draw_count: int, origins: NDArray[np.uint64] | None
    ) -> tuple[InputSpec, Value]:
        words = (np.uint32(word >> shift & 0xFFFFFFFF) for word in self.key for shift in (0, 32))
        return InputSpec(InputRole.SCALAR, DType.UINT32, 4), tuple(words)
