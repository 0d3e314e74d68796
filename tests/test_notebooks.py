from pathlib import Path

import nbclient
import nbformat
import papermill
import pytest

from tests import tiny
from workbench.display.notebook import execute
from workbench.targets import find_target

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_on_a_tiny_model_and_is_committed_with_outputs(path, llama, one_block, tmp_path, monkeypatch):
    is_for_qualcomm = path.stem[:2] in ("09", "10")
    if is_for_qualcomm and (missing := find_target("qnn").missing()):
        pytest.skip(missing)
    if path.stem[:2] == "12":
        pytest.importorskip("llama_cpp")
    monkeypatch.chdir(path.parent)
    notebook, small = (
        nbformat.read(path, 4),
        {"model": str(one_block if is_for_qualcomm else llama), "out": str(tmp_path), "steps": 8},
    )
    small |= {"max_tokens": 8, "limit": 12, "budgets": [0.25, 0.26, 0.27], "context": 64, "max_kl": 10}
    if path.stem[:2] == "13":  # whose chat of two turns needs more room
        model = tiny.make_model(num_hidden_layers=1, max_position_embeddings=128)
        small |= {"model": str(tiny.save(model, tmp_path / "model")), "context": 128}
    small |= {"task": "../data/tasks/everyday.csv", "input_tokens": 8, "output_tokens": 4, "prompts": 2}
    executed = execute(path, {name: small[name] for name in papermill.inspect_notebook(path).keys() & small.keys()})
    committed = outputs(notebook)
    assert [output.output_type for output in outputs(executed)] == [output.output_type for output in committed]
    assert committed
    assert " failed in " not in str(outputs(executed))
    assert path.stat().st_size < 1e6


def test_a_live_notebook_draws_its_progress_and_saves_none_of_it(llama, tmp_path):
    code = f"""
import workbench as wb
recipe = wb.PRESETS["int4-rtn"].replace(adapter=wb.QLoRA(steps=2))
wb.Study({str(llama)!r}, store={str(tmp_path)!r}).run({{"qlora": recipe}});
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    shown = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *others):
            shown.append(str(message["content"]))
            return super().process_message(message, *others)

    Watching(notebook, kernel_name="python3").execute()
    assert any('alt="Loss by step"' in each for each in shown)
    assert any("qlora: quantizing" in each for each in shown)
    # What is saved has no widget, and nothing left of the bars or the curve.
    assert [each.get("data") for each in outputs(notebook) if each.get("name") != "stderr"] == [{"text/plain": ""}] * 2
