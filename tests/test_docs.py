"""Every example in the manual runs, and prints what its comment says.

A page's Python blocks share a namespace. An HTML comment before a block may mark it as a `script`
to run in a separate process, and list the modules that it `needs`.
"""

import importlib.util
import inspect
import os
import re
import shlex
import signal

import pytest

import gpusample as gs
from gpusample import cli
from tests.support.helpers import ROOT, import_or_skip, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


@pytest.mark.xdist_group("interop")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    import_or_skip("matplotlib").use("agg")
    namespace = {"__name__": "manual"}
    for directive, language, code in CODE_BLOCK.findall(page.read_text()):
        required_modules = directive.partition("needs")[2].split()
        if not all(map(importlib.util.find_spec, required_modules)):
            assert required_modules == ["dask_cuda"] or not os.environ.get("GPUSAMPLE_NO_SKIPS")
            continue
        if language == "sh":
            assert all(cli.main(shlex.split(line)[1:]) == 0 for line in code.splitlines())
            continue
        if "script" in directive:
            (tmp_path / "example.py").write_text(code)
            result = run_python("example.py")
            assert result.returncode == 0, result.stderr
            output = result.stdout
        else:
            exec(compile(code, page.name, "exec"), namespace)
            output = capsys.readouterr().out
        for expected in re.findall(r"print\(.*\)  # (.*)", code):
            assert expected in output.splitlines()
    import_or_skip("matplotlib.pyplot").close("all")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", gs.__all__)
def test_public_names_have_docstrings(name):
    assert inspect.cleandoc(getattr(gs, name).__doc__)
