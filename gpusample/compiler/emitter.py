"""The dispatch on operations that all targets share: the host, LLVM IR and CUDA C++."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program, decode_literal
from gpusample.compiler.ops import Op, Value


class InputReader[V]:
    """Supplies a program's inputs. A subclass implements those that its programs contain."""

    def read_input(self, node: Node) -> V:
        match node.op:
            case Op.ARGUMENT:
                return self.read_argument(*node.attributes)
            case Op.CAPTURED:
                return self.read_captured(node.attributes)
            case Op.PARAMETER:
                return self.read_parameter(node.attributes, node.dtype)
            case Op.ROW_PARAMETER:
                return self.read_row_parameter(node.attributes)
            case Op.ARRAY_ELEMENT:
                return self.read_array_element(*node.attributes)
            case Op.DRAW:
                return self.read_draw(node.attributes, node.dtype)
            case Op.SAMPLE_INDEX:
                return self.read_sample_index()
            case Op.ORIGIN:
                return self.read_origin()
            case Op.STATE:
                return self.read_state(node.attributes)
        raise ValueError(f"{node.op.name} is not an input")

    def read_argument(self, index: int, component: int) -> V:
        raise NotImplementedError

    def read_captured(self, index: int) -> V:
        raise NotImplementedError

    def read_parameter(self, index: int, dtype: DType) -> V:
        raise NotImplementedError

    def read_row_parameter(self, index: int) -> V:
        raise NotImplementedError

    def read_array_element(self, index: int, component: int) -> V:
        raise NotImplementedError

    def read_draw(self, index: int, dtype: DType) -> V:
        """The whole draw as UINT64, or its high half as UINT32."""
        raise NotImplementedError

    def read_sample_index(self) -> V:
        raise NotImplementedError

    def read_origin(self) -> V:
        raise NotImplementedError

    def read_state(self, index: int) -> V:
        raise NotImplementedError


class ArgumentReader[V](InputReader[V]):
    """The inputs of a program from `trace_function`."""

    def __init__(self, arguments: Sequence[V]) -> None:
        self._arguments = arguments

    def read_argument(self, index: int, component: int) -> V:
        return self._arguments[index]


class StateReader[V](InputReader[V]):
    """The inputs of a block of a nested loop."""

    def __init__(self, variables: Sequence[V]) -> None:
        self._variables = variables

    def read_state(self, index: int) -> V:
        return self._variables[index]


class Emitter[V](ABC):
    """Translates a program node by node. V is the target's handle for a node's value.

    Each method receives the node, its operands' nodes, and their handles. The handle of an
    operation with several results is a sequence of V.
    """

    def emit_program(
        self, program: Program, inputs: InputReader[V], first_values: Sequence[V] = ()
    ) -> list[V]:
        """Emit the nodes after those that have `first_values`, and return the outputs' handles."""
        values = list(first_values)
        for node in program.nodes[len(values) :]:
            operands = [program.nodes[arg] for arg in node.args]
            value = self._emit_node(node, operands, [values[arg] for arg in node.args], inputs)
            values.append(self.define_value(len(values), node, value))
        return [values[node_id] for node_id in program.outputs]

    def _emit_node(
        self, node: Node, operands: list[Node], args: list[V], inputs: InputReader[V]
    ) -> V:
        match node.op:
            case Op.LITERAL:
                return self.emit_literal(node.dtype, decode_literal(node))
            case Op.CAST:
                return self.emit_cast(node, operands[0], args[0])
            case Op.BITCAST:
                return self.emit_bitcast(node, operands[0], args[0])
            case Op.EXPECT_RANGE | Op.ASSUME_RANGE:
                return args[0]
            case Op.GATHER:
                return self.emit_gather(node, args[0])
            case Op.LIBM_FALLBACK:
                return self.emit_libm_fallback(node, args)
            case Op.BRANCH:
                return cast("V", self.emit_branch(node.attributes, args))
            case Op.NESTED_LOOP:
                return cast("V", self.emit_nested_loop(node, args))
            case Op.LOAD_PACK:
                return cast("V", self.emit_load_pack(node, args[0]))
            case Op.EXTRACT:
                return self.emit_extract(node, args[0])
        return self.emit_operation(node, operands, args) if args else inputs.read_input(node)

    def define_value(self, node_id: int, node: Node, value: V) -> V:
        """Called after each node. It returns the handle that later nodes use."""
        return value

    @abstractmethod
    def emit_literal(self, dtype: DType, value: Value) -> V: ...

    @abstractmethod
    def emit_cast(self, node: Node, operand: Node, arg: V) -> V: ...

    @abstractmethod
    def emit_operation(self, node: Node, operands: list[Node], args: list[V]) -> V:
        """An operation that the target spells from its table."""

    def emit_bitcast(self, node: Node, operand: Node, arg: V) -> V:
        raise NotImplementedError

    def emit_gather(self, node: Node, index: V) -> V:
        raise NotImplementedError

    def emit_libm_fallback(self, node: Node, args: list[V]) -> V:
        raise NotImplementedError

    def emit_nested_loop(self, node: Node, args: list[V]) -> Sequence[V]:
        """Return the final value of each state variable."""
        raise NotImplementedError

    def emit_load_pack(self, node: Node, index: V) -> Sequence[V] | V:
        raise NotImplementedError

    def emit_extract(self, node: Node, results: V) -> V:
        index: int = node.attributes
        return cast("Sequence[V]", results)[index]

    def emit_branch(self, body: Program, args: list[V]) -> Sequence[V]:
        raise NotImplementedError
