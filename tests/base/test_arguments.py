"""An argument of the wrong type is one line that names it, for every public call."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.api.result import Result

CALLABLES = {name: getattr(wb, name) for name in wb.__all__ if name not in ("PRESETS", "UserError", "Target")}
CALLABLES |= {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for owner in (wb.Study, Result, wb.Export, wb.Recipe)
    for name in vars(owner)
    if not name.startswith("_") and inspect.isfunction(getattr(owner, name))
}
RIGHT = {"fields": {}, "change": str, "name": "a", "fingerprint": "a", "phone": None}  # where a string will not do


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_of_every_public_call_is_checked(name):
    """No body runs, so a method needs no real `self`."""
    call, parameters = CALLABLES[name], inspect.signature(CALLABLES[name]).parameters
    named = [each for each in parameters.values() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    needed = {each.name: RIGHT.get(each.name, "a") for each in named if each.default is each.empty}
    needed |= {"PEFT": {"folder": "a"}, "Task": {"source": "a"}, "StudyFile": {"recipes": {"a": "int8"}}}.get(name, {})
    for each in (each for each in named if each.name != "self"):
        with pytest.raises(wb.UserError, match=f"{each.name}|number format") as refusal:
            call(**needed | {each.name: object()})
        assert "\n" not in str(refusal.value)
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        with pytest.raises(wb.UserError, match=r"Unknown .*'colour'"):
            call(**needed, colour=1)
    with pytest.raises(wb.UserError, match=r"too many positional|must be"):
        call(*[None] * 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda study: wb.Study(None), "Study(): `model` must be a string or a path, not None."),
        (lambda study: wb.Study("a", stor="b"), "Did you mean 'store'?"),
        (lambda study: wb.Study(), "missing a required argument: 'model'"),
        (lambda study: study.best(max_mb="90"), "best(): `max_mb` must be a number or None, not '90'."),
        (lambda study: study.best(max_mb=True), "must be a number or None, not True."),
        (lambda study: study.run(["int8", 4]), "`recipes[1]` must be"),
        (lambda study: study.run({"mine": ["int8"]}), "`recipes['mine']` must be"),
        (lambda study: study.add("int8")[0].check("xnnpack", context=32.5), "must be a whole number or None"),
        (lambda study: study.serve_bench(rates=4), "`rates` must be a list, not 4."),
        (lambda study: study[0], "`name` must be a string"),
        (lambda study: wb.QLoRA(steps=True), "should be a number, not True."),
        (lambda study: wb.Text(None), "`source` must be a string or a path"),
    ],
)
def test_the_message_names_the_argument_and_what_it_takes(study, call, message):
    with pytest.raises(wb.UserError) as refusal:
        call(study)
    assert message in str(refusal.value)


def test_whatever_can_stand_for_the_type_is_taken(llama):
    (folder,) = (each for each in os.scandir(llama.parent) if each.name == llama.name)  # a PathLike that is no Path
    study = wb.Study(folder, evaluation=wb.Text(windows=np.int64(2)))
    study.run(name for name in ("int8", np.str_("int4-rtn")))
    assert study.best(max_mb=np.float32(5), max_kl=10).name == "int8"
    lengths = study["int8"].check("xnnpack", context=np.int64(32), prefill=16.0)[1]
    assert [(type(each), each) for each in lengths] == [(int, 32), (int, 16)]
    assert len(study.sweep("int4-rtn", {"weights.group": range(16, 33, 16)}, seeds=np.arange(1)).rows) == 2
    assert study.add({4: "int8"})[0].name == "4"
    assert wb.PEFT(Path("adapters")).folder == "adapters"


def test_help_is_as_written_and_checking_imports_nothing_heavy():
    assert list(inspect.signature(wb.Study.sweep).parameters) == ["self", "base", "fields", "seeds"]
    assert wb.Study.sweep.__doc__.startswith("Run `base`")
    script = "import sys, workbench as wb; wb.list_store(); wb.Study, wb.Int(4); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
