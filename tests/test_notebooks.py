"""The notebooks run, and are committed with their images."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from tests.support.helpers import ROOT, import_or_skip

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# A cell to append to each notebook, which asserts the results that its text states.
ASSERTION_CELLS = {
    "1-directions": """
assert gs.check(glossy) and gs.check(halo)
assert abs(estimates[-1].value - np.pi / 2) < 4.5 * estimates[-1].stderr
""",
    "2-rotations": """
assert not gs.check(Euler(), 100_000) and gs.check(UniformEuler(), 100_000)
legs = path.reshape(-1, STEPS, 3)
assert np.allclose(legs[:, 0], stops[:-1]) and np.allclose(legs[:, -1], stops[1:])
assert np.allclose((legs * np.cross(a, b)).sum(axis=-1), 0)  # great circles
""",
    "3-real-work": """
assert abs(EXACT - 0.1998248957) < 1e-10 and batch.converged.all()
assert abs(batch.value[12] - EXACT) < 4.5 * batch.stderr[12]
for estimate, expected in [
    (hole["passed"], 0.5142305),
    (coating["passed"][[0, -1]], [0.5142305, 3 - 8**0.5]),
    (wall_flux[0] + wall_flux[0, ::-1], 1),
    (wall_flux[-1], direct_wall_flux),
    (etch_wall_flux[-1], direct_wall_flux),
    (etch_floor_flux[-1], direct_floor_flux),
    (floor_flux[0], 1),
    (light["reflected"], 0.2378563),
    (light["transmitted"], 0.0960477),
    (total, 1),
    (support, exact),
]:
    assert np.all(abs(estimate.value - expected) < 5 * estimate.stderr), (estimate, expected)
    assert np.all(estimate.stderr < 0.04 * np.max(expected)), estimate
assert mesh.is_closed and etched.fused and not etched["hits"].outside.value.any()
assert hole.fused and etch.fused and light.fused and spectrum.fused
assert total.stderr < light["reflected"].stderr / 10
assert etch_floor_flux.value[0].min() > 0.85
""",
    "4-rendering": """
assert max_errors[1] < 0.01 and max_errors[0] > 10 * max_errors[1]
assert abs(table[0].sum(axis=-1) - 1).max() < 0.01  # A mirror reflects everything.
assert abs(table[-1, -1].sum() - (1 - np.log(2))) < 0.02  # the albedo at α = 1, from above
half_vectors = d + normals[8, 17]
cos_squared = (half_vectors @ normals[8, 17]) ** 2 / (half_vectors**2).sum(axis=-1)
weights = np.maximum(d @ normals[8, 17], 0) / (1 + (0.6**4 - 1) * cos_squared) ** 2
weights *= np.hypot(d[..., 0], d[..., 1])
expected = (weights[..., None] * image).sum(axis=(0, 1)) / weights.sum()
assert np.allclose(maps["mixture"][1, 8, 17], expected, rtol=0.05)
""",
}


def read_notebook(path):
    return json.loads(path.read_text(encoding="utf-8"))


def get_code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def get_outputs(notebook):
    return [output for cell in get_code_cells(notebook) for output in cell["outputs"]]


def get_images(notebook):
    encoded = (output.get("data", {}).get("image/png") for output in get_outputs(notebook))
    return [Image.open(io.BytesIO(base64.b64decode("".join(x)))) for x in encoded if x]


def get_error_outputs(notebook):
    return [
        x for x in get_outputs(notebook) if x["output_type"] == "error" or x.get("name") == "stderr"
    ]


def test_every_notebook_has_assertions():
    assert [path.stem for path in NOTEBOOKS] == list(ASSERTION_CELLS)


@parametrize_notebooks
def test_notebook_runs_and_passes_assertions(path, tmp_path, monkeypatch):
    nbclient, nbformat = import_or_skip("nbclient"), import_or_skip("nbformat")
    import_or_skip("ipykernel")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # Another back end would show no images.
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTION_CELLS[path.stem]))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=240)
    assert get_error_outputs(notebook) == []
    assert len(get_images(notebook)) == len(get_images(read_notebook(path)))
    assert list(tmp_path.iterdir()) == []


@parametrize_notebooks
def test_committed_outputs_come_from_one_clean_run(path):
    notebook = read_notebook(path)
    counts = [cell["execution_count"] for cell in get_code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert get_error_outputs(notebook) == []
    assert len(get_images(notebook)) >= 3
    assert path.stat().st_size < 1.5e6


@parametrize_notebooks
def test_outputs_contain_no_machine_paths(path):
    notebook = read_notebook(path)
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    texts = [x.get("text") or x.get("data", {}).get("text/plain") for x in get_outputs(notebook)]
    assert not re.search(r"(?<![\w.])/\w+/|[A-Z]:\\\\", json.dumps(texts))


def test_arrow_is_animated():
    assert get_images(read_notebook(ROOT / "notebooks" / "2-rotations.ipynb"))[-1].n_frames > 50
