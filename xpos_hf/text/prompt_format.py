"""Deriving the config's `prompt_format`: what `generate()` must know of a tokenizer and its template to reread."""

import re
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

# The words of a message, whose ends merge with the template's text in different ways.
_PROBES = ("Aa", "Zz?", "1.")
_FIXED = "M"

# The wording was chosen by measuring: see docs/rereading.md.
INTRODUCTION = "Here are some quotations from the text:\n\n"

_QUESTION_MARKS = "?？؟"


def prompt_format_of(tokenizer: Any) -> dict[str, str]:
    """The fields of a `PromptFormat`."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    def matching(pattern: str) -> list[int]:
        return [token for token, piece in enumerate(pieces) if re.search(pattern, piece)]

    fields = {
        "line_ends": sorted({*matching("\n"), *special}),
        "sentence_ends": matching(rf"[.!。！{_QUESTION_MARKS}]['\"’”]?$"),
        "question_marks": matching(rf"[{_QUESTION_MARKS}][*\s]*$"),
    }
    wording = {"gap": "\n\n", "introduction": INTRODUCTION, "quote": '"'}
    fields |= {name: tokenizer(text, add_special_tokens=False)["input_ids"] for name, text in wording.items()}
    # Line breaks at a marker's end could merge with the user's own.
    blanks = set(matching(r"^\s*$"))
    fields |= {name: _stripped(marker, blanks) for name, marker in _markers(tokenizer).items()}
    return {name: " ".join(map(str, tokens)) for name, tokens in fields.items()}


def _markers(tokenizer: Any) -> dict[str, list[int]]:
    if not tokenizer.chat_template:
        return {}

    def rendered(roles: list[str], varied: int) -> list[list[int]]:
        """One chat for each probe, which is the text of the `varied` message."""
        chats = (
            [{"role": role, "content": probe if at == varied else _FIXED} for at, role in enumerate(roles)]
            for probe in _PROBES
        )
        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            texts = [tokenizer.apply_chat_template(chat, **options) for chat in chats]
        except TemplateError:  # Some take no system prompt.
            return [[]]
        return tokenizer(texts, add_special_tokens=False)["input_ids"]

    alone = rendered(["user"], 0)
    turns = ["user", "assistant", "user"]
    # What only a prompt for a reply has, such as the start of its reasoning, depends on options.
    after_user = _same_start([_same_end(alone), _same_end(rendered(turns, 0))])
    before_user = _same_end([_same_start(alone), _same_start(rendered(turns, 2))])
    markers = {"before_user": before_user, "after_user": after_user}
    from_system = _same_end(rendered(["system", "user"], 0))
    from_user = _same_end(rendered(["system", "user"], 1))
    between = from_system[: len(from_system) - len(from_user) - len(tokenizer.tokenize(_FIXED))]
    has_own_turn = _same_end([between, before_user]) == before_user
    return markers if has_own_turn else markers | {"after_system": between}


def _same_start(rows: list[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


def _same_end(rows: list[list[int]]) -> list[int]:
    return _same_start([row[::-1] for row in rows])[::-1]


def _stripped(tokens: list[int], blanks: set[int]) -> list[int]:
    kept = [at for at, token in enumerate(tokens) if token not in blanks]
    return tokens[kept[0] : kept[-1] + 1] if kept else []
