"""A study file's report: a page, the notebook that made it, and its figures as CSV and JSON."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from workbench.api.study import Study
from workbench.api.studyfile import StudyFile
from workbench.base.errors import UserError
from workbench.base.files import check_link, check_writable, replace_files
from workbench.base.values import Row, to_json

FORMAT = "quant-workbench report 1"
_BESIDE = (".json", ".csv", ".ipynb")
_OUR_PAGE = b'<div class="workbench '
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_report(path: Path, out: Path, store: Path | None = None) -> Study:
    """Execute the report notebook on a study file. Nothing is written until all of it has run."""
    from workbench.display.notebook import execute, to_file, to_page

    _check_out(out)
    settings = StudyFile.read(path)
    study = settings.open(store)
    wanted: dict[str, object] = {"export": settings.export, "tasks": settings.tasks, "diagnose": settings.diagnose}
    wanted |= {"at speed": settings.runs_quickly, "prompts": settings.prompts}
    skipped = {tag for tag, setting in wanted.items() if not setting}
    parameters = {"study_file": str(path), "store": store and str(store)}
    notebook = execute(Path(__file__).parents[1] / "display" / "report.ipynb", parameters, skipped)

    best, tables = study.best(**settings.limits), _tables(settings, study)
    record = {"format": FORMAT, "recommendation": {"recipe": best.name, "reason": best.reason}, **tables}
    # A way through the home folder would tell its name.
    relative = os.path.relpath(path, out.parent)
    is_private = Path.home() in path.resolve().parents and Path.home() not in out.resolve().parents
    texts = {
        ".json": to_json(record | {"provenance": study.provenance().record}),
        ".csv": to_csv([{"table": table} | row for table, rows in tables.items() for row in rows]),
        ".ipynb": to_file(notebook, {"study_file": path.name if is_private else relative, "store": None}),
        out.suffix: to_page(notebook, f"Quantizing {study.name}"),
    }
    replace_files({out.with_suffix(suffix): text for suffix, text in texts.items()})
    return study


def _check_out(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"A report is an HTML file, and {out} is not. Give a name such as report.html.")
    check_writable(out.parent)
    for suffix in (out.suffix, *_BESIDE):
        check_link(out.with_suffix(suffix))
    try:
        is_earlier_report = json.loads(out.with_suffix(".json").read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        is_earlier_report = False
    at_risk = [] if is_earlier_report else [out.with_suffix(suffix) for suffix in _BESIDE]
    at_risk += [out] if out.exists() and _OUR_PAGE not in out.read_bytes() else []
    for file in filter(Path.exists, at_risk):
        raise UserError(f"The report would replace {file}, which is not from an earlier report. Choose another name.")


def _tables(settings: StudyFile, study: Study) -> dict[str, list[Row]]:
    """The notebook has computed all of these, so they come from the store."""
    best, tables, export = study.best(**settings.limits), {"comparison": study.compare().rows}, None
    if shipping := settings.export:
        export = best.export(shipping.target, **shipping.options)
        tables["parity"] = best.parity(export).rows
        if settings.runs_quickly:
            tables["profile"], text = export.profile().rows, export.generate(shipping.prompt)
            tables["generation"] = [{"recipe": best.name, "prompt": shipping.prompt, "text": str(text)}]
    if settings.tasks:
        tables["tasks"] = best.tasks(settings.tasks, export if settings.runs_quickly else None).rows
    if settings.prompts:
        tables["answers"] = best.answers(settings.prompts, export if settings.runs_quickly else None).rows
    if settings.diagnose:
        tables["diagnosis"] = best.diagnose().rows
    return tables


def to_csv(rows: list[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Excel needs the byte-order mark."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value

    file = io.StringIO()
    writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: as_text(value) for name, value in row.items()} for row in rows)
    return f"\ufeff{file.getvalue()}"
