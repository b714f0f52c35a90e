"""Turning a request's messages or text into the tokens that the model reads, and its number of attention sinks."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..chat.embeddings import Embedder
from ..chat.memory import fits
from ..chat.prompts import reread_budget, sinks_to_pin, system_prompt_length
from ..chat.reranking import Reranker
from ..errors import InputError, first_line
from ..model.rereading_passages import shorten
from ..text.control_tokens import without_marks
from ..text.messages import Chat, Message, message_of
from ..text.omissions import omitted_from_prompt
from ..text.templates import ChatTemplate
from ..text.tokenizing import encode
from .limits import MAX_RENDERED_CHARACTERS
from .memories import Memories
from .refusals import Refusal

# These would change how the prompt is made, or run a template of the client's own.
_NOT_TEMPLATE_VARIABLES = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}

# A reply is spelled and parsed as it follows so many tokens.
_ENDING = 256

# Called often during long work. It raises once nobody waits for the result.
Checkpoint = Callable[[], None]


class Prompt(NamedTuple):
    tokens: Tensor
    sinks: int
    length: int  # As `usage` counts it. Rereading makes a completion's `tokens` fewer.
    ending: list[int]  # The last of the tokens that were given.
    sources: Mapping[str, Any] = {}  # What it reread, as the fields of a response.


class RequestPrompts:
    def __init__(
        self,
        config: Any,
        tokenizer: Any,
        max_tokens: int,
        users: int,
        embedder: Embedder | None = None,
        reranker: Reranker | None = None,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._memories = Memories(users, embedder, reranker)
        self._budget = reread_budget(config)
        # A tokenizer fails if one thread switches its settings while another uses it. So each use has its own.
        self._for_search = copy.deepcopy(tokenizer)
        self._for_template = copy.deepcopy(tokenizer)
        encode(self._for_search, ["a"]), tokenizer("a")

    def of_text(self, given: str | list[int], may_reread: bool) -> Prompt:
        """Build the prompt of a completion. An empty string becomes the token that begins a document."""
        tokenizer = self._tokenizer
        ids = tokenizer(given, verbose=False)["input_ids"] if isinstance(given, str) else given
        ids = ids or [x for x in (tokenizer.bos_token_id, tokenizer.eos_token_id) if x is not None and given == ""][:1]
        tokens = self._checked(ids, "prompt")
        budget = self._budget * may_reread
        try:
            short = shorten(tokens, self._config, budget)
        except ValueError as error:
            raise Refusal(f"{error} Start the server with --reread 0.", "prompt") from None
        passages = [{"text": tokenizer.decode(ids[start:stop]), "start_token": start} for start, stop in short.passages]
        return Prompt(short.ids, short.pinned, len(ids), ids[-_ENDING:], {"passages": passages} if passages else {})

    def of_chat(
        self,
        given: list[Message],
        tools: list[Any],
        options: dict[str, Any],
        field: str,
        scope: Hashable,
        checkpoint: Checkpoint = lambda: None,
    ) -> Prompt:
        """Build the prompt of a chat. `field` is the request's name for its messages, for error messages."""
        if not self._tokenizer.chat_template:
            raise Refusal("This model has no chat template. Use /v1/completions.", field)
        unknown = {name for name, value in options.items() if value and name not in str(self._tokenizer.chat_template)}
        if refused := unknown | _NOT_TEMPLATE_VARIABLES & options.keys():
            names = ", ".join(sorted(refused))[:200]
            raise Refusal(f"chat_template_kwargs cannot set {names} in this model's template.", "chat_template_kwargs")
        try:
            chat = Chat([_message(x, " ") for x in given], tools or None, 0, options)
            return self._rendered(given, self._template.with_known_roles(chat), field, scope, checkpoint)
        except Refusal:
            raise
        except (TemplateError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = without_marks(first_line(error))[:500]
            raise Refusal(f"The field {field} is malformed, or the chat template refuses it: {reason}", field) from None

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the chat template shows tools to the model.

        Some clients offer tools with every chat. A model that cannot see them simply replies without a call.
        """
        tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
        chat = Chat([{"role": "user", "content": "Hello"}], [tool], 0)
        return not self._tokenizer.chat_template or not self._omitted(chat)

    def _omitted(self, chat: Chat) -> list[str]:
        return omitted_from_prompt(chat, lambda marked: self._template.render(marked, marked.messages, as_prompt=True))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._for_template)

    def _rendered(
        self, given: list[Message], chat: Chat, field: str, scope: Hashable, checkpoint: Checkpoint
    ) -> Prompt:
        template = self._template
        config = self._config

        def tokens_of(messages: list[Message]) -> list[int]:
            checkpoint()
            escaped = template.escaped(chat._replace(messages=messages))
            text = template.render(escaped, escaped.messages, as_prompt=True)
            if len(without_marks(text)) > MAX_RENDERED_CHARACTERS:
                raise Refusal(
                    f"The chat is too long: once rendered, it has over {MAX_RENDERED_CHARACTERS:,} characters.", field
                )
            return template.control.encode(text)

        messages = chat.messages
        pinned = 0
        sources = {}
        if self._budget and not fits(config, messages, (), lambda whole: len(tokens_of(whole))):
            # A part of a message may be its question, and so has a line of its own.
            parted = template.with_known_roles(chat._replace(messages=[_message(x, "\n\n") for x in given])).messages
            with self._memories.of(messages, scope, config, self._for_search, checkpoint) as memory:
                messages, passages, pinned, note = memory.shorten(parted, (), tokens_of)
            sources = {"passages": [vars(passage) for passage in passages], "source_note": note} if passages else {}
        if omitted := self._omitted(chat._replace(messages=messages)):
            raise Refusal(f"The field {field} has a {omitted[0]}, which this model's chat template leaves out.", field)
        tokens = self._checked(ids := tokens_of(messages), field)
        length = system_prompt_length(tokens_of, messages)
        try:
            sinks = max(pinned, sinks_to_pin(config, length, bool(self._budget)))
        except InputError as error:
            raise Refusal(str(error), field) from None
        return Prompt(tokens, sinks, len(ids), ids[-_ENDING:], sources)

    def _checked(self, ids: list[int], field: str) -> Tensor:
        if len(ids) > (limit := self._max_tokens):
            raise Refusal(f"The prompt has {len(ids):,} tokens, and this server's --max-tokens is {limit:,}.", field)
        if not ids:
            raise Refusal("The prompt is empty.", field)
        if min(ids) < 0 or max(ids) >= self._config.vocab_size:
            raise Refusal(f"The prompt has a token outside the model's vocabulary of {self._config.vocab_size}.", field)
        return torch.tensor(ids)


def _message(given: Message, between_parts: str) -> Message:
    if isinstance(parts := given.get("content"), list):
        if others := [part["type"] for part in parts if part["type"] not in ("text", "input_text", "output_text")]:
            raise ValueError(f"this model reads only text, and no {others[0]}.")
        given = given | {"content": between_parts.join(part["text"] for part in parts)}
    return message_of(given)
