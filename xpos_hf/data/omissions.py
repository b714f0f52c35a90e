"""The parts of a chat that a template leaves out or cuts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .chats import Chat
from .messages import Message
from .templates import MARK, REFUSALS, ChatTemplate, shows, squeezed

# These say how a message is to be used. They are no part of what was said.
_BOOKKEEPING = ("role", "weight", "id", "tool_call_id", "type")


def omissions(template: ChatTemplate, chat: Chat, texts: dict[int, str]) -> list[str]:
    """The kind of each part that the model is not shown. `texts` are those trained on, by their last message's index.

    A short part may stand in a text by chance, so each is also given a mark, which has to come through.
    """
    parts = _Parts()
    tools = [parts.function("tool definition", tool) for tool in chat.tools or ()]
    marked = chat._replace(messages=[parts.message(message) for message in chat.messages], tools=tools or None)
    without_text, without_mark = set(range(len(parts.found))), set(range(len(parts.found)))
    for index, text in texts.items():
        text = squeezed(text)
        without_text = {at for at in without_text if not all(shows(text, words) for words in parts.found[at][1])}
        shown = None  # If the template refuses the marks, the words alone have to tell.
        with suppress(*REFUSALS):
            shown = template.render(marked, marked.messages[: index + 1])
            if any(_mark(at) not in shown for at in without_mark):  # Some parts stand only in a prompt.
                shown += template.render(marked, marked.messages[:index], as_prompt=True)
        without_mark = {at for at in without_mark if shown is not None and _mark(at) not in shown}
    return [parts.found[at][0] for at in sorted(without_text | without_mark)]


class _Parts:
    """Each method lists the parts of a value, with their kinds and their words, and returns it with their marks."""

    def __init__(self) -> None:
        self.found: list[tuple[str, list[str]]] = []

    def message(self, message: Message) -> Message:
        marked, role = dict(message), message["role"]
        for field, value in message.items():
            if field == "tool_calls" and isinstance(value, list):
                marked[field] = [self.function("tool call", call) for call in value]
            elif field not in _BOOKKEEPING and (role, field) != ("tool", "name") and (words := list(_words(value))):
                mark = self._add(f"{role[:30]} message" if field == "content" else f"{field[:30]!r} field", words)
                marked[field] = value + mark if isinstance(value, str) else [value, mark]
        return marked

    def function(self, kind: str, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("function"), dict):
            return given | {"function": self.function(kind, given["function"])}
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            return given
        return given | {"name": given["name"] + self._add(kind, [given["name"], *_words(given.get("arguments"))])}

    def _add(self, kind: str, words: list[str]) -> str:
        self.found.append((kind, words))
        return _mark(len(self.found) - 1)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    elif isinstance(value, str) and value.strip():
        yield value


def _mark(number: int) -> str:
    return f"{MARK}{number}X"
