"""Which jobs a checkpoint distinguishes, and which it treats as the same."""

import importlib
import re
import shutil
import sys

import numpy as np
import pytest

import gpusample as gs
from gpusample.cli import main
from gpusample.distributions import tabulation
from gpusample.estimation.checkpoint import code_identity
from tests.support import checkpoint_programs
from tests.support.checkpoint_programs import (
    ARRAY_WRITES,
    CONVERSIONS,
    INDIRECT_WRITES,
    LIBRARY_OBJECTS,
    PORTABLE,
    load_program,
    run_portable_programs,
    run_program,
)
from tests.support.helpers import ROOT, import_or_skip, run_python

PROGRAMS = PORTABLE | CONVERSIONS | ARRAY_WRITES | INDIRECT_WRITES | LIBRARY_OBJECTS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.json"


def assert_rejected(namespace, path, message="another (integrand|args|distribution): (its|the) "):
    contents = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run_program(namespace, path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("has_source", [True, False], ids=["source", "no source"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
def test_program_resumes_and_variant_is_rejected(name, has_source, path):
    for library in re.findall(r"import (\w+)", LIBRARY_OBJECTS.get(name, "")):
        import_or_skip(library)
    namespace = load_program(PROGRAMS[name], 2, has_source)
    run_program(namespace, path)
    run_program(namespace, path)
    run_program(load_program(PROGRAMS[name], 2, has_source), path)
    assert_rejected(load_program(PROGRAMS[name], 3, has_source), path)


@pytest.mark.parametrize("name", ARRAY_WRITES)
def test_written_array_is_ignored_after_longer_job(name, path):
    namespace = load_program(ARRAY_WRITES[name])
    run_program(namespace, path)
    gs.Sampler(2, device="numpy").mean(namespace["f"], gs.UniformSphere(), 10**5)
    run_program(namespace, path)


ORIGINAL = "k = 2\nf = lambda d: sum(np.exp(k * x) for x in d)"
EDITED = '''
    scale = 2

    def f(direction: gs.Vec3) -> float:
        """A docstring."""
        # A comment.
        return sum(
            np.exp(scale * component)

            for component in direction
        )
'''


@pytest.mark.parametrize("second_device", ["cpu", "cuda"])
def test_equivalent_source_resumes(path, second_device):
    expected = run_program(load_program(ORIGINAL), path)
    assert run_program(load_program(EDITED), path, second_device).value == expected.value


def test_renaming_resumes_without_source(path):
    run_program(load_program("k = 2\nf = lambda d: d.z * k", has_source=False), path)
    edited = "def make(scale):\n def f(v):\n\n  return v.z * scale\n return f\nf = make(2)"
    run_program(load_program(edited, has_source=False), path)


def test_captured_array_module_resumes_on_other_device(path):
    source = """
        xp = gs.Sampler(device='$K').xp
        k = xp.asarray(np.ones(3))
        f = lambda d: d.z * len(k) * bool(xp)
    """
    run_program(load_program(source, "cuda"), path, "cuda")
    run_program(load_program(source, "cpu"), path, "cpu")


def test_moved_script_resumes_with_other_hash_seed(tmp_path):
    for hash_seed in "12":
        script = shutil.copyfile(checkpoint_programs.__file__, tmp_path / f"script{hash_seed}.py")
        process = run_python(script, tmp_path, env={"PYTHONHASHSEED": hash_seed})
        assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("has_source", [True, False], ids=["source", "no source"])
def test_file_from_python_3_12_resumes(path, has_source):
    shutil.copyfile(ROOT / "tests/data/checkpoints/format-2/programs.json", path)
    assert '"cpython 3.12"' in path.read_text()
    run_portable_programs(path, has_source)


@pytest.mark.parametrize("changed", ["d.z > 3", "d.z >= 2", "d.x > 2", "-d.z > 2"])
def test_changed_code_is_rejected_across_python_versions(path, monkeypatch, changed):
    with monkeypatch.context() as patch:
        patch.setattr(code_identity, "PYTHON_VERSION", "cpython 3.99")
        run_program(load_program("f = lambda d: d.z > 2", has_source=False), path)
    namespace = load_program(f"f = lambda d: {changed}", has_source=False)
    assert_rejected(namespace, path, "without the source .*resume under cpython 3.99")


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """Write the module `user_model` and reimport it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(source):
        (tmp_path / "user_model.py").write_text(source)
        sys.modules.pop("user_model", None)
        importlib.invalidate_caches()
        return importlib.import_module("user_model")

    yield write_and_import
    sys.modules.pop("user_model", None)


@pytest.mark.parametrize(
    "source",
    [
        "import user_model\nf = lambda d: user_model.g(d)",
        "def f(d):\n import user_model\n return user_model.g(d)",
        "def f(d):\n from user_model import g\n return g(d)",
    ],
)
def test_user_module_is_digested(path, import_source, source):
    import_source("K = 2\ng = lambda d: d.z > K")
    run_program(load_program(source), path)
    import_source("# A comment.\nK = 2\ng = lambda d: d.z > K")
    run_program(load_program(source), path)
    import_source("K = 3\ng = lambda d: d.z > K")
    assert_rejected(load_program(source), path)


def test_source_edited_after_import_is_ignored(path, import_source, tmp_path):
    module = import_source("f = lambda d: d.z > 2")
    (tmp_path / "user_model.py").write_text("f = lambda d: d.z > 30")
    run_program(vars(module), path)
    assert_rejected(vars(import_source("f = lambda d: d.z > 30")), path)


def test_changes_inside_libraries_resume(path, monkeypatch):
    source = """
        p, distribution = gs.ConedCosine(0.5), gs.Axial(lambda t: 2 + np.sin(t))
        f = lambda d: p.pdf(d) + distribution.pdf(d) + gs.rotate((1, 0, 0, 0), d).z
    """
    run_program(load_program(source), path)
    sin, normalized = np.sin, gs.Vec3.normalized
    monkeypatch.setattr(np, "sin", lambda x: sin(x) * (1 + 2.0**-52))
    monkeypatch.setattr(gs.Vec3, "normalized", lambda v: normalized(normalized(v)))
    monkeypatch.setattr(tabulation, "_INITIAL_CELL_COUNT", 5000)
    run_program(load_program(source), path)


def test_identity_is_independent_of_internal_names(path, monkeypatch):
    source = """
        class Cap(gs.UniformCone): pass
        distribution, table, g = Cap(0.5), gs.Table([1.0]), gs.GGX(1).pdf
        rotate = gs.rotate
        f = lambda d: table[0] * g(rotate((1, 0, 0, 0), d))
    """
    run_program(load_program(source), path)
    for value in (gs.UniformCone, gs.GGX, gs.Table, gs.rotate, gs.Distribution.pdf):
        monkeypatch.setattr(value, "__module__", "gpusample.moved")
    namespace = load_program(source)
    vars(namespace["distribution"])["_new_internal_attribute"] = 1
    run_program(namespace, path)


def test_cli_distinguishes_expressions(path, capsys):
    def run(expression):
        return main(["integrate", expression, "--device", "numpy", "--checkpoint", str(path)])

    assert not run("z + (z > 2)")
    assert not run("z+(z>2)")
    for expression in ("z + (z > 3)", "z + (x > 2)", "z - (z > 2)", "z + (z >= 2)"):
        assert run(expression) == 2
        assert "another integrand" in capsys.readouterr().err
