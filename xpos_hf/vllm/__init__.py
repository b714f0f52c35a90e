"""The plugin for vLLM, which calls `register` through an entry point. Nothing else here is imported until then."""

from importlib.metadata import version

# vLLM's inner classes change with each minor version.
TESTED_VERSION = "0.36"


def is_tested_version() -> bool:
    return version("vllm").startswith(f"{TESTED_VERSION}.")


def register() -> None:
    """Register xPos models with vLLM. With an unsupported version of vLLM, only loading an xPos model fails."""
    from vllm import ModelRegistry

    ModelRegistry.register_model("XPosForCausalLM", f"{__name__}.decoder:XPosForVllm")
    if is_tested_version():
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP

        from .model_config import XPosModelConfig

        MODELS_CONFIG_MAP["XPosForCausalLM"] = XPosModelConfig
