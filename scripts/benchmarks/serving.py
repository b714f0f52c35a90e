"""The benchmark's section on `xpos-hf serve`, through the `openai` client."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from xpos_hf.data import train_tokenizer
from xpos_hf.text.templates import PLAIN_TEMPLATE

from ..measuring import now
from .racing import Bench, Rows
from .real import conversion, real_sized


def serving(bench: Bench) -> Rows:
    """`xpos-hf serve` at the shape of SmolLM2-135M"""
    first, second, count = (1500, 30, 64) if bench.shrink == 1 else (100, 3, 4)
    with _served(real_sized(bench)) as client:

        def ask(messages: list[Any], **options: Any) -> Any:
            only_letters = dict.fromkeys(map(str, range(65, 91)), 100)  # Random weights would write no text.
            return client.chat.completions.create(
                model=None, messages=messages, max_tokens=count, logit_bias=only_letters, **options
            )

        def turn(messages: list[Any], text: str) -> float:
            messages.append({"role": "user", "content": text})
            start = now()
            pieces = [(chunk.choices[0].delta.content, now()) for chunk in ask(messages, stream=True)]
            messages.append({"role": "assistant", "content": "".join(piece for piece, _ in pieces)})
            return pieces[0][1] - start

        chats: list[list[Any]] = [[] for _ in range(5)]
        times = [
            (turn(chat, letter * first), turn(chat, "?" * second)) for chat, letter in zip(chats, "abcde", strict=True)
        ]
        early, late = map(median, zip(*times, strict=True))
        title = f"First token of a second turn, against a first of {first:,} tokens"
        yield title, f"{late * 1000:,.0f} ms", f"{early * 1000:,.0f} ms", f"{early / late:.2f}× speed"


@contextmanager
def served(folder: Path | str, *options: str, **environment: str) -> Iterator[Any]:
    """A client of `xpos-hf serve`."""
    import openai  # The other sections run without it.

    command = [sys.executable, "-m", "xpos_hf", "serve", str(folder), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            address = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line)))
            yield openai.OpenAI(base_url=address, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))
        finally:
            server.terminate()


@contextmanager
def _served(bench: Bench) -> Iterator[Any]:
    """Its tokenizer makes a token of each character. No compiler runs beside it."""
    tokenizer = train_tokenizer(["a"], vocab_size=257)
    tokenizer.chat_template = PLAIN_TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        conversion(bench, vocab_size=max(bench.shape["vocab_size"], 257)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with served(folder, XPOS_COMPILE="0") as client:
            yield client
