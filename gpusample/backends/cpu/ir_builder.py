"""A builder of LLVM IR as text: values, variables, branches and loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class IRBuilder:
    """Builds one function, `i32 @run(ptr %arguments)`, which returns 1 if malloc fails."""

    def __init__(self) -> None:
        self._entry_block: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._stack_copies: dict[tuple[str, str], str] = {}
        self._name_count = 0

    def _create_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def emit(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit_value(self, instruction: str) -> str:
        name = self._create_name("%v")
        self.emit(f"{name} = {instruction}")
        return name

    def emit_int64(self, instruction: str) -> "Int64":
        return Int64(self, self.emit_value(instruction))

    def emit_call(self, result_type: str, function: str, *args: tuple[str, object]) -> str:
        types = ", ".join(llvm_type for llvm_type, _ in args)
        self._declarations[function] = f"declare {result_type} @{function}({types})"
        operands = ", ".join(f"{llvm_type} {arg}" for llvm_type, arg in args)
        text = f"call {result_type} @{function}({operands})"
        if result_type == "void":
            self.emit(text)
            return ""
        return self.emit_value(text)

    def offset_pointer(self, pointer: str, offset: "Int64 | int") -> str:
        """Return `pointer` advanced by `offset` bytes."""
        return self.emit_value(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def load(
        self, llvm_type: str, pointer: str, offset: "Int64 | int" = 0, is_volatile: bool = False
    ) -> str:
        """LLVM neither moves nor merges volatile loads."""
        instruction = "load volatile" if is_volatile else "load"
        return self.emit_value(
            f"{instruction} {llvm_type}, ptr {self.offset_pointer(pointer, offset)}, align 1"
        )

    def load_int64(self, pointer: str, offset: "Int64 | int" = 0) -> "Int64":
        return Int64(self, self.load("i64", pointer, offset))

    def store(self, llvm_type: str, value: object, pointer: str, offset: "Int64 | int" = 0) -> None:
        self.emit(f"store {llvm_type} {value}, ptr {self.offset_pointer(pointer, offset)}, align 1")

    def prefetch_for_store(self, pointer: str, offset: int) -> None:
        """The address may be invalid."""
        address = ("ptr", self.offset_pointer(pointer, offset))
        self.emit_call("void", "llvm.prefetch.p0", address, ("i32", 1), ("i32", 3), ("i32", 1))

    def spill_value(self, llvm_type: str, value: str) -> None:
        """Copy `value` to the stack, for `reload_value`."""
        self._stack_copies[llvm_type, value] = self.create_variable(llvm_type, value).pointer

    def reload_value(self, llvm_type: str, value: str) -> str:
        """Return a literal or a spilled value through a volatile load, and any other as it is."""
        if (llvm_type, value) not in self._stack_copies:
            if value.startswith("%"):
                return value
            address = self._stack_copies[llvm_type, value] = self._create_name("%v")
            self._entry_block += [
                f"{address} = alloca {llvm_type}, align 16",
                f"store {llvm_type} {value}, ptr {address}, align 16",
            ]
        return self.load(llvm_type, self._stack_copies[llvm_type, value], is_volatile=True)

    def copy_bytes(self, target: str, source: str, size: "Int64 | int") -> None:
        self.emit_call("ptr", "memcpy", ("ptr", target), ("ptr", source), ("i64", size))

    def create_variable(self, llvm_type: str, initial: object = "zeroinitializer") -> "Variable":
        variable = Variable(self, llvm_type, self._create_name("%v"))
        self._entry_block.append(f"{variable.pointer} = alloca {llvm_type}")
        variable.store(initial)
        return variable

    def allocate_bytes(self, size: int) -> str:
        """Return a pointer to uninitialized memory on the stack, aligned to a cache line."""
        pointer = self._create_name("%v")
        self._entry_block.append(f"{pointer} = alloca [{size} x i8], align 64")
        return pointer

    def emit_return(self, status: int) -> None:
        """Return early. Instructions that follow in the same block are unreachable."""
        self.emit(f"ret i32 {status}\n{self._create_name('unreached')}:")

    @contextmanager
    def emit_if(self, condition: str, *, likely: bool | None = None) -> Iterator[None]:
        then_label, end_label = self._create_name("then"), self._create_name("end")
        weights = "" if likely is None else f", !prof !{int(likely)}"
        self.emit(
            f"br i1 {condition}, label %{then_label}, label %{end_label}{weights}\n{then_label}:"
        )
        yield
        self.emit(f"br label %{end_label}\n{end_label}:")

    @contextmanager
    def emit_do_while(self, condition: "Variable") -> Iterator[None]:
        """Execute the body once, then repeat it while `condition` is true."""
        loop_label, end_label = self._create_name("loop"), self._create_name("end")
        self.emit(f"br label %{loop_label}\n{loop_label}:")
        yield
        self.emit(
            f"br i1 {condition.load()}, label %{loop_label}, label %{end_label}\n{end_label}:"
        )

    @contextmanager
    def emit_for(
        self, start: "Int64 | int", stop: "Int64 | int", step: "Int64 | int" = 1
    ) -> Iterator["Int64"]:
        counter, condition = self.create_variable("i64", start), self.create_variable("i1")
        with self.emit_if(Int64(self, counter.load()) < stop), self.emit_do_while(condition):
            index = Int64(self, counter.load())
            yield index
            next_index = index + step
            counter.store(next_index)
            condition.store(next_index < stop)

    @contextmanager
    def iterate_bits(self, mask: "Int64") -> Iterator["Int64"]:
        """Emit a loop over the indices of the set bits, in ascending order."""
        remaining, has_more = self.create_variable("i64", mask), self.create_variable("i1")
        with self.emit_if(mask.not_equal(0)), self.emit_do_while(has_more):
            bits = Int64(self, remaining.load())
            yield Int64(self, self.emit_call("i64", "llvm.cttz.i64", ("i64", bits), ("i1", "true")))
            remaining.store(next_bits := bits & bits - 1)
            has_more.store(next_bits.not_equal(0))

    @property
    def external_symbols(self) -> list[str]:
        return [name for name in self._declarations if not name.startswith("llvm.")]

    def format_module(self) -> str:
        lines = ["define i32 @run(ptr %arguments) nounwind {", *self._entry_block, *self._body, "}"]
        weights = ['!0 = !{!"branch_weights", i32 1, i32 2000}']
        weights.append('!1 = !{!"branch_weights", i32 2000, i32 1}')
        return "\n".join([*lines, *self._declarations.values(), *weights])


class Variable(NamedTuple):
    """A mutable value in memory."""

    builder: IRBuilder
    llvm_type: str
    pointer: str

    def load(self) -> str:
        return self.builder.emit_value(f"load {self.llvm_type}, ptr {self.pointer}, align 1")

    def store(self, value: object) -> None:
        self.builder.emit(f"store {self.llvm_type} {value}, ptr {self.pointer}, align 1")


class Int64:
    """A signed 64-bit value. Its operators emit instructions, and comparisons return an i1."""

    def __init__(self, builder: IRBuilder, name: str) -> None:
        self.builder, self.name = builder, name

    def __str__(self) -> str:
        return self.name

    def _emit_binary(self, instruction: str, other: "Int64 | int") -> "Int64":
        return self.builder.emit_int64(f"{instruction} i64 {self}, {other}")

    def __add__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("add", other)

    def __sub__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("sub", other)

    def __mul__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("mul", other)

    def __floordiv__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("udiv", other)

    def __and__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("and", other)

    def __or__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("or", other)

    def __lshift__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("shl", other)

    def __xor__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("xor", other)

    def __rshift__(self, other: "Int64 | int") -> "Int64":
        return self._emit_binary("lshr", other)

    def __lt__(self, other: "Int64 | int") -> str:
        return self._emit_binary("icmp slt", other).name

    def __gt__(self, other: "Int64 | int") -> str:
        return self._emit_binary("icmp sgt", other).name

    def equal(self, other: "Int64 | int") -> str:
        return self._emit_binary("icmp eq", other).name

    def not_equal(self, other: "Int64 | int") -> str:
        return self._emit_binary("icmp ne", other).name

    def minimum(self, other: "Int64 | int") -> "Int64":
        name = self.builder.emit_call("i64", "llvm.smin.i64", ("i64", self), ("i64", other))
        return Int64(self.builder, name)
