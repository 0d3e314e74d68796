"""How an app calls ExecuTorch's LLM runner, in each language, for an export's README."""

import json
from typing import Any

from workbench.targets.folder import PROGRAM, TOKENIZER, WEIGHTS
from workbench.targets.readme import TESTED, Call, Example

_UNTRIED = "This has never been compiled or run. Its names were checked against the source of ExecuTorch 1.7."
_LINE_BREAKS = {0x85: "\\n", 0x2028: "\\n", 0x2029: "\\n"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).translate(_LINE_BREAKS)


def in_python(manifest: dict[str, Any], example: Example, is_tested: bool) -> Call:
    files = [PROGRAM, TOKENIZER, *([WEIGHTS] if WEIGHTS in manifest["files"] else [])]
    limit = min(128, manifest["context"] // 4)
    code = f"""
import os

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # or prompts are read at half the speed

from executorch.extension.pybindings import portable_lib
import executorch.kernels.quantized
from executorch.extension.llm.custom_ops import custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

runner = TextLLMRunner({", ".join(map(_literal, files))})
prompt = {example.prompt!r}
config = GenerationConfig(echo=False, max_new_tokens={limit}, temperature=0.0, num_bos={int(not example.is_chat)})
runner.generate(prompt, config)  # prints the answer, and logs to standard error
"""
    untried = "The workbench's tests run this code with XNNPACK. It needs an ExecuTorch that has this backend."
    return Call("Python, from this folder", code, TESTED if is_tested else untried)


def on_android(manifest: dict[str, Any], example: Example) -> Call:
    weights = f', "$folder/{WEIGHTS}"' if WEIGHTS in manifest["files"] else ""
    code = f"""
import org.pytorch.executorch.extension.llm.*

val model = LlmModule("$folder/{PROGRAM}", "$folder/{TOKENIZER}", 0.0f{weights})
val prompt = {_literal(example.prompt).replace("$", "\\$")}
val config = LlmGenerationConfig.create()
    .seqLen({manifest["context"]}).echo(false).temperature(0.0f).numBos({int(not example.is_chat)}).build()
model.generate(prompt, config, object : LlmCallback {{
    override fun onResult(result: String) = print(result)
}})
model.resetContext()  // before the next prompt, if that holds the whole chat again
"""
    return Call("Android, in Kotlin", code, _UNTRIED)


def on_ios(manifest: dict[str, Any], example: Example) -> Call:
    code = f"""
import ExecuTorchLLM

let runner = TextRunner(modelPath: folder + "/{PROGRAM}", tokenizerPath: folder + "/{TOKENIZER}", specialTokens: [])
let prompt = {_literal(example.prompt)}
try runner.generate(prompt, Config {{
    $0.sequenceLength = {manifest["context"]}
    $0.isEchoEnabled = false
    $0.temperature = 0
    $0.bosCount = {int(not example.is_chat)}
}}) {{ token in print(token, terminator: "") }}
runner.reset()  // before the next prompt, if that holds the whole chat again
"""
    needs = f"The runner for iOS takes no {WEIGHTS}, so export with single_file=True, or --single-file. "
    return Call("iOS, in Swift", code, needs * (WEIGHTS in manifest["files"]) + _UNTRIED)
