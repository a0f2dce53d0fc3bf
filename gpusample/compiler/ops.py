"""The registry of operations. Each back end has its own table of spellings for them."""

import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

#: A tracer, an array or a scalar. Formulas are written once for all three.
type Value = Any


class TypeRule(Enum):
    """Which operand types an operation works in. Others are converted to a float."""

    FLOAT = auto()
    SIGNED = auto()  # signed integers too
    NUMBER = auto()  # all integers too
    COMPARISON = auto()  # as NUMBER, and the result is BOOL
    SELECT = auto()  # as NUMBER, after a BOOL condition
    INTEGER = auto()  # integers only
    DECLARED = auto()  # The node states its type, and its operands are not converted.


def _select(condition: Value, a: Value, b: Value) -> Value:
    return np.where(condition, a, b) if condition.ndim else a if condition else b


def _reverse_bits(x: Value) -> Value:
    for shift in (1, 2, 4):
        mask = (256**x.itemsize - 1) // (2**shift + 1)  # 0x55..., 0x33..., 0x0f...
        x = ((x >> shift) & mask) | ((x & mask) << shift)
    return x.byteswap()


def _sin_turns(turns: Value) -> Value:
    # Reduce to a quarter turn either side of 0 first: that is exact, and 2π · turns is not.
    turns = turns - np.rint(turns)
    magnitude = np.abs(turns)
    return np.sin(np.copysign(np.minimum(magnitude, 0.5 - magnitude), turns) * (2 * np.pi))


def _cos_turns(turns: Value) -> Value:
    return np.sin((0.25 - np.abs(turns - np.rint(turns))) * (2 * np.pi))


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


def _split_mantissa(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split of a float64 into two halves of 26 bits."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    """The product is exact, so the result is too if it is representable. Else it rounds twice."""
    if np.result_type(a, b, c) == np.float32:
        return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)
    (a_high, a_low), (b_high, b_low), product = _split_mantissa(a), _split_mantissa(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    rounded_c = total - product
    error = (product - (total - rounded_c)) + (c - rounded_c) + product_error
    return total + np.where(np.isfinite(error), error, 0.0)


_FLOAT, _SIGNED, _NUMBER, _COMPARISON, _SELECT, _INTEGER, _DECLARED = TypeRule
_FUNCTION_COST = 30
_NESTED_LOOP_COST = 1200


class Op(Enum):
    """An operation. One that is a NumPy ufunc has that ufunc's name.

    Attributes:
        arity: The number of operands, or None if it varies.
        type_rule: How the operands' types decide the node's.
        cost: Roughly, its instructions in float32.
        evaluate: Its NumPy implementation, if it has one.
    """

    arity: int | None
    type_rule: TypeRule
    cost: int
    evaluate: Callable[..., Value]

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node is hashed.

    def __new__(cls, arity: int | None, type_rule: TypeRule, cost: int, evaluate: Any) -> "Op":
        op = object.__new__(cls)
        op._value_ = len(cls.__members__)  # Equal rows must not become aliases.
        op.arity, op.type_rule, op.cost, op.evaluate = arity, type_rule, cost, evaluate
        return op

    # Inputs. Each comment gives the node's `attributes`.
    ARGUMENT = 0, _DECLARED, 1, None  # (argument index, component)
    CAPTURED = 0, _DECLARED, 1, None  # index in `Graph.captured`
    PARAMETER = 0, _DECLARED, 1, None  # index in `Kernel.parameters`
    ROW_PARAMETER = 0, _DECLARED, 1, None  # index in `Kernel.row_parameters`
    ARRAY_ELEMENT = 0, _DECLARED, 1, None  # (index in `Kernel.sample_arrays`, component)
    DRAW = 0, _DECLARED, 1, None  # index among the sample's draws
    SAMPLE_INDEX = 0, _DECLARED, 1, None
    ORIGIN = 0, _DECLARED, 1, None
    STATE = 0, _DECLARED, 1, None  # index among a loop's state variables

    # Operations that each emitter implements as a method.
    LITERAL = 0, _DECLARED, 1, None  # the value's bits
    CAST = 1, _DECLARED, 1, None
    BITCAST = 1, _DECLARED, 1, None
    GATHER = 1, _DECLARED, 1, None  # index in `Graph.tables`
    #: Operands: a condition, the usual result, then the arguments of the named C function, which
    #: gives the result where the condition holds.
    LIBM_FALLBACK = None, _DECLARED, 1, None

    # Hints, whose value is their operand. Their `attributes` are exclusive bounds: (low, high).
    EXPECT_RANGE = 1, _DECLARED, 0, None  # Only an exceptional operand is outside.
    ASSUME_RANGE = 1, _DECLARED, 0, None  # The results are discarded if the operand is outside.

    # Operations with several results, which EXTRACT reads. See nested_loop.py and packs.py.
    #: Operands: a condition, the usual results, then other values. Where the condition holds in any
    #: lane, the results are the outputs of a body, whose first nodes stand for the operands.
    BRANCH = None, _DECLARED, 1, None  # the body's `Program`
    #: Operands: whether to enter the loop, then its initial state.
    NESTED_LOOP = None, _DECLARED, _NESTED_LOOP_COST, None  # (NestedLoop, its tables' indices)
    LOAD_PACK = 1, _DECLARED, 1, None  # index in `Graph.tables`
    EXTRACT = 1, _DECLARED, 0, None  # index among the operand's results

    # Operations that only the blocks of a nested loop contain.
    LOAD_STACK = 1, _DECLARED, 1, None
    PACK_MIN = 1, _DECLARED, 3, lambda pack: np.fmin.reduce(pack)
    PACK_SUM = 1, _DECLARED, 3, lambda pack: pack.sum(axis=0, dtype=pack.dtype)
    PACK_SORT = 1, _DECLARED, 10, lambda pack: np.sort(pack, axis=0)[::-1]

    ADD = 2, _NUMBER, 1, operator.add
    SUBTRACT = 2, _NUMBER, 1, operator.sub
    MULTIPLY = 2, _NUMBER, 1, operator.mul
    MINIMUM = 2, _NUMBER, 1, np.minimum
    MAXIMUM = 2, _NUMBER, 1, np.maximum
    NEGATIVE = 1, _SIGNED, 1, operator.neg
    ABSOLUTE = 1, _SIGNED, 1, operator.abs
    DIVIDE = 2, _FLOAT, 1, operator.truediv
    SQRT = 1, _FLOAT, 1, np.sqrt
    COPYSIGN = 2, _FLOAT, 1, np.copysign
    FLOOR = 1, _FLOAT, 1, np.floor
    CEIL = 1, _FLOAT, 1, np.ceil
    TRUNC = 1, _FLOAT, 1, np.trunc
    RINT = 1, _FLOAT, 1, np.rint
    FMIN = 2, _FLOAT, 1, np.fmin
    FMAX = 2, _FLOAT, 1, np.fmax
    MULADD = 3, _FLOAT, 1, _multiply_add  # fused if the processor can
    FMA = 3, _FLOAT, 1, _fused_multiply_add  # always rounded once

    LESS = 2, _COMPARISON, 1, operator.lt
    LESS_EQUAL = 2, _COMPARISON, 1, operator.le
    EQUAL = 2, _COMPARISON, 1, operator.eq
    NOT_EQUAL = 2, _COMPARISON, 1, operator.ne
    SELECT = 3, _SELECT, 1, _select

    BITWISE_AND = 2, _INTEGER, 1, operator.and_
    BITWISE_OR = 2, _INTEGER, 1, operator.or_
    BITWISE_XOR = 2, _INTEGER, 1, operator.xor
    LEFT_SHIFT = 2, _INTEGER, 1, np.left_shift
    RIGHT_SHIFT = 2, _INTEGER, 1, np.right_shift
    REVERSE_BITS = 1, _INTEGER, 1, _reverse_bits

    SIN_UNIFORM = 1, _FLOAT, 10, _sin_turns  # as SIN_TURNS, for arguments in [0, 1] only
    COS_UNIFORM = 1, _FLOAT, 10, _cos_turns
    SIN_TURNS = 1, _FLOAT, _FUNCTION_COST, _sin_turns
    COS_TURNS = 1, _FLOAT, _FUNCTION_COST, _cos_turns
    SIN = 1, _FLOAT, _FUNCTION_COST, np.sin
    COS = 1, _FLOAT, _FUNCTION_COST, np.cos
    TAN = 1, _FLOAT, _FUNCTION_COST, np.tan
    ARCSIN = 1, _FLOAT, _FUNCTION_COST, np.arcsin
    ARCCOS = 1, _FLOAT, _FUNCTION_COST, np.arccos
    ARCTAN = 1, _FLOAT, _FUNCTION_COST, np.arctan
    ARCTAN2 = 2, _FLOAT, _FUNCTION_COST, np.arctan2
    SINH = 1, _FLOAT, _FUNCTION_COST, np.sinh
    COSH = 1, _FLOAT, _FUNCTION_COST, np.cosh
    TANH = 1, _FLOAT, _FUNCTION_COST, np.tanh
    ARCSINH = 1, _FLOAT, _FUNCTION_COST, np.arcsinh
    ARCCOSH = 1, _FLOAT, _FUNCTION_COST, np.arccosh
    ARCTANH = 1, _FLOAT, _FUNCTION_COST, np.arctanh
    EXP = 1, _FLOAT, _FUNCTION_COST, np.exp
    EXP2 = 1, _FLOAT, _FUNCTION_COST, np.exp2
    EXPM1 = 1, _FLOAT, _FUNCTION_COST, np.expm1
    LOG = 1, _FLOAT, _FUNCTION_COST, np.log
    LOG2 = 1, _FLOAT, _FUNCTION_COST, np.log2
    LOG10 = 1, _FLOAT, _FUNCTION_COST, np.log10
    LOG1P = 1, _FLOAT, _FUNCTION_COST, np.log1p
    POWER = 2, _FLOAT, _FUNCTION_COST, np.power
    CBRT = 1, _FLOAT, _FUNCTION_COST, np.cbrt
    HYPOT = 2, _FLOAT, _FUNCTION_COST, np.hypot
    FMOD = 2, _FLOAT, _FUNCTION_COST, np.fmod


#: The operations that are NumPy ufuncs, by the ufunc's name.
UFUNC_OPS = {
    op.name.lower(): op for op in Op if isinstance(getattr(np, op.name.lower(), None), np.ufunc)
}
#: What NumPy computes for these operations if all operands are Boolean.
BOOLEAN_OPS = {
    **dict.fromkeys((Op.ADD, Op.MAXIMUM, Op.FMAX, Op.BITWISE_OR), Op.BITWISE_OR),
    **dict.fromkeys((Op.MULTIPLY, Op.MINIMUM, Op.FMIN, Op.BITWISE_AND), Op.BITWISE_AND),
    **{op: op for op in (Op.BITWISE_XOR, Op.EQUAL, Op.NOT_EQUAL, Op.SELECT)},
}
