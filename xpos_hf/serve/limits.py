"""Limits on each request, and on all open requests together, which bound the server's memory."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from .refusals import Refusal

# About a million tokens of English.
MAX_REQUEST_BYTES = 4_000_000
MAX_RENDERED_CHARACTERS = 2 * MAX_REQUEST_BYTES
MAX_MESSAGES = 20_000
MAX_CHOICES = 1024

# Of a request's JSON. The ids of a prompt are not counted.
MAX_VALUES = 200_000
MAX_KEYS = 10_000
MAX_DEPTH = 64

# Over all of a request's choices.
MAX_PROMPT_TOKENS = 2**21
MAX_REPLY_TOKENS = 2**20
MAX_SCORES = 500_000
MAX_ECHOED_CHARACTERS = 4 * MAX_REQUEST_BYTES

# A long request is refused while the open ones hold `MAX_OPEN_BYTES`. A short one always gets in.
LONG_REQUEST_BYTES = 100_000
MAX_OPEN_BYTES = 6 * MAX_REQUEST_BYTES
MAX_OPEN_REQUESTS = 512
SECONDS_FOR_A_BODY = 120

# In the search indexes that are kept between requests.
MAX_INDEXED_CHARACTERS = 4 * MAX_REQUEST_BYTES

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_size(body: bytes) -> None:
    """Refuse a JSON body that is too large or too deeply nested.

    This runs before validation, which takes a kilobyte for each wrong value. Invalid JSON is left to validation.
    """
    if _least_values(body) > MAX_VALUES and _least_values(_STRING.sub(b"", body)) > MAX_VALUES:
        raise Refusal(f"A request may hold at most {MAX_VALUES:,} values.")
    try:
        fields = from_json(body)
    except ValueError:
        return
    if not isinstance(fields, dict) or len(fields) > MAX_KEYS:
        raise Refusal(f"The request is malformed: it must be an object of at most {MAX_KEYS:,} fields.")
    left = MAX_VALUES
    for name, value in fields.items():
        if name == "generation_config" and isinstance(value, str):
            check_size(value.encode())
        elif name != "prompt" and (left := left - _count_values(value, name[:200], left)) < 0:
            raise Refusal(
                f"The field {name[:200]} is refused: a request may hold at most {MAX_VALUES:,} values.", name[:200]
            )


def check_work(
    lengths: Sequence[int], each: int, max_tokens: int, top: int | None, scores_prompt: bool, longest: int
) -> None:
    """Refuse a request that asks for too much work.

    Its prompts have these `lengths` in tokens, and `each` choices apiece. `longest` is the server's limit on one prompt
    or reply, which is always allowed.
    """
    choices = len(lengths) * each
    prefilled = sum(lengths) * each
    generated = choices * max_tokens
    scores = 0 if top is None else (generated + prefilled * scores_prompt) * (top + 1)
    amounts = [
        ("n", "choices", choices, MAX_CHOICES),
        ("n", "prompt tokens, over all choices", prefilled, max(MAX_PROMPT_TOKENS, longest)),
        ("n", "new tokens, over all choices", generated, max(MAX_REPLY_TOKENS, longest)),
        ("logprobs", "log-probabilities", scores, MAX_SCORES),
    ]
    for field, what, asked, limit in amounts:
        if asked > limit:
            raise Refusal(
                f"The field {field} is refused: a request may have at most {limit:,} {what}, not {asked:,}.", field
            )


def _least_values(body: bytes) -> int:
    """Estimate the number of values without parsing, since parsing many lists or keys blocks every other thread."""
    return max(body.count(b"[") + body.count(b"{"), body.count(b":"))


def _count_values(value: Any, field: str, enough: int) -> int:
    level = [value]
    count = 0
    for _ in range(MAX_DEPTH):
        count += len(level)
        if not level or count > enough:
            return count
        if any(isinstance(x, dict) and len(x) > MAX_KEYS for x in level):
            raise Refusal(f"The field {field} is refused: an object may have at most {MAX_KEYS:,} keys.", field)
        containers = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        level = [item for container in containers for item in container]
    raise Refusal(f"The field {field} is refused: it may be nested at most {MAX_DEPTH} deep.", field)
