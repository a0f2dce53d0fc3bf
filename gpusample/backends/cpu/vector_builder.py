"""LLVM instructions on explicit vectors."""

import struct
from collections.abc import Iterable, Sequence

from gpusample.backends.cpu.ir_builder import Int64, IRBuilder
from gpusample.backends.cpu.spellings import LLVM_TYPES, get_spelling
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node
from gpusample.compiler.ops import Op, TypeRule


def _mangle_scalar_type(dtype: DType) -> str:
    return f"f{8 * dtype.itemsize}" if dtype.is_float else LLVM_TYPES[dtype]


def _format_scalar_literal(dtype: DType, value: float) -> str:
    """LLVM spells floats of both precisions as the bits of a double."""
    return f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))


class VectorBuilder:
    """Emits operations on vectors of `lane_count` elements. See `Processor.converts_uint64`."""

    def __init__(self, builder: IRBuilder, lane_count: int, converts_uint64: bool = True) -> None:
        self.builder, self.lane_count = builder, lane_count
        self._converts_uint64 = converts_uint64

    def get_type(self, dtype: DType, multiple: int = 1) -> str:
        return f"<{self.lane_count * multiple} x {LLVM_TYPES[dtype]}>"

    def _mangle_type(self, dtype: DType) -> str:
        return f"v{self.lane_count}{_mangle_scalar_type(dtype)}"

    def format_literal(self, dtype: DType, value: float) -> str:
        return f"splat ({LLVM_TYPES[dtype]} {_format_scalar_literal(dtype, value)})"

    def splat(self, dtype: DType, scalar: object) -> str:
        first_lane = self._insert_lane(dtype, "poison", scalar, 0)
        return self.shuffle(self.get_type(dtype), first_lane, [0] * self.lane_count)

    def extract_lane(self, dtype: DType, vector: str, index: object) -> str:
        return self.builder.emit_value(
            f"extractelement {self.get_type(dtype)} {vector}, i64 {index}"
        )

    def _insert_lane(self, dtype: DType, vector: str, scalar: object, index: object) -> str:
        element = f"{LLVM_TYPES[dtype]} {scalar}"
        return self.builder.emit_value(
            f"insertelement {self.get_type(dtype)} {vector}, {element}, i64 {index}"
        )

    def shuffle(self, vector_type: str, a: str, indices: Iterable[int], b: str = "poison") -> str:
        """Return the elements at `indices` of the concatenation of `a` and `b`."""
        mask = [f"i32 {index}" for index in indices]
        return self.builder.emit_value(
            f"shufflevector {vector_type} {a}, {vector_type} {b}, "
            f"<{len(mask)} x i32> <{', '.join(mask)}>"
        )

    @property
    def lane_indices(self) -> str:
        """The constant vector 0, 1, 2, ... as UINT64."""
        return f"<{', '.join(f'i64 {lane}' for lane in range(self.lane_count))}>"

    def shuffle_concatenated(
        self, dtype: DType, vectors: Sequence[str], indices: Sequence[int]
    ) -> str:
        """Return the elements at `indices` of the concatenation of `vectors`."""
        parts, multiple = list(vectors), 1
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], "poison"], strict=False)
            mask = range(2 * multiple * self.lane_count) if len(parts) > 2 else indices
            parts = [self.shuffle(self.get_type(dtype, multiple), a, mask, b) for a, b in pairs]
            multiple *= 2
        return parts[0]

    def interleave(self, dtype: DType, vectors: Sequence[str]) -> str:
        """Return one vector that holds lane 0 of each, then lane 1 of each, and so on."""
        lanes, parts = range(self.lane_count), range(len(vectors))
        return self.shuffle_concatenated(
            dtype, vectors, [part * self.lane_count + lane for lane in lanes for part in parts]
        )

    def transpose(self, dtype: DType, rows: list[str]) -> list[str]:
        """Return the columns of a square matrix, by repeated interleaving."""
        half = self.lane_count // 2
        zips = [
            [i + offset for i in range(start, start + half) for offset in (0, self.lane_count)]
            for start in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [
                self.shuffle(self.get_type(dtype), a, mask, b) for a, b in pairs for mask in zips
            ]
        return rows

    def apply_op(self, op: Op, dtype: DType, *args: str) -> str:
        """Emit `op` on operands of type `dtype`."""
        vector = self.get_type(dtype)
        if op is Op.SELECT:
            condition, a, b = args
            mask = f"{self.get_type(DType.BOOL)} {condition}"
            return self.builder.emit_value(f"select {mask}, {vector} {a}, {vector} {b}")
        if dtype.is_signed_integer and op.type_rule is TypeRule.SIGNED:
            negated = self.apply_op(Op.SUBTRACT, dtype, self.format_literal(dtype, 0), *args)
            if op is Op.NEGATIVE:
                return negated
            return self.apply_op(Op.MAXIMUM, dtype, negated, *args)
        if op in (Op.LEFT_SHIFT, Op.RIGHT_SHIFT):
            return self._emit_shift(op, dtype, *args)
        return self._emit_instruction(op, dtype, *args)

    def _emit_shift(self, op: Op, dtype: DType, value: str, count: str) -> str:
        """As in NumPy, a `count` that is out of range shifts out every bit. LLVM's gives poison."""
        max_count = self.format_literal(dtype, 8 * dtype.itemsize - 1)
        if op is Op.RIGHT_SHIFT and dtype.is_signed_integer:
            count = self.apply_op(Op.MINIMUM, dtype.unsigned, count, max_count)
            return self._emit_instruction(op, dtype, value, count)
        is_in_range = self.apply_op(Op.LESS_EQUAL, dtype.unsigned, count, max_count)
        shifted = self._emit_instruction(op, dtype, value, count)
        return self.apply_op(Op.SELECT, dtype, is_in_range, shifted, "zeroinitializer")

    def _emit_instruction(self, op: Op, dtype: DType, *args: str) -> str:
        vector, spelling = self.get_type(dtype), get_spelling(op, dtype)
        if spelling.startswith("@"):
            name = f"llvm.{spelling[1:]}.{self._mangle_type(dtype)}"
            return self.builder.emit_call(vector, name, *((vector, arg) for arg in args))
        return self.builder.emit_value(f"{spelling} {vector} {', '.join(args)}")

    def cast(self, value: str, source: DType, target: DType) -> str:
        if self.get_type(source) == self.get_type(target):
            return value
        if target is DType.BOOL:
            return self.apply_op(Op.NOT_EQUAL, source, value, "zeroinitializer")
        if source is DType.BOOL and target.is_float:  # LLVM would narrow the mask, then convert it.
            one = self.format_literal(target, 1.0)
            return self.apply_op(Op.SELECT, target, value, one, "zeroinitializer")
        if source.is_float and not target.is_float:
            conversion = "fptosi" if target.is_signed_integer else "fptoui"
            name = f"llvm.{conversion}.sat.{self._mangle_type(target)}.{self._mangle_type(source)}"
            return self.builder.emit_call(
                self.get_type(target), name, (self.get_type(source), value)
            )
        if (source, target) == (DType.UINT64, DType.FLOAT64) and not self._converts_uint64:
            return self._convert_halves(value)
        widens = source.itemsize < target.itemsize
        if source.is_float:
            conversion = "fpext" if widens else "fptrunc"
        elif target.is_float:
            conversion = "sitofp" if source.is_signed_integer else "uitofp"
        else:
            conversion = ("sext" if source.is_signed_integer else "zext") if widens else "trunc"
        source_type, target_type = self.get_type(source), self.get_type(target)
        return self.builder.emit_value(f"{conversion} {source_type} {value} to {target_type}")

    def _convert_halves(self, value: str) -> str:
        """Convert UINT64 to FLOAT64, by making each half the mantissa of a power of two."""

        def apply_constant(op: Op, dtype: DType, x: str, constant: float) -> str:
            return self.apply_op(op, dtype, x, self.format_literal(dtype, constant))

        halves = {
            84: apply_constant(Op.RIGHT_SHIFT, DType.UINT64, value, 32),
            52: apply_constant(Op.BITWISE_AND, DType.UINT64, value, 2**32 - 1),
        }
        high, low = (
            self.bitcast(
                apply_constant(Op.BITWISE_OR, DType.UINT64, half, 1023 + exponent << 52),
                DType.UINT64,
                DType.FLOAT64,
            )
            for exponent, half in halves.items()
        )
        high = apply_constant(Op.SUBTRACT, DType.FLOAT64, high, 2.0**84 + 2.0**52)
        return self.apply_op(Op.ADD, DType.FLOAT64, high, low)

    def bitcast(self, value: str, source: DType, target: DType) -> str:
        source_type, target_type = self.get_type(source), self.get_type(target)
        return self.builder.emit_value(f"bitcast {source_type} {value} to {target_type}")

    def pack_bits(self, condition: str) -> Int64:
        """Return a Boolean vector as a bit mask."""
        vector_type, integer_type = self.get_type(DType.BOOL), f"i{self.lane_count}"
        bits = self.builder.emit_value(f"bitcast {vector_type} {condition} to {integer_type}")
        return self.builder.emit_int64(f"zext {integer_type} {bits} to i64")

    def reduce_lanes(self, reduction: str, dtype: DType, vector: str) -> str:
        """Return the scalar result of the intrinsic `llvm.vector.reduce.<reduction>`."""
        name = f"llvm.vector.reduce.{reduction}.{self._mangle_type(dtype)}"
        return self.builder.emit_call(LLVM_TYPES[dtype], name, (self.get_type(dtype), vector))

    def gather(self, dtype: DType, table: str, index: str) -> str:
        result = "poison"
        for lane in range(self.lane_count):
            element = self.extract_lane(DType.UINT32, index, lane)
            offset = self.builder.emit_int64(f"zext i32 {element} to i64") * dtype.itemsize
            entry = self.builder.load(LLVM_TYPES[dtype], table, offset)
            result = self._insert_lane(dtype, result, entry, lane)
        return result

    def reduce_any(self, condition: str) -> str:
        """Return the i1 for whether `condition` holds in any lane."""
        return self.reduce_lanes("or", DType.BOOL, condition)

    def call_libm(self, node: Node, condition: str, default: str, *args: str) -> str:
        """Return `default`, with the C function's result in the lanes where `condition` holds."""
        builder, dtype = self.builder, node.dtype
        scalar, vector = LLVM_TYPES[dtype], self.get_type(dtype)
        result = builder.create_variable(vector, default)
        with (
            builder.emit_if(self.reduce_any(condition), likely=False),
            builder.emit_for(0, self.lane_count) as lane,
            builder.emit_if(self.extract_lane(DType.BOOL, condition, lane)),
        ):
            name = node.attributes + "f" * (dtype is DType.FLOAT32)
            exact = builder.emit_call(
                scalar, name, *((scalar, self.extract_lane(dtype, a, lane)) for a in args)
            )
            result.store(self._insert_lane(dtype, result.load(), exact, lane))
        return result.load()


class ScalarBuilder(VectorBuilder):
    """Emits operations on scalars. LLVM would keep a one-lane vector in a NEON register."""

    def __init__(self, builder: IRBuilder) -> None:
        super().__init__(builder, 1)

    def get_type(self, dtype: DType, multiple: int = 1) -> str:
        return LLVM_TYPES[dtype]

    def _mangle_type(self, dtype: DType) -> str:
        return _mangle_scalar_type(dtype)

    def format_literal(self, dtype: DType, value: float) -> str:
        return _format_scalar_literal(dtype, value)

    def splat(self, dtype: DType, scalar: object) -> str:
        return str(scalar)
