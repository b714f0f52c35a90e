"""Converting a pretrained RoPE model's config, tokenizer and generation settings into an xPos checkpoint."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig
from transformers.integrations.mistral import convert_tekken_tokenizer

from ..errors import InputError, first_line
from ..hub import cards
from ..model.config_checks import check_decay_fits
from ..model.configuration_xpos import XPosConfig
from ..model.modeling_xpos import XPosForCausalLM
from ..support.folders import RUN_RECORD, locked, require_unused
from ..support.loading import UNLIMITED_LENGTH, StrPath, has_tokenizer, load_config, load_tokenizer, parse_dtype
from ..support.manifest import adopt, own_files, staged
from ..support.model_files import copy_legal_files, refuse_adapter
from ..text.prompt_format import prompt_format_of
from .download import download
from .weights import copy_weights

logger = logging.getLogger(__name__)

_FAMILIES = {name.lower(): f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3")}
_SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "initializer_range", "rms_norm_eps", "attention_bias"),
    *("attention_dropout", "mlp_bias", "tie_word_embeddings", "dtype"),
)
_SMALL_BLOCK = 1024  # The block size at which the docs measure speed.
_PAGE = 16  # vLLM needs blocks of whole pages.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_TOKEN_FIELDS = ("pad_token_id", "bos_token_id", "eos_token_id")


def convert(
    source: StrPath,
    output: StrPath,
    *,
    block_size: int | None = None,
    num_sink_tokens: int | None = None,
    scale_base: float | None = None,
    decay: bool | None = None,
    lookback_keys: int = 0,
    reread_tokens: int | None = None,
    dtype: str | torch.dtype | None = None,
    overwrite: bool = False,
) -> XPosConfig:
    """Convert a pretrained Llama-style model to blockwise attention, so that it runs on texts of any length.

    No training is needed. The result is an `XPosForCausalLM` checkpoint with the source's weights, tokenizer and
    generation settings, and a model card. In it, each token attends to its own block of tokens, to the previous block
    and to the attention sinks. Unless you apply the decay, its logits on the first two blocks are the source's.

    Args:
        source: The folder or Hub name of an unquantized Llama, Mistral, Qwen2, Qwen3 or Phi-3 model in safetensors.
        output: The folder to write to. It must be new or empty, unless `overwrite` is set.
        block_size: The size of an attention block, in tokens. By default half the source's context length or sliding
            window, so that the model sees all that the source could. Smaller blocks are faster, but see less.
        num_sink_tokens: The number of attention sinks: tokens at the start of the text that every later token attends
            to. By default 4. Pretrained models put much attention on their first tokens, and fail without them.
        scale_base: The scale of xPos's decay, in tokens; a larger value decays more slowly. By default the block size.
        decay: Whether to apply xPos's decay, which weakens attention with distance and costs recall until the model is
            fine-tuned. By default it is applied only if `scale_base` is given.
        lookback_keys: The number of best-matching keys from before its two blocks that each attention head also attends
            to (look-back). The cache then grows with the text. 0 turns this off.
        reread_tokens: The maximum number of tokens that `generate()` retrieves from the earlier part of a long prompt
            and shows to the model again (rereading). By default half a block, up to 512, unless `lookback_keys` is
            set. 0 turns this off.
        dtype: The dtype of the saved weights. By default the source's.
        overwrite: Replace an earlier conversion in `output`. Your own files in that folder are kept.

    Returns:
        The config of the converted model.

    Raises:
        InputError: If the source is not supported or cannot be read, or if `output` is in use.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> from xpos_hf.convert import convert
        >>> config = convert("my-llama", "my-llama-xpos", block_size=16)
        >>> config.attention_block_size, config.num_sink_tokens
        (16, 4)
        >>> type(AutoModelForCausalLM.from_pretrained("my-llama-xpos")).__name__
        'XPosForCausalLM'
    """
    source = str(source)
    output = Path(output)
    dtype = parse_dtype(dtype)
    decay = scale_base is not None if decay is None else decay
    choices: dict[str, Any] = {"position_embedding_type": "xpos" if decay else "rope", "xpos_scale_base": scale_base}
    choices |= {"lookback_keys": lookback_keys, "reread_tokens": reread_tokens}
    choices |= {"dtype": dtype} if dtype else {}
    with locked(output):
        replaces = _check_output(output, overwrite)
        original = load_config(source)
        config = _converted_config(source, original, block_size, num_sink_tokens, **choices)
        refuse_adapter(source, "converting")
        files = Path(source) if Path(source).is_dir() else download(source)
        with torch.device("meta"):
            model = XPosForCausalLM(config)
        config = model.config  # With the head size and the scale base as numbers.
        if replaces:
            adopt(output)
        try:
            with staged(output, replace_all=True) as folder:
                copy_weights(files, folder, model, zero_biases=original.model_type == "qwen2", dtype=dtype)
                _copy_settings(source, files, folder, config, original)
                config.architectures = [type(model).__name__]
                config.save_pretrained(folder)
                cards.write_conversion_card(folder, output.resolve().name, config, source, model.num_parameters())
        except (SafetensorError, FileNotFoundError, json.JSONDecodeError, UnicodeError) as error:
            raise InputError(f"The files in {source} are damaged or incomplete: {first_line(error)}") from error
    return config


def _check_output(output: Path, overwrite: bool) -> bool:
    """Whether the folder holds an earlier conversion that is to be replaced."""
    is_ours = "modeling_xpos.py" in own_files(output) or cards.is_conversion_card(output / "README.md")
    if not is_ours or (output / RUN_RECORD).exists() or (output / "trainer_state.json").exists():
        require_unused(output, "Choose a new or empty folder: --overwrite replaces only an earlier conversion.")
    elif not overwrite:
        require_unused(output, "Choose another --output, or pass --overwrite to replace the model there.")
    return is_ours


def span_of(original: Any) -> int:
    """Return how many tokens a source model attends over: its context length, or its sliding window if less."""
    context = original.max_position_embeddings
    rope = original.rope_parameters
    # Model cards often add a RoPE scaling, and leave `max_position_embeddings` at the unscaled context.
    unscaled = rope.get("original_max_position_embeddings") or context
    if rope["rope_type"] == "yarn" or (rope["rope_type"] in ("linear", "llama3") and context <= unscaled):
        context = max(context, int((rope.get("factor") or 1) * unscaled))
    return min(context, getattr(original, "sliding_window", None) or context)


def _say_what_is_assumed(source: str, original: Any) -> None:
    rope = original.rope_parameters
    stated = original.max_position_embeddings
    if rope["rope_type"] == "linear" and "original_max_position_embeddings" not in rope and span_of(original) > stated:
        logger.warning(
            f"The config of %s does not say whether its {stated:,} positions include its RoPE scaling by "
            f"{rope['factor']:g}. Assumed that they do not, so that its context is {span_of(original):,} tokens. If "
            f"its card says {stated:,}, pass --block-size {default_block_size(stated)}.",
            source,
        )


def default_block_size(span: int) -> int:
    half = span // 2
    return half // _PAGE * _PAGE or half


def describe_trade(config: XPosConfig, span: int) -> str:
    """Describe how much text a converted model attends to, what that costs, and which options change it.

    `span` is the number of tokens that the source model attends over.
    """
    size = config.attention_block_size
    is_exact = config.position_embedding_type == "rope"
    reads = "is the original on" if is_exact else "sees in full"
    lines = [
        f"The original attends over {span:,} tokens. With blocks of {size:,}, this model {reads} the first "
        f"{min(2 * size, span):,}, and its cache of two blocks takes {_cache_size(config, size)}."
    ]
    if config.lookback_keys:
        lines.append(f"From all earlier text, each attention head fetches its {config.lookback_keys} best keys.")
        lines.append("So its cache grows with the text. For constant memory, use --lookback 0.")
    elif config.reread_tokens:
        lines.append(f"Of a longer prompt, it rereads up to {config.reread_tokens} tokens of passages that match.")
    else:
        lines.append("Its memory is constant, and it will not recall earlier text, such as the start of a long chat.")
        lines.append(f"To retrieve such text, convert or run the model with --reread {config.usual_reread_tokens}.")
    if size < (other := default_block_size(span)):
        gain = (
            f"reads {'all ' * (2 * other == span)}{2 * other:,} tokens in full, but is slower on long prompts and "
            "its cache takes"
        )
    else:
        other = max(min(size // 4, _SMALL_BLOCK), 1)
        gain = (
            f"is faster on long prompts, but reads only {2 * other:,} of the {span:,} tokens in full. Its cache takes"
        )
    lines.append(f"Converted or run with --block-size {other}, the model {gain} {_cache_size(config, other)}.")
    if not is_exact:
        lines.append("The decay weakens its recall within those tokens too, until you tune it: see `train tune-decay`.")
    return "\n".join(lines)


def _cache_size(config: XPosConfig, block_size: int) -> str:
    numbers = 2 * block_size * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return f"{numbers * 4 / 2**20:,.0f} MiB in fp32"


def _converted_config(
    source: str, original: Any, block_size: int | None, sinks: int | None, **choices: Any
) -> XPosConfig:
    architecture = (original.architectures or [_FAMILIES.get(original.model_type)])[0]
    # The first Llama checkpoints are spelled LLaMAForCausalLM.
    if original.model_type not in _FAMILIES or architecture.lower() != _FAMILIES[original.model_type].lower():
        found = f"{original.model_type} model ({architecture})" if architecture else f"{original.model_type} model"
        raise InputError(f"{source} is a {found}. Only {', '.join(_FAMILIES.values())} can be converted.")
    if getattr(original, "quantization_config", None):
        raise InputError(f"{source} is quantized. Convert the model that it was made from.")
    _check_positions(source, original)

    span = span_of(original)
    if block_size is None:
        block_size = default_block_size(span)
        _say_what_is_assumed(source, original)
    if 2 * block_size > span:
        logger.warning(
            "Two blocks of %d tokens reach past the %d tokens that %s was trained to see. Lower --block-size.",
            block_size,
            span,
            source,
        )
    if sinks == 0:
        logger.warning("Without sinks, a pretrained model usually fails past two blocks until it is tuned. Try 4.")
    rope = dict(original.rope_parameters)
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:  # It would follow from our unlimited length.
        rope["factor"] = original.max_position_embeddings / rope["original_max_position_embeddings"]

    fields = {name: getattr(original, name) for name in _SHARED_FIELDS if getattr(original, name, None) is not None}
    fields |= {name: getattr(original, name, None) for name in _TOKEN_FIELDS}
    fields["attention_bias"] = original.model_type == "qwen2" or fields.get("attention_bias", False)
    fields["qk_norm"] = original.model_type == "qwen3"
    if fields["pad_token_id"] == -1:  # Those checkpoints' way of saying that there is none.
        fields["pad_token_id"] = None
    try:
        if block_size < 1:
            raise ValueError(f"The block size must be at least 1; got {block_size}.")
        config = XPosConfig(
            **fields | choices,
            rope_parameters=rope,
            training_length=2 * block_size,
            attention_block_size=block_size,
            num_sink_tokens=min(4, block_size) if sinks is None else sinks,
        )
        check_decay_fits(config, config.dtype or torch.float32, block_size)
    except ValueError as error:
        raise InputError(f"Cannot convert {source}: {error}") from None
    return config


def _check_positions(source: str, original: Any) -> None:
    rope = original.rope_parameters
    if rope.get("partial_rotary_factor", 1) != 1:
        reason = (
            f"it rotates only {rope['partial_rotary_factor']:.0%} of each head, and our attention rotates all of it"
        )
    elif rope["rope_type"] not in _ROPE_TYPES:
        reason = f"its {rope['rope_type']} RoPE depends on the text's length, and ours is the same at every position"
    else:
        return
    raise InputError(f"{source} is not supported: {reason}.")


def _copy_settings(source: str, files: Path, folder: Path, config: XPosConfig, original: Any) -> None:
    copy_legal_files(files, folder)

    if (files / "generation_config.json").is_file():
        generation = json.loads((files / "generation_config.json").read_text(encoding="utf-8-sig"))
        # These belong to the old attention: one would refuse long prompts, the other ask for a stock cache.
        for name in generation.keys() & {"max_length", "cache_implementation"}:
            logger.warning("Left out the generation setting %s=%s.", name, generation.pop(name))
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), encoding="utf-8")
    else:
        GenerationConfig.from_model_config(config).save_pretrained(folder)

    if not has_tokenizer(files):
        logger.warning("%s has no tokenizer, so the converted model has none.", source)
        return
    tokenizer = load_tokenizer(source)
    if not tokenizer.chat_template and (files / "tekken.json").is_file():  # Mistral's own format implies a template.
        tokenizer = convert_tekken_tokenizer(str(files / "tekken.json"))
    tokenizer.model_max_length = UNLIMITED_LENGTH
    tokenizer.response_template = _response_template(tokenizer, original)
    tokenizer.save_pretrained(folder)
    config.prompt_format = prompt_format_of(tokenizer)


def _response_template(tokenizer: Any, original: Any) -> Any:
    """How `transformers serve` parses tool calls and reasoning. It would look that up by the original's model_type."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError as error:
        logger.warning("The tool-call parser could not be carried over: %s", first_line(error))
        return getattr(tokenizer, "response_template", None)
    # Transformers 5.24 takes a model here, and later versions its config.
    return get_response_template(tokenizer, SimpleNamespace(model_type=original.model_type, config=original))
