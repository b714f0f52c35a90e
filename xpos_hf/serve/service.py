"""The work that all endpoints share: turning a request's prompts into jobs, and the jobs' events into text."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..cpu.threads import release_cpu_threads
from ..text.detokenizer import Detokenizer
from ..text.tokenizing import special_tokens
from .deltas import Delta, Reply, Style
from .engine import Engine
from .jobs import Event, Job
from .limits import LONG_REQUEST_BYTES, check_work
from .refusals import Refusal
from .request_prompts import Checkpoint, Prompt, RequestPrompts
from .requests import ChoicesRequest, Generation, Request, ToolsRequest
from .sampling import Penalties, Sampler, resolve

Result = TypeVar("Result")

_DEFAULT_MAX_TOKENS = 1024

# A long text takes seconds to tokenize, and a hundred times its size in memory. It holds up no short one.
_THREADS_FOR_SHORT = 4
_THREADS_FOR_LONG = 2


class _UnwantedError(Exception):
    pass


@dataclass
class Answer:
    """All the replies to one request. `each` is the number of choices for every prompt."""

    prompts: list[Prompt]
    replies: list[Reply]
    each: int

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of prompt tokens, of those that were cached, and of generated tokens."""
        cached = sum(reply.job.cached_tokens for reply in self.replies[:: self.each])
        return sum(prompt.length for prompt in self.prompts), cached, sum(reply.count for reply in self.replies)

    @property
    def reply_details(self) -> dict[str, int]:
        return {"reasoning_tokens": sum(reply.reasoning_count for reply in self.replies)}

    def start(self, engine: Engine, exits: ExitStack) -> None:
        """Submit the jobs to the engine. They are cancelled when `exits` is closed."""
        self._events = asyncio.Queue[tuple[Reply, Event]]()
        loop = asyncio.get_running_loop()

        def deliver(reply: Reply, event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._events.put_nowait, (reply, event))

        for reply in self.replies:
            reply.job.deliver = partial(deliver, reply)
            exits.callback(setattr, reply.job, "is_over", True)
            engine.submit(reply.job)

    async def deltas(self) -> AsyncIterator[Delta]:
        left = len(self.replies)
        while left:
            reply, event = await self._events.get()
            await asyncio.sleep(0)  # A queue that is never empty would let no other request run.
            if not reply.is_finished:  # The engine may have gone on past a stop string.
                yield reply.take(event)
                left -= reply.is_finished

    async def whole(self) -> list[Delta]:
        choices = [Delta(index) for index in range(len(self.replies))]
        async for delta in self.deltas():
            choices[delta.choice].add(delta)
        return choices


class Service:
    def __init__(
        self, name: str, model: Any, tokenizer: Any, prompts: RequestPrompts, engine: Engine, max_tokens: int
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.engine = engine
        self.detokenizer = Detokenizer(tokenizer)
        self._model = model
        self._max_tokens = max_tokens
        self._threads = {False: ThreadPoolExecutor(_THREADS_FOR_SHORT), True: ThreadPoolExecutor(_THREADS_FOR_LONG)}

    async def in_thread(self, work: Callable[[bytes, Checkpoint], Result], body: bytes, exits: ExitStack) -> Result:
        """Run `work` on the body in a worker thread. It is cancelled at its next checkpoint once `exits` is closed."""
        is_over = threading.Event()
        exits.callback(is_over.set)

        def checkpoint() -> None:
            if is_over.is_set():
                raise _UnwantedError

        def run() -> Result:
            try:
                return work(body, checkpoint)
            finally:
                release_cpu_threads()

        return await asyncio.get_running_loop().run_in_executor(self._threads[len(body) > LONG_REQUEST_BYTES], run)

    def check_name(self, name: str | None, status: int = 400) -> None:
        if name is not None and name != self.name:
            raise Refusal(f"This server is pinned to the model {self.name!r}; got {name[:200]!r}.", "model", status)

    def tools_of(self, request: ToolsRequest) -> list[Any]:
        """Return the request's tools in the format that chat templates take."""
        if request.tool_choice == "none" or not request.tools or not self.prompts.shows_tools:
            return []
        tools = [
            x if "function" in x else {"type": x.get("type"), "function": {k: v for k, v in x.items() if k != "type"}}
            for x in request.tools
        ]
        for tool in tools:
            if (
                tool.get("type") != "function"
                or not isinstance(tool["function"], dict)
                or tool["function"].get("strict")
            ):
                raise Refusal("The field tools takes only functions, and cannot make them strict.", "tools")
        return tools

    def answer(
        self, request: Request, prompts: list[Prompt], limit: tuple[str, int | None], each: int = 1, **job: Any
    ) -> Answer:
        """Create the jobs for a request.

        `limit` is the name and value of the request's field for a reply's length. `job` may set `top` and
        `scores_prompt`.
        """
        own = request.generation_config or Generation()
        choices = request if isinstance(request, ChoicesRequest) else ChoicesRequest()
        if any(not 0 <= token < self._model.config.vocab_size for token in choices.logit_bias):
            raise Refusal(f"logit_bias takes token ids from 0 to {self._model.config.vocab_size - 1}.", "logit_bias")
        config, max_tokens = self._settings(request, own, *limit)
        stops = _listed(choices.stop if choices.stop is not None else own.stop_strings or config.stop_strings)
        # The text leaves special tokens out, so a stop string that is one has to be found by its id.
        special = self.tokenizer.convert_tokens_to_ids([x for x in special_tokens(self.tokenizer) if x in stops])
        job = {"top": None, "scores_prompt": False, "eos": {*_listed(config.eos_token_id), *special}} | job
        lengths = [len(prompt.tokens) for prompt in prompts]
        check_work(lengths, each, max_tokens, job["top"], job["scores_prompt"], self._max_tokens)
        # A client that does not say who it is counts as one for each request.
        client = request.scope if request.user or request.safety_identifier else object()
        seed = own.seed if request.seed is None else request.seed
        penalties = Penalties(choices.logit_bias, choices.frequency_penalty, choices.presence_penalty)
        style = Style(False, stops)
        if isinstance(request, ToolsRequest):
            style = Style(True, stops, self.tools_of(request), not request.parallel_tool_calls)
        replies: list[Reply] = []
        for prompt in prompts:
            for index in range(each):
                sampler = Sampler(self._model, config, prompt.tokens, penalties, None if seed is None else seed + index)
                one = Job(prompt.tokens, prompt.sinks, request.scope, client, sampler, max_tokens, **job)
                replies.append(Reply(len(replies), one, prompt.ending, self.tokenizer, style))
        return Answer(prompts, replies, each)

    def _settings(self, request: Request, own: Generation, field: str, max_tokens: int | None) -> tuple[Any, int]:
        if (max_tokens or 0) > self._max_tokens:
            raise Refusal(f"{field} may be at most {self._max_tokens:,}.", field)
        default = own.max_new_tokens or max(self._model.generation_config.max_new_tokens or 0, _DEFAULT_MAX_TOKENS)
        max_tokens = min(default, self._max_tokens) if max_tokens is None else max_tokens
        # In OpenAI's API these mean sampling, whatever the model's own settings.
        given = request.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        settings = own.model_dump(exclude_none=True) | given | ({"do_sample": True} if given else {})
        return resolve(self._model, settings | {"max_new_tokens": max(max_tokens, 1)}), max_tokens


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
