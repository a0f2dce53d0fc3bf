"""Arithmetic expressions from the command line. They are interpreted, never passed to eval."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from gpusample.compiler.ops import Value

type Expression = Callable[[Mapping[str, Value]], Value]

_MAX_LENGTH = 10_000
#: Translation and evaluation take two stack frames per level, out of Python's 1000.
_MAX_DEPTH = 400
_CONSTANTS = {"pi": np.pi, "e": np.e, "tau": 2 * np.pi}
_UNARY_FUNCTIONS = (
    "abs sqrt cbrt square exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan "
    "asin acos atan sinh cosh tanh arcsinh arccosh arctanh sinc sign floor ceil trunc rint "
    "radians degrees"
)
_ARITIES = {
    **dict.fromkeys(_UNARY_FUNCTIONS.split(), 1),
    **dict.fromkeys(("arctan2", "atan2", "hypot", "power", "minimum", "maximum", "min", "max"), 2),
    **dict.fromkeys(("where", "clip"), 3),
}
_LOGICAL_SYMBOLS = {ast.BitAnd: "&", ast.BitOr: "|", ast.Invert: "~", ast.And: "and", ast.Or: "or"}
_NUMPY_NAMES = {"min": "minimum", "max": "maximum"}


def _promote_booleans(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap `function` to treat Booleans as 0 and 1, as Python does and NumPy does not."""
    return lambda *values: function(*(x * 1.0 if x.dtype == bool else x for x in values))


_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: _promote_booleans(operator.add),
    ast.Sub: _promote_booleans(operator.sub),
    ast.Mult: _promote_booleans(operator.mul),
    ast.Div: _promote_booleans(operator.truediv),
    ast.FloorDiv: _promote_booleans(operator.floordiv),
    ast.Mod: _promote_booleans(operator.mod),
    ast.Pow: _promote_booleans(operator.pow),
    ast.USub: _promote_booleans(operator.neg),
    ast.UAdd: _promote_booleans(operator.pos),
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def _compose(function: Callable[..., Value], operands: list[Expression]) -> Expression:
    return lambda variables: function(*(operand(variables) for operand in operands))


def _is_condition(node: ast.expr) -> bool:
    """Whether `node` is Boolean. `_translate` validates the operands of logical operators."""
    match node:
        case ast.Call(func=ast.Name(id="where"), args=[_, *branches]):
            return all(map(_is_condition, branches))
        case ast.BinOp(op=op) | ast.UnaryOp(op=op):
            return isinstance(op, ast.BitAnd | ast.BitOr | ast.Invert | ast.Not)
    return isinstance(node, ast.Compare | ast.BoolOp)


def _find_numeric_operand(node: ast.expr) -> ast.expr | None:
    """Return the first non-Boolean operand if `node` is a logical operator, or else None."""
    match node:
        case ast.BoolOp(values=operands):
            pass
        case ast.BinOp(left=left, op=ast.BitAnd() | ast.BitOr(), right=right):
            operands = [left, right]
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            operands = [operand]
        case _:
            return None
    return next((x for x in operands if not _is_condition(x)), None)


def _validate_operands(node: ast.expr) -> None:
    if isinstance(node, ast.Compare):
        for operand in (node.left, *node.comparators):
            if isinstance(operand, ast.BinOp) and _find_numeric_operand(operand):
                raise ValueError(
                    f"& and | bind before comparisons, so this compares {ast.unparse(operand)!r}: "
                    "write (z > 0) & (x > 0)"
                )
    elif numeric_operand := _find_numeric_operand(node):
        symbol, text = _LOGICAL_SYMBOLS[type(vars(node)["op"])], ast.unparse(numeric_operand)
        raise ValueError(
            f"{symbol!r} takes conditions, but {text!r} is a number: write a comparison, such "
            f"as ({text} != 0), or use * or where() to combine numbers"
        )


def _compare_chain(ops: list[ast.cmpop], *operands: Value) -> Value:
    """Compute `a < b < c` from values: evaluating b twice would be exponential in the depth."""
    pairs = zip(ops, itertools.pairwise(operands), strict=True)
    return functools.reduce(operator.and_, (_OPERATORS[type(op)](*pair) for op, pair in pairs))


def _translate(node: ast.expr, names: Collection[str]) -> Expression:
    def translate_all(*nodes: ast.expr) -> list[Expression]:
        return [_translate(child, names) for child in nodes]

    _validate_operands(node)
    match node:
        case ast.Constant(value=int() | float() as scalar) if not isinstance(scalar, bool):
            constant = np.float64(scalar)  # So that 9**9**9 overflows, and does not hang.
            return lambda _: constant
        case ast.Name(id=name) if name in names:
            return operator.itemgetter(name)
        case ast.Name(id=name) if name in _CONSTANTS:
            return lambda _: np.float64(_CONSTANTS[name])
        case ast.UnaryOp(op=unary, operand=operand) if type(unary) in _OPERATORS:
            return _compose(_OPERATORS[type(unary)], translate_all(operand))
        case ast.BinOp(left=left, op=binary, right=right) if type(binary) in _OPERATORS:
            return _compose(_OPERATORS[type(binary)], translate_all(left, right))
        case ast.BoolOp(op=boolean_op, values=values):
            combine = np.logical_and if isinstance(boolean_op, ast.And) else np.logical_or
            operands = translate_all(*values)
            return _compose(lambda *conditions: functools.reduce(combine, conditions), operands)
        case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
            compare = _promote_booleans(functools.partial(_compare_chain, ops))
            return _compose(compare, translate_all(node.left, *node.comparators))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _ARITIES:
            if len(args) != _ARITIES[name]:
                raise ValueError(f"{name} takes {_ARITIES[name]} arguments, not {len(args)}")
            function = getattr(np, _NUMPY_NAMES.get(name, name))
            return _compose(_promote_booleans(function), translate_all(*args))
    raise ValueError(
        f"{ast.unparse(node)!r} is not allowed in an expression. Use numbers, "
        f"{', '.join([*names, *_CONSTANTS])}, + - * / ** %, comparisons, & | ~, and the functions "
        f"{' '.join(_ARITIES)}"
    )


def _measure_depth(tree: ast.expr) -> int:
    level: list[ast.AST] = [tree]
    depth = 0
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
    return depth


def parse_expressions(text: str, names: Collection[str] = ()) -> list[Expression]:
    """Translate each comma-separated expression to a function of the variables in `names`."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(
            f"an expression may have at most {_MAX_LENGTH} characters, not {len(text)}"
        )
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        if (depth := _measure_depth(tree)) > _MAX_DEPTH:
            raise ValueError(
                f"the expression is nested too deeply, {depth} levels against a maximum of "
                f"{_MAX_DEPTH}: group its terms with parentheses"
            )
        nodes = tree.elts if isinstance(tree, ast.Tuple) else [tree]
        return [_translate(node, names) for node in nodes]
    except (SyntaxError, OverflowError) as error:
        raise ValueError(f"{text.strip()!r} is not arithmetic: {error.args[0]}") from None
    except (RecursionError, MemoryError):
        raise ValueError("the expression is nested too deeply: split it") from None


_parse_cached = functools.lru_cache(4)(parse_expressions)


def build_integrand(text: str, names: tuple[str, ...]) -> Callable[[Iterable[Value]], Value]:
    """Return the expressions as a function of a sample whose components have these `names`."""
    _parse_cached(text, names)  # Validate `text`.
    # Checkpoints identify `evaluate` by its closure, so it holds only `names` and normalised text.
    text = " ".join(re.findall(r"(?:[\d.]+[eE][-+])?[\w.]+|\*\*|//|[<>=!]=|\S", text))

    def evaluate(point: Iterable[Value]) -> Value:
        variables = dict(zip(names, point, strict=True))
        values = tuple(expression(variables) for expression in _parse_cached(text, names))
        return values[0] if len(values) == 1 else values

    return evaluate


def evaluate_constants(text: str) -> float | tuple[float, ...]:
    """Evaluate a constant expression such as `pi/6`. `0,1,0` gives a tuple."""
    with np.errstate(all="ignore"):
        values = tuple(float(expression({})) for expression in parse_expressions(text))
    return values[0] if len(values) == 1 else values
