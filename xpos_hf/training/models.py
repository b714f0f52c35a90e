"""Building a run's model: its config, its initial weights, and its LoRA adapter."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ..data.caching import checksum_of
from ..errors import InputError
from ..model.configuration_xpos import XPosConfig
from ..model.migration import unshifted_settings
from ..model.modeling_xpos import XPosForCausalLM
from ..model.trained_length import shortest_length
from ..support.loading import load_config, load_model, override
from ..support.model_files import refuse_adapter, weight_files
from ..text.templates import ChatTemplate
from .recipe.schema import Recipe

logger = logging.getLogger(__name__)

_LONGEST_TUNING_ROW = 2048

_SHAPE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "attention_bias", "mlp_bias", "tie_word_embeddings", "retention_layers"),
)


def model_config(recipe: Recipe, output: Path) -> Any:
    """Return the model's config, before the tokenizer sets its vocabulary. Raises if it could not be trained."""
    if recipe.start_from == "":
        raise InputError("This recipe tunes a trained model. Give its checkpoint with --from, or as start_from.")
    if recipe.start_from is None and not recipe.model:
        raise InputError("The recipe describes no model. Give it a model section, or a checkpoint with --from.")
    if recipe.start_from is not None and Path(recipe.start_from).resolve().is_relative_to(output.resolve()):
        raise InputError(
            f"{output} holds the model to start from. Choose another --output, or use --continue --checkpoint to "
            "continue the run in that folder."
        )
    if recipe.lora.rank < 0 or (recipe.lora.rank and recipe.start_from is None):
        raise InputError(
            f"lora.rank must be 0, or positive with a checkpoint to fine-tune (--from); got {recipe.lora.rank}."
        )
    try:
        if recipe.start_from is None:
            return _as_after_training(XPosConfig(**recipe.model, trained_length=0), recipe)
        config = load_config(recipe.start_from)
        if config.model_type != "xpos":
            raise InputError(f"{recipe.start_from} is a {config.model_type} model. Run `xpos-hf convert` on it first.")
        refuse_adapter(recipe.start_from, "tuning")
        for name in _SHAPE_FIELDS:
            if recipe.model.get(name, getattr(config, name)) != getattr(config, name):
                raise InputError(f"model.{name} differs from that of {recipe.start_from}, whose weights would not fit.")
        if recipe.model.get("qk_norm", config.qk_norm) != config.qk_norm:
            logger.warning("Left out model.qk_norm: the weights of %s decide it.", recipe.start_from)
        # A recipe's vocab_size is only what it asks of a new tokenizer.
        fields = {name: value for name, value in recipe.model.items() if name not in ("vocab_size", "qk_norm")}
        if not config.shifted_layers and fields.get("global_layers"):  # Weights that a layer already has must fit it.
            fields = unshifted_settings(config.head_dim) | fields
        config._attn_implementation = fields.pop("attn_implementation", None)  # It has no public setter.
        config.update({name: fields[name] for name in fields.keys() & {"training_length"}})
        override(_as_after_training(config, recipe), fields)
        config.check_values()
        return config
    except ValueError as error:
        raise InputError(str(error)) from None


def _as_after_training(config: Any, recipe: Recipe) -> Any:
    """Set `trained_length` from the run's sequence lengths in advance.

    The plan and the exercises then use the block size that the model will end up with.
    """
    if config.trained_length is not None:
        long_rows = recipe.data.long_row_length if recipe.data.long_rows else 0
        rows = row_length_of(recipe, config)
        config.trained_length = max(config.trained_length, rows, long_rows, shortest_length(config))
    return config


def row_length_of(recipe: Recipe, config: Any) -> int:
    """Return the sequence length. A checkpoint's own length is capped, since it may not fit a device's memory."""
    is_own = recipe.start_from is not None and "training_length" not in recipe.model
    return recipe.data.row_length or (
        min(config.attention_span, _LONGEST_TUNING_ROW) if is_own else config.training_length
    )


def build_model(recipe: Recipe, config: Any, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if recipe.start_from is not None:
        # Small updates vanish in 16-bit weights. Autocast keeps the arithmetic fast.
        model = load_model(recipe.start_from, config=config, dtype=torch.float32)
    else:
        special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        config = copy.deepcopy(config)
        config.update(special | {"vocab_size": len(tokenizer)})
        model = XPosForCausalLM(config)
    if config.trained_length:
        model.model.trained_length.grow(config.trained_length)
    return model


def stop_at_end_of_turn(model: PreTrainedModel, tokenizer: Any) -> None:
    """Add the chat template's end-of-turn tokens, which need not be EOS, to the tokens that stop generation."""
    own = model.generation_config.eos_token_id
    own = own if isinstance(own, list) else [own] * (own is not None)
    if new := [x for x in tokenizer.convert_tokens_to_ids(ChatTemplate(tokenizer).stop_tokens) if x not in own]:
        model.generation_config.eos_token_id = own + new


def base_checksum(recipe: Recipe) -> str | None:
    """Return a checksum of the base model's weights under LoRA, whose checkpoints lack them, or else `None`.

    For a Hub model, the checksum is its commit hash.
    """
    if not recipe.lora.rank or recipe.start_from is None:
        return None
    if (folder := Path(recipe.start_from)).is_dir():
        return checksum_of([str(folder / name) for name in weight_files(folder)])
    return Path(cached_file(recipe.start_from, "config.json")).parent.name


def with_lora(model: PreTrainedModel, recipe: Recipe) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError("LoRA needs PEFT: pip install peft.") from None
    lora = recipe.lora
    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **settings))


def merge_adapter(base: PreTrainedModel, adapter: Path, generation_config: Any) -> PreTrainedModel:
    from peft import PeftModel, load_peft_weights

    # An adapter on one of two tied weights leaves the other as it was, so merging must too.
    adapted = {name.partition(".lora_")[0].rpartition(".")[2] for name in load_peft_weights(str(adapter), "cpu")}
    if base.config.tie_word_embeddings and adapted & {"embed_tokens", "lm_head"}:
        logger.info("The adapter changes the embedding or the head, so the saved model has them untied.")
        base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
        base.config.tie_word_embeddings = False
    merged = PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    merged.config.use_cache = True
    merged.generation_config = copy.deepcopy(generation_config)
    return merged
