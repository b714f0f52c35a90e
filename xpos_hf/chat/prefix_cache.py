"""A key-value cache with the tokens that it holds, so that each new prompt prefills only what has changed."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..model.cache import Contents, XPosCache
from ..support.prefill_progress import prefill_progress
from ..text.retokenizing import common_length

# A template may word a prompt's last tokens differently in the next turn, so a copy of the cache is taken before them.
_REVISABLE_TOKENS = 16

# One copy of the cache is from the last turn, to regenerate its reply, and one from the turn before, to undo it.
_COPIES = 2

# `generate()` copies its input at every step. It gets the whole text only for the settings that look at all of it.
_RECENT_TOKENS = 256
_NEED_WHOLE_TEXT = (
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("prompt_lookup_num_tokens", "assistant_model", "assistant_early_exit", "min_length", "watermarking_config"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate"),
)


class PrefixCache:
    def __init__(self, model: Any, cache: XPosCache, tokens: Tensor) -> None:
        """`cache` holds a prefix of `tokens`. The cache's own length says how much, even after an interrupt."""
        self.model = model
        self.cache = cache.trust_weights()  # Each turn begins with `suits_model`.
        self.tokens = tokens
        self._copies: dict[int, Contents] = {}

    @classmethod
    def empty(cls, model: Any, sinks: int) -> "PrefixCache":
        return cls(model, XPosCache(model.config, num_sink_tokens=sinks), torch.zeros(0, dtype=torch.int32))

    def suits_model(self) -> bool:
        """Whether the cache is still valid: it is not if the model's weights, adapters or settings have changed."""
        try:
            self.cache.check_model(self.model.get_decoder(), afresh=True)
        except ValueError:
            return False
        return True

    @torch.no_grad()
    def prefill(self, prompt: Tensor) -> None:
        """Prefill a prompt except for its last few tokens, which are left to `generate`."""
        self._go_back(min(common_length(self.tokens, prompt), len(prompt) - 1))
        self.tokens = prompt
        start = self.cache.get_seq_length()
        stop = len(prompt) - _REVISABLE_TOKENS
        if start < stop:
            with prefill_progress(self.model.config, stop - start) as progress:
                ids = prompt[None, start:stop].to(self.model.device, torch.long)
                self.model(ids, cache=self.cache, logits_to_keep=1, on_chunk=progress.advance)
        if max(self._copies, default=0) < stop and (copy := self.cache.backup()):
            self._copies = dict([*self._copies.items(), (self.cache.get_seq_length(), copy)][-_COPIES:])

    def keep_only(self, text: Tensor | None) -> None:
        """Crop the cache to at most the prefix that it shares with `text`. `None` empties it."""
        self._go_back(0 if text is None else common_length(self.tokens, text))
        self.tokens = self.tokens[: self.cache.get_seq_length()]

    def generate(self, streamer: Any, options: dict[str, Any]) -> None:
        """Continue the prompt that was last prefilled."""
        settings = vars(self.model.generation_config) | options
        needs_all = any(_is_on(name, settings.get(name)) for name in _NEED_WHOLE_TEXT)
        prompt = self.tokens
        device = self.model.device
        ids = prompt[None, 0 if needs_all else -_RECENT_TOKENS :].to(device, torch.long)
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, len(prompt))
        options = options | {"cache": self.cache, "streamer": streamer, "reread_tokens": 0}
        sequence = self.model.generate(ids, attention_mask=mask, **options)[0]
        self.tokens = torch.cat([prompt, sequence[ids.shape[1] :].to(prompt)])

    def _go_back(self, length: int) -> None:
        """Roll the cache back to `length` tokens, or to the nearest shorter length that is possible.

        That may empty it. The model then skips the part of the prompt that cannot affect its output.
        """
        self._copies = {at: copy for at, copy in self._copies.items() if at <= length}
        if self.cache.is_consistent:
            with suppress(ValueError):  # The block before those tokens is gone, or a retention state has moved on.
                return self.cache.crop(min(length - self.cache.get_seq_length(), 0))
        if self._copies and self.cache.is_consistent:
            self.cache.restore(self._copies.popitem()[1])
        else:
            self._copies = {}
            self.cache.clear()


def _is_on(setting: str, value: Any) -> bool:
    return value not in (None, 0) and not ("penalty" in setting and value == 1)
