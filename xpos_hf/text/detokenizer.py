"""Decoding single tokens to text and to bytes, for the server's log-probabilities."""

import re
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.bytes_of = cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        """Return a token's text. A token that is only part of a character is written as in OpenAI's API."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def _bytes_of(self, token: int) -> bytes:
        """Return a token's bytes. It is decoded after another token, since alone it might lose its leading space."""
        start, whole = (
            self._tokenizer.decode(self._before + more, clean_up_tokenization_spaces=False) for more in ([], [token])
        )
        if "\ufffd" not in (text := whole[len(start) :]):
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch(r"<0x([\dA-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else text.encode()


def characters_in(data: bytes) -> int:
    """Return the number of UTF-8 characters that begin in `data`."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
