"""RawKernel: the source built by the host's C++ compiler, and launched with run-time checks."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tests.support.emulator import memory

EMULATOR_DIRECTORY = Path(__file__).parent
_launch_lock = threading.Lock()  # The fibers are global.
#: Most kernels take longer to compile than to run, so they are barely optimized. The sanitizer's
#: handlers are in fibers.cpp.
_KERNEL_FLAGS = (
    *("-Og", "-ffp-contract=off", "-fsanitize=alignment,bounds", "-fno-sanitize-recover=all"),
    *("-nostdlib", "-fno-threadsafe-statics", f"-I{EMULATOR_DIRECTORY}"),
)


class KernelFault(AssertionError):
    pass


def _build_library(source, *flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory) / f"{os.urandom(8).hex()}.so"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-pipe"]
        command += ["-o", library, "-x", "c++", "-", *flags]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:4000]
        return ctypes.CDLL(library, mode)


def _translate_ptx(source):
    """Rewrite each `asm("mul.rn.f32 ..." : "=f"(c) : "f"(a), "f"(b));` to call `ptx_mul_rn_f32`."""

    def translate(match):
        result, *operands = re.findall(r'"\((\w+)\)', match[2])
        return f"{result} = ptx_{match[1].replace('.', '_')}({', '.join(operands)});"

    return re.sub(r'\basm\("([\w.]+) [^"]*"(.*)\);', translate, source)


@functools.cache
def _load_fibers():
    """It also makes the C maths library global, so that no kernel takes the time to link it."""
    source = (EMULATOR_DIRECTORY / "fibers.cpp").read_text()
    library = _build_library(source, "-O1", "-Wl,--no-as-needed", "-lm", mode=ctypes.RTLD_GLOBAL)
    library.launch_grid.restype = ctypes.c_char_p
    return library


class _Parameter(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_char), ("access", ctypes.c_char), ("size", ctypes.c_int))


def _list_struct_pointers(args, prefixes):
    """The non-null addresses in those fields of struct arguments whose names have `prefixes`."""
    structs = (x for x in args if isinstance(x, np.void))
    fields = (x[name] for x in structs for name in x.dtype.names if name.startswith(prefixes))
    return [int(address) for address in fields if address]


class Function:
    ptr = 1

    def __init__(self, source, name):
        _load_fibers()
        self.name, self.device = name, memory.current.device
        header = (EMULATOR_DIRECTORY / "cuda.h").read_text()
        text = f"{header}\n{_translate_ptx(source)}\nEXPORT({name})\n"
        self.library = _build_library(text, *_KERNEL_FLAGS)
        buffer = (_Parameter * 64)()
        self._parameters = buffer[: self.library.get_parameters(buffer)]

    def _pack_argument(self, parameter, value):
        """Check `value` against `parameter`, and return the bytes that CuPy would pass."""
        kind, is_pointer = parameter.kind.decode(), parameter.access != b"\0"
        if is_pointer and value is None:
            return np.zeros(1, np.uint64)
        if is_pointer:
            assert isinstance(value, memory.ndarray), f"{type(value)} for a pointer"
            assert value.flags.c_contiguous, "strides are ignored"
            assert kind == "V" or value.dtype == f"{kind}{parameter.size}", (value.dtype, kind)
            return np.array([value.data.ptr], np.uint64)
        assert isinstance(value, np.generic | np.ndarray), f"{type(value)} has no fixed size"
        assert (value.size, value.dtype.kind, value.dtype.itemsize) == (1, kind, parameter.size)
        return np.array([value])

    def _check_memory(self, args):
        addresses = [x.data.ptr for x in args if isinstance(x, memory.ndarray)]
        addresses += _list_struct_pointers(args, ("array", "table", "output"))
        owners = {memory.find_allocation(address).device.id for address in addresses}
        assert owners <= {self.device} == {memory.current.device}, "memory of another device"

    def __call__(self, grid, block, args):
        assert type(grid) is type(block) is type(args) is tuple
        (columns, rows), (block_size,) = (*grid, 1)[:2], block
        assert 0 < columns < 2**31
        assert 0 < rows < 2**16
        assert block_size in range(32, 1025, 32)
        pairs = list(zip(self._parameters, args, strict=True))
        packed = [self._pack_argument(*pair) for pair in pairs]
        pointers = (ctypes.c_void_p * len(args))(*(x.ctypes.data for x in packed))
        abort_flags = [x.host for parameter, x in pairs if parameter.access == b"a"]
        outputs = [x.host for parameter, x in pairs if parameter.access in (b"w", b"a")]
        outputs += [memory.find_allocation(x).host for x in _list_struct_pointers(args, "output")]
        initial_contents, results = [x.copy() for x in outputs], []
        memory.log.append(("launch", self.name, grid))
        self._check_memory(args)
        for is_descending in (0, 1):
            for array, contents in zip(outputs, initial_contents, strict=True):
                array[...] = contents
            launch_arguments = (
                self.library.run_thread,
                self.library.poison_shared_memory,
                pointers,
            )
            with _launch_lock:
                fault = _load_fibers().launch_grid(
                    *launch_arguments, columns, rows, block_size, is_descending
                )
            if fault:
                raise KernelFault(fault.decode())
            results.append([x.tobytes() for x in outputs])
            if any(flag.any() for flag in abort_flags):
                break  # The outputs of an aborted kernel may depend on the order.
        self._check_memory(args)
        if results[0] != results[-1]:
            raise KernelFault("the result depends on the order of the threads")


@functools.cache
def _load_function(source, name, device):
    return Function(source, name)


class RawKernel:
    def __init__(self, code, name, options=()):
        assert type(options) is tuple
        self.code, self.name = code, name

    @property
    def kernel(self):
        return _load_function(self.code, self.name, memory.current.device)

    def __call__(self, grid, block, args):
        self.kernel(grid, block, args)
