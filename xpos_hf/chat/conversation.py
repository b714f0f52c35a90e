"""A chat that holds its own cache."""

import json
import logging
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from ..cpu.threads import release_cpu_threads
from ..data.cells import has_surrogates
from ..errors import InputError
from ..model.cache import XPosCache
from ..model.saving import read_file, write_file
from ..support.folders import writing_to
from ..support.loading import StrPath
from ..support.streaming import TextStreamer
from .prefix_cache import PrefixCache
from .prompts import Message, Prompts, sinks_to_pin

logger = logging.getLogger(__name__)

# About three times the length of War and Peace. A tokenizer takes a hundred times a text's size in memory.
MAX_MESSAGE_CHARACTERS = 10_000_000

_DEFAULT_NEW_TOKENS = 512

# One reply comes from the conversation's own cache.
_FIXED: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_FIXED |= {"return_dict_in_generate": False, "cache_implementation": None, "token_healing": None}


class Conversation:
    """A chat of any length, in which the system prompt stays visible and only new tokens are prefilled.

    Args:
        model: An `XPosForCausalLM`.
        tokenizer: If it has no chat template, the system prompt, the messages and the replies are joined as they are.
        system: The system prompt. By default the template's own, if it has one.
        template_options: For `apply_chat_template`, such as `enable_thinking`.
        **options: For `generate()`, such as `temperature`. Each reply may override them.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None = None,
        *,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if model.config.model_type != "xpos":
            raise InputError(f"This is a {model.config.model_type} model, not an xPos one. `xpos-hf convert` it first.")
        self._tokenizer, self._options, self._template_options = tokenizer, options, dict(template_options or {})
        self._messages: list[Message] = [] if system is None else [_message("system", system)]
        self._prompts = Prompts(tokenizer, self._template_options)
        if (sinks := options.pop("num_sink_tokens", None)) is None:
            sinks = sinks_to_pin(model.config, self._prompts.system_prompt_length(self._messages))
        cache = XPosCache(model.config, num_sink_tokens=sinks)
        self._prefix = PrefixCache(model, cache, torch.zeros(0, dtype=torch.int32))
        self._open_stream: Callable[[], Generator[str, None, None] | None] = lambda: None

    @property
    def messages(self) -> list[Message]:
        """A copy of the transcript, each message with its `role` and `content`."""
        return [dict(message) for message in self._messages]

    @property
    def num_sink_tokens(self) -> int:
        """How many tokens are pinned. Given this, `generate()` makes the same replies from the whole history."""
        return self._prefix.cache.num_sink_tokens

    def send(self, message: str, *, replace: bool = False, **options: Any) -> str:
        """The reply to a message, which takes the place of the last turn if `replace` is set.

        If it is interrupted, the reply so far is kept. A turn with no reply yet is left out.
        """
        self._close_stream()
        with self._turn(message, replace, options) as (generate, pieces):
            generate(pieces.append)
        return "".join(pieces)

    def stream(self, message: str, *, replace: bool = False, **options: Any) -> Generator[str, None, None]:
        """As `send`, in pieces as they come. Leaving the loop ends the reply there."""
        self._close_stream()
        stream = self._stream(message, replace, options)
        self._open_stream = weakref.ref(stream)  # A loop that is left must close it at once.
        return stream

    def regenerate(self, **options: Any) -> str:
        """A new reply to the last message, in place of the old one."""
        self._close_stream()
        return self.send(self._messages[last_turn(self._messages)]["content"], replace=True, **options)

    def undo(self) -> str:
        """Take back the last message and its reply. Returns that message."""
        self._close_stream()
        start = last_turn(self._messages)
        message, self._messages = self._messages[start], self._messages[:start]
        return message["content"]

    def save(self, path: StrPath) -> None:
        """Write the transcript and the cache to one file. It replaces an earlier one, and no other file."""
        self._close_stream()
        cache = self._prefix.cache
        if not cache.is_consistent:
            cache.clear()
        try:
            transcript = json.dumps({"messages": self._messages, "template_options": self._template_options})
        except TypeError as error:
            raise InputError(f"To be saved, template_options must be JSON: {error}.") from None
        tensors, fields = cache.file_contents()
        tensors["tokens"] = self._prefix.tokens[: cache.get_seq_length()]
        tensors["transcript"] = torch.frombuffer(bytearray(transcript, "ascii"), dtype=torch.uint8)
        with writing_to(Path(path).parent, "Make room, or save it elsewhere."):
            write_file(path, tensors, fields)

    @classmethod
    def load(cls, path: StrPath, model: Any, tokenizer: Any, **options: Any) -> "Conversation":
        """A saved conversation. Another model cannot use its cache, and prefills the transcript afresh."""
        tensors, fields = read_file(path)
        if "transcript" not in tensors:
            raise InputError(f"{path} holds only a cache. Open it with XPosCache.load.")
        saved, tokens = json.loads(tensors.pop("transcript").numpy().tobytes()), tensors.pop("tokens")
        system = system_prompt_of(saved["messages"])
        conversation = cls(model, tokenizer, system, template_options=saved["template_options"], **options)
        conversation._messages = saved["messages"]
        try:
            cache = XPosCache.from_file_contents((tensors, fields), model.config, model.device)
            cache.check_weights(model.get_decoder())
        except ValueError:
            logger.warning("%s was saved with another model, or other settings. Its text will be read afresh.", path)
        else:
            if options.get("num_sink_tokens") in (None, cache.num_sink_tokens):
                conversation._prefix = PrefixCache(model, cache, tokens)
        return conversation

    def _stream(self, message: str, replace: bool, options: dict[str, Any]) -> Generator[str, None, None]:
        """`generate()` pushes its tokens, so it runs in a thread. Prefill does not, so Ctrl-C stops it at once."""
        waiting: SimpleQueue[str | None] = SimpleQueue()
        is_wanted = True

        def on_text(text: str) -> None:
            if not is_wanted:
                raise GeneratorExit
            waiting.put(text)

        with self._turn(message, replace, options) as (generate, pieces), ThreadPoolExecutor(1) as thread:
            try:
                release_cpu_threads()
                job = thread.submit(torch.inference_mode(torch.is_inference_mode_enabled())(generate), on_text)
                job.add_done_callback(lambda _: waiting.put(None))
                for piece in filter(None, iter(waiting.get, None)):
                    pieces.append(piece)
                    yield piece
                job.result()
            finally:
                is_wanted = False

    @contextmanager
    def _turn(
        self, message: str, replace: bool, options: dict[str, Any]
    ) -> Iterator[tuple[Callable[[Callable[[str], None]], None], list[str]]]:
        """Prefill the prompt. The block runs the function that generates, and lists the pieces of the reply."""
        options = self._settings(options)
        messages = [*self._messages[: last_turn(self._messages) if replace else None], _message("user", message)]
        prompt = self._prompts.tokens_of(messages)
        if not len(prompt):
            raise InputError("The first message is empty.")
        self._prefix.prefill(prompt)
        context = prompt[-TextStreamer.CONTEXT_NEEDED :].tolist() if self._prompts.is_plain else []

        def generate(on_text: Callable[[str], None]) -> None:
            self._prefix.generate(TextStreamer(self._tokenizer, context, on_text), options)

        pieces: list[str] = []
        is_whole = False
        try:
            yield generate, pieces
            is_whole = True
        finally:
            if is_whole or any(pieces):
                self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _settings(self, options: dict[str, Any]) -> dict[str, Any]:
        options = self._options | options
        for name in (*_FIXED, "generation_config", "max_length", "streamer", "cache", "past_key_values"):
            if options.get(name) not in (None, _FIXED.get(name)):
                raise InputError(
                    f"A conversation streams one reply, with its own cache and length. It takes no {name}."
                )
        length = self._prefix.model.generation_config.max_new_tokens or _DEFAULT_NEW_TOKENS
        return {"max_new_tokens": length, "tokenizer": self._tokenizer} | options | _FIXED

    def _close_stream(self) -> None:
        if stream := self._open_stream():
            stream.close()


def last_turn(messages: list[Message]) -> int:
    """The index of the user's last message."""
    if len(messages) < 2:
        raise InputError("The conversation has no turn yet.")
    return len(messages) - 2


def system_prompt_of(messages: list[Message]) -> str | None:
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else None


def _message(role: str, text: str) -> Message:
    if not isinstance(text, str):
        raise InputError(f"A message must be a string; got a {type(text).__name__}.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise InputError(f"A message may hold {MAX_MESSAGE_CHARACTERS:,} characters; this one has {len(text):,}.")
    if has_surrogates(text):
        raise InputError("The message is not valid UTF-8.")
    return {"role": role, "content": text}
