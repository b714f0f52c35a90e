"""Rows that are chats: which columns hold them, and their messages in the form that chat templates take."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from .cells import Number, refuse_surrogates, same_name

# Each turn is rendered with all before it, so the cost grows with the square of this.
MAX_MESSAGES = 2000

PROMPT, COMPLETION = "prompt", "completion"
MESSAGES = ("messages", "conversations", "conversation")
BESIDE_A_CHAT = (PROMPT, COMPLETION, "system", "tools")

# ShareGPT's words, and Gemini's.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}

# A Python string, or a gap between two messages, where NumPy leaves the comma out.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    prompt_length: int  # So many leading messages are not learnt, whoever wrote them.


def chat_column(rows: Iterable[Mapping[str, Any]], wanted: str | None = None) -> str | None:
    """The column of messages, or the completion's beside a prompt."""
    for row in rows:
        for name in [wanted] if wanted else MESSAGES:
            if _holds_messages(_cell(row, name)):
                return name
        if not wanted and _cell(row, PROMPT) is not None and _cell(row, COMPLETION) is not None:
            return COMPLETION
    return None


def chat_of(row: Mapping[str, Any], column: str) -> Chat | None:
    """`None` if the row is empty."""
    is_pair = same_name(column, COMPLETION)
    prompt = _messages(_cell(row, PROMPT), "user") if is_pair else []
    rest = _messages(_cell(row, column), "assistant" if is_pair else None)
    if len(prompt) + len(rest) > MAX_MESSAGES:
        raise InputError(f"a chat has more than {MAX_MESSAGES:,} messages. Split it.")
    tools = _plain(_parsed(_cell(row, "tools")))
    tools = tools if isinstance(tools, list) and tools else None
    if isinstance(system := _cell(row, "system"), str) and rest and (prompt + rest)[0]["role"] != "system":
        prompt = _messages(system, "system") + prompt
    refuse_surrogates(json.dumps([prompt, rest, tools], ensure_ascii=False, default=str))
    return Chat(prompt + rest, tools, len(prompt)) if rest else None


def words_of(chat: Chat) -> str:
    """What a new tokenizer learns from, and what a chat's size is counted in."""
    return "".join(f"{message['role']}\n{message['content']}\n" for message in chat.messages)


def _cell(row: Any, name: str) -> Any:
    """In any letter case. A nested one has a dotted name."""
    if not isinstance(row, Mapping):
        return None
    found = next((key for key in (name, *row) if key in row and same_name(key, name)), None)
    outer, dot, inner = name.partition(".")
    return row[found] if found is not None else _cell(_cell(row, outer), inner) if dot else None


def _parsed(cell: Any) -> Any:
    """A table's cell holds a list as JSON or, from pandas and `datasets`, as Python or NumPy prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or ",", text))):
            try:
                return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                continue
        if _STARTS_A_CHAT.match(cell):
            raise InputError(f"cannot read the messages in {cell[:60]!r}. Save them as JSON Lines or Parquet.")
    return cell


def _holds_messages(cell: Any) -> bool:
    cell = _parsed(cell)
    return isinstance(cell, list) and any(map(_is_message, cell[:1]))


def _is_message(given: Any) -> bool:
    message = _renamed(given) if isinstance(given, dict) else {}
    return isinstance(message.get("role"), str) and bool({"content", "tool_calls"} & message.keys())


def _messages(cell: Any, role: str | None) -> list[dict[str, Any]]:
    """With a `role`, plain text or a number is one message."""
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        return []
    if role and isinstance(cell, str | int | float) and not _holds_messages(cell):
        return [{"role": role, "content": str(cell)}]
    if not isinstance(messages := _parsed(cell), list):
        raise InputError(f"a chat must be a list of messages; got {str(cell)[:60]!r}.")
    return [_message(message) for message in messages]


def _message(given: Any) -> dict[str, Any]:
    if not _is_message(given):
        raise InputError(f'a message must have a "role" and a "content"; got {str(given)[:60]!r}.')
    message = _renamed(given)
    content = "" if message.get("content") is None else message["content"]
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "".join(piece["text"] for piece in content)
    if not isinstance(content, str | int | float):
        raise InputError(f"a message's content must be text; got {str(content)[:60]!r}.")
    role = message["role"].strip().lower()
    return _plain(message) | {"role": _ROLES.get(role, role), "content": str(content)}


def _renamed(message: dict[Any, Any]) -> dict[str, Any]:
    lowered = {str(key).strip().lower(): value for key, value in message.items()}
    return {key if _KEYS.get(key) in lowered else _KEYS.get(key, key): value for key, value in lowered.items()}


def _plain(value: Any) -> Any:
    """With numbers as numbers, and without the empty fields that Parquet gives every message once one has them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value
