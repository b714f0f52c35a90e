"""vLLM's default maximum length for xPos models, and the settings that the plugin refuses when loading."""

from typing import Any

from vllm.model_executor.models.config import VerifyAndUpdateConfig

from ..model.config_checks import check_decay_fits
from ..support.changed_code import edited_files

# The model has no limit, but vLLM keeps a table of this many tokens for each request that could run at once.
DEFAULT_MAX_MODEL_LEN = 131_072

SMALLEST_PAGE = 16


class XPosModelConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        config = model_config.hf_config
        config.check_values()  # `hf_overrides` come after the config's own check.
        check_decay_fits(config, model_config.dtype, config.attention_block_size)
        edited = edited_files(model_config.model, revision=model_config.revision)
        if changes := [*edited, *(config.custom_classes or ()), *filter(None, [config.attention_function])]:
            raise ValueError(f"vLLM has its own code for xPos models, and would leave out {', '.join(changes)}.")
        features = {
            "look-back": (config.lookback_keys, '{"lookback_keys": 0}'),
            "full attention": (not config.blockwise, '{"blockwise": true}'),
            "retention": (config.retention_layers, None),
            "shifted keys (global_key_shift)": (config.shifted_layers, None),
            "wide heads (global_head_dim)": (config.global_layers and config.global_head_dim != config.head_dim, None),
            "ALiBi": (config.position_embedding_type == "alibi", None),
        }
        for name, (is_on, override) in features.items():
            if is_on:
                other_way = f", or turn it off with --hf-overrides '{override}'" if override else ""
                raise ValueError(f"vLLM cannot run an xPos model with {name}. Use `xpos-hf serve`{other_way}.")
        window = 2 * config.attention_block_size
        if model_config.original_max_model_len in (None, -1):
            default = window if config.reread_tokens else max(window, DEFAULT_MAX_MODEL_LEN)
            model_config.max_model_len = min(model_config.max_model_len, default)
        elif config.reread_tokens and model_config.max_model_len > window:
            raise ValueError(
                f"Past {window:,} tokens this model rereads (retrieves earlier passages), which vLLM cannot do. Lower "
                "--max-model-len, or use `xpos-hf serve`. Or, to let it forget the earlier text, "
                "pass --hf-overrides '{\"reread_tokens\": 0}'."
            )

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        cache = vllm_config.cache_config
        parallel = vllm_config.parallel_config
        options = {
            "speculative decoding": vllm_config.speculative_config,
            "a quantized KV cache": cache.cache_dtype != "auto",
            "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "KV transfer": vllm_config.kv_transfer_config,
        }
        for name, is_on in options.items():
            if is_on:
                raise ValueError(f"vLLM cannot run an xPos model with {name}. Leave that option out.")
        if not cache.user_specified_block_size:  # The platform's own choice may be wider than a block.
            cache.block_size = SMALLEST_PAGE
            cache.user_specified_block_size = True
        check_page(vllm_config.model_config.hf_config, cache.block_size)


def check_page(config: Any, page: int) -> None:
    """Raise `ValueError` unless the block size is a multiple of the page size, so that no page spans two blocks."""
    if config.attention_block_size % page:
        raise ValueError(
            f"The model's attention_block_size ({config.attention_block_size}) must be a multiple of vLLM's page, "
            f"which is --block-size ({page}) and at least {SMALLEST_PAGE}."
        )
