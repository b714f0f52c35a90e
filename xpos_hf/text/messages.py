"""Normalizing chat messages and tools from the formats of OpenAI, ShareGPT and TRL to the one that templates take."""

import json
from typing import Any, NamedTuple

from ..errors import InputError

Message = dict[str, Any]

# ShareGPT's words, Gemini's, and OpenAI's earlier ones.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")
USUAL_ROLES = {*_ROLES, *_ROLES.values(), "system", "developer"}


class JsonResult(str):
    """A tool's result that was no string, as JSON. A template that writes JSON itself is given the value."""


def role_of(given: Any) -> str | None:
    """Return a message's role, or `None` if `given` is not a message."""
    message = _renamed(given) if isinstance(given, dict) else {}
    is_message = isinstance(message.get("role"), str) and {"content", "tool_calls", "function_call"} & message.keys()
    return message["role"].strip().lower() if is_message else None


def message_of(given: Any) -> Message:
    if (role := role_of(given)) is None:
        raise InputError(f'a message must have a "role" and a "content"; got {str(given)[:60]!r}.')
    message = {field: value for field, value in _renamed(given).items() if value is not None}
    content = message.pop("content", "")
    calls = _listed(message.pop("tool_calls", None), "tool_calls")
    functions = _listed(message.pop("function_call", None), "function_call")
    if role == "function_call":
        reasoning, tag, call = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        if isinstance(_from_json(call), dict | list):
            content = reasoning + tag
            functions = _listed(call, "a function_call")
    calls = [_call(call) for call in (*calls, *map(_as_tool, functions))]
    role = _ROLES.get(role, role)
    return plain(message) | {"role": role, "content": _text(content, role)} | ({"tool_calls": calls} if calls else {})


def tools_of(tools: Any, functions: Any) -> list[Any] | None:
    """Return a row's tools, from its `tools` or `functions` column. A column that holds no objects is ignored."""
    tools, functions = (cell if "{" in str(cell) else None for cell in (tools, functions))
    listed = [*_listed(tools, "tools"), *map(_as_tool, _listed(functions, "functions"))]
    return [_without_padding(tool) for tool in listed] or None


def options_of(given: Any) -> dict[str, Any] | None:
    if not isinstance(options := plain(_from_json(given)) or {}, dict):
        raise InputError(f"chat_template_kwargs must be an object; got {str(given)[:60]!r}.")
    return {name: value for name, value in options.items() if value is not None} or None


def with_arguments_as_text(value: Any) -> Any:
    """A message, or a part of one, for a template that takes a call's arguments as JSON text."""
    if isinstance(value, list):
        return [with_arguments_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("arguments"), dict):
        return value | {"arguments": json.dumps(value["arguments"], ensure_ascii=False, default=str)}
    return value | {field: with_arguments_as_text(value[field]) for field in value.keys() & {"tool_calls", "function"}}


def plain(value: Any) -> Any:
    """Return a value with each `Number` turned back into a Python number."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def _renamed(message: dict[Any, Any]) -> dict[str, Any]:
    lowered = {str(key).strip().lower(): value for key, value in message.items()}
    return {key if _KEYS.get(key) in lowered else _KEYS.get(key, key): value for key, value in lowered.items()}


def _text(content: Any, role: str) -> str:
    """Return a message's content as text. A tool's result may be any JSON, so its text parts must be marked as such."""
    are_pieces = isinstance(content, list) and all(
        isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
    )
    if are_pieces and (role != "tool" or {piece.get("type") for piece in content} == {"text"}):
        return "".join(piece["text"] for piece in content)
    if isinstance(content, str):
        return str(content)
    if role != "tool" and not isinstance(content, int | float):
        raise InputError(f"a message's content must be text; got {str(content)[:60]!r}.")
    text = json.dumps(plain(content), ensure_ascii=False, default=str)
    return JsonResult(text) if role == "tool" else text


def _listed(given: Any, name: str) -> list[dict[str, Any]]:
    """Return one object or several as a list. Any may be JSON text, as tables need the same fields in every row."""
    value = _from_json(given.strip() if isinstance(given, str) else given) or []
    objects = [plain(_from_json(item)) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{name} must be a list of objects; got {str(given)[:60]!r}.")
    return objects


def _as_tool(function: dict[str, Any]) -> dict[str, Any]:
    return function if "function" in function else {"type": "function", "function": function}


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Normalize a tool call. OpenAI saves its arguments as JSON text, which a template would quote."""
    call = {field: value for field, value in given.items() if value is not None}
    if isinstance(call.get("function"), dict):
        return call | {"function": _call(call["function"] | {"arguments": call["function"].get("arguments")})}
    if "arguments" in given and isinstance(arguments := _from_json(given["arguments"] or {}), dict):
        call["arguments"] = arguments
    return call


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _without_padding(schema: Any) -> Any:
    """`datasets` gives every tool the fields of all the others, as nulls. A schema means a null only as a value."""
    if not isinstance(schema, dict):
        return schema
    return {key: _without_padding(x) for key, x in schema.items() if x is not None or key in ("default", "const")}


class Number(str):
    """A number, spelled as in the file."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    prompt_length: int  # So many leading messages are not learnt, whoever wrote them.
    options: dict[str, Any] | None = None  # For the template.
