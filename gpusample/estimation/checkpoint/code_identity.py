"""The identity of one function's code, independent of comments, layout and variable names."""

import ast
import functools
import hashlib
import linecache
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import TypedDict

from gpusample.estimation.checkpoint.bytecode import (
    flatten_constant,
    get_constants,
    get_parameter_names,
    read_instructions,
    walk_code,
)

type FunctionNode = ast.FunctionDef | ast.Lambda

PYTHON_VERSION = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_VARIADIC_FLAGS = 0x04 | 0x08  # *args and **kwargs
_IGNORED_FIELDS = {"annotation", "ctx", "kind", "returns", "type_comment", "type_params"}
_VARIABLE_FIELDS = {("Name", "id"), ("arg", "arg"), ("FunctionDef", "name")}
_VARIABLE_FIELDS |= {("ExceptHandler", "name"), ("Global", "names"), ("Nonlocal", "names")}
_VARIABLE_FIELDS |= {("MatchAs", "name"), ("MatchStar", "name"), ("ClassDef", "name")}


class CodeIdentity(TypedDict):
    """Three digests, because none is both always available and valid under every Python."""

    syntax_tree: str | None  # None without source
    bytecode: str  # valid for one `python` only
    symbols: str  # operators, attributes and constants: the weakest
    python: str


def hash_text(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


def is_same_code(stored: CodeIdentity, current: CodeIdentity) -> bool:
    same_python = stored["python"] == current["python"]
    if same_python and stored["bytecode"] == current["bytecode"]:
        return True
    if stored["syntax_tree"] and current["syntax_tree"]:
        return stored["syntax_tree"] == current["syntax_tree"]
    return not same_python and stored["symbols"] == current["symbols"]


def identify_code(code: CodeType, external_names: Sequence[str]) -> CodeIdentity:
    """`external_names` are the globals and free variables whose values are digested, in order."""
    externals = {name: f"external {index}" for index, name in enumerate(external_names)}
    bytecode = _hash_bytecode(code, externals)
    try:
        node = _find_definition(code, externals, bytecode)
        syntax_tree = None if node is None else _hash_syntax_tree(node, code, externals)
    except RecursionError:  # A generated expression can have thousands of terms.
        syntax_tree = None
    return CodeIdentity(
        syntax_tree=syntax_tree,
        bytecode=bytecode,
        symbols=_hash_symbols(code, externals),
        python=PYTHON_VERSION,
    )


def _hash_bytecode(code: CodeType, externals: dict[str, str]) -> str:
    local_names = dict.fromkeys(code.co_varnames + code.co_cellvars)
    indices = {name: f"local {index}" for index, name in enumerate(local_names)}
    variables = {name: externals.get(name, name) for name in code.co_freevars} | indices
    parts: list[object] = [code.co_argcount, code.co_kwonlyargcount]
    parts.append(code.co_flags & _VARIADIC_FLAGS)
    for operation, argument, _, _ in read_instructions(code):
        if isinstance(argument, CodeType):
            argument = _hash_bytecode(argument, externals | variables)
        elif isinstance(argument, frozenset):
            argument = list(flatten_constant(argument))
        elif operation.endswith("_GLOBAL"):
            argument = externals.get(argument, argument)
        elif any(scope in operation for scope in ("FAST", "DEREF", "CELL", "CLOSURE")):
            argument = variables.get(argument, argument)
        parts.append((operation.replace("_DEREF", "_GLOBAL"), argument))
    return hash_text(parts)


def _hash_symbols(code: CodeType, externals: dict[str, str]) -> str:
    ordered: set[tuple[tuple[int, ...], str]] = set()
    unordered: set[str] = set()  # Versions fold slices and keyword names at different positions.
    annotation_keys = {"return"}  # Python 3.14 moves a nested function's annotations.
    for nested in walk_code(code):
        is_annotation = nested.co_name == "__annotate__"
        if not (is_annotation or nested is code):
            annotation_keys.update(get_parameter_names(nested))
        for instruction in read_instructions(nested):
            operation, argument, _, span = instruction
            if is_annotation and operation not in ("LOAD_ATTR", "LOAD_GLOBAL"):
                continue
            if operation in ("BINARY_OP", "COMPARE_OP", "LOAD_ATTR"):
                ordered.add((span, argument))
            elif operation in ("UNARY_NEGATIVE", "UNARY_INVERT"):
                ordered.add((span, operation))
            elif operation == "LOAD_GLOBAL":
                ordered.add((span, externals.get(argument, argument)))
            constants = get_constants(instruction)
            if floats := [x for x in constants if isinstance(x, float | complex)]:
                ordered.add((span, repr(floats)))
            unordered |= {repr(x) for x in constants if type(x) in (int, str, bytes)}
    unordered -= set(map(repr, annotation_keys))
    return hash_text([*(symbol for _, symbol in sorted(ordered)), sorted(unordered)])


def _read_source(code: CodeType) -> str:
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(8)
def _compile_source(source: str) -> tuple[list[FunctionNode], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # Notebook cells may use it.
            module = compile(tree, "<source>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return nodes, list(walk_code(module))[1:]


def _find_definition(
    code: CodeType, externals: dict[str, str], bytecode: str
) -> FunctionNode | None:
    """Return the node that compiles to `code`. A file that was edited after import has none."""
    nodes, compiled = _compile_source(_read_source(code))
    location = code.co_firstlineno, code.co_name, code.co_names
    for candidate in compiled:
        if (candidate.co_firstlineno, candidate.co_name, candidate.co_names) == location and (
            _hash_bytecode(candidate, externals) == bytecode
        ):
            return _select_node(nodes, candidate)
    return None


def _select_node(nodes: list[FunctionNode], code: CodeType) -> FunctionNode | None:
    if code.co_name != "<lambda>":
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = min([node.lineno, *(x.lineno for x in node.decorator_list)])
                if first_line == code.co_firstlineno:
                    return node
        return None
    # Of the lambdas on one line, take the innermost whose body contains the most instructions.
    spans = [instruction.span for instruction in read_instructions(code)]
    selected, max_count = None, 1
    for node in nodes:  # Outer nodes come first.
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            body = node.body
            start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            count = sum(start <= span[:2] and span[2:] <= end for span in spans)
            if count >= max_count:
                selected, max_count = node, count
    return selected


def _hash_syntax_tree(function: FunctionNode, code: CodeType, externals: dict[str, str]) -> str:
    """`ast.dump` is not used, because its output differs between Python versions."""
    local_names = {name for x in walk_code(code) for name in x.co_varnames + x.co_cellvars}
    variables = dict(externals)

    def rename_variable(name: str) -> str:
        if name in local_names:
            variables.setdefault(name, f"local {len(variables)}")
        return variables.get(name, name)

    def serialize_node(node: object, is_variable: bool = False) -> object:
        if isinstance(node, list):
            return [serialize_node(x, is_variable) for x in node if not _is_docstring(x)]
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.AnnAssign) and node.value:
            return serialize_node(ast.Assign([node.target], node.value))
        if isinstance(node, ast.alias):
            return node.name, rename_variable(node.asname or node.name.partition(".")[0])
        if not isinstance(node, ast.AST):
            return rename_variable(node) if is_variable and isinstance(node, str) else node
        node_type = type(node).__name__
        return node_type, [
            (field, serialize_node(value, (node_type, field) in _VARIABLE_FIELDS))
            for field, value in sorted(ast.iter_fields(node))
            if value and field not in _IGNORED_FIELDS  # Newer versions add fields.
        ]

    # Defaults and decorators are already evaluated, so they are digested as values.
    arguments = function.args
    signature = [
        [rename_variable(parameter.arg) for parameter in group if parameter]
        for group in (
            arguments.posonlyargs + arguments.args,
            [arguments.vararg],
            arguments.kwonlyargs,
            [arguments.kwarg],
        )
    ]
    body = [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
    return hash_text([signature, serialize_node(body)])


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
