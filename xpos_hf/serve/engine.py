"""What the server's model process does: load the model, and batch the requests that can be batched."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner
from transformers.utils.logging import disable_progress_bar

from ..cpu.threads import release_cpu_threads
from ..errors import InputError
from ..model.batching import check_prompt, refusal
from ..support.loading import load_for_inference, load_tokenizer


class Loader(model_manager.ModelLoader):
    """Loads the one model, with this package's code, whatever name it is asked for."""

    def __init__(self, name: str, config: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self._name, self._config, self._options = name, config, options

    def load_model_and_processor(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        model_manager.CBGenerateRunner = Runner  # This process builds its runner next, and takes no argument for it.
        disable_progress_bar()
        try:
            return load_for_inference(self._name, **self._options), load_tokenizer(self._name)
        except InputError:
            model_manager.logger.disabled = True  # The server's process reports it, without a traceback.
            raise

    def load_config(self, _: str) -> tuple[Any, Any]:
        return self._config, super().load_config(self._name)[1]

    def load_processor(self, _: str) -> Any:
        return load_tokenizer(self._name)


class Runner(CBGenerateRunner):
    """The stock runner drops the settings that its batch cannot apply. Here such a request waits for `generate()`."""

    def __init__(self, model: Any, tokenizer: Any, send_results: Any, *args: Any) -> None:
        def send(ids: list[int], tokens: list[int], finished: list[Any]) -> None:
            if finished:  # The thread of `generate()` would otherwise slow the batch's down for good.
                release_cpu_threads()
            send_results(ids, tokens, finished)

        super().__init__(model, tokenizer, send, *args)

    def generate(self, request_id: int, inputs: dict[str, Any], settings: dict[str, Any], stream: bool) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        ours = {name: inputs[name] for name in ("num_sink_tokens", "reread_tokens") if name in inputs}
        seed = settings.pop("seed", None)
        check_prompt(self.model.config, inputs["input_ids"])
        if any(not 0 <= token < self.model.config.vocab_size for (token,) in settings.get("sequence_bias", ())):
            raise ValueError(f"logit_bias takes token ids from 0 to {self.model.config.vocab_size - 1}.")
        release_cpu_threads()
        config, _ = self.model._prepare_generation_config(None, **settings)  # noqa: SLF001
        if self.manager is None or config.stop_strings or config.num_beams > 1:
            tensors = {name: torch.tensor([inputs[name]]) for name in ("input_ids", "attention_mask") if name in inputs}
            settings |= ours | {"seed": seed, "return_dict_in_generate": False}
            return GenerateRunner.generate(self, request_id, tensors, settings, stream)
        batched = {"max_new_tokens": config.max_new_tokens, "eos_token_id": config.eos_token_id}
        batched["sampler"] = _Sampler(self.model, config, inputs["input_ids"], seed)
        super().generate(request_id, inputs, batched | ours, stream)

    def state(self) -> tuple[int, int, str]:
        running, waiting, details = super().state() if self.manager else (0, 0, "")
        return running + self.busy, waiting + self.queue.qsize(), details

    def _build_continuous_batching_kwargs(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def _start_continuous_batching(self, model: Any, *args: Any) -> Any:
        if refusal(model.config):
            return None
        greedy = copy.copy(model)  # It shares the weights. Each request's sampler leaves one token to pick.
        greedy.generation_config = GenerationConfig(do_sample=False, eos_token_id=-1)
        manager = super()._start_continuous_batching(greedy, *args)
        processors = manager.logit_processor
        processors.logits_processor.append(samplers := _Samplers())
        processors.supported_keys["sampler"], processors.do_processing = _Sampler, True
        processors.prepare_tensor_args = samplers.prepare
        return manager


class _Sampler:
    """One request's logits processors and random numbers, as `generate()` would have them."""

    def __init__(self, model: Any, config: Any, prompt: list[int], seed: int | None) -> None:
        self._prompt, self._samples = torch.tensor([prompt], device=model.device), config.do_sample
        config.max_length = len(prompt) + config.max_new_tokens
        model._prepare_special_tokens(config, True, model.device)  # noqa: SLF001
        self._processors = model._get_logits_processor(config, len(prompt), self._prompt, device=model.device)  # noqa: SLF001
        self._generator = torch.Generator(model.device)
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    def next_token(self, generated: list[int], scores: Tensor) -> Tensor:
        if self._processors:
            scores = self._processors(torch.cat([self._prompt, self._prompt.new_tensor([generated])], dim=1), scores)
        if self._samples and (weights := scores.softmax(dim=-1)).isfinite().all():  # An error would fail the batch.
            return torch.multinomial(weights, 1, generator=self._generator)[0, 0]
        return scores.argmax()


class _Samplers:
    """The batch's one logits processor."""

    def __init__(self) -> None:
        self._requests: list[Any] = []

    def prepare(self, requests_in_batch: list[Any], **_: Any) -> None:
        self._requests = [request.state for request in requests_in_batch if request.has_new_token]

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.zeros_like(scores)
        for row, state in enumerate(self._requests):
            generated = state.to_generation_output().generated_tokens
            chosen[row, state.logit_processor_kwargs["sampler"].next_token(generated, scores[row : row + 1])] = 1
        return chosen
