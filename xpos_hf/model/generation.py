"""`generate()` and `generate_batch()` for xPos models.

The decoding loops are Transformers' own. This file overrides the hooks that they call, some of which are private.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .cache import XPosCache
from .compat import VERSION_ADVICE, GenerationConfig, GenerationMixin, checked_cache, version_advice
from .rereading import Rereading

_HOOK_HAS_MOVED = f"generate() no longer calls _prepare_cache_for_generation. {VERSION_ADVICE}"

# Limits on one batch of `generate_batch`: the number of prompts, and the number of tokens in its cache.
_REQUESTS_AT_ONCE = 16
_TOKENS_AT_ONCE = 65_536

# The settings that padding does not affect. With any other, `generate_batch` runs the prompts one by one.
_BLIND_TO_PADDING = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "suppress_tokens", "num_return_sequences", "num_sink_tokens", "reread_tokens", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}
_OF_THE_STOCK_MANAGER = ("progress_bar", "persistent_manager", "warmup", "record_timestamps")


class BatchResult(NamedTuple):
    """One result of `generate_batch`, with the fields of Transformers' own result that apply to xPos models.

    Attributes:
        request_id: The result's key in the dictionary that `generate_batch` returns.
        prompt_ids: The token ids of the prompt.
        generated_tokens: The ids of the new tokens, up to and including the first end-of-sequence token.
        error: Always `None`, since `generate_batch` raises errors instead of returning them.
    """

    request_id: str
    prompt_ids: list[int]
    generated_tokens: list[int]
    error: None = None


class XPosGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate a continuation of a prompt of any length.

        This is Transformers' `GenerationMixin.generate`, and takes the same arguments. The model skips any part of a
        long prompt that is too far back to affect the result. Pad batches on the left. docs/generation.md has the
        details.

        Three further keyword arguments are accepted:

        - `num_sink_tokens`: the number of leading tokens, such as those of a system prompt, that stay visible to the
          whole text in this call. It overrides `config.num_sink_tokens`.
        - `reread_tokens`: the budget, in tokens, for passages that are retrieved from far back in a prompt of more than
          two blocks and read again (rereading). It overrides `config.reread_tokens`, and 0 turns rereading off.
        - `on_chunk`: a function that is called with the number of tokens in each chunk of the prompt once it has been
          prefilled.

        Args:
            *args: The positional arguments of `GenerationMixin.generate`, starting with the token ids, `[batch, seq]`.
            **kwargs: Its keyword arguments, and the three above. To continue from an `XPosCache`, pass it as `cache`,
                together with the whole text: the cached tokens and at least one more.

        Returns:
            The token ids of the prompt and its continuation, `[batch, seq + new tokens]`; or, with
            `return_dict_in_generate=True`, Transformers' usual output object. If rereading is on, that object also has
            `passages`: for each sequence, the `(start, stop)` token indices of the retrieved passages, best first.

        Example:
            >>> import torch
            >>> from xpos_hf import DEMO_MODEL, XPosForCausalLM
            >>> model = XPosForCausalLM.from_pretrained(DEMO_MODEL)
            >>> prompt = torch.randint(1, 4096, (1, 2000))
            >>> model.generate(prompt, min_new_tokens=5, max_new_tokens=5).shape
            torch.Size([1, 2005])
        """
        if not hasattr(GenerationMixin, "_prepare_cache_for_generation"):
            raise RuntimeError(_HOOK_HAS_MOVED)
        _check_cache_implementation(kwargs.get("cache_implementation"))
        self.get_decoder().follow_config()
        num_layers = self.config.num_hidden_layers
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        backup = checked_cache(cache).backup() if cache is not None else None
        ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        generation_config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        rereading = Rereading(self, ids, generation_config, kwargs.pop("reread_tokens", None))
        if rereading.is_on:
            kwargs["rereading"] = rereading
        try:
            with version_advice():
                result = super().generate(*args, **kwargs)
            cache = getattr(result, "cache", cache)
            backup = None
            rereading.add_passages(result)
            return result
        finally:
            self.config.num_hidden_layers = num_layers  # Early exit lowers it, and leaves it so after an error.
            if cache is not None:
                cache.end_generation(backup)

    def generate_batch(
        self,
        inputs: Sequence[Sequence[int] | Tensor],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: object = None,
        **kwargs: Any,
    ) -> dict[str, BatchResult]:
        """Generate a continuation for each of several prompts of different lengths.

        This replaces Transformers' method of the same name, whose continuous batching xPos models do not support. It
        sorts the prompts by length, pads them, and calls `generate()` on batches of up to 16. With a setting that
        padding could affect, such as beam search, the prompts run one at a time.

        Args:
            inputs: The prompts, each a list or a 1D tensor of token ids, without padding.
            generation_config: The generation settings, as for `generate()`.
            continuous_batching_config: An optional `ContinuousBatchingConfig`. Only its `max_requests_per_batch` is
                used, as the largest batch size.
            **kwargs: Passed on to `generate()`, such as `max_new_tokens`. The options `progress_bar`,
                `persistent_manager`, `warmup` and `record_timestamps` of Transformers' method are ignored.

        Returns:
            A dictionary from request ids (`"req_0"`, `"req_1"` and so on, in the order of the prompts) to results with
            the fields `request_id`, `prompt_ids` and `generated_tokens`. With `num_return_sequences`, each prompt has
            that many consecutive results.

        Example:
            >>> from xpos_hf import DEMO_MODEL, XPosForCausalLM
            >>> model = XPosForCausalLM.from_pretrained(DEMO_MODEL)
            >>> results = model.generate_batch([[5, 6, 7], [8, 9]], min_new_tokens=4, max_new_tokens=4)
            >>> {name: len(result.generated_tokens) for name, result in results.items()}
            {'req_0': 4, 'req_1': 4}
        """
        kwargs = {name: value for name, value in kwargs.items() if name not in _OF_THE_STOCK_MANAGER}
        settings = self.generation_config.to_diff_dict()
        settings |= (generation_config.to_diff_dict() if generation_config else {}) | kwargs
        size = getattr(continuous_batching_config, "max_requests_per_batch", None) or _REQUESTS_AT_ONCE
        # `prompt_blocks` would cut all prompts of a batch at one length.
        if not settings.keys() <= _BLIND_TO_PADDING or self.config.prompt_blocks:
            size = 1
        ends = torch.tensor([] if settings.get("eos_token_id") is None else settings["eos_token_id"])
        prompts = [torch.as_tensor(ids, dtype=torch.long) for ids in inputs]
        replies: dict[int, Tensor] = {}
        window = _TOKENS_AT_ONCE if self.config.keeps_every_key else 2 * self.config.attention_block_size
        for batch in _batches(prompts, size, window):
            ids, mask = _left_padded([prompts[index] for index in batch], self.device)
            options = kwargs | {"attention_mask": mask, "return_dict_in_generate": False}
            new = self.generate(ids, generation_config, **options)[:, ids.shape[1] :].cpu()
            replies.update(zip(batch, new.chunk(len(batch)), strict=True))
        results: dict[str, BatchResult] = {}
        for index, prompt in enumerate(prompts):
            for reply in replies[index]:
                is_end = torch.isin(reply, ends)
                tokens = reply[is_end.cumsum(0) == is_end].tolist()
                name = f"req_{len(results)}"
                results[name] = BatchResult(name, prompt.tolist(), tokens)
        return results

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "xPos models do not support Transformers' continuous batching, whose paged cache would drop the "
            "attention sinks. Use `xpos-hf serve`, or generate_batch()."
        )

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int, **_: Any
    ) -> None:
        """Make or check the call's `XPosCache`, since Transformers' hook can make only its own kinds of cache.

        `length` is the largest number of tokens that the decoding loop will feed the model.
        """
        implementation = generation_config.cache_implementation
        cache = model_kwargs.get("cache")
        _check_cache_implementation(implementation)
        is_given = cache is not None
        mask = model_kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 2 and not mask[:, -1].all():
            raise ValueError(
                "generate() cannot continue a sequence that ends in padding. Pad on the left: tokenizer(..., "
                "padding_side='left'). If the prompt really ends with the pad token, pass an attention_mask of ones."
            )
        # The model's `forward` does the chunked prefill itself, so that it can first skip tokens that cannot matter.
        if generation_config.prefill_chunk_size is not None:
            model_kwargs["prefill_chunk_size"] = generation_config.prefill_chunk_size
            generation_config.prefill_chunk_size = None

        # An assistant is given the main model's settings, but has its own blocks.
        sinks = None if generation_config.is_assistant else getattr(generation_config, "num_sink_tokens", None)
        sinks = model_kwargs.pop("num_sink_tokens", sinks)
        copies = max(generation_config.num_beams, generation_config.num_return_sequences)
        rereading = model_kwargs.get("rereading")
        prompt_length = generation_config._mask_length if mask is None else mask.shape[1]
        short = rereading and rereading.start(generation_config, model_kwargs, prompt_length, sinks, copies)
        if short is not None:
            cache = model_kwargs["cache"] = short
        elif cache is not None:
            if sinks is not None:
                cache.check_sinks(self.config, sinks)
            if implementation is not None or generation_config.use_cache is False:
                raise ValueError("When you pass a cache, leave out cache_implementation and use_cache=False.")
            cache._is_user_defined = True  # As the stock hook does: the loop must not run a step ahead on it.
            if copies > 1 and cache.batch_size == batch_size:
                cache.batch_repeat_interleave(copies)
            if mask is None and cache.get_seq_length():
                # generate() drops a mask of ones, but its width is needed to tell how many of the tokens are new.
                shape = cache.batch_size, prompt_length
                model_kwargs["attention_mask"] = torch.ones(shape, dtype=torch.bool, device=self.device)
        elif generation_config.use_cache is not False:
            cache = model_kwargs["cache"] = XPosCache(self.config, implementation == "static", sinks)
        else:
            model_kwargs["num_sink_tokens"] = sinks
            if self.config.lookback_keys:
                model_kwargs["prompt_length"] = prompt_length
        if cache is not None:
            # The input may leave out the tokens that are cached.
            cache.begin_generation(generation_config.is_assistant, cache.get_seq_length() + length)
            # Fingerprinting all weights costs as much as a decoding step, so do it only if the caller keeps the cache.
            is_kept = (is_given or generation_config.return_dict_in_generate) and not cache.trusts_weights
            cache.check_model(self.get_decoder(), afresh=is_kept and not generation_config.is_assistant)

    def _get_candidate_generator(
        self, *args: Any, input_ids: Tensor, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Refuse inputs for which Transformers' assisted decoding would lose its draft tokens or truncate the mask."""
        mask = model_kwargs.get("attention_mask")
        drafts_at_once = input_ids.shape[1] > 0 or kwargs.get("assistant_model") is not None
        if (mask is not None and mask.shape[1] != input_ids.shape[1]) or (
            drafts_at_once and model_kwargs.get("inputs_embeds") is not None
        ):
            raise ValueError(
                "For assisted or prompt-lookup decoding, pass the whole text as input_ids, and no inputs_embeds."
            )
        return super()._get_candidate_generator(*args, input_ids=input_ids, model_kwargs=model_kwargs, **kwargs)

    def _prepare_attention_mask_for_generation(
        self, inputs: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """Infer the mask cheaply. Transformers' version copies the prompt five times, which is as slow as prefill."""
        ids = model_kwargs.get("input_ids", inputs)
        pad = generation_config.pad_token_id
        # An assistant is given the main model's mask. If there is none, pad tokens in the text are text.
        if ids.shape[1] == 0 or (pad is not None and not generation_config.is_assistant and (ids == pad).any()):
            return super()._prepare_attention_mask_for_generation(inputs, generation_config, model_kwargs)
        return torch.ones((), dtype=torch.long, device=ids.device).expand(ids.shape[:2])

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Make no position ids. The model derives them from its cache, which saves copying them at every step."""

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: XPosCache | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool | None = False,
        num_sink_tokens: int | None = None,
        rereading: Rereading | None = None,
        on_chunk: Callable[[int], None] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.pop("past_key_values", cache)
        if is_first_iteration and cache is not None and not hasattr(cache, "history"):  # Transformers made this cache.
            raise RuntimeError(_HOOK_HAS_MOVED)
        if num_sink_tokens is not None:
            kwargs["num_sink_tokens"] = num_sink_tokens
        if "prompt_length" in kwargs:  # Without a cache, the tokens that would have looked back do so again.
            kwargs["outputs_to_keep"] = input_ids.shape[1] - kwargs.pop("prompt_length") + 1
        if is_first_iteration and on_chunk is not None:
            kwargs["on_chunk"] = on_chunk
        if rereading and (short := rereading.inputs(input_ids, bool(is_first_iteration))):
            input_ids, attention_mask = short
            next_sequence_length = None if is_first_iteration else next_sequence_length
        elif is_first_iteration and cache is not None and cache.history is not None:
            # Assisted decoding would feed the cached tokens a second time.
            seen = cache.get_seq_length()
            given = (input_ids if inputs_embeds is None else inputs_embeds).shape[1]
            next_sequence_length = (given if attention_mask is None else attention_mask.shape[1]) - seen
            if not 0 < next_sequence_length <= given:
                raise ValueError(
                    f"The cache already holds {seen} tokens. Pass generate() the whole text: those tokens, and at "
                    "least one more."
                )
            if attention_mask is not None and not cache.history.agrees_with(attention_mask):
                # For example, a sequence ended early and was fed pad tokens, which this mask hides. Prefill it again.
                if attention_mask.shape[1] != given:
                    raise ValueError(
                        "attention_mask and the cache disagree on which of the cached tokens are padding. Pass "
                        "generate() the whole text, so that it can fill the cache again."
                    )
                cache.clear()
                next_sequence_length = given
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, cache, attention_mask, inputs_embeds, is_first_iteration, **kwargs
        )

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, inputs_embeds: Tensor, **kwargs: Any) -> Tensor | None:
        """For a static cache, return only the new tokens' part of the 2D mask, which has one shape at every step."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)


def _batches(prompts: list[Tensor], size: int, window: int) -> Iterator[list[int]]:
    """The indices of each batch's prompts, longest first. A cache holds at most `window` tokens of a prompt."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    if order and not len(prompts[order[-1]]):
        raise ValueError("A prompt is empty.")
    while order:
        count = min(size, max(_TOKENS_AT_ONCE // min(len(prompts[order[0]]), window), 1))
        yield order[:count]
        del order[:count]


def _left_padded(prompts: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return left-padded ids and their mask.

    Each prompt is padded with its own first token, so that a repetition penalty sees no extra token.
    """
    columns = torch.arange(-max(map(len, prompts)), 0) + torch.tensor([[len(prompt)] for prompt in prompts])
    ids = torch.stack([prompt.cpu()[row.clamp(min=0)] for prompt, row in zip(prompts, columns, strict=True)])
    return ids.to(device), (columns >= 0).long().to(device)


def _check_cache_implementation(name: str | None) -> None:
    if name not in (None, "dynamic", "static"):
        raise ValueError(
            f"xPos models do not support cache_implementation={name!r}. Leave it out, as the default cache "
            "keeps only what it must, or use 'static' for torch.compile."
        )
