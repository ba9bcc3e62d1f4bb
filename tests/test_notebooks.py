import json
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def installer(path):
    return "".join(code_cells(path)[0]["source"])


@pytest.mark.notebook
@each_notebook
def test_runs_alone_from_top_to_bottom(path, tmp_path, monkeypatch):
    # Were a module missing, the first cell would run pip in the tests' environment.
    needs = json.loads(re.search(r"NEEDS = (.*)", installer(path))[1])
    for module in ["nbclient", "ipykernel", *needs]:
        pytest.importorskip(module, reason=f"{module} is missing; install the notebooks extra")
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)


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
    assert len({re.sub(r"NEEDS = .*", "", installer(path)) for path in NOTEBOOKS}) == 1
