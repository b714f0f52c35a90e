"""Generating short samples from the model, for the training log and the model card."""

from statistics import mode
from typing import Any

import torch

from ...support.loading import inference
from ...text.tokenizing import opening_tokens

_NEW_TOKENS = 32
_TEMPERATURE = 0.8
_TOP_K = 40


def sample_prompt(tokenizer: Any, given: str | None, is_chat: bool, row: list[int]) -> list[int]:
    """Return the token ids of the prompt for samples.

    For plain text, the default is the most common word of a sequence, because a span of the data could be private and
    logs get shared.
    """
    if is_chat:
        messages = [{"role": "user", "content": given or "Hello!"}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    if given:
        return tokenizer(given)["input_ids"]
    words = [token for token in row if tokenizer.decode([token]).strip().isalpha()]
    return [*opening_tokens(tokenizer), mode(words or row)]


def sample_text(model: Any, tokenizer: Any, prompt: list[int]) -> str:
    """Sample a continuation of the prompt.

    It uses its own random generator, so it does not affect training, and the same weights give the same sample.
    """
    tokens = list(prompt)
    generator = torch.Generator().manual_seed(0)
    cache = None
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [tokenizer.eos_token_id]
    with inference(model):
        while len(tokens) < len(prompt) + _NEW_TOKENS:
            new = torch.tensor([tokens if cache is None else tokens[-1:]], device=model.device)
            output = model(new, cache=cache, use_cache=True, logits_to_keep=1)
            scores, candidates = output.logits[0, -1, : len(tokenizer)].float().cpu().topk(min(_TOP_K, len(tokenizer)))
            chosen = torch.multinomial((scores.nan_to_num() / _TEMPERATURE).softmax(0), 1, generator=generator)
            tokens = [*tokens, int(candidates[chosen])]
            cache = output.cache
            if tokens[-1] in stops:
                break
    return tokenizer.decode(tokens, skip_special_tokens=True)
