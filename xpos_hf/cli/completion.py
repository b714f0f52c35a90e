"""`xpos-hf generate`: continues a prompt, and streams the new text to standard output."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ..chat import Passage
from ..chat.files import text_of_file
from ..data.packing.tokenized_parts import tokenize
from ..errors import InputError, first_line
from ..support.loading import longest_input, reach
from ..support.prefill_progress import prefill_progress
from ..support.terminal import print_text
from ..text.streamer import TextStreamer
from ..text.tokenizing import has_surrogates
from .citing import print_passages

logger = logging.getLogger(__name__)


def choose_prompt(prompt: str | None, file: Path | None, encoding: str) -> str:
    if (prompt is None) == (file is None):
        raise InputError("Give one of --prompt and --prompt-file.")
    text = prompt if file is None else text_of_file(file, encoding).text
    if not text or text.isspace():
        raise InputError("The prompt is empty.")
    if has_surrogates(text):
        raise InputError("The prompt is not valid UTF-8.")
    return text


@torch.inference_mode()
def stream_completion(model: Any, tokenizer: Any, prompt: str, seed: int | None = None, **options: Any) -> None:
    """Print the continuation of `prompt` as it is generated. `options` are passed to `generate()`."""
    # The prompt is tokenized in parts, since a tokenizer needs about a hundred times a text's size in memory.
    ids = torch.cat([torch.tensor(part, dtype=torch.long) for part, _ in tokenize([prompt], tokenizer, special=True)])
    if len(ids) + options["max_new_tokens"] > (longest := longest_input(model)):
        raise InputError(
            f"This model reads at most {longest:,} tokens, and the prompt alone has {len(ids):,}. Shorten the prompt, "
            "or lower --max-new-tokens."
        )
    config = model.config
    rereads = getattr(config, "reread_tokens", 0) and len(ids) > 2 * config.attention_block_size
    if not rereads:
        _warn_if_out_of_reach(config, len(ids))
    if tokenizer.chat_template and not any(token in prompt for token in tokenizer.all_special_tokens):
        logger.warning(
            "This is a chat model, so it may generate nothing after a prompt that is not in its chat template. To talk "
            "to it, use `xpos-hf chat`."
        )
    if seed is not None:
        set_seed(seed)
    settings = model.generation_config
    if settings.token_healing and None in (tokenizer.bos_token_id, tokenizer.pad_token_id):
        raise InputError("generation_config.json asks for token_healing, which needs a tokenizer with BOS and padding.")
    streams = (settings.num_beams or 1) == 1 and not settings.token_healing
    batch = ids[None].to(model.device)
    shows_progress = config.model_type == "xpos"
    prefilled = config.attention_block_size + config.reread_tokens if rereads else len(ids)  # Roughly, if it rereads.
    with prefill_progress(config, prefilled * shows_progress) as progress:

        def show(text: str) -> None:
            progress.close()
            print_text(text)

        printer = TextStreamer(tokenizer, ids.tolist(), show)
        options |= {"tokenizer": tokenizer, "return_dict_in_generate": True, "attention_mask": torch.ones_like(batch)}
        options |= {"streamer": printer} if streams else {}
        options |= {"on_chunk": progress.advance} if shows_progress else {}
        try:
            output = model.generate(batch, **options)
        except ValueError as error:
            problem = f"These options and the model's generation_config.json cannot work: {first_line(error)}"
            raise InputError(problem) from error
    if not streams:
        printer.put_whole(ids.tolist(), output.sequences[0].tolist())
    print_text("\n")
    if rereads:
        passages = [
            Passage(tokenizer.decode(ids[start:stop]), "the prompt", _characters_in(ids[:start], tokenizer))
            for start, stop in output.passages[0]
        ]
        print_passages(passages, "No passage was reread: nothing far back matches the prompt's question or its end.")


def _characters_in(ids: torch.Tensor, tokenizer: Any) -> int:
    return len(tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _warn_if_out_of_reach(config: Any, length: int) -> None:
    limit = reach(config)
    if limit is None or length <= 2 * config.attention_block_size + config.num_sink_tokens:
        return
    if length > limit + config.num_sink_tokens:
        sinks = f" and the first {config.num_sink_tokens}" * bool(config.num_sink_tokens)
        fact = f"at most the last {limit:,}{sinks} can count"
    else:
        fact = f"the model recalls little before the last {2 * config.attention_block_size:,}"
    remedy = (
        f"With --reread {config.usual_reread_tokens} it retrieves the earlier passages that match the prompt's end."
    )
    logger.warning("The start of the prompt is out of reach: of its %s tokens, %s. %s", f"{length:,}", fact, remedy)
