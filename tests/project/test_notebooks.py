import json
import os
import re

import pytest

from tests import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
NEEDS = r'install\("(.*)"\)'

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def installer(path):
    return "".join(code_cells(path)[0]["source"])


@pytest.mark.slow
@each_notebook
def test_runs_alone_from_top_to_bottom(path, monkeypatch):
    # Were a module missing, the first cell would run pip in the tests' environment.
    needs = re.search(NEEDS, installer(path))[1].split()
    for module in ["nbclient", "ipykernel", *needs]:
        pytest.importorskip(module, reason=f"{module} is missing; install the notebooks extra")
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), timeout=900)


@each_notebook
def test_saved_outputs_are_of_one_clean_run(path):
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "".join(outputs[0]["text"]).startswith("These outputs were made on")
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"


def test_the_first_cells_differ_only_in_their_needs():
    assert len({re.sub(NEEDS, "", installer(path)) for path in NOTEBOOKS}) == 1


# Takes pip's place, and upgrades one package.
FAKE_PIP = """
from pathlib import Path
from tests import ROOT
(Path(__file__).parent / "{0}-1.dist-info/METADATA").write_text("Name: {0}\\nVersion: 2")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("upgraded", "must_stop"), [("loaded", True), ("unloaded", False)])
def test_the_first_cell_stops_if_pip_replaces_what_is_loaded(
    tmp_path, monkeypatch, upgraded, must_stop
):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name in ("loaded", "unloaded"):
        (tmp_path / f"{name}.py").touch()
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1")
        (tmp_path / f"{name}-1.dist-info/top_level.txt").write_text(name)
    (tmp_path / "pip.py").write_text(FAKE_PIP.format(upgraded))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    first = re.sub(NEEDS, 'install("not_installed")', installer(NOTEBOOKS[0]))
    cells = [nbformat.v4.new_code_cell(code) for code in ("import loaded", first, first)]
    # Printing an error is not enough: only a cell that fails stops "Run all".
    failed = []
    nbclient.execute(
        nbformat.v4.new_notebook(cells=cells),
        cwd=str(NOTEBOOKS[0].parent),
        allow_errors=True,
        on_cell_error=lambda cell_index, **_: failed.append(cell_index),
    )
    assert failed == ([1, 2] if must_stop else [])
    assert "Version: 2" in (tmp_path / f"{upgraded}-1.dist-info/METADATA").read_text()
    for cell in cells[1:]:
        errors = [output.evalue for output in cell.outputs if output.output_type == "error"]
        assert ["replaced loaded" in text and "Restart" in text for text in errors] == (
            [True] if must_stop else []
        )
