"""Printing tokens as they come, so that the prompt and the output together are what `decode` gives."""

import os
import re
import sys
from typing import Any

from torch import Tensor

from ..support.terminal import printable

# How a token is spelled depends on those before it, so these many are decoded along with it.
_CONTEXT_TOKENS = 64


class Printer:
    """A streamer for `generate()`. Transformers' own decodes new tokens alone, and so can lose their first space."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._has_seen_prompt = tokenizer, False
        self._restart(prompt)

    def put(self, tokens: Tensor) -> None:
        """Of several sequences, the first is printed."""
        if self._has_seen_prompt:
            self._tokens += tokens[0].flatten().tolist()
            self._print(self._settled(text := self._decode(self._tokens)))
            if len(self._tokens) > 8 * _CONTEXT_TOKENS and self._printed == text:
                self._restart(self._tokens)
        self._has_seen_prompt = True

    def end(self) -> None:
        self._print(self._decode(self._tokens), is_final=True)

    def print_whole(self, prompt: list[int], sequence: list[int]) -> None:
        """For the modes of decoding that revise their tokens, and so cannot stream."""
        self._printed, self._tokens = self._decode(prompt), sequence
        self.end()

    def _restart(self, tokens: list[int]) -> None:
        # A character has up to four bytes, and the context should not begin among them.
        endings = [tokens[-_CONTEXT_TOKENS - extra :] for extra in range(4)]
        self._tokens = min(endings, key=lambda ending: self._decode(ending).count("\ufffd"))
        self._printed = self._decode(self._tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _settled(self, text: str) -> str:
        """Without the end that later tokens may still change: part of a character, or a space before punctuation."""
        last = self._tokenizer.convert_ids_to_tokens(self._tokens[-1])
        if last is None or last in self._tokenizer.all_special_tokens or re.fullmatch(r"<0x[\dA-F]{2}>", last):
            return self._printed  # One wrong byte spoils a whole run of bytes.
        return re.sub(
            r"\ufffd+\Z| .{0,3}\Z" if self._tokenizer.clean_up_tokenization_spaces else r"\ufffd+\Z", "", text
        )

    def _print(self, text: str, is_final: bool = False) -> None:
        if len(text) > len(self._printed) or is_final:
            new = text[len(os.path.commonprefix([self._printed, text])) :]  # noqa: RUF071
            print(printable(new) if sys.stdout.isatty() else new, end="\n" * is_final, flush=True)
            self._printed = text
