from pathlib import Path

import nbformat
import papermill
import pytest

from workbench.display.notebook import execute

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_on_a_tiny_model_and_is_committed_with_outputs(path, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)
    notebook, small = nbformat.read(path, 4), {"model": str(llama), "out": str(tmp_path), "steps": 8}
    executed = execute(path, {name: small[name] for name in papermill.inspect_notebook(path).keys() & small.keys()})
    committed = outputs(notebook)
    assert [output.output_type for output in outputs(executed)] == [output.output_type for output in committed]
    assert committed
    assert path.stat().st_size < 1e6
