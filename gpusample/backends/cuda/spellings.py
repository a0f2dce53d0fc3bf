"""How CUDA C++ spells each type and operation. An operation that is missing here is expanded."""

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Op

CUDA_TYPES = {
    DType.BOOL: "bool",
    DType.INT32: "int",
    DType.INT64: "long long",
    DType.UINT32: "unsigned int",
    DType.UINT64: "unsigned long long",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
#: Format strings that reinterpret a float as an integer, and the reverse, by the float's type.
FLOAT_TO_BITS = {DType.FLOAT32: "__float_as_uint({})", DType.FLOAT64: "__double_as_longlong({})"}
BITS_TO_FLOAT = {
    DType.FLOAT32: "__uint_as_float({})",
    DType.FLOAT64: "__longlong_as_double((long long){})",
}
#: For each integer type: its unsigned type, its width, and the suffix of its intrinsics.
INTEGER_FIELDS = {
    dtype: {
        "unsigned": CUDA_TYPES[dtype.unsigned],
        "bits": 8 * dtype.itemsize,
        "suffix": "ll" if dtype.itemsize == 8 else "",
    }
    for dtype in DType
    if dtype.is_integer
}

_FUNCTION_NAMES = {
    Op.ABSOLUTE: "fabs",
    Op.POWER: "pow",
    Op.MULADD: "fma",
    **{
        op: op.name.lower().replace("arc", "a")
        for op in (
            *(Op.SQRT, Op.CBRT, Op.HYPOT, Op.COPYSIGN, Op.FMIN, Op.FMAX, Op.FMA, Op.FMOD),
            *(Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT),
            *(Op.SIN, Op.COS, Op.TAN, Op.ARCSIN, Op.ARCCOS, Op.ARCTAN, Op.ARCTAN2),
            *(Op.SINH, Op.COSH, Op.TANH, Op.ARCSINH, Op.ARCCOSH, Op.ARCTANH),
            *(Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P),
        )
    },
}
#: Format strings of the operands. They may also use the fields of `INTEGER_FIELDS`.
CUDA_OPS = {
    Op.ADD: "{} + {}",
    Op.SUBTRACT: "{} - {}",
    Op.MULTIPLY: "{} * {}",
    Op.DIVIDE: "{} / {}",
    Op.NEGATIVE: "-{}",
    Op.MINIMUM: "{0} < {1} || {0} != {0} ? {0} : {1}",
    Op.MAXIMUM: "{0} > {1} || {0} != {0} ? {0} : {1}",
    Op.LESS: "{} < {}",
    Op.LESS_EQUAL: "{} <= {}",
    Op.EQUAL: "{} == {}",
    Op.NOT_EQUAL: "{} != {}",
    Op.SELECT: "{} ? {} : {}",
    Op.BITWISE_AND: "{} & {}",
    Op.BITWISE_OR: "{} | {}",
    Op.BITWISE_XOR: "{} ^ {}",
    # As in NumPy, a count that is out of range shifts out every bit. In C++ it is undefined.
    Op.LEFT_SHIFT: "({unsigned}){1} < {bits} ? ({unsigned}){0} << {1} : 0",
    Op.RIGHT_SHIFT: "({unsigned}){1} < {bits} ? {0} >> {1} : 0",
    Op.REVERSE_BITS: "__brev{suffix}({})",
    **{
        op: f"{name}({', '.join(['{}'] * (op.arity or 0))})" for op, name in _FUNCTION_NAMES.items()
    },
}
#: Signed overflow is undefined in C++, so arithmetic uses the unsigned type of the same size.
SIGNED_INTEGER_OPS = {
    Op.ADD: "({unsigned}){} + {}",
    Op.SUBTRACT: "({unsigned}){} - {}",
    Op.MULTIPLY: "({unsigned}){} * {}",
    Op.RIGHT_SHIFT: "{0} >> (({unsigned}){1} < {bits} ? {1} : {bits} - 1)",
    Op.NEGATIVE: "-({unsigned}){}",
    Op.ABSOLUTE: "{0} < 0 ? -({unsigned}){0} : {0}",
}
