"""LLVM instructions for packs: one SIMD vector holds the four elements of one sample."""

from collections.abc import Sequence
from typing import NamedTuple

from gpusample.backends.cpu.ir_builder import IRBuilder
from gpusample.backends.cpu.vector_builder import ScalarBuilder, VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import Emitter
from gpusample.compiler.ir import Node
from gpusample.compiler.ops import Op
from gpusample.compiler.packs import PACK_SIZE, ROW_BYTES, SORTING_STAGES


def locate_element(builder: IRBuilder, array: str, index: str, itemsize: int = ROW_BYTES) -> str:
    """Return a pointer to the element at the scalar UINT32 `index`."""
    return builder.offset_pointer(array, builder.emit_int64(f"zext i32 {index} to i64") * itemsize)


def gather_packs(vectors: VectorBuilder, dtype: DType, table: str, index: str) -> list[str]:
    """Load a pack for each lane of `index`, and return one vector for each element."""
    builder = vectors.builder
    packs = VectorBuilder(builder, PACK_SIZE)
    rows = [
        builder.load(
            packs.get_type(dtype),
            locate_element(builder, table, vectors.extract_lane(DType.UINT32, index, lane)),
        )
        for lane in range(vectors.lane_count)
    ]
    tiles = [
        packs.transpose(dtype, rows[i : i + PACK_SIZE]) for i in range(0, len(rows), PACK_SIZE)
    ]
    lanes = range(vectors.lane_count)
    return [packs.shuffle_concatenated(dtype, parts, lanes) for parts in zip(*tiles, strict=True)]


class Handle(NamedTuple):
    """An LLVM value: a scalar, or a vector of `PACK_SIZE` elements."""

    name: str
    is_pack: bool = False
    splat: str = ""  # a pack of the scalar, if one was built outside the loop


class BlockEmitter(Emitter[Handle]):
    """Emits a block of a nested loop for one sample, whose stack is at the pointer `stack`."""

    def __init__(self, builder: IRBuilder, tables: Sequence[str], stack: str) -> None:
        self._builder, self._tables, self._stack = builder, tables, stack
        self._scalars, self._packs = ScalarBuilder(builder), VectorBuilder(builder, PACK_SIZE)

    def _get_builder(self, is_pack: bool) -> VectorBuilder:
        return self._packs if is_pack else self._scalars

    def emit_literal(self, dtype: DType, value: float) -> Handle:
        return Handle(self._scalars.format_literal(dtype, value))

    def emit_cast(self, node: Node, operand: Node, arg: Handle) -> Handle:
        name = self._get_builder(arg.is_pack).cast(arg.name, operand.dtype, node.dtype)
        return Handle(name, arg.is_pack)

    def emit_bitcast(self, node: Node, operand: Node, arg: Handle) -> Handle:
        name = self._get_builder(arg.is_pack).bitcast(arg.name, operand.dtype, node.dtype)
        return Handle(name, arg.is_pack)

    def emit_load_pack(self, node: Node, index: Handle) -> Handle:
        pointer = locate_element(self._builder, self._tables[node.attributes], index.name)
        return Handle(self._builder.load(self._packs.get_type(node.dtype), pointer), True)

    def emit_extract(self, node: Node, results: Handle) -> Handle:
        return Handle(self._packs.extract_lane(node.dtype, results.name, node.attributes))

    def emit_operation(self, node: Node, operands: list[Node], args: list[Handle]) -> Handle:
        builder, packs, dtype = self._builder, self._packs, operands[-1].dtype
        match node.op:
            case Op.LOAD_STACK:
                pointer = locate_element(builder, self._stack, args[0].name, node.dtype.itemsize)
                return Handle(builder.load("i32", pointer))
            case Op.PACK_MIN:
                prefix = "f" if dtype.is_float else "s" if dtype.is_signed_integer else "u"
                return Handle(packs.reduce_lanes(f"{prefix}min", dtype, args[0].name))
            case Op.PACK_SUM:
                return Handle(packs.reduce_lanes("add", dtype, args[0].name))
            case Op.PACK_SORT:
                return Handle(self._sort_pack(dtype, args[0].name), True)
        is_pack = any(arg.is_pack for arg in args)
        names = [
            (arg.splat or packs.splat(operand.dtype, arg.name))
            if is_pack and not arg.is_pack
            else arg.name
            for operand, arg in zip(operands, args, strict=True)
        ]
        return Handle(self._get_builder(is_pack).apply_op(node.op, dtype, *names), is_pack)

    def _sort_pack(self, dtype: DType, pack: str) -> str:
        packs, pack_type = self._packs, self._packs.get_type(dtype)
        for pairs in SORTING_STAGES:
            partners, sources = list(range(PACK_SIZE)), list(range(PACK_SIZE))
            for i, j in pairs:
                partners[i], partners[j], sources[j] = j, i, j + PACK_SIZE
            swapped = packs.shuffle(pack_type, pack, partners)
            larger, smaller = (
                packs.apply_op(op, dtype, pack, swapped) for op in (Op.MAXIMUM, Op.MINIMUM)
            )
            pack = packs.shuffle(pack_type, larger, sources, smaller)
        return pack
