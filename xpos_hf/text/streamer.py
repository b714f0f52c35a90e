"""Decoding tokens as they come, so that the prompt and the pieces together are what `decode` gives."""

import os
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

# How a token is spelled depends on those before it, so these many are decoded along with it.
_CONTEXT_TOKENS = 64


class TextStreamer:
    """A streamer for `generate()`. Transformers' own decodes new tokens alone, and so can lose their first space."""

    # A character has up to four bytes, and the context should not begin among them.
    CONTEXT_NEEDED = _CONTEXT_TOKENS + 3

    def __init__(self, tokenizer: Any, prompt: list[int], on_text: Callable[[str], None], eos: Any = None) -> None:
        """`on_text` is called for every token, with the text that has become certain, which may be none.

        The `eos` ids, one or several, are left out even where they are no special tokens.
        """
        self._eos = eos if isinstance(eos, list | tuple) else [eos]
        self._tokenizer = tokenizer
        self._on_text = on_text
        self._has_seen_prompt = False
        self._restart(prompt)

    def put(self, tokens: Tensor) -> None:
        """Receive new tokens from `generate()`. If there are several sequences, only the first is decoded."""
        if self._has_seen_prompt:
            self._tokens += [token for token in tokens[0].flatten().tolist() if token not in self._eos]
            settled = self._settled(text := self._decode(self._tokens))
            self._emit(max(self._emitted, settled, key=len))
            if len(self._tokens) > 8 * _CONTEXT_TOKENS and self._emitted == text:
                self._restart(self._tokens)
        self._has_seen_prompt = True

    def end(self) -> None:
        self._emit(self._decode(self._tokens))

    def put_whole(self, prompt: list[int], sequence: list[int]) -> None:
        """Emit a whole sequence at once, for decoding methods that revise their tokens and so cannot stream."""
        self._emitted = self._decode(prompt)
        self._tokens = sequence
        self.end()

    def _restart(self, tokens: list[int]) -> None:
        endings = [tokens[-length:] for length in range(_CONTEXT_TOKENS, self.CONTEXT_NEEDED + 1)]
        self._tokens = min(endings, key=lambda ending: self._decode(ending).count("\ufffd"))
        self._emitted = self._decode(self._tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _settled(self, text: str) -> str:
        """Drop an ending that later tokens may change: part of a character, or a space before punctuation."""
        last = self._tokenizer.convert_ids_to_tokens(self._tokens[-1]) if self._tokens else None
        if last is None or last in self._tokenizer.all_special_tokens or re.fullmatch(r"<0x[\dA-F]{2}>", last):
            return self._emitted  # One wrong byte spoils a whole run of bytes.
        return re.sub(
            r"\ufffd+\Z| .{0,3}\Z" if self._tokenizer.clean_up_tokenization_spaces else r"\ufffd+\Z", "", text
        )

    def _emit(self, text: str) -> None:
        new = text[len(os.path.commonprefix([self._emitted, text])) :]  # noqa: RUF071
        self._emitted = text
        self._on_text(new)
