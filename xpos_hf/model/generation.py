"""The hooks that tie the model to `generate()`, some of them private. The decoding loops are the stock ones."""

import copy
from typing import Any

import torch
from torch import Tensor

from .cache import XPosCache
from .compat import GenerationMixin, checked_cache, version_advice
from .configuration_xpos import VERSION_ADVICE
from .rereading import RereadCache

_HOOK_HAS_MOVED = f"generate() no longer calls _prepare_cache_for_generation. {VERSION_ADVICE}"


class XPosGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """`GenerationMixin.generate`. Of a long prompt, only the part that can change the result is computed.

        Args:
            num_sink_tokens: How many leading tokens stay visible in this call, such as a system prompt's.
            reread_tokens: Takes the place of the config's number. With rereading, an output's `passages` has the
                `(start, stop)` columns that were reread for each sequence, best first.
        """
        if not hasattr(GenerationMixin, "_prepare_cache_for_generation"):
            raise RuntimeError(_HOOK_HAS_MOVED)
        _check_cache_implementation(kwargs.get("cache_implementation"))
        self.base_model.trained_span.apply(self.config)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        backup = checked_cache(cache).backup() if cache is not None else None
        if budget := self._reread_budget(args[1] if len(args) > 1 else kwargs.get("generation_config"), kwargs):
            # The hook that makes the cache is not given the prompt.
            kwargs["reread"] = budget, args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        try:
            with version_advice():
                result = super().generate(*args, **kwargs)
            cache, backup = getattr(result, "cache", cache), None
            if budget and isinstance(result, dict):
                found, count = getattr(cache, "passages", [[]]), len(result["sequences"])
                result["passages"] = [list(found[row * len(found) // count]) for row in range(count)]
            return result
        finally:
            if cache is not None:
                cache.end_generation(backup)

    def _reread_budget(self, generation_config: Any, kwargs: dict[str, Any]) -> int:
        settings = vars(self.generation_config) | (vars(generation_config) if generation_config else {})
        asked = kwargs.pop("reread_tokens", None)
        if settings.get("is_assistant"):
            return 0
        return self.config.reread_budget(settings.get("reread_tokens") if asked is None else asked)

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        """`GenerationMixin.init_continuous_batching`. Each request holds at most three blocks of pages."""
        with version_advice():
            from .batching import start_batching  # Late, so that the model loads even if the manager has moved.

            return start_batching(self, generation_config, continuous_batching_config, workload_hints)

    def before_batching(self) -> None:
        """Called just before the batching thread starts. `xpos_hf.cpu.optimize` hands it the cores here."""

    def generate_batch(self, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`GenerationMixin.generate_batch`, which also takes `num_sink_tokens` and `reread_tokens`."""
        for name in ("num_sink_tokens", "reread_tokens"):
            if (value := kwargs.pop(name, None)) is not None:
                generation_config = copy.deepcopy(generation_config or self.generation_config)
                setattr(generation_config, name, value)
        results = super().generate_batch(inputs, generation_config, *args, **kwargs)
        if results and len(results) % len(inputs) == 0:  # The manager knows only the short prompts of rereading.
            for index, result in enumerate(results.values()):
                result.prompt_ids = list(inputs[index * len(inputs) // len(results)])
        return results

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int, **_: Any
    ) -> None:
        """The stock hook can make only stock caches. The loop feeds the model at most `length` columns."""
        implementation, cache = generation_config.cache_implementation, model_kwargs.get("cache")
        _check_cache_implementation(implementation)
        is_given, mask = cache is not None, model_kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 2 and not mask[:, -1].all():
            raise ValueError(
                "generate() cannot continue a row that ends in padding. Pad on the left: tokenizer(..., "
                "padding_side='left'). If the prompt really ends with the pad token, pass an attention_mask of ones."
            )
        # The model's own forward feeds the chunks, after it has left out those that cannot matter.
        if generation_config.prefill_chunk_size is not None:
            model_kwargs["prefill_chunk_size"] = generation_config.prefill_chunk_size
            generation_config.prefill_chunk_size = None

        # An assistant is given the main model's settings, but has its own blocks.
        sinks = None if generation_config.is_assistant else getattr(generation_config, "num_sink_tokens", None)
        sinks = model_kwargs.pop("num_sink_tokens", sinks)
        copies = max(generation_config.num_beams, generation_config.num_return_sequences)
        budget, ids = model_kwargs.pop("reread", (0, None))
        longest = budget and (generation_config._mask_length if mask is None else mask.count_nonzero(dim=1).max())
        if longest > 2 * self.config.attention_block_size:
            _check_rereading(generation_config, model_kwargs)
            if getattr(self.prepare_inputs_for_generation, "__self__", self) is not self:  # As in prompt tuning.
                raise ValueError("Rereading cannot place an adapter's virtual tokens. Pass reread_tokens=0.")
            is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[::copies] != 0
            static, generation_config.use_cache = implementation == "static", True
            cache = model_kwargs["cache"] = RereadCache(self.config, ids, is_real, budget, sinks, copies, static)
        elif cache is not None:
            if sinks is not None:
                cache.check_sinks(self.config, sinks)
            if implementation is not None or generation_config.use_cache is False:
                raise ValueError("When you pass a cache, leave out cache_implementation and use_cache=False.")
            cache._is_user_defined = True  # As the stock hook does: the loop must not run a step ahead on it.
            if copies > 1 and cache.batch_size == batch_size:
                cache.batch_repeat_interleave(copies)
            if mask is None and cache.get_seq_length():
                # generate() drops a mask of ones, whose width tells the whole text from its new part alone.
                shape = cache.batch_size, generation_config._mask_length
                model_kwargs["attention_mask"] = torch.ones(shape, dtype=torch.bool, device=self.device)
        elif generation_config.use_cache is not False:
            cache = model_kwargs["cache"] = XPosCache(self.config, implementation == "static", sinks)
        else:
            model_kwargs["num_sink_tokens"] = sinks
            if self.config.lookback_keys:
                model_kwargs["prompt_length"] = generation_config._mask_length if mask is None else mask.shape[1]
        if cache is not None:
            # The input may leave out the tokens that are cached.
            cache.begin_generation(generation_config.is_assistant, cache.get_seq_length() + length)
            # Reading all weights takes as long as a step, which is worth it for a cache that the caller keeps.
            is_kept = is_given or generation_config.return_dict_in_generate
            cache.check_model(self.get_decoder(), afresh=is_kept and not generation_config.is_assistant)

    def _get_candidate_generator(
        self, *args: Any, input_ids: Tensor, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Refuse the inputs on which the stock assisted loop loses its drafts or cuts the mask."""
        mask = model_kwargs.get("attention_mask")
        drafts_at_once = input_ids.shape[1] > 0 or kwargs.get("assistant_model") is not None
        if (mask is not None and mask.shape[1] != input_ids.shape[1]) or (
            drafts_at_once and model_kwargs.get("inputs_embeds") is not None
        ):
            raise ValueError("For this decoding, pass the whole text as input_ids, and no inputs_embeds.")
        return super()._get_candidate_generator(*args, input_ids=input_ids, model_kwargs=model_kwargs, **kwargs)

    def _prepare_attention_mask_for_generation(
        self, inputs: Tensor, generation_config: Any, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """The stock guess makes five copies of the prompt, which takes as long as our prefill."""
        ids, pad = model_kwargs.get("input_ids", inputs), generation_config.pad_token_id
        # An assistant is given the main model's mask. If there is none, pad tokens in the text are text.
        if ids.shape[1] == 0 or (pad is not None and not generation_config.is_assistant and (ids == pad).any()):
            return super()._prepare_attention_mask_for_generation(inputs, generation_config, model_kwargs)
        return torch.ones((), dtype=torch.long, device=ids.device).expand(ids.shape[:2])

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model counts on from its cache, which spares the loop a copy of all positions at every step."""

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: XPosCache | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool | None = False,
        num_sink_tokens: int | None = None,
        reread: Any = None,  # Named, so that generate() accepts it.
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.pop("past_key_values", cache)
        if is_first_iteration and cache is not None and not hasattr(cache, "history"):  # Not a user's: that is refused.
            raise RuntimeError(_HOOK_HAS_MOVED)
        if num_sink_tokens is not None:
            kwargs["num_sink_tokens"] = num_sink_tokens
        if "prompt_length" in kwargs:  # Without a cache, the tokens that would have looked back do so again.
            kwargs["outputs_to_keep"] = input_ids.shape[1] - kwargs.pop("prompt_length") + 1
        if isinstance(cache, RereadCache):  # The loop keeps the whole text, and the model sees only the short one.
            attention_mask = None
            if is_first_iteration:
                (input_ids, attention_mask), next_sequence_length = cache.first_inputs(input_ids), None
        elif is_first_iteration and cache is not None and cache.history is not None:
            # Assisted decoding would feed the cached tokens a second time.
            seen, given = cache.get_seq_length(), (input_ids if inputs_embeds is None else inputs_embeds).shape[1]
            next_sequence_length = (given if attention_mask is None else attention_mask.shape[1]) - seen
            if not 0 < next_sequence_length <= given:
                raise ValueError(
                    f"The cache already holds {seen} tokens. Pass generate() the whole text: those tokens, and at "
                    "least one more."
                )
            if attention_mask is not None and not cache.history.agrees_with(attention_mask):
                # As when a row that ended early was fed pad tokens, which this mask hides. A new prefill is cheap.
                if attention_mask.shape[1] != given:
                    raise ValueError("attention_mask has other padding than the cache. Pass generate() the whole text.")
                cache.clear()
                next_sequence_length = given
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, cache, attention_mask, inputs_embeds, is_first_iteration, **kwargs
        )

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, inputs_embeds: Tensor, **kwargs: Any) -> Tensor | None:
        """For a static cache: only the new columns of the 2D mask, whose shape is the same at every step."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)


def _check_rereading(generation_config: Any, model_kwargs: dict[str, Any]) -> None:
    reasons = {
        "inputs_embeds": "it matches token ids",
        "position_ids": "it gives the passages new positions",
        "cache": "it reads each prompt afresh",
        "output_attentions": "most of the prompt is never computed",
        "output_hidden_states": "most of the prompt is never computed",
        "token_healing": "that tokenizes the prompt again",
    }
    given = model_kwargs | {"token_healing": generation_config.token_healing or None}
    for name, reason in reasons.items():
        if given.get(name) is not None:
            raise ValueError(f"Rereading takes no {name}, since {reason}. Leave it out, or pass reread_tokens=0.")


def _check_cache_implementation(name: str | None) -> None:
    if name not in (None, "dynamic", "static"):
        raise ValueError(
            f"xPos models do not support cache_implementation={name!r}. Leave it out, as the default cache is "
            "already bounded, or use 'static' for torch.compile."
        )
