"""What a reader sees: pages in a real browser, plots, and a study in a notebook."""

import itertools
import re

import nbformat
import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests import browser
from tests.test_notebooks import NOTEBOOKS
from workbench.base import progress
from workbench.display import plots
from workbench.display.blocks import Table
from workbench.display.notebook import to_page
from workbench.evaluate.evaluator import Evaluator


def test_the_notebooks_read_rightly_without_their_styles(tmp_path):
    pages = [to_page(nbformat.read(path, 4), path.stem) for path in NOTEBOOKS]
    pages.append(Table([{"Time": ("144", "122 to 166")}]).html())
    bare = [re.sub(r"<style>\s*\.workbench.*?</style>", "", page, flags=re.S) for page in pages]
    broken = f"<p>144<small>122 to 166</small></p><p style='white-space: pre'>{'wide ' * 400}</p>"
    *found, of_broken = browser.faults([(page, 1280) for page in [*bare, broken]], tmp_path)
    assert found == [[]] * len(pages)
    assert [each.partition(":")[0] for each in of_broken] == ["runs together", "cut off"]


def point(name, mb, kl):
    return {"recipe": name, "mb": mb, "kl": kl, "kl_low": 0.9 * kl, "kl_high": 1.1 * kl, "pareto": True}


@pytest.mark.parametrize("size", [(7.5, 3.8), (3.3, 2.4)], ids=str)
def test_labels_cover_nothing_at_any_size(size):
    rows = [point("float", 269, 0), point("int8", 135, 0.004), point("int4-rtn", 88.3, 0.3)]
    rows += [point(f"a long name {at}", 88 + at, 0.1 - at / 100) for at in range(5)]
    ax = plots.pareto(rows, Figure(figsize=size, layout="constrained").add_subplot())
    ax.figure.draw_without_rendering()
    labels = [each for each in ax.texts if each.get_text()]
    boxes = [each.get_window_extent() for each in labels]
    assert all(row["recipe"] in "".join(each.get_text() for each in labels) for row in rows)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert ax.get_yscale() == "symlog"


def test_a_stage_that_did_not_run_is_not_drawn_like_a_perfect_one():
    rows = [point("", 1, 0) | {"stage": "float", "blamed": False}, {"stage": "device", "kl": None}]
    assert [each.get_text() for each in plots.stages(rows, Figure().add_subplot()).texts] == ["0", "not measured"]


def test_a_sweep_of_two_fields_has_numbers_and_a_line_for_each_setting(llama):
    sweep = wb.Study(llama, evaluation=wb.Text(windows=2)).sweep(
        "int4-rtn", {"weights.bits": [3, 4], "weights.group": [16, 32]}
    )
    assert sweep.to_frame()["weights.group"].tolist() == [16, 32, 16, 32]
    assert [each.get_text() for each in sweep.plot(Figure().add_subplot()).get_legend().get_texts()] == [" 16", " 32"]


def test_showing_added_recipes_computes_nothing_and_an_interrupt_leaves_none_behind(llama, tmp_path, monkeypatch):
    study = wb.Study(llama, store=tmp_path, evaluation=wb.Text(windows=2))
    added = study.add(["int8", "int4-hqq"])
    assert "int4-hqq" in repr(added) and "int4-hqq" in added._repr_html_()
    assert not list(tmp_path.glob("*/codes"))
    study.remove("int4-hqq")

    def scores(self, model, stage, usual=Evaluator.scores):
        if model.name == "int4-all":
            raise KeyboardInterrupt
        return usual(self, model, stage)

    monkeypatch.setattr(Evaluator, "scores", scores)
    with pytest.raises(KeyboardInterrupt):
        study.run(["int4-rtn", "int4-all", "fp8"])
    assert list(study.results) == ["int8", "int4-rtn"]


def test_a_misspelt_preset_is_named():
    with pytest.raises(KeyError, match=r"^Unknown preset 'int4-gtpq'. Did you mean 'int4-gptq'"):
        wb.PRESETS["int4-gtpq"]


def test_a_log_gets_whole_lines_and_only_for_slow_work(capsys, monkeypatch):
    list(progress.track(range(1000), "quick", "item"))
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    list(progress.track(range(2), "slow", "item"))
    assert re.fullmatch(r"(slow: +\d+% [^\r\n]*\n)+", capsys.readouterr().err)
