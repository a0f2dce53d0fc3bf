"""Whether the tests run on a GPU or on the emulator."""

import importlib

from gpusample.backends.cuda import probe
from gpusample.util import arrays

EMULATED = not (probe.is_gpu_present() and importlib.util.find_spec("cupy"))


def get_gpu_capacity():
    return arrays.load_cupy().cuda.runtime.getDeviceProperties(0)["totalGlobalMem"]
