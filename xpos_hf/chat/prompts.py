"""From messages to tokens: the template, the system prompt that is pinned, and tokenizing only what has changed."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from ..data.rendering import common_characters
from ..data.tokenizing import encode, opening_tokens
from ..errors import InputError, first_line

logger = logging.getLogger(__name__)

Message = dict[str, Any]

# Text is tokenized again from this many characters before a change, and this many tokens before it must agree.
_CONTEXT_CHARACTERS, _AGREEING_TOKENS = 256, 8


def common_length(first: Tensor, second: Tensor) -> int:
    """Of the tokens that both start with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.nonzero()[0]) if differs.any() else shorter


def count_system_messages(messages: list[Message]) -> int:
    return next((at for at, x in enumerate(messages) if x["role"] not in ("system", "developer")), len(messages))


def system_prompt_length(
    tokens_of: Callable[[list[Message]], list[int]], messages: list[Message], quotations: str = ""
) -> int:
    """How many tokens come before the user's first own words, which includes a template's default system prompt."""
    system = messages[: count_system_messages(messages)]
    one, other = (torch.tensor(tokens_of([*system, {"role": "user", "content": quotations + x}])) for x in "AZ")
    return common_length(one, other)


def sinks_to_pin(config: Any, length: int, rereads: bool = False) -> int:
    """The number of sinks that keeps a system prompt of `length` tokens visible."""
    size = config.attention_block_size
    if length > size and rereads:
        logger.warning("The system prompt is longer than a block. Its start stays visible, and the rest is searched.")
    elif length > size and config.blockwise and not config.lookback_keys:
        logger.warning(
            "The system prompt has %d tokens, but only the first %d, one block, stay visible in a long conversation. "
            "Shorten it, turn on rereading, or convert the model with a larger --block-size.",
            length,
            size,
        )
    return min(max(length, config.num_sink_tokens), size)


class Prompts:
    """The tokens of a conversation's successive prompts. Without a chat template, a prompt is the messages' text."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, template_options
        self.is_plain = not (tokenizer.chat_template or template_options.get("chat_template"))
        self._opening = opening_tokens(tokenizer) if self.is_plain else []  # A template spells its own BOS.
        self._last = "", torch.zeros(0, dtype=torch.int32)

    def tokens_of(self, messages: list[Message]) -> Tensor:
        """The whole history is rendered, since a template may rewrite any of it. Only tokenizing is costly."""
        (old_text, old), text = self._last, self._render(messages)
        unchanged, context = common_characters(old_text, text), _CONTEXT_CHARACTERS
        while (start := unchanged - context) > 0:
            old_end, end = (_tensor(ids) for ids in encode(self._tokenizer, [old_text[start:], text[start:]], True))
            # A tokenizer that starts in mid-text may be out of step at first.
            agreed = common_length(old_end, end) - _AGREEING_TOKENS
            if agreed > 0 and torch.equal(old[agreed - len(old_end) :], old_end[agreed:]):
                tokens = torch.cat([old[: agreed - len(old_end)], end[agreed:]])
                break
            context *= 4
        else:
            tokens = _tensor(self._encode(text))
        self._last = text, tokens
        return tokens

    def system_prompt_length(self, messages: list[Message], quotations: str = "") -> int:
        return system_prompt_length(lambda probe: self._encode(self._render(probe)), messages, quotations)

    def _render(self, messages: list[Message]) -> str:
        if self.is_plain:
            return "".join(message["content"] for message in messages)
        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            return self._tokenizer.apply_chat_template(messages, **self._options | options)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {first_line(error)}") from error

    def _encode(self, text: str) -> list[int]:
        [tokens] = encode(self._tokenizer, [text], special=True)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens


def _tensor(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.int32)
