"""From config.json to an Architecture."""

import json
import tempfile
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, first_line
from workbench.base.quiet import quiet_imports
from workbench.model.architecture import Architecture
from workbench.model.llama_kind import LlamaKind, NotLlamaKind, describe


def check_supported(raw: dict[str, Any]) -> None:
    """The refusals that need no import of transformers."""
    if not isinstance(raw.get("model_type"), str):
        raise UserError("config.json has no model_type. Use a folder from save_pretrained().")
    if raw.get("quantization_config") or raw.get("quantization"):
        raise UserError("This checkpoint is already quantized. Use the float checkpoint that it was made from.")


def read_architecture(raw: dict[str, Any]) -> Architecture:
    with quiet_imports():
        config = _parse(raw)
        if getattr(config.get_text_config(), "max_position_embeddings", None) in range(16):
            raise UserError("The config option 'max_position_embeddings' must be 16 or more. Correct it.")
        llama_kind: LlamaKind | str
        try:
            llama_kind = describe(config)
        except NotLlamaKind as reason:
            llama_kind = str(reason)
        except UserError:
            raise
        except Exception as error:  # its RoPE code raises many kinds
            raise _rejected(error) from None
        from workbench.model.discovery import discover

        try:
            return discover(config, llama_kind)
        except UserError:
            raise
        except ImportError as error:
            raise UserError(
                f"transformers needs another package for this model. {' '.join(str(error).split())}"
            ) from None
        except Exception as error:  # any model's own code
            raise UserError(
                f"This model of type {config.model_type!r} cannot be run layer by layer: {first_line(error)}. "
                "Check its config.json, or use another model."
            ) from error


def parse_config(settings: dict[str, Any]) -> Any:
    """Without its choice of kernels, which can name code on the hub."""
    from transformers import AutoConfig

    def without_kernels(options: dict[str, Any]) -> dict[str, Any]:
        return {
            name: each
            for name, each in options.items()
            if not name.endswith(("attn_implementation", "experts_implementation"))
        }

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(
            json.dumps(json.loads(json.dumps(settings), object_hook=without_kernels))
        )
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _parse(raw: dict[str, Any]) -> Any:
    import transformers

    family, classes = raw["model_type"], raw.get("architectures") or []
    is_known = family in transformers.CONFIG_MAPPING
    if raw.get("auto_map") and not (is_known and all(name in dir(transformers) for name in classes)):
        raise UserError(
            f"This model of type {family!r} needs code of its own from the hub, which is never run. "
            "Use a version of it that transformers has built in."
        )
    if not is_known:
        raise UserError(
            f"transformers {transformers.__version__} has no model of type {family!r}. "
            "Check config.json, or upgrade transformers."
        )
    try:
        return parse_config(raw)
    except Exception as error:  # its validators raise many kinds
        raise _rejected(error) from None


def _rejected(error: Exception) -> UserError:
    return UserError(f"transformers rejects config.json: {' '.join(str(error).split())}. Correct it.")
