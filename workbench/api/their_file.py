"""Another tool's file as a row of a study: scored in its own runtime, on the same tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from workbench.api.chat import Speaker
from workbench.api.export import Export
from workbench.api.result import Result
from workbench.base.errors import UserError
from workbench.base.store import Arrays
from workbench.data.prompts import PromptsLike
from workbench.data.tasks import Tasks
from workbench.display.accuracy import Accuracy
from workbench.display.answers import Answers
from workbench.evaluate.engines import Engine
from workbench.evaluate.evaluator import Evaluator
from workbench.recipes.recipe import Recipe
from workbench.targets.folder import model_files
from workbench.targets.their_files import open_their_file


@dataclass(frozen=True, repr=False)
class TheirFile(Result):
    """Its `_model` is the float one. It has only a device stage."""

    _files: Export = field(kw_only=True)

    @classmethod
    def open(cls, name: str, source: str, evaluator: Evaluator) -> "TheirFile":
        folder = open_their_file(source, evaluator.checkpoint, evaluator.store)
        files = Export(folder, store=evaluator.store.root)
        if (context := files.manifest["context"]) < (length := evaluator.texts.evaluation.tokens.shape[1]):
            raise UserError(
                f"{source} has a context of {context} tokens, and the evaluation windows have {length}. "
                f"Export it with a larger context, or study with evaluation=wb.Text(length={context})."
            )
        return cls(evaluator.open(name, Recipe()), evaluator, _files=files)

    @property
    def mb(self) -> float:
        return self._files.mb

    @property
    def settings(self) -> str:
        return "another tool's file, run by {runtime}".format(**self._files._runtime.describe())

    def _origin(self) -> dict[str, Any]:
        return {"files": {each.name: self._model.store.file_hash(each) for each in model_files(self._files.folder)}}

    def _last_stage(self) -> tuple[str, Engine]:
        return "device", self._evaluator.engine(self._model, "device", self._files._runtime)

    def scores(self, stage: str | Export = "convert") -> Arrays:
        return super().scores(stage if stage == "float" else self._files)

    def row(self) -> dict[str, Any]:
        return self._evaluator.row(self._model, "device", self.scores(), self.mb) | {"notes": self.notes()[0]}

    def notes(self) -> list[str]:
        return [f"It is {self.settings}. What it was calibrated on is not known."]

    def tasks(
        self,
        tasks: Tasks,
        target: str | Export | None = None,
        *,
        limit: int | None = None,
        seed: int | None = None,
        stages: Iterable[str] | None = None,
    ) -> Accuracy:
        return super().tasks(tasks, self._files, limit=limit, seed=seed, stages=stages or ["float", "device"])

    def lm(self, stage: str | Export = "convert") -> Any:
        return super().lm(stage if stage == "float" else self._files)

    def answers(self, prompts: PromptsLike = "builtin", target: str | Export | None = None) -> Answers:
        return super().answers(prompts, self._files)

    def _speaker(self, stage: str | Export) -> Speaker:
        return super()._speaker(stage if stage == "float" else self._files)

    def export(self, target: str | None = None, out: str | Path | None = None, **settings: Any) -> Export:
        """The file as it is, to profile and to talk to."""
        if out or any(settings.values()):
            self._refuse()
        return self._files

    def _exported(self, target: str | Export, context: int | None = None) -> Export:
        return self._files

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError(f"{self.name!r} is another tool's file, which can only be scored, profiled and talked to.")

    module = training = outliers = sensitivity = diagnose = save = save_adapters = check = parity = _refuse
