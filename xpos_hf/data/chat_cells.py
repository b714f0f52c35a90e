"""Finding the columns of a table that hold chats, and reading a chat from a row.

A string is parsed as a list of messages only if it is in a column of messages.
"""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InputError
from ..text.messages import USUAL_ROLES, Chat, Message, message_of, options_of, role_of, tools_of
from ..text.tokenizing import refuse_surrogates
from .cells import same_name

# Each turn is rendered with all the turns before it, so the cost is quadratic in the number of messages.
MAX_MESSAGES = 2000

PROMPT = "prompt"
COMPLETION = "completion"
MESSAGES = ("messages", "conversations", "conversation")
BESIDE_A_CHAT = (PROMPT, COMPLETION, "system", "tools", "functions", "chat_template_kwargs", "label")

# Matches a Python string literal, or the gap between two messages where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""", re.IGNORECASE)


def chat_column(rows: Iterable[Mapping[str, Any]], wanted: str | None = None) -> str | None:
    """Return the name of the column of messages, or "completion" for prompt-completion pairs, or `None`."""
    for row in rows:
        for name in [wanted] if wanted else MESSAGES:
            if isinstance(cell := _messages_in(row, name), list) and any(map(role_of, cell[:1])):
                return name
        if not wanted and _cell(row, PROMPT) is not None and _cell(row, COMPLETION) is not None:
            return COMPLETION
    return None


def chat_of(row: Mapping[str, Any], column: str) -> Chat | None:
    """Return the chat in a row, or `None` if the row is empty."""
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
    """Parse the lists of messages in a CSV row, where every cell is a string.

    Lists are recognized in the prompt, in the completion if the prompt is a list, and in the column that the user
    named.
    """

    def listed(name: str) -> dict[str, Any]:
        cells = {key: _parsed(cell) for key, cell in row.items() if same_name(key, name)}
        if name == COMPLETION:
            _refuse_unread(*cells.values())
        return {key: x for key, x in cells.items() if isinstance(x, list) and x and role_of(x[0]) in USUAL_ROLES}

    prompt = listed(PROMPT)
    named = listed(wanted) if wanted and not same_name(wanted, "text") else {}
    return row | prompt | (listed(COMPLETION) if prompt else {}) | named


def words_of(chat: Chat) -> str:
    """Return a chat's roles and contents as plain text.

    A new tokenizer learns from this text, and its length is the chat's size when data is held out or mixed.
    """
    return "".join(f"{message['role']}\n{message['content']}\n" for message in chat.messages)


def size_of(chat: Chat) -> int:
    """Return a chat's size in characters, including its tool calls and other fields."""
    return sum(len(str(value)) for message in chat.messages for value in message.values()) + len(str(chat.tools or ""))


def _cell(row: Any, name: str) -> Any:
    """Return a row's cell by its name in any letter case, or `None`. A nested cell has a dotted name."""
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
    """Parse a cell that holds a list or an object as a string, and return any other cell unchanged.

    The string may be JSON or, from pandas and `datasets`, what Python or NumPy prints.
    """
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or ",", text))):
            try:
                return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                continue
    return cell


def _messages(cell: Any, role: str | None) -> list[Message]:
    """Return a cell's messages. If `role` is given, a string or a number becomes one message with that role."""
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        return []
    if role and isinstance(cell, str | int | float):
        return [{"role": role, "content": str(cell)}]
    if not isinstance(cell, list):
        raise InputError(f"a chat must be a list of messages; got {str(cell)[:60]!r}.")
    return [message_of(message) for message in cell]
