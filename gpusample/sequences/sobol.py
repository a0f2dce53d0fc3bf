"""Sobol points with Owen's scrambling.

Words are kept bit-reversed, so that a point's leading digit is bit 0. Sums and odd products then
carry only from leading digits to later ones, which is what Owen's nested permutations do (Laine
and Karras, 2011; the constants are Vegdahl's).
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import apply_op
from gpusample.kernel.formula import SampleContext
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.sequences.base import MAX_SHORT_COUNT, Sequence

#: Dimensions 2 to 32 of Joe and Kuo's new-joe-kuo-6.21201: polynomial, then direction numbers.
_DIRECTIONS = (
    (3, 1),
    (7, 1, 3),
    (11, 1, 3, 1),
    (13, 1, 1, 1),
    (19, 1, 1, 3, 3),
    (25, 1, 3, 5, 13),
    (37, 1, 1, 5, 5, 17),
    (41, 1, 1, 5, 5, 5),
    (47, 1, 1, 7, 11, 19),
    (55, 1, 1, 5, 1, 1),
    (59, 1, 1, 1, 3, 11),
    (61, 1, 3, 5, 5, 31),
    (67, 1, 3, 3, 9, 7, 49),
    (91, 1, 1, 1, 15, 21, 21),
    (97, 1, 3, 1, 13, 27, 49),
    (103, 1, 1, 1, 15, 7, 5),
    (109, 1, 3, 1, 15, 13, 25),
    (115, 1, 1, 5, 5, 19, 61),
    (131, 1, 3, 7, 11, 23, 15, 103),
    (137, 1, 3, 7, 13, 13, 15, 69),
    (143, 1, 1, 3, 13, 7, 35, 63),
    (145, 1, 3, 5, 9, 1, 25, 53),
    (157, 1, 3, 1, 13, 9, 35, 107),
    (167, 1, 3, 1, 5, 27, 61, 31),
    (171, 1, 1, 5, 11, 19, 41, 61),
    (185, 1, 3, 5, 3, 3, 13, 69),
    (191, 1, 1, 7, 13, 1, 19, 1),
    (193, 1, 3, 7, 5, 13, 19, 59),
    (203, 1, 1, 3, 9, 25, 29, 41),
    (211, 1, 3, 5, 13, 23, 1, 55),
    (213, 1, 3, 7, 3, 13, 59, 17),
)
MAX_DIMENSIONS = len(_DIRECTIONS) + 1
#: Points of one scramble. The sequence then continues with another.
MAX_POINTS = MAX_SHORT_COUNT


@functools.cache
def _build_coordinate_tables(dimension: int) -> list[LookupTable]:
    """Return the reversed coordinate for each low half of an index, and for each high half."""
    polynomial, *direction_numbers = _DIRECTIONS[dimension - 1]
    degree = len(direction_numbers)
    while len(direction_numbers) < 32:
        next_number = direction_numbers[-degree]
        for lag in range(1, degree + 1):
            next_number ^= (polynomial >> degree - lag & 1) * direction_numbers[-lag] << lag
        direction_numbers.append(next_number)
    aligned = np.array(
        [number << 31 - bit for bit, number in enumerate(direction_numbers)], np.uint32
    )
    tables = []
    for columns in apply_op(Op.REVERSE_BITS, aligned).reshape(2, 16):
        table = np.zeros(1, np.uint32)
        for column in columns:
            table = np.concatenate([table, table ^ column])
        tables.append(LookupTable(table))
    return tables


def compute_reversed_coordinate(index: Value, dimension: int) -> Value:
    if dimension == 0:
        return index
    low, high = _build_coordinate_tables(dimension)
    return low.take(index & 0xFFFF, DType.UINT32.numpy) ^ high.take(index >> 16, DType.UINT32.numpy)


def _scramble(x: Value, addend: Value, factor: Value) -> Value:
    x = x ^ x * 0x3D20ADEA
    x = (x + addend) * (factor | 1)
    x = x ^ x * 0x05526C56
    return x ^ x * 0x53A22864


def _mix32(x: Value) -> Value:
    """MurmurHash3's finaliser. It maps 0 to 0."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def mix64(x: Value) -> Value:
    """SplitMix64's finaliser."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


@dataclass(frozen=True)
class _SobolGenerator:
    draw_count: int
    is_short: bool = False  # whether every index is in the first scramble, whose hash is 0
    generator_spec: None = None

    def generate_draws(
        self, context: SampleContext, key: tuple[Value, ...], dtype: DType
    ) -> list[Value]:
        index = context.index.astype(np.uint32)
        scramble_hash = 0 if self.is_short else _mix32((context.index >> 32).astype(np.uint32))
        draws = []
        for dimension in range(self.draw_count):
            addend = key[2 * dimension] ^ scramble_hash
            factor = key[2 * dimension + 1] + (scramble_hash << 1)
            scrambled = _scramble(compute_reversed_coordinate(index, dimension), addend, factor)
            draw = apply_op(Op.REVERSE_BITS, scrambled)
            if dtype is DType.UINT64:  # Past its 32 digits, a scrambled point is uniform.
                draw = draw.astype(np.uint64) << 32 | _mix32(draw ^ factor)
            draws.append(draw)
        return draws


class Sobol(Sequence):
    """`sample` uses one scrambled sequence for each number of dimensions.

    Each row of an integral has its own scramble, determined by the row's origin.
    """

    name = "sobol"
    replicated = True

    def locate_sample(self, position: int, draw_count: int) -> tuple[int, int]:
        return 0, -(-position // draw_count)

    def get_bit_generator(self, draw_count: int, origin: int) -> _SobolGenerator:
        if draw_count > MAX_DIMENSIONS:
            raise ValueError(
                f"sequence 'sobol' has {MAX_DIMENSIONS} dimensions, and a sample here takes "
                f"{draw_count} draws. Use the default sequence, or 'philox'"
            )
        return _SobolGenerator(draw_count)

    def get_short_bit_generator(self, draw_count: int, origin: int) -> _SobolGenerator:
        return replace(self.get_bit_generator(draw_count, origin), is_short=True)

    def get_key_input(
        self, draw_count: int, origins: NDArray[np.uint64] | None
    ) -> tuple[InputSpec, Value]:
        positions = np.array([self.limit], np.uint64) if origins is None else origins
        rows = mix64(mix64(positions ^ np.uint64(self.key[0])) + np.uint64(self.key[1]))
        salts = mix64(np.arange(draw_count, dtype=np.uint64) + np.uint64(draw_count << 32))
        words = mix64(rows[:, None] ^ salts).astype("<u8").view("<u4")
        if origins is None:
            return InputSpec(InputRole.SCALAR, DType.UINT32, 2 * draw_count), tuple(words[0])
        return InputSpec(InputRole.ROW, DType.UINT32, 2 * draw_count), words
