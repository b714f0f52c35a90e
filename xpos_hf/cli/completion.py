"""Continuing a prompt, with the text streamed to standard output."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer, set_seed

from ..data.tokenizing import tokenize
from ..errors import InputError
from ..support.loading import RECOMMENDED_LOOKBACK, longest_input, reach
from ..support.terminal import printable

logger = logging.getLogger(__name__)

# About six times the length of War and Peace.
MAX_PROMPT_BYTES = 20_000_000


def read_prompt(path: Path, encoding: str = "utf-8") -> str:
    """From a file, or from standard input for `-`."""
    if str(path) == "-":
        data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    else:
        with path.open("rb") as file:
            data = file.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"The prompt is larger than the limit of {MAX_PROMPT_BYTES // 10**6} MB.")
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except (UnicodeError, LookupError):
        raise InputError(f"Cannot read {path} as {encoding.upper()}. Name its encoding with --encoding.") from None


def stream_completion(model: Any, tokenizer: Any, prompt: str, seed: int | None = None, **options: Any) -> None:
    """`options` go to `generate()`."""
    # In parts, since a tokenizer takes a hundred times a text's size in memory.
    ids = torch.cat([torch.tensor(part, dtype=torch.long) for part, _ in tokenize([prompt], tokenizer, special=True)])
    if len(ids) + options["max_new_tokens"] > (longest := longest_input(model)):
        raise InputError(f"This model reads at most {longest:,} tokens, and the prompt alone has {len(ids):,}.")
    _warn_if_out_of_reach(model.config, len(ids))
    if seed is not None:
        set_seed(seed)
    ids = ids[None].to(model.device)
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)


def _warn_if_out_of_reach(config: Any, length: int) -> None:
    limit = reach(config)
    if limit is None or length <= 2 * config.attention_block_size + config.num_sink_tokens:
        return
    if length > limit + config.num_sink_tokens:
        sinks = f" and the first {config.num_sink_tokens}" * bool(config.num_sink_tokens)
        fact = f"at most the last {limit:,}{sinks} can count"
    else:
        fact = f"the model recalls little before the last {2 * config.attention_block_size:,}"
    remedy = f"With --lookback {RECOMMENDED_LOOKBACK} it can use them all."
    logger.warning("The start of the prompt is out of reach: of its %s tokens, %s. %s", f"{length:,}", fact, remedy)


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)
