"""Keeping users' text from becoming control tokens. Only a template may make those.

A template and the text in it are tokenized as one string. So a mark goes into each spelling of a control token before
the template sees it, and the string is tokenized in pieces that end at the marks. Other text is left as it is.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

from jinja2 import TemplateError

from .messages import USUAL_ROLES, Message
from .tokenizing import encode, encode_pieces

# Digits pass through a template's filters as they are, and no text can know these. A piece always ends at the first
# mark. It ends at the second only if the template has joined two texts into a control token there.
_CUT, _EDGE = (f"{secrets.randbits(66):020}" for _ in range(2))

_TAG = re.compile(r"<\S.*>|\[\S.*\]")
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")


class ControlTokens:
    """A tokenizer's special tokens, and the added tags of its template, which many tokenizers do not call special."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._source = f"{template or ''}{tokenizer.chat_template or ''}"
        self._added = {token: x for token, x in tokenizer.added_tokens_decoder.items() if self._is_control(x)}
        spellings = [token.content for token in self._added.values()]
        self._whole = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._letters = {spelling[0] for spelling in spellings}
        self._initials = _initials_of(spellings)
        self._initials_of_tags = _initials_of([x.content for x in self._added.values() if not x.special])
        self._beginnings = tuple({x[:stop] for x in spellings if not x[0].isalnum() for stop in range(1, len(x))})
        self._normalizer = None
        if any(token.normalized for token in self._added.values()) and hasattr(tokenizer, "backend_tokenizer"):
            self._normalizer = tokenizer.backend_tokenizer.normalizer

    def first_in(self, text: str) -> str | None:
        found = self._initials.search(text)
        whole = found and self._whole.match(text, found.start())
        return whole[0] if whole else None

    def first_escaped(self, marked: str) -> str | None:
        before, mark, after = marked.partition(_CUT)
        return self.first_in(before[-1] + without_marks(after[: 9 * self._longest])) if mark else None

    def cut_tags(self, text: str) -> list[str]:
        """Split plain text so that no piece spells a tag. The tokenizer itself can ignore its special tokens."""
        cuts = [match.end() for match in self._initials_of_tags.finditer(text)]
        return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]

    def escape(self, value: Any) -> Any:
        """Return any JSON value with marks inserted wherever its strings spell a control token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return self._escaped(value, self._initials) if isinstance(value, str) else value

    def escape_message(self, message: Message) -> Message:
        role = message["role"]
        if role in USUAL_ROLES and len(message) == 2 and not self._may_spell(message.get("content")):
            return message  # A long chat has thousands.
        escaped = self.escape(message)
        if role == "assistant" and isinstance(message.get("content"), str):
            escaped["content"] = self._escaped(message["content"], self._initials_in_replies)
        if role not in USUAL_ROLES and not self.template_names(role):  # Some templates make a tag of any role.
            escaped["role"] += _EDGE
        return escaped

    def template_names(self, word: str) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """The tokens of a rendered text, or of the end of one if it `continues` another."""
        pieces = [""] * continues + [piece for part in text.split(_CUT) for piece in self._cut_at_edges(part)]
        if len(pieces) == 1:
            return encode(self._tokenizer, pieces, special=True)[0]
        return encode_pieces(self._tokenizer, pieces)

    def _may_spell(self, text: Any) -> bool:
        return not isinstance(text, str) or self._normalizer is not None or any(x in text for x in self._letters)

    def _is_control(self, token: Any) -> bool:
        is_in_template = token.content in self._source and _TAG.fullmatch(token.content)
        return bool(token.special or is_in_template or _BARRED_TAG.fullmatch(token.content))

    @cached_property
    def _initials_in_replies(self) -> re.Pattern[str]:
        """The pattern for escaping a reply, which keeps the tags of reasoning and tool calls that a model writes."""
        turns = self._source
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
            turns = self._tokenizer.apply_chat_template(chat, chat_template=self._template, tokenize=False)
        of_turns = (x.content for x in self._added.values() if x.special or x.content in turns)
        return _initials_of([spelling for spelling in of_turns if "think" not in spelling.lower()])

    def _escaped(self, text: str, initials: re.Pattern[str]) -> str:
        marked = initials.sub(rf"\g<0>{_CUT}", text)
        if self._normalizer is not None and initials is self._initials:
            marked = _CUT.join(piece for part in marked.split(_CUT) for piece in self._cut_lookalikes(part))
        end = len(marked.rstrip())
        if marked.endswith(self._beginnings, 0, end):
            marked = marked[:end] + _EDGE + marked[end:]
        return text if len(marked) == len(text) else type(text)(marked)

    def _cut_lookalikes(self, text: str) -> list[str]:
        """Split text that a tokenizer would normalize into a control token, as from another letter case or width."""
        if not self._normalizer or not re.search(self._whole.pattern, self._normalizer.normalize_str(text), re.I):
            return [text]
        options = {"add_special_tokens": False, "split_special_tokens": False, "return_offsets_mapping": True}
        found = self._tokenizer(text, verbose=False, **options)
        spans = (
            span for token, span in zip(found.input_ids, found.offset_mapping, strict=True) if token in self._added
        )
        cuts = [stop - len(text[start:stop].lstrip()) + 1 for start, stop in spans]
        return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]

    def _cut_at_edges(self, marked: str) -> Iterator[str]:
        parts = marked.split(_EDGE)
        text = "".join(parts)
        start = 0
        for edge in accumulate(map(len, parts[:-1])):
            near = self._whole.finditer(text, max(start, edge - self._longest), edge + self._longest)
            if any(match.start() < edge < match.end() for match in near):
                yield text[start:edge]
                start = edge
        yield text[start:]


def without_marks(text: str) -> str:
    return text.replace(_CUT, "").replace(_EDGE, "")


def _initials_of(spellings: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of each spelling, so that overlapping ones are all found."""
    groups = groupby(sorted(spelling for spelling in spellings if len(spelling) > 1), lambda spelling: spelling[0])
    choices = (f"{re.escape(first)}(?={'|'.join(re.escape(x[1:]) for x in group)})" for first, group in groups)
    return re.compile("|".join(choices) or "(?!)")
