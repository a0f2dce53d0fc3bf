"""How LLVM IR spells each type and operation. An operation that is missing here is expanded.

A spelling is an instruction, or the name of an intrinsic after `@`.
"""

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Op

LLVM_TYPES = {
    DType.BOOL: "i1",
    DType.INT32: "i32",
    DType.INT64: "i64",
    DType.UINT32: "i32",
    DType.UINT64: "i64",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
FLOAT_OPS = {
    Op.ADD: "fadd",
    Op.SUBTRACT: "fsub",
    Op.MULTIPLY: "fmul",
    Op.DIVIDE: "fdiv",
    Op.NEGATIVE: "fneg",
    Op.ABSOLUTE: "@fabs",
    Op.SQRT: "@sqrt",
    Op.COPYSIGN: "@copysign",
    Op.FLOOR: "@floor",
    Op.CEIL: "@ceil",
    Op.TRUNC: "@trunc",
    Op.RINT: "@rint",
    Op.FMIN: "@minnum",
    Op.FMAX: "@maxnum",
    Op.MINIMUM: "@minimum",
    Op.MAXIMUM: "@maximum",
    Op.MULADD: "@fmuladd",
    Op.FMA: "@fma",
    Op.LESS: "fcmp olt",
    Op.LESS_EQUAL: "fcmp ole",
    Op.EQUAL: "fcmp oeq",
    Op.NOT_EQUAL: "fcmp une",
}
UNSIGNED_OPS = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.MINIMUM: "@umin",
    Op.MAXIMUM: "@umax",
    Op.LESS: "icmp ult",
    Op.LESS_EQUAL: "icmp ule",
    Op.EQUAL: "icmp eq",
    Op.NOT_EQUAL: "icmp ne",
    Op.BITWISE_AND: "and",
    Op.BITWISE_OR: "or",
    Op.BITWISE_XOR: "xor",
    Op.LEFT_SHIFT: "shl",
    Op.RIGHT_SHIFT: "lshr",
    Op.REVERSE_BITS: "@bitreverse",
}
SIGNED_OPS = UNSIGNED_OPS | {
    Op.MINIMUM: "@smin",
    Op.MAXIMUM: "@smax",
    Op.LESS: "icmp slt",
    Op.LESS_EQUAL: "icmp sle",
    Op.RIGHT_SHIFT: "ashr",
}


def get_spelling(op: Op, dtype: DType) -> str:
    """The spelling for operands of type `dtype`."""
    if dtype.is_float:
        return FLOAT_OPS[op]
    return (SIGNED_OPS if dtype.is_signed_integer else UNSIGNED_OPS)[op]
