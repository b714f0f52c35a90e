"""What is added to the stock server's endpoints: pinning the system prompt, and limits on what a client may ask."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler

from ..chat.prompts import sinks_to_pin, system_prompt_length
from ..errors import InputError, first_line
from .memories import Memories

# These would change how the prompt is made, or run a template of the client's own.
_NOT_TEMPLATE_VARIABLES = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}


# What a saved `GenerationConfig` says of itself. `transformers chat` sends one.
_NOTES = ("transformers_version", "_from_model_config")

# Below this, dividing the logits could overflow, and the likeliest token is taken.
_LOWEST_TEMPERATURE = 1e-5


# A long text takes seconds to tokenize, so it has a thread of its own, and holds up no short one.
_LONG_TEXT_CHARACTERS, _LONG_TEXT_THREAD = 100_000, ThreadPoolExecutor(1)


class _Settings(BaseModel):
    """All that a request may pass to `generate()`, whose other arguments can load models and run their code."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(ge=1)
    min_new_tokens: int | None = Field(None, ge=0)
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=100)
    sequence_bias: dict[tuple[int], float] | None = None
    stop_strings: str | list[str] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


class _Guarded(BaseHandler):
    text_field: str
    memories: Memories

    async def run_in_thread(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """It renders and tokenizes. The last argument is the request, or its prompt."""
        thread = _LONG_TEXT_THREAD if len(repr(args[-1])) > _LONG_TEXT_CHARACTERS else self._tokenizer_thread
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, partial(function, *args, **kwargs))
        except (TemplateError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The text is malformed, or the chat template refuses it: {first_line(error)}") from None

    def render_messages(self, engine: Any, messages: list[dict[str, Any]], body: dict[str, Any]) -> Any:
        if not engine.processor.chat_template:
            raise InputError("This model has no chat template. Use /v1/completions.")
        if refused := _NOT_TEMPLATE_VARIABLES & set(body.get("chat_template_kwargs") or ()):
            raise InputError(f"chat_template_kwargs cannot set {', '.join(sorted(refused))}.")
        config, quotations = engine.model_config, ""
        render = partial(super().render_messages, engine, body=body)
        if config.reread_tokens:
            messages = self.get_processor_inputs_from_messages(messages, engine.modality)
            memory = self.memories.of(messages, config, engine.processor)
            messages, _, quotations = memory.shorten(messages, (), lambda whole: len(render(whole)["input_ids"]))
        self._check_prompt_length(engine, inputs := render(messages))
        length = system_prompt_length(lambda probe: render(probe)["input_ids"], messages, quotations)
        size = config.attention_block_size
        sinks = min(length, size) if quotations else sinks_to_pin(config, length, bool(config.reread_tokens))
        return {**inputs, "num_sink_tokens": sinks, "reread_tokens": 0}  # The model is not to shorten it again.

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        if not body.get(self.text_field):
            raise InputError(f"The request has no {self.text_field}.")

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        try:
            given = super()._build_generation_kwargs(body, defaults)
            given = {name: value for name, value in given.items() if value is not None and name not in _NOTES}
            settings = _Settings(**given).model_dump()
            settings["sequence_bias"] = settings["sequence_bias"] or None
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"The setting {problem['loc'][0]} is refused: {problem['msg']}.") from None
        except (TypeError, AttributeError, json.JSONDecodeError) as error:
            raise InputError(f"A setting is malformed: {first_line(error)}") from None
        limit = self.generation_state.max_model_len
        if any(
            int(body.get(name) or 0) > limit for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")
        ):
            raise InputError(f"A reply may have at most {limit:,} tokens.")
        # In OpenAI's API these mean sampling, whatever the model's own settings.
        settings["do_sample"] = settings["do_sample"] or any(body.get(name) for name in ("temperature", "top_p"))
        is_greedy = settings["temperature"] is not None and settings["temperature"] < _LOWEST_TEMPERATURE
        if is_greedy or not settings["do_sample"]:
            settings |= {"do_sample": False} | dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
        return settings | {"max_new_tokens": min(settings["max_new_tokens"], limit)}

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        if (length := len(inputs["input_ids"])) > (limit := self.generation_state.max_model_len):
            raise InputError(f"The prompt has {length:,} tokens, and this server's --max-tokens is {limit:,}.")


class ChatHandler(_Guarded, ChatCompletionHandler):
    text_field = "messages"


class ResponsesHandler(_Guarded, ResponseHandler):
    text_field = "input"


class TextHandler(_Guarded, CompletionHandler):
    text_field = "prompt"
