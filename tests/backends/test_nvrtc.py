"""NVRTC compiles every type of generated source, for every supported architecture."""

import shutil
import subprocess

import numpy as np
import pytest

import gpusample as gs
from gpusample.backends.base import KernelType
from gpusample.backends.cuda import source
from gpusample.backends.cuda.tuning import Tuning
from gpusample.compiler.ops import UFUNC_OPS, TypeRule
from tests.support import offline, sass
from tests.support.distributions import WideCube, build_distributions, build_rendering_distributions
from tests.support.exported_kernels import CLAUSING, build_caller_source, build_export_cases
from tests.support.helpers import SEQUENCES, import_or_skip
from tests.support.integrands import TRACED

#: The oldest, the H100's and the newest. Each kernel template also compiles for all others.
MAIN_ARCHITECTURES = (75, 90, 120)


@pytest.fixture(autouse=True)
def _require_cupy():
    import_or_skip("cupy")


def compile_for_architectures(text, architectures=offline.ARCHITECTURES):
    return [offline.compile_offline(text, architecture) for architecture in architectures]


def assert_no_spills(call, architectures=MAIN_ARCHITECTURES, **options):
    text = offline.capture_source(call, **options)
    for compiled in compile_for_architectures(text, architectures):
        assert compiled.spilled_bytes == 0


@pytest.mark.parametrize("name", build_distributions())
def test_fill_does_not_spill(name, dtype):
    is_core = name in offline.CORE_DISTRIBUTIONS
    architectures = offline.ARCHITECTURES if is_core else MAIN_ARCHITECTURES
    assert_no_spills(lambda s: s.sample(build_distributions()[name], 2), architectures, dtype=dtype)


def test_fill_from_quantile_tables_does_not_spill():
    """`MatrixFisher` reads the most coefficients."""
    assert_no_spills(lambda s: s.sample(gs.MatrixFisher(np.eye(3)), 2), dtype=np.float64)


@pytest.mark.parametrize("name", ["cosine", "cosine by sum", "mixture"])
def test_fill_with_per_sample_axis_does_not_spill(name, dtype):
    assert_no_spills(
        lambda s: s.sample(build_distributions(np.ones((2, 3), dtype))[name]), dtype=dtype
    )


@pytest.mark.parametrize("name", build_rendering_distributions())
def test_constant_parameters_of_rendering_need_no_float64(name):
    distribution = build_rendering_distributions()[name]
    text = offline.capture_source(lambda s: s.sample(distribution, 2), dtype="float32")
    compiled = offline.compile_offline(text, 89)
    assert compiled.spilled_bytes == 0
    assert not [x.text for x in sass.disassemble(compiled.cubin) if sass.is_double_precision(x)]


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_sequence_kernels_do_not_spill(sequence, dtype):
    options = {"dtype": dtype, "sequence": sequence}
    if sequence == SEQUENCES[0]:
        options["architectures"] = offline.ARCHITECTURES
    assert_no_spills(lambda s: s.integrate(lambda d: d.z**3, gs.CosineHemisphere(), 99), **options)
    assert_no_spills(
        lambda s: s.bits(2) if dtype is np.float64 else s.sample(gs.UniformRotation(), 2), **options
    )


def test_merge_and_widest_fills_do_not_spill():
    code = source.build_kernel_source(KernelType.MERGE, None, Tuning())
    assert all(x.spilled_bytes == 0 for x in compile_for_architectures(code))
    for k in (23, 25):  # the widest staged sample, and the narrowest unstaged one
        assert_no_spills(lambda s, k=k: s.sample(WideCube(k), 2), dtype="float32")


@pytest.mark.parametrize("name", sass.LOOP_CALLS)
def test_loop_stays_in_registers_and_has_native_atomics(name, dtype):
    text = offline.capture_source(sass.LOOP_CALLS[name], dtype=dtype)
    architectures = offline.ARCHITECTURES if name == "slab" else (90,)
    kernels = dict(zip(architectures, compile_for_architectures(text, architectures), strict=True))
    assert all(x.spilled_bytes == 0 for x in kernels.values())
    code = sass.disassemble(kernels[90].cubin)
    assert not [x.text for x in code if x.opcode in ("LDL", "STL") or ".CAS" in x.text]
    if dtype is np.float32:
        assert not [x.text for x in code if sass.is_double_precision(x)]
        assert kernels[90].register_count <= 80  # three blocks on a multiprocessor


def test_batched_kernel_with_every_operation_compiles(dtype):
    table = gs.Table(np.ones((2, 2), np.float32))

    def f(d, a):
        ufuncs = (
            getattr(np, name) for name, op in UFUNC_OPS.items() if op.type_rule is TypeRule.FLOAT
        )
        total = sum(g(*[d.x] * g.nin) for g in ufuncs) + sum(g(d) for g in TRACED.values())
        return total, np.where(a > 0, table[d.x, a], -np.inf)

    text = offline.capture_source(
        lambda s: s.mean(f, gs.GGX([1, 2]), 9, args=([1, 2],)), dtype=dtype
    )
    assert all(x.cubin for x in compile_for_architectures(text, MAIN_ARCHITECTURES))


def test_axis_is_scaled_without_flushing_subnormals():
    distribution = gs.CosineHemisphere(axis=np.ones((2, 3), np.float32))
    text = offline.capture_source(lambda s: s.sample(distribution), dtype="float32")
    code = sass.disassemble(offline.compile_offline(text, 90).cubin)
    assert any(x.opcode == "FMUL" and ".FTZ" not in x.text for x in code)


def build_exported_source():
    dtypes = (np.float32, np.float64)
    return CLAUSING + "".join(
        build_caller_source(distribution, dtypes[i % 2], f"distribution{i}")
        for i, distribution in enumerate(build_export_cases().values())
    )


def test_exported_kernels_compile_with_nvrtc():
    assert all(x.cubin for x in compile_for_architectures(build_exported_source(), (75, 120)))
    assert all(x.spilled_bytes == 0 for x in compile_for_architectures(CLAUSING))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc comes only with the full CUDA toolkit")
def test_exported_kernels_compile_with_nvcc(tmp_path):
    (tmp_path / "unit.cu").write_text(build_exported_source())
    result = subprocess.run(
        ["nvcc", "-arch=sm_90", "-cubin", "unit.cu"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["sphere", "hemisphere", "cosine", "rotation"])
def test_fills_fit_the_instruction_budget_of_an_h100(name, dtype):
    if not shutil.which("nvdisasm"):
        import_or_skip("nvidia.cu13")
    profile = sass.profile_kernel(sass.build_calls(dtype)[name], sass.CARDS[0], dtype=dtype)
    output_bytes = np.dtype(dtype).itemsize * (4 if name == "rotation" else 3)
    assert 40 < profile.counts["all"] < 11.2 * output_bytes
    assert profile.compute_limit > profile.bandwidth_limit


def test_stores_are_sixteen_bytes_wide(dtype):
    text = offline.capture_source(lambda s: s.sample(gs.UniformSphere(), 2), dtype=dtype)
    loop = sass.find_main_loop(offline.compile_offline(text, 90).cubin)
    stores = [x.text for x in loop if x.opcode in ("STG", "STS")]
    assert len(stores) == 18
    assert all(".128" in store for store in stores)
