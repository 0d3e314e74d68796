"""One GGUF file, which stock llama.cpp loads with its tokenizer, chat template and end tokens."""

import tempfile
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.errors import UserError
from workbench.base.isolation import stream
from workbench.base.keys import digest, version_of
from workbench.base.quiet import quiet_imports
from workbench.base.store import Store
from workbench.formats import Blocks, Format, Int, span, spell_format
from workbench.model.architecture import Architecture, matches
from workbench.model.checkpoint import Checkpoint
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import Recipe
from workbench.targets.executorch.tokenizer import unicode_form
from workbench.targets.folder import GGUF_FILE
from workbench.targets.gguf.families import FAMILIES, family_of
from workbench.targets.gguf.types import PACES, in_groups_of_32, stored_as, worth_mixing
from workbench.targets.readme import TESTED, Call, Example
from workbench.targets.target import Lengths, Target, needs_an_online_step
from workbench.targets.text_check import misread, miswritten, sample_texts

if TYPE_CHECKING:
    from workbench.targets.job import Job

_BYTES_PER_TENSOR, _BYTES_OF_SETTINGS = 120, 6000  # at most, with padding


class GGUF(Target):
    name, title, delegate, float_bytes = "gguf", "llama.cpp", "", 2
    paces = PACES

    def missing(self) -> None:
        return None

    def why_not_run(self) -> str | None:
        return None if find_spec("llama_cpp") else "To run a GGUF file here, run: pip install llama-cpp-python"

    def toolchain(self) -> str:
        return version_of("gguf", "transformers")

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        """Those that it is run with here. The file has none of its own."""
        context = Lengths.choose(family_of(architecture).context, context, None).context
        return Lengths.choose(context, context, prefill or min(512, context))

    # What it takes

    def formats_of_auto(self, architecture: Architecture) -> dict[str, Any]:
        is_wide = all(inputs % 256 == 0 for _, inputs in architecture.matrices().values())
        return {"weights": Blocks("q4_k" if is_wide else "iq4_nl")}

    def formats_of_fast(self, architecture: Architecture) -> dict[str, Any]:
        """llama.cpp has repacked kernels for this type on both x86 and Arm."""
        return {"weights": Blocks("q4_0")}

    def fit(self, recipe: Recipe, architecture: Architecture) -> Recipe:
        """A layer whose inputs llama.cpp wants in another order cannot have scales that 256 of them share."""
        recipe = super().fit(recipe, architecture)
        if architecture.family in FAMILIES and isinstance(weights := recipe.weights, Blocks) and not recipe.mixes:
            runs = {layer: family_of(architecture).moved_inputs(layer) for layer in architecture.linears}
            kinds = {layer.split(".", 3)[3] for layer, run in runs.items() if run and run % span(weights)}
            added = [(kind, in_groups_of_32(weights)) for kind in sorted(kinds)]
            unset = [each for each in added if not any(matches(given, each[0]) for given, _ in recipe.overrides)]
            return recipe.replace(overrides=(*unset, *recipe.overrides))
        return recipe

    def refusal(self, plan: Plan) -> str | None:
        architecture = plan.architecture
        if architecture.family not in FAMILIES:
            return (
                f"A GGUF file cannot be written for a model of type {architecture.family!r}. "
                f"Use the target compressed-tensors, or a model of one of these types: {', '.join(FAMILIES)}."
            )
        for obstacle in (family := family_of(architecture)).obstacles():
            return f"llama.cpp would misread this model, which has {obstacle}. Use the target compressed-tensors."
        if reason := needs_an_online_step(plan, self):
            return reason
        open_to_choice = plan.recipe.mixes and not plan.chosen
        for layer, (weights, activations) in plan.schemes.items():
            type = weights and stored_as(weights, plan.shapes[layer][1])
            if (weights and not type) or activations not in ((None, Int(8), type.for_inputs) if type else (None,)):
                return (
                    f"llama.cpp cannot run {layer} with {spell_format(weights)} weights and "
                    f"{spell_format(activations)} activations. Use one of its types, such as the presets iq4_nl or "
                    "q4_k, or symmetric integers in groups of a multiple of 32."
                )
            if type and (run := family.moved_inputs(layer)) and run % span(type) and not open_to_choice:
                return f"llama.cpp reorders the inputs of {layer} in runs of {run}, which {type} cannot. Override it."
        for path in (path for path, each in plan.tables.items() if not stored_as(each, architecture.tables[path][1])):
            return f"llama.cpp has no type for {path} in {plan.tables[path]}. Give the embedding another format."
        return self.split_refusal(plan)

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        moved = plan.architecture.family in FAMILIES and family_of(plan.architecture).moved_inputs(layer)
        return worth_mixing(moved or plan.shapes[layer][1])

    def stored_with(self, plan: Plan, layer: str) -> str:
        """Every expert's projection is in one tensor."""
        return plan.architecture.locate(f"{layer}.weight").name

    def caveat(self, plan: Plan) -> str | None:
        found = ["llama.cpp keeps its KV cache in fp16."]
        if any(isinstance(weights, Int) for weights, _ in plan.schemes.values()):
            found.append("It gives each 32 inputs of an integer layer their own int8 scale, unlike convert.")
        if any(weights == Int(8) for weights, _ in plan.schemes.values()):
            found.append("The scales of int8 layers are stored in fp16.")
        return " ".join(found)

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        return any(activations == Int(8) for _, activations in plan.schemes.values())

    # Its size

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        weights = weights or plan.schemes[layer].weights
        return super().layer_mb(plan, layer, weights and stored_as(weights, plan.shapes[layer][1]))

    def planned_mb(self, plan: Plan, checkpoint: Checkpoint, store: Store) -> float:
        def measure() -> int:
            with tempfile.TemporaryDirectory() as scratch:
                return _write_vocabulary(checkpoint, Path(scratch)).stat().st_size

        a, code = plan.architecture, version_of(".targets.gguf", "gguf", "transformers")
        key = digest(checkpoint.tokenizer_key, checkpoint.settings_key, checkpoint.label, a.vocabulary, code)
        in_tables = sum(rows * columns for path, (rows, columns) in a.tables.items() if path not in plan.tables)
        packed = ((stored_as(each, a.tables[path][1]) or each, a.tables[path]) for path, each in plan.tables.items())
        tensors = len({self.stored_with(plan, layer) for layer in plan.shapes}) + len(a.floats) + len(a.biased)
        others = 4 * (plan.float_values - in_tables) + checkpoint.float_bits / 8 * in_tables + _BYTES_OF_SETTINGS
        others += sum(type.stored_bits(*shape) for type, shape in packed) / 8
        others += _BYTES_PER_TENSOR * (tensors + len(a.banks)) + store.json("vocabulary sizes", key, measure)
        return self.matrices_mb(plan, checkpoint) + others / 1e6

    # Writing

    def write_tokenizer(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Any]:
        """The file holds one of its own. These copies are for transformers, which writes the chats here."""
        described, source = super().write_tokenizer(checkpoint, folder), checkpoint.tokenizer
        source.save_pretrained(folder)  # its class can depend on the model's config.json, which is not here
        with tempfile.TemporaryDirectory() as scratch:
            file = _write_vocabulary(checkpoint, Path(scratch))
            if fault := not self.why_not_run() and _llama_cpp_fault(source, file):
                raise UserError(f"The tokenizer of {checkpoint.name} does not work in llama.cpp. {fault}")
        return described | {"unicode_form": unicode_form(source.backend_tokenizer)}

    def tokenizer_fault(self, source: Any, folder: Path) -> str | None:
        return None if self.why_not_run() else _llama_cpp_fault(source, folder / GGUF_FILE)

    def end_tokens(self, folder: Path) -> list[int]:
        return super().end_tokens(folder) if self.why_not_run() else read_vocabulary(folder / GGUF_FILE)["ends"]

    def write(self, job: "Job", folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        with quiet_imports():
            from workbench.targets.gguf.write import write_model

        yield from write_model(job.layers, folder / GGUF_FILE)

    def app_files(self, manifest: dict[str, Any]) -> list[str]:
        return [GGUF_FILE]

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        asked, answer = f"create_completion({example.question!r}", '["text"]'
        if example.is_chat:
            asked = f'create_chat_completion([{{"role": "user", "content": {example.question!r}}}]'
            answer = '["message"]["content"]'
        python = (
            f'from llama_cpp import Llama\n\nmodel = Llama("{GGUF_FILE}", n_ctx={manifest["context"]}, verbose=False)\n'
        )
        python += f'reply = model.{asked}, max_tokens=128, temperature=0)\nprint(reply["choices"][0]{answer})'
        ollama = f'echo "FROM ./{GGUF_FILE}" > Modelfile\nollama create mine -f Modelfile\nollama run mine'
        return [
            Call("llama.cpp's server", f"llama-server -m {GGUF_FILE}", "Such files have been run in this server."),
            Call("Python, from this folder", python, TESTED),
            Call("Ollama", ollama, "This has never been run."),
        ]

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        notes = [f"An app needs only {GGUF_FILE}. To serve it, run: llama-server -m {GGUF_FILE}"]
        if manifest["is_context_cut"]:
            notes.append(
                f"llama.cpp ignores this model's sliding window, so keep to {manifest['most_context']} tokens."
            )
        if long_from := manifest["long_from"]:
            notes.append(f"With a context above {long_from}, llama.cpp uses the long RoPE factors for short texts too.")
        if form := manifest["unicode_form"]:
            notes.append(f"Normalize prompts to Unicode's {form} form, which most typed text has already.")
        return notes


def _write_vocabulary(checkpoint: Checkpoint, folder: Path) -> Path:
    with quiet_imports():
        from workbench.targets.gguf.write import write_vocabulary

    write_vocabulary(checkpoint, folder / GGUF_FILE)
    return folder / GGUF_FILE


def read_vocabulary(file: Path, texts: list[tuple[str, bool]] | None = None) -> dict[str, Any]:
    with closing(stream("workbench.targets.gguf.library:read_vocabulary", file, texts or [])) as found:
        return next(found)


def _llama_cpp_fault(source: Any, file: Path) -> str | None:
    found = read_vocabulary(file, texts := sample_texts(source))
    return misread("llama.cpp", source, texts, found["read"]) or miswritten(
        "llama.cpp", source, found["written"][: len(source)]
    )
