"""Rows that are chats, and which columns hold them. Only a column of messages is ever read from a string."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InputError
from ..text.messages import USUAL_ROLES, Chat, Message, message_of, options_of, role_of, tools_of
from ..text.tokenizing import refuse_surrogates
from .cells import same_name

# Each turn is rendered with all before it, so the cost grows with the square of this.
MAX_MESSAGES = 2000

PROMPT = "prompt"
COMPLETION = "completion"
MESSAGES = ("messages", "conversations", "conversation")
BESIDE_A_CHAT = (PROMPT, COMPLETION, "system", "tools", "functions", "chat_template_kwargs", "label")

# A Python string, or a gap between two messages, where NumPy leaves the comma out.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""", re.IGNORECASE)


def chat_column(rows: Iterable[Mapping[str, Any]], wanted: str | None = None) -> str | None:
    """The column of messages, or the completion's beside a prompt."""
    for row in rows:
        for name in [wanted] if wanted else MESSAGES:
            if isinstance(cell := _messages_in(row, name), list) and any(map(role_of, cell[:1])):
                return name
        if not wanted and _cell(row, PROMPT) is not None and _cell(row, COMPLETION) is not None:
            return COMPLETION
    return None


def chat_of(row: Mapping[str, Any], column: str) -> Chat | None:
    """`None` if the row is empty."""
    is_pair = same_name(column, COMPLETION)
    rest = _messages(given := _messages_in(row, column), "assistant" if is_pair else None)
    if not rest:
        return None
    # TRL's `chosen` may hold only the reply, too.
    is_pair |= rest[0]["role"] == "assistant" and not _names_messages(column)
    prompt = _messages(_cell(row, PROMPT), "user") if is_pair else []
    if len(prompt) + len(rest) > MAX_MESSAGES:
        raise InputError(f"a chat has more than {MAX_MESSAGES:,} messages. Split it.")
    if isinstance(system := _cell(row, "system"), str) and (prompt + rest)[0]["role"] != "system":
        prompt = _messages(system, "system") + prompt
    tools = _parsed(_cell(row, "tools"))
    functions = _parsed(_cell(row, "functions"))
    if isinstance(given, list) and _cell(given[0], "from") and not functions:  # ShareGPT's tools are bare functions.
        functions = tools
        tools = None
    is_bad_example = is_pair and str(_cell(row, "label")).strip().lower() == "false"  # TRL's unpaired preferences.
    options = options_of(_parsed(_cell(row, "chat_template_kwargs")))
    chat = Chat(prompt + rest, tools_of(tools, functions), len(prompt) + len(rest) * is_bad_example, options)
    refuse_surrogates(json.dumps(chat, ensure_ascii=False, default=str))
    return chat


def with_lists(row: dict[str, Any], wanted: str | None) -> dict[str, Any]:
    """A CSV row, where a list looks like text. It is one in a prompt, then in its completion, and in a named column."""

    def listed(name: str) -> dict[str, Any]:
        cells = {key: _parsed(cell) for key, cell in row.items() if same_name(key, name)}
        if name == COMPLETION:
            _refuse_unread(*cells.values())
        return {key: x for key, x in cells.items() if isinstance(x, list) and x and role_of(x[0]) in USUAL_ROLES}

    prompt = listed(PROMPT)
    named = listed(wanted) if wanted and not same_name(wanted, "text") else {}
    return row | prompt | (listed(COMPLETION) if prompt else {}) | named


def words_of(chat: Chat) -> str:
    """What a new tokenizer learns from, and what a chat counts for when text is held out or mixed."""
    return "".join(f"{message['role']}\n{message['content']}\n" for message in chat.messages)


def size_of(chat: Chat) -> int:
    """In characters, with its calls and other fields."""
    return sum(len(str(value)) for message in chat.messages for value in message.values()) + len(str(chat.tools or ""))


def _cell(row: Any, name: str) -> Any:
    """In any letter case. A nested one has a dotted name."""
    if not isinstance(row, Mapping):
        return None
    found = next((key for key in (name, *row) if key in row and same_name(key, name)), None)
    outer, dot, inner = name.partition(".")
    return row[found] if found is not None else _cell(_cell(row, outer), inner) if dot else None


def _names_messages(column: str) -> bool:
    return column.rpartition(".")[2].strip().casefold() in MESSAGES


def _messages_in(row: Mapping[str, Any], column: str) -> Any:
    cell = _parsed(_cell(row, column)) if _names_messages(column) else _cell(row, column)
    _refuse_unread(cell if _names_messages(column) else None)
    return cell


def _refuse_unread(*cells: Any) -> None:
    for cell in cells:
        if isinstance(cell, str) and _STARTS_A_CHAT.match(cell):
            raise InputError(f"cannot read the messages in {cell[:60]!r}. Save them as JSON Lines or Parquet.")


def _parsed(cell: Any) -> Any:
    """A table's cell holds a list or an object as JSON or, from pandas and `datasets`, as Python or NumPy prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or ",", text))):
            try:
                return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                continue
    return cell


def _messages(cell: Any, role: str | None) -> list[Message]:
    """With a `role`, text or a number is one message."""
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        return []
    if role and isinstance(cell, str | int | float):
        return [{"role": role, "content": str(cell)}]
    if not isinstance(cell, list):
        raise InputError(f"a chat must be a list of messages; got {str(cell)[:60]!r}.")
    return [message_of(message) for message in cell]
