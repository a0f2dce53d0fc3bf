"""LLVM IR to machine code in memory. This is the only module that imports llvmlite.

llvmlite fails by crashing, so each function owns its engine and target machine, compiling is
serialised, and external symbols are checked before they are linked.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from gpusample.backends.base import DeviceError
from gpusample.backends.cpu.ir_builder import IRBuilder
from gpusample.backends.cpu.processor import Processor

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_IS_ARM = llvm.get_process_triple().startswith(("aarch64", "arm64"))
PROCESSOR = Processor(_IS_ARM, _IS_ARM or llvm.get_host_cpu_features().get("avx512dq", False))

_lock = threading.Lock()
if sys.platform != "win32":  # A child must not inherit LLVM halfway through a compilation.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _optimize_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # The IR is already vectorised and deduplicated; a full -O2 only doubles the compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))


@contextmanager
def _preserve_instruction_order() -> Iterator[None]:
    """Disable LLVM's instruction scheduler on Arm. The option is global, so it is restored.

    The scheduler serialises the dependency chains, which halves the speed of long formulas.
    """
    llvm.set_option("gpusample", f"-enable-misched={int(not _IS_ARM)}")
    try:
        yield
    finally:
        llvm.set_option("gpusample", "-enable-misched=1")


def _close_engine(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()  # It refers to the context, so it is closed first.
    context.close()


class JitFunction:
    """A compiled `run(arguments)`. Calls release the GIL."""

    def __init__(self, builder: IRBuilder) -> None:
        with _lock:
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2
            )
            context = llvm.create_context()
            module = llvm.parse_assembly(builder.format_module(), context)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _optimize_module(module, machine)
            engine = llvm.create_mcjit_compiler(module, machine)
            weakref.finalize(self, _close_engine, engine, context).atexit = False
            for name in builder.external_symbols:
                if not llvm.address_of_symbol(name):
                    raise DeviceError(f"this process has no C function {name}: use device='numpy'")
            with _preserve_instruction_order():
                engine.finalize_object()
            entry = engine.get_function_address("run")
        self._run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(entry)

    def __call__(self, arguments: bytes) -> int:
        """Return the kernel's status, which is 0 unless its template defines another."""
        status: int = self._run(arguments)
        if status == 1:
            raise MemoryError("a CPU kernel could not allocate its scratch memory")
        return status
