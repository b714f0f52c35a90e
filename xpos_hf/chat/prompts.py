"""Turning messages into a prompt's tokens, and pinning the system prompt as attention sinks."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from ..errors import InputError, first_line
from ..text.control_tokens import ControlTokens
from ..text.messages import Chat, Message
from ..text.omissions import omitted_from_prompt
from ..text.retokenizing import Retokenizer, common_length
from ..text.tokenizing import opening_tokens

logger = logging.getLogger(__name__)


def count_system_messages(messages: list[Message]) -> int:
    return next((at for at, x in enumerate(messages) if x["role"] not in ("system", "developer")), len(messages))


def system_prompt_length(tokens_of: Callable[[list[Message]], list[int]], messages: list[Message]) -> int:
    """How many tokens come before the user's first words, which includes a template's default system prompt."""
    return length_up_to(tokens_of, [*messages[: count_system_messages(messages)], {"role": "user", "content": ""}])


def length_up_to(tokens_of: Callable[[list[Message]], list[int]], messages: list[Message]) -> int:
    """How many tokens of a prompt stay the same, however its last message goes on."""
    *earlier, last = messages
    one, other = (torch.tensor(tokens_of([*earlier, last | {"content": last["content"] + x}])) for x in "AZ")
    return common_length(one, other)


def reread_budget(config: Any, asked: int | None = None) -> int:
    """Return the number of tokens that a chat may reread. Unless it is set, a model that would forget rereads."""
    if asked is None and config.stated("reread_tokens") is None:
        return config.usual_reread_tokens
    return config.reread_budget(asked)


def sinks_to_pin(config: Any, length: int, rereads: bool = False) -> int:
    """The number of sinks that keeps a system prompt of `length` tokens visible."""
    size = config.attention_block_size
    if length > size and rereads:
        logger.warning(
            "The system prompt is longer than an attention block. Its start stays visible, and the rest is searched "
            "for passages that match each message."
        )
    elif length > size and config.usual_reread_tokens:
        raise InputError(
            f"The system prompt has {length:,} tokens, but without rereading only one block of {size:,} can stay "
            "visible. Shorten it, leave rereading on, or use a larger --block-size."
        )
    return min(max(length, config.num_sink_tokens), size)


class Prompts:
    """The tokens of a conversation's successive prompts. Without a chat template, a prompt is the messages' text."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        own_template = template_options.get("chat_template")
        self._control = ControlTokens(tokenizer, own_template)
        self._options = self._control.escape(template_options) | {"chat_template": own_template}
        self.is_plain = not (tokenizer.chat_template or own_template)
        # A template spells its own BOS.
        self._text = Retokenizer(self._control.encode, opening_tokens(tokenizer) if self.is_plain else ())

    def tokens_of(self, messages: list[Message]) -> Tensor:
        """Tokenize the next prompt, reusing the previous prompt's tokens where its text is unchanged.

        The whole history is rendered, since a template may rewrite any of it. Only tokenizing is costly.
        """
        return self._text.tokens_of(self._render(messages))

    def afresh(self, messages: list[Message]) -> list[int]:
        """Tokenize any messages from scratch, without disturbing the tokens that `tokens_of` reuses."""
        return self._text.afresh(self._render(messages))

    def require_shown(self, system: list[Message]) -> None:
        chat = Chat([*system, {"role": "user", "content": "Hello"}], None, 0)
        if "system message" in omitted_from_prompt(chat, lambda marked: self._render(marked.messages)):
            raise InputError("The model's chat template leaves a system prompt out. Put it in your first message.")

    def _render(self, messages: list[Message]) -> str:
        if self.is_plain:
            return self._control.escape("".join(message["content"] for message in messages))
        messages = [self._control.escape_message(message) for message in messages]
        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            return self._tokenizer.apply_chat_template(messages, **self._options | options)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {first_line(error)}") from error
