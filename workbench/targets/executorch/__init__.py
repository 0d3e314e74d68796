"""What the targets that ExecuTorch's LLM runners load have in common: their tokenizer, and what an app must pass."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from workbench.base.errors import UserError
from workbench.model.architecture import Architecture, part_of
from workbench.model.checkpoint import Checkpoint
from workbench.model.tokenizer_files import edit_tokenizer_settings
from workbench.recipes.plan import Plan
from workbench.targets.executorch.calls import in_python, on_android, on_ios
from workbench.targets.executorch.tokenizer import for_the_runner, unicode_form
from workbench.targets.executorch.tokenizer_check import runner_fault
from workbench.targets.folder import PROGRAM, TOKENIZER, WEIGHTS
from workbench.targets.readme import Call, Example
from workbench.targets.target import Lengths, Target
from workbench.targets.text_check import SAMPLES

_FOR_TRANSFORMERS = "tokenizer.4.0.0.json"  # transformers prefers a file that is listed under a version up to its own


def vectors(architecture: Architecture, part: str | None = None) -> dict[str, int]:
    """The biases of one part or of all, and the gains of the norms in our own decoder, with their lengths."""
    norms = (name for name in architecture.roles.norms if part in (None, part_of(name)) and not architecture.traced)
    gains = {f"{name}.weight": architecture.floats[f"{architecture.path(name)}.weight"] for name in norms}
    shapes = architecture.matrices(part)
    return gains | {f"{layer}.bias": rows for layer, (rows, _) in shapes.items() if architecture.has_bias(layer)}


@dataclass(frozen=True)
class ExecuTorch(Target):
    systems: ClassVar[tuple[str, ...]] = ()  # on whose stock runners its programs run
    own_tokenizer: bool = False  # the app does not use the runner's

    def refusal(self, plan: Plan) -> str | None:
        return self.model_refusal(plan.architecture) or self.format_refusal(plan)

    def model_refusal(self, architecture: Architecture) -> str | None:
        if reason := architecture.why_not_llama:
            others = "gguf" if isinstance(architecture.traced, str) else "xnnpack or gguf"
            return f"{self.title} takes only models of the Llama kind, and {reason}. Use the target {others}."
        return None

    @abstractmethod
    def format_refusal(self, plan: Plan) -> str | None:
        """The same, for a model that it takes."""

    def write_tokenizer(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Any]:
        described, source = super().write_tokenizer(checkpoint, folder), checkpoint.tokenizer
        source.save_pretrained(folder)  # its class can depend on the model's config.json, which is not here
        edit_tokenizer_settings(folder)
        if self.own_tokenizer:
            return described
        backend, vocabulary = getattr(source, "backend_tokenizer", None), checkpoint.architecture.vocabulary
        if backend:
            (folder / TOKENIZER).replace(folder / _FOR_TRANSFORMERS)
            edit_tokenizer_settings(folder, fast_tokenizer_files=[_FOR_TRANSFORMERS])
            rewritten = for_the_runner(backend, vocabulary, " ".join(SAMPLES))
            (folder / TOKENIZER).write_text(json.dumps(rewritten, ensure_ascii=False), encoding="utf-8")
        if fault := self.tokenizer_fault(source, folder):
            raise UserError(
                f"The tokenizer of {checkpoint.name} does not work in an app. {fault} "
                "If your app brings a tokenizer of its own, export with own_tokenizer=True, or --own-tokenizer."
            )
        return described | {"unicode_form": unicode_form(backend)}

    def tokenizer_fault(self, source: Any, folder: Path) -> str | None:
        if self.own_tokenizer:
            return super().tokenizer_fault(source, folder)
        if not hasattr(source, "backend_tokenizer"):
            return f"transformers has no {TOKENIZER} for it."
        in_the_runner = runner_fault(source, folder / TOKENIZER)
        return in_the_runner or super().tokenizer_fault(source, folder)

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        notes = [self.limit_note(Lengths(manifest["context"], manifest["prefill"]))]
        if self.own_tokenizer:
            return [*filter(None, notes), "The tokenizer is the source's. ExecuTorch's runners may misread it."]
        if manifest["adds_start_token"]:
            notes.append("Pass num_bos=1 with plain text, and num_bos=0 with a prompt in the chat template.")
        if form := manifest["unicode_form"]:
            notes.append(f"Normalize prompts to Unicode's {form} form, which most typed text has already.")
        return [*filter(None, notes)]

    def app_files(self, manifest: dict[str, Any]) -> list[str]:
        return [name for name in (PROGRAM, WEIGHTS, TOKENIZER) if name in manifest["files"]]

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        on_phones = {"Android": on_android, "iOS": on_ios}
        in_apps = [on_phones[system](manifest, example) for system in self.systems]
        return [in_python(manifest, example, is_tested=not self.runs_on), *in_apps] if in_apps else []

    def limit_note(self, lengths: Lengths) -> str | None:
        """The limit that an app must pass, if the runner does not stop by itself when the context is full."""
        if lengths.longest_prompt == lengths.context:
            return None
        return (
            f"Pass a max_new_tokens of at most {lengths.context} minus the tokens of the prompt and of earlier turns. "
            "With a prefill length below the context, the runner does not stop when the context is full, and fails."
        )
