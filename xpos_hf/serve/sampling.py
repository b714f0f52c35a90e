"""Choosing one sequence's tokens, as `generate()` would, and with OpenAI's penalties."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, first_line

# Below this, dividing the logits could overflow, and the likeliest token is taken.
_LOWEST_TEMPERATURE = 1e-5


class Scored(NamedTuple):
    """A token with its log-probability and the likeliest alternatives, all before any sampling setting is applied."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Penalties(NamedTuple):
    bias: Mapping[int, float]
    frequency: float  # For each time that a token is in the reply so far.
    presence: float  # For a token that is in it at all.


def score(logits: Tensor, tokens: Tensor, top: int) -> list[Scored]:
    """Score `tokens` under `logits`, `[tokens, vocab]`. A log-probability of -inf becomes -9999, for JSON."""
    logprobs = logits.float().log_softmax(dim=-1).nan_to_num(-9999, neginf=-9999)
    own = logprobs.gather(1, tokens.to(logits.device, torch.long)[:, None])[:, 0].tolist()
    values, indices = (part.tolist() for part in logprobs.topk(min(top, logprobs.shape[1])))
    likeliest = (tuple(zip(*pair, strict=True)) for pair in zip(indices, values, strict=True))
    return [Scored(*fields) for fields in zip(tokens.tolist(), own, likeliest, strict=True)]


def resolve(model: Any, settings: dict[str, Any]) -> Any:
    """A `GenerationConfig`: the model's own, with `settings` on top."""
    temperature = settings.get("temperature", model.generation_config.temperature)
    is_cold = temperature is not None and temperature < _LOWEST_TEMPERATURE
    if is_cold or not settings.get("do_sample", model.generation_config.do_sample):
        unused = ("temperature", "top_k", "top_p", "min_p")
        settings = {name: value for name, value in settings.items() if name not in unused} | {"do_sample": False}
    elif model.generation_config.top_k is None:  # Transformers would make it 50.
        settings = {"top_k": 0} | settings
    if settings.get("eos_token_id") == []:  # Transformers fails on that, and takes this for no token.
        settings = settings | {"eos_token_id": -1}
    try:
        config, _ = model._prepare_generation_config(None, **settings | {"num_beams": 1})  # noqa: SLF001
        model._prepare_special_tokens(config, True, "cpu")  # noqa: SLF001
    except ValueError as error:
        raise InputError(f"generation_config: {first_line(error)}") from None
    return config


class Sampler:
    """Chooses the tokens of one sequence.

    A request's thread creates it on the CPU. It moves to the device at its first use, as only one thread may call MPS.
    """

    def __init__(self, model: Any, config: Any, prompt: Tensor, penalties: Penalties, seed: int | None) -> None:
        self._model = model
        self._config = copy.copy(config)
        self._config.max_length = len(prompt) + config.max_new_tokens
        self._prompt = prompt[None]
        self._samples = config.do_sample
        self._penalties = penalties
        self._seed = seed
        self._set_up_on(prompt.device)

    def _set_up_on(self, device: torch.device) -> None:
        self._prompt = prompt = self._prompt.to(device)
        self._processors = self._model._get_logits_processor(self._config, prompt.shape[1], prompt, device=device)  # noqa: SLF001
        if self._samples:
            self._generator = torch.Generator(device)
            self._generator.manual_seed(self._generator.seed() if self._seed is None else self._seed % 2**64)

    def choose(self, generated: list[int], logits: Tensor) -> int:
        if logits.device != self._prompt.device:
            self._model._prepare_special_tokens(self._config, True, logits.device)  # noqa: SLF001
            self._set_up_on(logits.device)
        scores = logits[None].to(torch.float32, copy=True)
        bias, frequency, presence = self._penalties
        if bias:
            scores[0, list(bias)] += scores.new_tensor(list(bias.values()))
        if frequency or presence:
            counts = self._prompt.new_tensor(generated).bincount(minlength=scores.shape[1])
            scores -= frequency * counts + presence * (counts > 0)
        if self._processors:
            scores = self._processors(torch.cat([self._prompt, self._prompt.new_tensor([generated])], dim=1), scores)
        if self._samples and (weights := scores.softmax(dim=-1)).isfinite().all():
            return int(torch.multinomial(weights, 1, generator=self._generator))
        return int(scores.argmax())
