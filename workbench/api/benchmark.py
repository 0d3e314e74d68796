"""Models x recipes x targets: the exported program's quality, size and speed, against a baseline."""

import json
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from workbench.api.study import Recipes, Study, by_name, check_names
from workbench.base.arguments import checked
from workbench.base.errors import UserError, describe_failure, first_line
from workbench.base.files import MAX_SETTINGS_MB, check_link, check_size, check_writable, replace_files, user_path
from workbench.base.values import Row, to_json
from workbench.checks import regression
from workbench.data.text import BUILTIN, DEFAULT, TextLike, as_text
from workbench.display.bench import Bench
from workbench.evaluate.provenance import versions
from workbench.measure.statistics import by_window, summarize
from workbench.recipes.recipe import RecipeLike
from workbench.runtimes.adb import Connection, Phone
from workbench.runtimes.launch import describe_host

FORMAT = "quant-workbench bench 1"
_WINDOWS, _SPEED_ATTEMPTS = 8, 3
_RECORDED = {  # by the names that ExecuTorch's own benchmarks use, where they have one
    "token_per_sec": "decode_tok_s",
    "prefill_token_per_sec": "prefill_tok_s",
    "time_to_first_token(ms)": "first_token_ms",
    "model_load_time(ms)": "load_ms",
    "peak_inference_mem_usage(mb)": "peak_mb",
    "model_size(mb)": "mb",
    "kl_divergence": "kl",
    "perplexity": "perplexity",
}


@checked
def bench(
    models: Iterable[str | Path] | str | Path,
    recipes: Recipes,
    targets: Iterable[str] | str = "xnnpack",
    *,
    context: int | None = None,
    prefill: int | None = None,
    phone: Phone | None = None,
    baseline: str | Path | None = None,
    speed_tolerance: float = 0.15,
    out: str | Path | None = None,
    calibration: TextLike = DEFAULT,
    evaluation: TextLike = DEFAULT,
    store: str | Path | None = None,
) -> Bench:
    """A row for every combination, with its figures or with why it failed."""
    names = list(dict.fromkeys(map(str, [models] if isinstance(models, str | Path) else models)))
    recipes, targets = by_name(recipes), [targets] if isinstance(targets, str) else list(targets)
    if not (names and recipes and targets and 0 <= speed_tolerance < 1):
        raise UserError("Give at least one model, recipe and target, and a speed tolerance from 0 to below 1.")
    for target in targets:
        check_names(recipes.values(), target)
    text = as_text(evaluation)
    text.file("evaluation"), as_text(calibration).file("calibration")
    out = None if out is None else _check_out(user_path(out), baseline)
    known = None if baseline is None else {regression.identity(row): row for row in read_rows(user_path(baseline))}
    scored_on = [str(row["evaluation"]) for row in (known or {}).values() if row.get("evaluation")]
    if text.source == DEFAULT and scored_on and not any("built-in chats" in each for each in scored_on):
        text = text.replace(source=BUILTIN)  # the baseline's own tokens
        learned = as_text(calibration)
        calibration = learned.replace(source=BUILTIN) if learned.source == DEFAULT else learned
    opened = partial(
        Study, calibration=calibration, evaluation=text.replace(windows=text.windows or _WINDOWS), store=store
    )
    runner = _Runner(cache(opened), context, prefill, known, speed_tolerance, phone)
    rows = [runner.row(model, *recipe, target) for model, recipe, target in product(names, recipes.items(), targets)]
    if out:  # only now, since some of the rows would pass for a whole baseline
        records = [record for row in rows for record in _records(row)]
        replace_files({out: to_json(rows), _records_file(out): to_json(records)})
    measured = {regression.identity(runner.before(row) or row) for row in rows}
    left = [row for key, row in (known or {}).items() if key not in measured]
    return Bench(rows, [f"{row['model']}, {row['recipe']}, {row['target']}" for row in left])


@dataclass
class _Runner:
    study: Any  # opens a model's study
    context: int | None
    prefill: int | None
    baseline: dict[tuple[Any, ...], Row] | None
    speed_tolerance: float
    phone: Phone | None

    def row(self, model: str, name: str, recipe: RecipeLike, target: str) -> Row:
        row = {"model": model, "recipe": name, "target": target, "context": self.context, "prefill": self.prefill}
        try:
            row |= self._measure(self.study(model), row, recipe)
        except Exception as error:  # one model's failure must not hide the others
            row |= {"status": "failed", "detail": describe_failure(error), "host": describe_host()}
        return row | {"format": FORMAT, **versions("executorch", "torchao", "torch")}

    def before(self, row: Row) -> Row | None:
        """With no prefill length given, a baseline's row of any length serves, since the default can change."""
        wanted, known = regression.identity(row), self.baseline or {}
        alike = (each for key, each in known.items() if self.prefill is None and key[:-1] == wanted[:-1])
        return known.get(wanted) or next(alike, None)

    def _measure(self, study: Study, row: Row, recipe: RecipeLike) -> Row:
        (result,) = study.add({row["recipe"]: recipe})
        soc = Connection(self.phone).properties["soc"] if self.phone and row["target"] == "qnn" else None
        export = result.export(row["target"], context=self.context, prefill=self.prefill, soc=soc or None).on(
            self.phone
        )
        measured = export.profile(again=True).rows[0]
        scores, windows = result.scores(export), study._evaluator.texts.evaluation
        row = measured | row | {name: measured[name] for name in ("context", "prefill")} | {"stage": "device"}
        row |= summarize(scores) | {"revision": export.manifest["revision"], "evaluation": str(windows)}
        row["by_window"] = " ".join(f"{each:.6g}" for each in by_window(scores.get("kl", scores["nll"])))
        row["evaluation_hash"] = windows.key
        before = self.before(row)
        if before is None or before["status"] == "failed":
            return row | {"status": "ok" if self.baseline is None else "new", "detail": None}

        for _ in range(_SPEED_ATTEMPTS - 1):  # a busy moment can slow a whole process
            if regression.speed_regressions(row, before, self.speed_tolerance):
                again = export.profile(again=True).rows[0]
                row |= {name: again[name] for name in again.keys() - set(regression.IDENTITY)}
        found = regression.quality_regressions(row, before) + regression.size_regressions(row, before)
        found += regression.speed_regressions(row, before, self.speed_tolerance)
        unlike = (
            [] if regression.speed_is_comparable(row, before) else ["speed is not compared, since the host differs"]
        )
        row |= {f"baseline_{name}": before[name] for name in ("kl", "mb", "prefill_tok_s", "decode_tok_s")}
        return row | {"status": "regressed" if found else "ok", "detail": "; ".join(found + unlike) or None}


def read_rows(path: Path) -> list[Row]:
    try:
        rows = json.loads(check_size(path, MAX_SETTINGS_MB).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Use a file that `bench` wrote.") from None
    if not (isinstance(rows, list) and rows and all(isinstance(r, dict) and r.get("format") == FORMAT for r in rows)):
        raise UserError(f"{path} does not hold benchmark rows. Use a file that `bench` wrote.")
    for row in rows:
        needed = {*regression.IDENTITY, "status", *(() if row.get("status") == "failed" else regression.COMPARED)}
        if missing := needed - row.keys():
            raise UserError(f"A row of {path} has no {min(missing)!r}. Use the file as `bench` wrote it.")
        for name in needed & {"mb", "prefill_tok_s", "decode_tok_s"}:
            if not isinstance(row[name], int | float):
                raise UserError(f"A row of {path} has {row[name]!r} as its {name!r}. Give a number.")
    return rows


def _records_file(out: Path) -> Path:
    return out.with_suffix(".executorch.json")


def _check_out(out: Path, baseline: str | Path | None) -> Path:
    check_writable(check_link(_records_file(out)).parent)
    if baseline and out.resolve() == user_path(baseline).resolve():
        raise UserError(f"Writing to {out} would replace the baseline, even with a regression. Write to another file.")
    if out.exists():
        try:
            read_rows(out)
        except UserError:
            raise UserError(f"{out} exists, and `bench` did not write it. Choose another name.") from None
    elif _records_file(out).exists():
        raise UserError(f"{_records_file(out)} exists, and would be replaced. Choose another name.")
    return out


def _records(row: Row) -> Iterator[Row]:
    """In the format of PyTorch's benchmark database, version 3, as ExecuTorch fills it."""
    failed = row["status"] == "failed"
    figures = {} if failed else row | {"load_ms": row["load_s"] and 1000 * row["load_s"]}
    metrics = {"FAILURE_REPORT": 0} if failed else {metric: figures[name] for metric, name in _RECORDED.items()}
    config = {"model": row["model"], "config": f"{row['target']}_{row['recipe']}"}
    extra = {
        "app_type": "ANDROID_APP" if row.get("on_phone") else "HOST",
        "job_conclusion": "FAILURE" if failed else "SUCCESS",
    }
    extra["benchmark_config"] = json.dumps(config | {name: row[name] for name in ("context", "prefill")})
    extra |= {"failure_type": "DEVICE_JOB", "job_report": json.dumps({"error": row["detail"]})} if failed else {}
    for metric, value in metrics.items():
        if value is not None:
            yield {
                "benchmark": {"name": "ExecuTorch", "mode": "inference", "extra_info": extra},
                "model": {"name": row["model"], "type": "OSS model", "backend": config["config"]},
                "metric": {
                    "name": metric,
                    "benchmark_values": [value],
                    "target_value": 0,
                    "extra_info": {"method": "forward"},
                },
                "runners": [{"name": row["host"], "type": "Android" if row.get("on_phone") else platform.system()}],
            }
