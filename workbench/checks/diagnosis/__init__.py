"""Which layers and tokens tell two stages of a result apart."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.isolation import stream_warm
from workbench.base.keys import digest, version_of
from workbench.base.progress import track
from workbench.base.values import Row
from workbench.checks.diagnosis import findings as rows
from workbench.display.diagnosis import Diagnosis
from workbench.evaluate.evaluator import Evaluator
from workbench.measure.requests import Prompt, Query, shared_length
from workbench.measure.statistics import by_window, mean_interval
from workbench.quantize.model import Quantized
from workbench.runtimes.launch import Runtime
from workbench.targets.folder import files_key, lowering_version

if TYPE_CHECKING:
    from workbench.stages.layers import FloatLayers

_LAYER_WINDOW, _LONG_WINDOWS = 256, 3
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 24, 24


@dataclass
class Diagnoser:
    """`stage` comes after `against`. `runtime` has the export, for the device stage."""

    evaluator: Evaluator
    model: Quantized
    stage: str
    against: str
    runtime: Runtime | None

    def run(self, windows: int, context: int, prompts: list[str] | None) -> Diagnosis:
        layers, tokens = self._layers(windows), self._tokens(context)
        if self.against == "float" and not layers["different"]:
            suggestion, advice = rows.suggest(self.model.plan, layers["layers"])
        else:
            suggestion = None
            advice = "Export it again." if layers["different"] else "Diagnose against float for a recipe to try."
        kl, low, high = tokens["kl"]
        verdict = rows.verdict(layers["layers"], self.stage, self.against, layers["different"])
        if self.model.recipe.kv_cache and self.against == "float":
            verdict += f" The KV cache is rounded too, which is in no layer's cost. The whole stage has KL {kl:.3g}."
        method = (
            "{}. Layers are costed on {} windows of {} tokens".format(
                self.evaluator.texts.evaluation.name, *layers["windows"]
            )
            + ": all from gradients, to second order, and the costliest by running the model with only that layer "
            "changed. Weights and activations are from gradients. Costs do not add up exactly, since errors interact. "
            "Error is relative, at the layer's output. Outlier is the input's largest channel over its median one. "
            + "Positions and tokens are from {} windows of {}, ".format(*tokens["windows"])
            + f"where the whole stage has KL {kl:.3g} (95% interval {low:.3g} to {high:.3g})."
            + " Layers are the file's weights in PyTorch's arithmetic. The rest is from the runtime."
            * bool(self.runtime)
            + " A layer's activations are its own input and output, each rounded to its static range."
            * bool(self.model.draft.static)
        )
        return Diagnosis(
            rows=layers["layers"],
            verdict=verdict,
            by_block=layers["blocks"],
            by_position=tokens["positions"],
            worst_tokens=tokens["tokens"],
            generations=self._generations(prompts, context),
            suggestion=suggestion,
            advice=advice,
            stages=(self.against, self.stage),
            method=method,
        )

    def _stored(self, what: str, compute: Any, *inputs: Any) -> Any:
        stages = [self.evaluator.engine(self.model, each, self.runtime).key for each in (self.against, self.stage)]
        code = version_of(".checks.diagnosis", ".evaluate", ".targets", ".measure", "transformers")
        key = digest(what, self.model.key, stages, self.model.checkpoint.tokenizer_key, code, inputs)
        return self.evaluator.store.json("diagnoses", key, compute)

    def _after(self) -> tuple[FloatLayers, list[str]]:
        """The device stage's layers are the file's weights, read back."""
        if not self.runtime:
            return self.model.layers(self.stage), []
        from workbench.targets.executorch.xnnpack.readback import shipped_layers

        store, folder, parts = self.evaluator.store, self.runtime.folder, self.model.plan.architecture.parts

        def read(out: Path) -> None:
            job = (
                "workbench.targets.executorch.xnnpack.readback:find_differences",
                self.model.layers("prepare", "cpu"),
                folder,
                out,
            )
            with closing(stream_warm(*job)) as done:
                list(track(done, f"{self.model.name}: reading the export", "block", len(parts)))

        key = digest(self.model.key, files_key(folder, store), lowering_version())
        return shipped_layers(self.model.layers("convert"), store.folder("differences", key, read))

    def _layers(self, windows: int) -> Row:
        """ "layers" and "blocks" as rows, and the tensors that are "different" in the exported file."""
        model, name, evaluation = self.model, self.model.name, self.evaluator.texts.evaluation.tokens
        tokens = evaluation[:: max(1, len(evaluation) // windows)][:windows, :_LAYER_WINDOW].copy()

        def compute() -> Row:
            from workbench.checks.diagnosis.probe import follow_error, measure_costs, predict_costs
            from workbench.toolkit.backprop import wants_checkpointing

            plan, (after, different) = model.plan, self._after()
            carrier = model.equivalent() if self.against == "float" else model.layers("prepare")
            before = model.layers("convert") if self.against == "convert" else carrier
            roundings = {layer: each.activations for layer, each in plan.schemes.items() if self.against == "float"}
            checkpointing = wants_checkpointing(plan)
            costs = predict_costs(carrier, before, after, roundings, tokens, checkpointing, f"{name}: costing layers")
            measured = measure_costs(before, after, rows.suspects(costs), tokens, f"{name}: checking the costliest")
            inputs, errors = follow_error(before, after, tokens, f"{name}: following the error")
            layers = rows.layer_rows(plan, costs, measured, inputs)
            return {"layers": layers, "blocks": rows.block_rows(layers, errors), "different": different}

        return dict(self._stored("layers", compute, tokens.tolist())) | {"windows": tokens.shape}

    def _tokens(self, context: int) -> Row:
        """ "positions" and the worst "tokens" as rows, and the "kl" of the whole stage."""
        evaluator = self.evaluator
        windows = evaluator.texts.long_evaluation(_LONG_WINDOWS, context)
        tokens = windows.tokens

        def compute() -> Row:
            before = evaluator.stage(self.model, self.against)
            scores = evaluator.engine(self.model, self.stage, self.runtime).scores(windows, before)
            return {
                "positions": rows.position_rows(scores["kl"]),
                "tokens": rows.token_rows(scores, tokens, evaluator.checkpoint.tokenizer.decode),
                "kl": mean_interval(by_window(scores["kl"])).clipped(0),
            }

        return dict(self._stored("tokens", compute, tokens.tolist())) | {"windows": tokens.shape}

    def _generations(self, texts: list[str] | None, context: int) -> list[Row]:
        """Greedy text from both stages. Each side is split into what they share, the first difference, and the rest."""
        evaluator, checkpoint = self.evaluator, self.evaluator.checkpoint
        openings = evaluator.texts.evaluation.tokens[:_PROMPTS, : min(_PROMPT_TOKENS, context // 2)].tolist()

        def compute() -> list[Row]:
            tokenizer, ends = checkpoint.tokenizer, checkpoint.special_tokens["eos_ids"]
            starts = openings if texts is None else [Query.of(tokenizer, text).tokens for text in texts]
            prompts = [Prompt(tokens, min(_NEW_TOKENS, context // 2), ends) for tokens in starts]
            sides = [
                evaluator.engine(self.model, each, self.runtime).generate(prompts)
                for each in (self.against, self.stage)
            ]
            found = []
            for index, pair in enumerate(zip(*sides, strict=True)):
                at = shared_length(*pair)
                before, after = ([*map(tokenizer.decode, (s[:at], s[at : at + 1], s[at + 1 :]))] for s in pair)
                prompt = tokenizer.decode(starts[index]) if texts is None else texts[index]
                found.append(
                    {
                        "prompt": prompt,
                        "diverges_at": None if pair[0] == pair[1] else at,
                        "before": before,
                        "after": after,
                    }
                )
            return found

        ends = self.model.checkpoint.special_tokens
        return list(self._stored("generations", compute, texts, openings, context, ends))
