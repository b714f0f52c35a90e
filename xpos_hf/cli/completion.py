"""Continuing a prompt, with the text streamed to standard output."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ..data.cells import has_surrogates
from ..data.tokenizing import tokenize
from ..errors import InputError, first_line
from ..support.loading import RECOMMENDED_LOOKBACK, longest_input, reach
from ..support.streaming import TextStreamer
from ..support.terminal import print_text

logger = logging.getLogger(__name__)

# About six times the length of War and Peace.
MAX_PROMPT_BYTES = 20_000_000


def choose_prompt(prompt: str | None, file: Path | None, encoding: str) -> str:
    if (prompt is None) == (file is None):
        raise InputError("Give one of --prompt and --prompt-file.")
    text = prompt if file is None else read_prompt(file, encoding)
    if not text or text.isspace():
        raise InputError("The prompt is empty.")
    if has_surrogates(text):
        raise InputError("The prompt is not valid UTF-8.")
    return text


def read_prompt(path: Path, encoding: str) -> str:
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
    if tokenizer.chat_template and not any(token in prompt for token in tokenizer.all_special_tokens):
        logger.warning("This is a chat model, which may add nothing to bare text. To talk to it, use `xpos-hf chat`.")
    if seed is not None:
        set_seed(seed)
    printer, settings = TextStreamer(tokenizer, ids.tolist(), print_text), model.generation_config
    if settings.token_healing and None in (tokenizer.bos_token_id, tokenizer.pad_token_id):
        raise InputError("generation_config.json asks for token_healing, which needs a tokenizer with BOS and padding.")
    streams = (settings.num_beams or 1) == 1 and not settings.token_healing
    options |= {"tokenizer": tokenizer, "return_dict_in_generate": False} | ({"streamer": printer} if streams else {})
    batch = ids[None].to(model.device)
    try:
        sequences = model.generate(batch, attention_mask=torch.ones_like(batch), **options)
    except ValueError as error:
        raise InputError(
            f"These options and the model's generation_config.json cannot work: {first_line(error)}"
        ) from error
    if not streams:
        printer.put_whole(ids.tolist(), sequences[0].tolist())
    print_text("\n")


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
