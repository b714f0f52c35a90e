"""Detecting the parts of a chat that a chat template leaves out or truncates."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .control_tokens import without_marks
from .messages import Chat, Message
from .templates import MARK, REFUSALS, ChatTemplate, shows, squeezed

# These say how a message is to be used. They are no part of what was said.
_BOOKKEEPING = ("role", "weight", "id", "tool_call_id", "type", "status", "cache_control")

# Templates leave out the reasoning of earlier turns on purpose.
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Omission(NamedTuple):
    kind: str
    words: list[str]
    is_field: bool  # Without any other part, such as a message or a call, the rest of a chat means something else.


def omissions(template: ChatTemplate, chat: Chat, texts: dict[int, str]) -> list[Omission]:
    """The parts that the model is not shown. `texts` are those trained on, by their last message's index.

    A short part may stand in a text by chance, so each is also given a mark, which has to come through.
    """
    parts = _Parts()
    marked = parts.chat(chat)
    without_text = set(range(len(parts.found)))
    without_mark = set(without_text)
    for index, text in texts.items():
        text = squeezed(text)
        without_text = {at for at in without_text if not all(shows(text, words) for words in parts.found[at].words)}
        try:
            without_mark -= _marks_in(template.render(marked, marked.messages[: index + 1]))
            if without_mark:  # Some parts stand only in a prompt.
                without_mark -= _marks_in(template.render(marked, marked.messages[:index], as_prompt=True))
        except REFUSALS:  # The words alone have to tell.
            without_mark = set()
    return [parts.found[at] for at in sorted(without_text | without_mark)]


def omitted_from_prompt(chat: Chat, render: Callable[[Chat], str]) -> list[str]:
    """The kind of each part that the prompt for a reply would lack."""
    parts = _Parts()
    messages = [{field: value for field, value in x.items() if field not in _REASONING} for x in chat.messages]
    marked = parts.chat(chat._replace(messages=messages))
    with suppress(*REFUSALS):
        shown = _marks_in(render(marked))
        return [part.kind for at, part in enumerate(parts.found) if at not in shown]
    return []


class _Parts:
    """Each method lists the parts of a value, with their kinds and their words, and returns it with their marks."""

    def __init__(self) -> None:
        self.found: list[Omission] = []

    def chat(self, chat: Chat) -> Chat:
        tools = [self.function("tool definition", tool) for tool in chat.tools or ()]
        return chat._replace(messages=[self.message(message) for message in chat.messages], tools=tools or None)

    def message(self, message: Message) -> Message:
        marked = dict(message)
        role = message["role"]
        for field, value in message.items():
            if field == "tool_calls" and isinstance(value, list):
                marked[field] = [self.function("tool call", call) for call in value]
            elif field not in _BOOKKEEPING and (role, field) != ("tool", "name") and (words := list(_words(value))):
                is_field = field != "content"
                kind = f"{without_marks(field)[:30]!r} field" if is_field else f"{without_marks(role)[:30]} message"
                mark = self._add(kind, words, is_field)
                marked[field] = value + mark if isinstance(value, str) else [value, mark]
        return marked

    def function(self, kind: str, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("function"), dict):
            return given | {"function": self.function(kind, given["function"])}
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            return given
        return given | {"name": given["name"] + self._add(kind, [given["name"], *_words(given.get("arguments"))])}

    def _add(self, kind: str, words: list[str], is_field: bool = False) -> str:
        self.found.append(Omission(kind, words, is_field))
        return f"{MARK}{len(self.found) - 1}X"


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    elif isinstance(value, str) and value.strip():
        yield value


def _marks_in(text: str) -> set[int]:
    return set(map(int, re.findall(rf"{MARK}(\d{{1,9}})X", text)))
