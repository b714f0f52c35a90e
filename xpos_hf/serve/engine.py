"""The thread that runs the model. It reads one prompt at a time, and takes a step for all replies together."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import first_line
from ..model.batching import refusal
from ..model.cache import XPosCache
from .prefixes import Prefixes
from .rows import CacheRows
from .sampling import Sampler, Scored, score

logger = logging.getLogger(__name__)

# Between two chunks of a prompt, the replies take a step. On a CPU, longer chunks would be no faster.
_CHUNK_TOKENS, _ACCELERATOR_CHUNK_TOKENS = 1024, 8192

# A prompt with no more new tokens than this may be read between two chunks of a longer one.
_SHORT_TOKENS = 256

# A chunk whose tokens are all scored holds all their logits.
_SCORED_AT_ONCE = 256

# A template may word a prompt's last tokens differently in the next turn, so the cache is also kept before them.
_REVISABLE_TOKENS, _WORTH_A_PASS = 16, 32

# A place is for a cache of so many tokens. Wide blocks allow larger ones, which share as much again between them.
_PLACE_TOKENS = 4096

Finish = Literal["stop", "length"]

# A job's prompt with its scores, if they were asked for; then its tokens; and last how it ended.
Event = list[Scored] | Scored | Finish | Exception


@dataclass(eq=False)
class Job:
    """One sequence to continue. Any thread may set `is_over`, which frees its place."""

    prompt: Tensor
    sinks: int
    scope: Hashable
    sampler: Sampler
    max_tokens: int
    eos: Collection[int]
    top: int | None  # How many of the likeliest tokens are wanted; with `None`, no scores at all.
    scores_prompt: bool
    deliver: Callable[[Event], None] = lambda _: None
    is_over: bool = False
    cached_tokens: int = 0
    generated: list[int] = field(default_factory=list)


class _HungUpError(Exception):
    pass


class Engine:
    def __init__(self, model: Any, places: int, cache_bytes: int) -> None:
        config, self._model = model.config, model
        self._places = 1 if refusal(config) else places
        # With these, a reply depends on how the prompt was divided into calls.
        self._reuses = cache_bytes > 0 and not config.lookback_keys and config.prompt_blocks is None
        tokens, size = (
            _CHUNK_TOKENS if model.device.type == "cpu" else _ACCELERATOR_CHUNK_TOKENS,
            config.attention_block_size,
        )
        self._chunk, self._prefixes = tokens // size * size or tokens, Prefixes(cache_bytes)
        self._waiting, self._has_work, self._is_closed = deque[Job](), threading.Event(), False
        self._decoding: dict[Job, XPosCache] = {}
        self._reading: Job | None = None  # The one whose chunks are going through the model.
        self._chunks_read = 0
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def __enter__(self) -> "Engine":
        self._hook = self._model.get_input_embeddings().register_forward_pre_hook(lambda *_: self._before_chunk())
        self._thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._is_closed = True
        self._has_work.set()
        self._thread.join()
        self._hook.remove()

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._has_work.set()

    @torch.no_grad()
    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while (self._waiting or self._decoding) and not self._is_closed:
                if job := self._next_job():
                    self._waiting.remove(job)
                    self._start(job)
                self._step()
            if self._is_closed:
                return

    def _next_job(self) -> Job | None:
        """The first that has room. While a large one waits for it, only small ones go by."""
        is_blocked = False
        for job in self._waiting.copy():
            if job.is_over:
                return job
            if len(self._decoding) >= self._places:
                return None
            if not (size := self._large_size(job)):
                return job
            taken = sum(map(self._large_size, self._decoding))
            is_blocked |= 0 < taken > self._places * _PLACE_TOKENS - size
            if not is_blocked:
                return job
        return None

    def _large_size(self, job: Job) -> int:
        """The most tokens that its cache can come to hold; or 0 if a place has room for them."""
        size = min(len(job.prompt) + job.max_tokens, job.sinks + 2 * self._model.config.attention_block_size)
        return size if size > _PLACE_TOKENS else 0

    def _before_chunk(self) -> None:
        """A long prompt is one call, in which the model skips what it can. So the others are served from inside it."""
        job, chunks = self._reading, self._chunks_read
        if job is None:
            return
        if job.is_over or self._is_closed:
            raise _HungUpError
        self._reading = None
        is_long = len(job.prompt) - job.cached_tokens > _SHORT_TOKENS  # So no short one lets yet another by.
        has_room = chunks and is_long and len(self._decoding) + 1 < self._places
        if has_room and (short := next(filter(self._is_short, islice(self._waiting.copy(), self._places)), None)):
            self._waiting.remove(short)
            self._start(short)
        if chunks:
            self._step()
        self._reading, self._chunks_read = job, chunks + 1

    def _is_short(self, job: Job) -> bool:
        found = None if job.scores_prompt else self._prefixes.longest((job.scope, job.sinks), job.prompt)
        return len(job.prompt) - (len(found.tokens) if found else 0) <= _SHORT_TOKENS and not self._large_size(job)

    def _start(self, job: Job) -> None:
        if job.is_over:
            return
        with self._failing([job]):
            cache = None if job.scores_prompt else self._prefixes.take((job.scope, job.sinks), job.prompt)
            cache = XPosCache(self._model.config, num_sink_tokens=job.sinks) if cache is None else cache
            cache.begin_generation(is_assistant=False)  # It then checks the weights once, and not at every step.
            job.cached_tokens, self._reading, self._chunks_read = cache.get_seq_length(), job, 0
            try:
                logits = self._score_prompt(job, cache) if job.scores_prompt else self._read_prompt(job, cache)
            finally:
                self._reading = None
            self._decoding[job] = cache
            self._choose(job, logits)

    def _read_prompt(self, job: Job, cache: XPosCache) -> Tensor:
        def read(stop: int) -> Tensor:
            ids = job.prompt[None, cache.get_seq_length() : stop].to(self._model.device)
            return self._model(ids, cache=cache, logits_to_keep=1, prefill_chunk_size=self._chunk).logits[0, -1]

        if self._reuses and (settled := len(job.prompt) - _REVISABLE_TOKENS) - job.cached_tokens >= _WORTH_A_PASS:
            read(settled)
            self._prefixes.keep((job.scope, job.sinks), job.prompt[:settled], cache)
        return read(len(job.prompt))

    def _score_prompt(self, job: Job, cache: XPosCache) -> Tensor:
        scores = [Scored(int(job.prompt[0]))]
        for start in range(0, len(job.prompt), _SCORED_AT_ONCE):
            ids = job.prompt[start : start + _SCORED_AT_ONCE + 1].to(self._model.device)
            logits = self._model(ids[None, :_SCORED_AT_ONCE], cache=cache).logits[0]
            scores += score(logits[: len(ids) - 1], ids[1:], job.top or 0)
        job.deliver(scores)
        return logits[-1]

    def _step(self) -> None:
        self._decoding = {job: cache for job, cache in self._decoding.items() if not job.is_over}
        # A batch is as wide as its longest cache, so only those of like length go together.
        batches = defaultdict[int, list[Job]](list)
        for job, cache in self._decoding.items():
            stored = min(cache.get_seq_length(), job.sinks + 2 * self._model.config.attention_block_size)
            batches[(stored // _PLACE_TOKENS).bit_length()].append(job)
        for jobs in batches.values():
            self._step_together(jobs)

    def _step_together(self, jobs: list[Job]) -> None:
        with self._failing(jobs):
            ids = torch.tensor([job.generated[-1:] for job in jobs], device=self._model.device)
            caches = [self._decoding[job] for job in jobs]
            logits = self._model(ids, cache=caches[0] if len(jobs) == 1 else CacheRows(caches), logits_to_keep=1).logits
            for job, own in zip(jobs, logits[:, -1], strict=True):
                with self._failing([job]):
                    self._choose(job, own)

    def _choose(self, job: Job, logits: Tensor) -> None:
        if job.max_tokens:
            job.generated.append(token := job.sampler.choose(job.generated, logits))
            job.deliver(Scored(token) if job.top is None else score(logits[None], torch.tensor([token]), job.top)[0])
        has_stopped = bool(job.generated) and job.generated[-1] in job.eos
        if has_stopped or len(job.generated) == job.max_tokens:
            job.deliver("stop" if has_stopped else "length")
            cache = self._decoding.pop(job)
            if self._reuses and not job.scores_prompt:
                tokens = torch.cat([job.prompt, job.prompt.new_tensor(job.generated[:-1])])
                self._prefixes.keep((job.scope, job.sinks), tokens, cache)

    @contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Whatever goes wrong, such as memory running out, ends these jobs and not the server."""
        try:
            yield
        except _HungUpError:
            pass
        except Exception as error:
            logger.warning("%d sequence(s) failed: %s", len(jobs), first_line(error))
            for job in jobs:
                job.is_over = True
                job.deliver(error)
