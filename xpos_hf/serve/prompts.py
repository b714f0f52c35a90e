"""From a request's messages or text to the tokens that the model reads, and how many of them are pinned."""

import copy
import inspect
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..chat.embeddings import Embedder
from ..chat.memory import fits
from ..chat.prompts import reread_budget, sinks_to_pin, system_prompt_length
from ..data.chats import Chat
from ..data.messages import Message, message_of
from ..data.templates import ChatTemplate
from ..data.tokenizing import encode
from ..errors import InputError, first_line
from ..model.batching import check_prompt
from ..model.rereading import shorten
from .memories import Memories
from .refusals import Refusal

# These would change how the prompt is made, or run a template of the client's own.
_NOT_TEMPLATE_VARIABLES = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}


class Prompt(NamedTuple):
    tokens: Tensor
    sinks: int
    given: list[int]  # As `usage` counts them. Rereading makes a completion's `tokens` fewer.
    text: str = ""  # A completion's.


class Prompts:
    def __init__(self, config: Any, tokenizer: Any, max_tokens: int, users: int, embedder: Embedder | None) -> None:
        self._config, self._tokenizer, self._max_tokens = config, tokenizer, max_tokens
        self._memories, self._budget = Memories(users, embedder), reread_budget(config)
        # A tokenizer fails if one thread switches its settings while another uses it. So each use has its own.
        self._for_search, self._for_template = copy.deepcopy(tokenizer), copy.deepcopy(tokenizer)
        encode(self._for_search, ["a"]), tokenizer("a")

    def of_text(self, given: str | list[int], may_reread: bool) -> Prompt:
        """An empty one begins a document."""
        tokenizer = self._tokenizer
        ids = tokenizer(given, verbose=False)["input_ids"] if isinstance(given, str) else given
        ids = ids or [x for x in (tokenizer.bos_token_id, tokenizer.eos_token_id) if x is not None and given == ""][:1]
        tokens, budget = self._checked(ids, "prompt"), self._budget * may_reread
        try:
            short = shorten(tokens, self._config, budget)
        except ValueError as error:
            raise Refusal(f"{error} Start the server with --reread 0.", "prompt") from None
        return Prompt(short.ids, short.pinned, ids, given if isinstance(given, str) else tokenizer.decode(ids))

    def of_chat(
        self, given: list[Message], tools: list[Any], options: dict[str, Any], field: str, scope: Hashable
    ) -> Prompt:
        """`field` is what the request calls its messages."""
        if not self._tokenizer.chat_template:
            raise Refusal("This model has no chat template. Use /v1/completions.", field)
        if refused := _NOT_TEMPLATE_VARIABLES & options.keys():
            raise Refusal(f"chat_template_kwargs cannot set {', '.join(sorted(refused))}.", "chat_template_kwargs")
        try:
            return self._rendered(
                given, Chat([_message(x, " ") for x in given], tools or None, 0, options), field, scope
            )
        except Refusal:
            raise
        except (TemplateError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"The field {field} is malformed, or the chat template refuses it: {first_line(error)}"
            raise Refusal(problem, field) from None

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._for_template)

    def _rendered(self, given: list[Message], chat: Chat, field: str, scope: Hashable) -> Prompt:
        def tokens_of(messages: list[Message]) -> list[int]:
            text = self._template.render(chat, messages, as_prompt=True)
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

        config, messages, quotations = self._config, chat.messages, ""
        if chat.tools and self._template.render(chat, messages, True) == self._template.render(
            chat._replace(tools=None), messages, True
        ):
            raise Refusal("The field tools is refused: this model's chat template does not show them.", "tools")
        if self._budget and not fits(config, messages, (), lambda whole: len(tokens_of(whole))):
            with self._memories.of(messages, scope, config, self._for_search) as memory:
                # A part of a message may be its question, and so has a line of its own.
                messages, _, quotations = memory.shorten([_message(x, "\n\n") for x in given], ())
        tokens = self._checked(ids := tokens_of(messages), field)
        length, size = system_prompt_length(tokens_of, messages, quotations), config.attention_block_size
        try:
            sinks = min(length, size) if quotations else sinks_to_pin(config, length, bool(self._budget))
        except InputError as error:
            raise Refusal(str(error), field) from None
        return Prompt(tokens, sinks, ids)

    def _checked(self, ids: list[int], field: str) -> Tensor:
        if len(ids) > (limit := self._max_tokens):
            raise Refusal(f"The prompt has {len(ids):,} tokens, and this server's --max-tokens is {limit:,}.", field)
        try:
            check_prompt(self._config, ids)
        except ValueError as error:
            raise Refusal(str(error), field) from None
        return torch.tensor(ids)


def _message(given: Message, between_parts: str) -> Message:
    if isinstance(parts := given.get("content"), list):
        if others := [part["type"] for part in parts if part["type"] not in ("text", "input_text", "output_text")]:
            raise ValueError(f"this model reads only text, and no {others[0]}.")
        given = given | {"content": between_parts.join(part["text"] for part in parts)}
    return message_of(given)
