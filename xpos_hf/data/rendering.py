"""From chats to tokens and targets, through the tokenizer's chat template.

Most templates do not mark the assistant's turns. So a turn is taken to be what the template adds to the prompt that
`generate()` would be given for it, which holds for any template.
"""

import logging
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError, first_line
from .chats import Chat
from .tokenizing import special_tokens

logger = logging.getLogger(__name__)

# It needs no new tokens, and so suits any tokenizer.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content or '' }}"
    "{{ message.tool_calls | tojson if message.tool_calls else '' }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)

Span = tuple[int, int]


def tokenize_chats(chats: Iterable[Chat], tokenizer: Any) -> Iterator[tuple[list[int], list[bool]]]:
    """The tokens of each text that the chats give, and which of them the assistant wrote."""
    if not tokenizer.chat_template or not tokenizer.is_fast:
        raise InputError("Chats need a fast tokenizer with a chat_template. Set one, or choose another tokenizer.")
    endings, found, skipped = (*special_tokens(tokenizer), tokenizer.eos_token), False, Counter[str]()
    for chat in chats:
        try:
            texts = _texts(chat, tokenizer)
            skipped.update([] if texts else ["have no reply of the assistant"])
        except (TemplateError, TypeError, ValueError) as error:
            texts = []
            skipped[f"the template refuses ({first_line(error)})"] += 1
        for text, spans in texts:
            if not text.endswith(endings):  # The model has to learn to stop.
                text += tokenizer.eos_token
                spans[-1] = spans[-1][0], len(text)
            found = True
            yield _with_targets(text, spans, tokenizer)
    if not found:
        raise InputError(f"There is nothing to learn from chats that {' or '.join(list(skipped)[:3])}.")
    for reason, count in skipped.most_common(3):
        logger.warning("Skipped %d chat(s) that %s.", count, reason)


def _texts(chat: Chat, tokenizer: Any) -> list[tuple[str, list[Span]]]:
    """One text, unless the template rewrites earlier turns, as those that drop reasoning do. Then one for each."""

    def render(count: int, **options: Any) -> str:
        return tokenizer.apply_chat_template(chat.messages[:count], tools=chat.tools, tokenize=False, **options)

    texts: list[tuple[str, list[Span]]] = []
    for index, message in enumerate(chat.messages):
        if not _is_learnt(message) or index < max(1, chat.prompt_length):
            continue
        prompt, text = render(index, add_generation_prompt=True), render(index + 1).rstrip()
        spans: list[Span] = []
        if texts:
            before, earlier = texts[-1]
            # Some templates add EOS after the last turn only.
            kept = before if text.startswith(before) else before.removesuffix(tokenizer.eos_token).rstrip()
            if text.startswith(kept):
                spans = [(start, min(stop, len(kept))) for start, stop in earlier]
                texts.pop()
        if (start := common_characters(prompt, text)) < len(text) or spans:
            texts.append((text, [*spans, (start, len(text))]))
    return texts


def _is_learnt(message: dict[str, Any]) -> bool:
    """A weight of 0 is OpenAI's mark for a turn that is only context."""
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight", 1) != 0


def _with_targets(text: str, spans: list[Span], tokenizer: Any) -> tuple[list[int], list[bool]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, stops = zip(*encoded["offset_mapping"], strict=True)
    is_target = [False] * len(starts)
    for start, stop in spans:
        first, end = bisect_right(stops, start), bisect_left(starts, stop)
        is_target[first:end] = [True] * (end - first)
    return encoded["input_ids"], is_target


def common_characters(old: str, new: str) -> int:
    """How many both start with."""
    if new.startswith(old):
        return len(old)
    return bisect_left(range(len(old) + 1), True, key=lambda length: not new.startswith(old[:length])) - 1
