"""Instruction counts from a kernel's disassembly, and the throughput that they allow."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import numpy as np

import gpusample as gs
from gpusample.backends.base import KernelType
from gpusample.backends.cuda import source
from gpusample.backends.cuda.spellings import CUDA_OPS
from gpusample.backends.cuda.tuning import Tuning, choose_unroll_factor, plan_staging
from gpusample.compiler.passes.lower import lower_program
from tests.support import offline
from tests.support.distributions import build_distributions
from tests.support.walks import SLAB, build_cube60


class Card(NamedTuple):
    name: str
    architecture: int
    multiprocessors: int
    clock_hz: float
    bytes_per_second: float
    #: Thread-instructions per cycle on one multiprocessor: in total, and in each narrow pipeline.
    rates: dict
    max_threads: int
    shared_bytes: int


_COMMON_RATES = {"all": 128, "int": 64, "mul": 64, "xu": 16}
CARDS = (
    Card("H100", 90, 132, 1.98e9, 3.0e12, _COMMON_RATES | {"fp64": 64}, 2048, 233472),
    Card("RTX 4090", 89, 128, 2.52e9, 0.92e12, _COMMON_RATES | {"fp64": 2}, 1536, 102400),
)


_FLUSH_INTERVAL = 16  # as in kernels/reduce.cu
_PIPELINE_OPCODES = {
    "int": r"P?LOP3|SHF|IADD3|VIADD|[IF]SETP|F?SEL|FMNMX|V?IMNMX|PRMT|LEA|MOV|I2FP|R2P|P2R",
    "mul": r"IMAD",
    "fp64": r"D(ADD|MUL|FMA|SETP)",
    "xu": r"MUFU|I2F|F2F|F2I|FRND|BREV|FCHK",
}


class Instruction(NamedTuple):
    text: str
    opcode: str
    target: int | None  # of a branch


def disassemble(cubin):
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    labels, texts = {}, []
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(texts)
        elif match := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            texts.append(match[1])
    return [
        Instruction(
            text,
            re.sub(r"^@\S+\s+", "", text).split()[0].split(".")[0],
            labels[jump[1]] if (jump := re.search(r"\bBRA\b.*`\((\.L_x_\d+)\)", text)) else None,
        )
        for text in texts
    ]


def is_double_precision(instruction):
    is_arithmetic = re.fullmatch(_PIPELINE_OPCODES["fp64"], instruction.opcode)
    return bool(is_arithmetic) or "F64" in instruction.text


def _find_hot_path(code, start, end):
    """Return the longest path from `start` to `end` that has no call and no inner loop."""
    longest_paths = {end: [end]}
    for index in range(end - 1, start - 1, -1):
        text, opcode, target = code[index]
        is_unconditional = not text.startswith("@") and not re.search(
            r"BRA\S* (!?U?P\d|~?UR\w+),", text
        )
        is_terminator = target is not None or opcode in ("EXIT", "RET", "CALL")
        successors = [] if is_terminator and is_unconditional else [index + 1]
        if target is not None:
            successors = [*successors, target] if target > index else []
        if paths := [longest_paths[step] for step in successors if step in longest_paths]:
            longest_paths[index] = [index, *max(paths, key=len)]
    return [code[index] for index in longest_paths.get(start, [])]


def find_main_loop(cubin):
    code = disassemble(cubin)
    loops = [
        (x.target, index)
        for index, x in enumerate(code)
        if x.target is not None and x.target <= index
    ]
    inner = [(a, b) for a, b in loops if sum(a < c and d < b for c, d in loops) <= 1]
    return max((_find_hot_path(code, *loop) for loop in inner), key=len)


class Profile(NamedTuple):
    counts: dict  # instructions per sample, by pipeline
    register_count: int
    occupancy: float
    compute_limit: float  # samples per second
    bandwidth_limit: float | None


def profile_kernel(call, card, **options):
    kernel_type, kernel = offline.capture_kernel(call, **options)
    tuning = Tuning()
    compiled = offline.compile_offline(
        source.build_kernel_source(kernel_type, kernel, tuning), card.architecture
    )
    unroll_factor = choose_unroll_factor(lower_program(kernel.program, CUDA_OPS), tuning)
    plan = plan_staging(kernel, tuning)
    if kernel_type is KernelType.REDUCE:
        samples_per_iteration = min(unroll_factor, _FLUSH_INTERVAL)
    elif plan.items_per_thread <= unroll_factor:
        samples_per_iteration = plan.items_per_thread
    else:
        samples_per_iteration = plan.items_per_group
    loop = find_main_loop(compiled.cubin)
    opcodes = Counter(x.opcode for x in loop)
    counts = {"all": len(loop) / samples_per_iteration}
    for pipeline, pattern in _PIPELINE_OPCODES.items():
        counts[pipeline] = (
            sum(n for name, n in opcodes.items() if re.fullmatch(pattern, name))
            / samples_per_iteration
        )
    if card.rates["fp64"] < 16:  # There, conversions to and from doubles share the FP64 pipeline.
        counts["fp64"] += (
            sum(x.opcode[1:2] == "2" and "F64" in x.text for x in loop) / samples_per_iteration
        )
    cycles = max(counts[pipeline] / rate for pipeline, rate in card.rates.items())
    resident_blocks = min(
        65536 // (-(-compiled.register_count // 8) * 8 * tuning.block_size),
        card.shared_bytes // (compiled.shared_bytes + 1024),
        card.max_threads // tuning.block_size,
    )
    itemsize = np.dtype(options["dtype"]).itemsize
    bytes_per_sample = itemsize * (
        len(kernel.program.outputs) + sum(x.width for x in kernel.sample_arrays)
    )
    return Profile(
        counts,
        compiled.register_count,
        resident_blocks * tuning.block_size / card.max_threads,
        card.multiprocessors * card.clock_hz / cycles,
        card.bytes_per_second / bytes_per_sample if kernel_type is KernelType.FILL else None,
    )


def build_calls(dtype, include_all=False):
    distributions = build_distributions()
    selected = {
        name: distributions[name]
        for name in (distributions if include_all else offline.CORE_DISTRIBUTIONS)
    }
    selected["cosine, an axis each"] = gs.CosineHemisphere(axis=np.ones((2, 3), dtype))
    calls = {
        name: (lambda s, distribution=distribution: s.sample(distribution, 2))
        for name, distribution in selected.items()
    }
    for name in ("hemisphere", "cosine"):
        calls[f"cos³ by {name}"] = lambda s, distribution=distributions[name]: s.integrate(
            lambda d: d.z**3, distribution, 2
        )
    return calls


LOOP_CALLS = {
    "slab": lambda s: SLAB.simulate(s, 99),
    "cube60": lambda s: build_cube60().simulate(s, 99),
    "final states": lambda s: s.sample_walks(SLAB.start, SLAB.step, 99),
    "histogram": lambda s: s.histogram(
        lambda d: d.z, gs.UniformSphere(), 99, bins=512, range=(-1, 1)
    ),
}
