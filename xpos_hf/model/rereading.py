"""Rereading: retrieval within a long prompt, for a model whose attention cannot reach that far back.

`generate()` searches the distant text for passages that match the end of the prompt, and has the model read them
together with the prompt's last block. The decoding loop keeps the whole text, but the model is given the short prompt
that `rereading_passages.py` builds. docs/rereading.md describes the method.
"""

from typing import Any

import torch
from torch import Tensor

from .cache import Contents, XPosCache
from .cache_file import FileContents
from .compat import GenerationConfig, PreTrainedModel
from .configuration_xpos import XPosConfig
from .history import History
from .rereading_passages import shorten

_REFUSED = {
    "inputs_embeds": "it matches token ids",
    "position_ids": "it gives the passages new positions",
    "cache": "it reads each prompt afresh",
    "output_attentions": "most of the prompt is never computed",
    "output_hidden_states": "most of the prompt is never computed",
    "token_healing": "that tokenizes the prompt again",
}


class Rereading:
    """The retrieval state of one `generate()` call. It acts only on a prompt of more than two blocks."""

    def __init__(
        self, model: PreTrainedModel, ids: Tensor | None, given: GenerationConfig | None, asked: int | None
    ) -> None:
        settings = vars(model.generation_config) | (vars(given) if given else {})
        if settings.get("is_assistant"):
            asked = 0
        self._budget = model.config.reread_budget(settings.get("reread_tokens") if asked is None else asked)
        is_prompt_tuned = getattr(model.prepare_inputs_for_generation, "__self__", model) is not model
        if self._budget and is_prompt_tuned:
            if ids is not None and ids.shape[1] > 2 * model.config.attention_block_size:
                raise ValueError(
                    "Rereading (retrieval from a prompt of more than two blocks) does not work with the virtual "
                    "tokens of a prompt-tuning adapter. Pass reread_tokens=0 to turn rereading off."
                )
            self._budget = 0
        self._model = model
        self._ids = ids
        self._cache: RereadCache | None = None

    def __deepcopy__(self, _: object) -> None:
        """An assistant is given a copy of the call's arguments, and does not reread."""
        return None

    @property
    def is_on(self) -> bool:
        return self._budget > 0

    def start(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], length: int, sinks: int | None, copies: int
    ) -> XPosCache | None:
        """Return the call's cache if the prompt is long enough to reread, or else `None`. `length` includes padding."""
        model = self._model
        mask = model_kwargs.get("attention_mask")
        longest = length if mask is None else mask.count_nonzero(dim=1).max()
        if longest <= 2 * model.config.attention_block_size:
            return None
        given = model_kwargs | {"token_healing": settings.token_healing or None}
        for name, reason in _REFUSED.items():
            if given.get(name) is not None:
                raise ValueError(
                    f"Rereading (retrieval from a prompt of more than two blocks) takes no {name}, since {reason}. "
                    f"Leave {name} out, or pass reread_tokens=0 to turn rereading off."
                )
        assert self._ids is not None
        is_real = torch.ones_like(self._ids, dtype=torch.bool) if mask is None else mask[::copies] != 0
        static = settings.cache_implementation == "static"
        settings.use_cache = True
        self._cache = RereadCache(model.config, self._ids, is_real, self._budget, sinks, copies, static)
        return self._cache

    def inputs(self, ids: Tensor, is_first: bool) -> tuple[Tensor, Tensor | None] | None:
        """What the model is given in place of the loop's ids and mask, if the call rereads."""
        if self._cache is None:
            return None
        return self._cache.first_inputs(ids) if is_first else (ids, None)

    def add_passages(self, result: object) -> None:
        if self.is_on and isinstance(result, dict):
            found = [[]] if self._cache is None else self._cache.passages
            count = len(result["sequences"])
            result["passages"] = [list(found[row * len(found) // count]) for row in range(count)]


class RereadCache(XPosCache):
    """The cache of a `generate()` call that rereads. It holds the short prompts, so no later call can use it."""

    def __init__(
        self,
        config: XPosConfig,
        ids: Tensor,
        is_real: Tensor,
        budget: int,
        sinks: int | None,
        copies: int,
        static: bool,
    ) -> None:
        """The loop makes `copies` of each row of `ids`, for beams or samples."""
        rows = []
        pinned = []
        self.passages = []
        for row, real in zip(ids.cpu().long(), (mask.nonzero()[:, 0] for mask in is_real.cpu()), strict=True):
            short = shorten(row[real], config, budget, sinks)
            rows += [short.ids] * copies
            pinned += [[short.pinned]] * copies
            self.passages.append([(int(real[start]), int(real[stop - 1]) + 1) for start, stop in short.passages])
        # A static cache has one shape, whatever was found.
        super().__init__(config, static, config.attention_block_size if static else max(pinned)[0])
        self._prompts = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        self._prompt_length = ids.shape[1]
        self._pinned = torch.tensor(pinned, device=ids.device)
        self._pins_fewer = min(pinned)[0] < self.num_sink_tokens
        self._has_ended = False

    def first_inputs(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The short prompts and their mask, followed by any drafts that `ids` has after the prompts."""
        prompts = self._prompts.to(ids)
        drafts = ids[:, self._prompt_length :]
        mask = torch.cat([prompts >= 0, torch.ones_like(drafts, dtype=torch.bool)], dim=1)
        return torch.cat([prompts.clamp(min=0), drafts], dim=1), mask

    def history_for(self, decoder: PreTrainedModel, inputs: Tensor) -> History:
        """Return the history, with any sinks hidden that a sequence does not need.

        All sequences of a batch share one number of sinks. One that needs fewer hides the extra ones once they leave
        its two blocks.
        """
        self._refuse_reuse()
        history = super().history_for(decoder, inputs)
        if not self._pins_fewer:
            return history
        first_seen = history.rule.window_start(history.last.shifted(1))
        position = history.slots.position
        is_kept = (position < self._pinned.to(position.device)) | (position >= first_seen)
        return history.replace(slots=history.slots.masked(is_kept))

    def file_contents(self) -> FileContents:
        self._refuse_reuse()
        return super().file_contents()

    def begin_generation(self, is_assistant: bool, max_length: int | None = None) -> None:
        self._refuse_reuse()
        super().begin_generation(is_assistant, max_length and max_length - self._prompt_length + self._prompts.shape[1])

    def end_generation(self, backup: Contents | None = None) -> None:
        super().end_generation(backup)
        self._has_ended = True

    def _refuse_reuse(self) -> None:
        if self._has_ended:
            raise ValueError(
                "This cache holds the passages that were reread for one prompt, and not the whole text. To go on, pass "
                "generate() the whole text and no cache: it finds the passages anew."
            )
