"""The thread that runs the model, with continuous batching.

Each iteration of its loop admits one job, prefills one chunk of a prompt, and decodes one token for every job.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from ..cpu.step.drafting import drafts_of
from ..errors import first_line
from ..model.cache import XPosCache
from .cache_rows import CacheRows, can_batch
from .chunked_prefill import prefill_in_chunks
from .jobs import Job
from .prefixes import Prefixes
from .sampling import Scored, score
from .scheduler import SLOT_TOKENS, Scheduler

logger = logging.getLogger(__name__)

# On a CPU, longer chunks would be no faster.
_CHUNK_TOKENS = {"cpu": 1024, "accelerator": 8192}

# A chunk whose tokens are all scored holds all their logits.
_SCORED_AT_ONCE = 256

# A template may word a prompt's last tokens differently in the next turn, so the cache is also kept before them.
_REVISABLE_TOKENS = 16
_WORTH_A_PASS = 32


class Engine:
    def __init__(self, model: Any, max_num_seqs: int, cache_bytes: int) -> None:
        config = model.config
        size = config.attention_block_size
        tokens = _CHUNK_TOKENS["cpu" if model.device.type == "cpu" else "accelerator"]
        # With these, a reply depends on how the prompt was divided into calls.
        is_divisible = not config.lookback_keys and config.prompt_blocks is None
        self._model = model
        self._chunk_size = tokens // size * size or tokens
        self._window = 2 * size
        self._reuses = cache_bytes > 0 and is_divisible
        self._prefixes = Prefixes(cache_bytes)
        self._scheduler = Scheduler(max_num_seqs if can_batch(config) else 1, self._window, may_preempt=is_divisible)
        self._submitted: SimpleQueue[Job | None] = SimpleQueue()
        self._prefill_turns: list[Hashable] = []  # The clients whose prompts are under way, from the next on.
        self._batches: dict[int, CacheRows] = {}  # By the size of their caches.
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def __enter__(self) -> "Engine":
        self._thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._submitted.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._submitted.put(job)

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            while self._scheduler.is_idle or not self._submitted.empty():
                if (job := self._submitted.get()) is None:
                    return
                self._scheduler.add(job)
            self._scheduler.schedule()
            self._prefill_a_chunk()
            self._decode_a_token()

    def _prefill_a_chunk(self) -> None:
        """Prefill one chunk. Clients take turns, and a client's jobs go in order, so that they can share a prefix."""
        firsts: dict[Hashable, Job] = {}
        for job in self._scheduler.running:
            if job.cache is None:
                firsts.setdefault(job.client, job)
        turns = [client for client in self._prefill_turns if client in firsts]
        turns = [client for client in firsts if client not in turns] + turns
        self._prefill_turns = turns[1:] + turns[:1]
        if turns:
            job = firsts[turns[0]]
            with self._failing([job]):
                job.prefill = job.prefill or self._prefill(job)
                next(job.prefill, None)

    def _prefill(self, job: Job) -> Iterator[None]:
        """Prefill a job, yielding after each chunk but the last, which gives the job its cache and its next token."""
        text = torch.cat([job.prompt, job.prompt.new_tensor(job.generated)])
        is_scored = job.scores_prompt and not job.generated
        cache = None if is_scored else self._prefixes.take((job.scope, job.sinks), text)
        if cache is None:
            cache = XPosCache(self._model.config, num_sink_tokens=job.sinks).trust_weights()
        if not job.generated:
            job.cached_tokens = cache.get_seq_length()
        chunks = self._scored_chunks(job, cache) if is_scored else self._chunks(job, text, cache)
        for logits in chunks:
            if logits is None:
                yield
            else:
                job.cache = cache
                drafts_of(cache).read(text)
                self._choose(job, logits)

    def _chunks(self, job: Job, text: Tensor, cache: XPosCache) -> Iterator[Tensor | None]:
        """Yield `None` between the chunks of `text`, and finally the logits of its last token."""
        ids = text[None].to(self._model.device)
        settled = len(text) - _REVISABLE_TOKENS
        if self._reuses and not job.generated and settled - cache.get_seq_length() >= _WORTH_A_PASS:
            for logits in prefill_in_chunks(
                self._model, ids[:, cache.get_seq_length() : settled], cache, self._chunk_size
            ):
                if logits is None:
                    yield None
            self._prefixes.keep((job.scope, job.sinks), text[:settled], cache)
        for logits in prefill_in_chunks(self._model, ids[:, cache.get_seq_length() :], cache, self._chunk_size):
            yield None if logits is None else logits[0]

    def _scored_chunks(self, job: Job, cache: XPosCache) -> Iterator[Tensor | None]:
        scores = [Scored(int(job.prompt[0]))]
        for start in range(0, len(job.prompt), _SCORED_AT_ONCE):
            if start:
                yield None
            ids = job.prompt[start : start + _SCORED_AT_ONCE + 1].to(self._model.device)
            logits = self._model(ids[None, :_SCORED_AT_ONCE], cache=cache).logits[0]
            scores += score(logits[: len(ids) - 1], ids[1:], job.top or 0)
        job.deliver(scores)
        yield logits[-1]

    def _decode_a_token(self) -> None:
        """Decode one token for every job. Jobs are batched by length, since a batch is as wide as its longest cache."""
        groups = defaultdict[int, dict[XPosCache, Job]](dict)
        for job in self._scheduler.running:
            if job.cache is not None and not job.is_over:
                stored = min(len(job.prompt) + len(job.generated) - 1, job.sinks + self._window)
                groups[(stored // SLOT_TOKENS).bit_length()][job.cache] = job
        batches = {size: self._batches.get(size, CacheRows()) for size, group in groups.items() if len(group) > 1}
        for size, group in groups.items():
            for cache, job in group.items():
                with self._failing([job]):
                    self._take_back(cache, unless_in=batches.get(size))
        self._batches = batches
        for size, group in groups.items():
            with self._failing(list(group.values())):
                self._step(group, batches.get(size))

    def _step(self, group: dict[XPosCache, Job], batch: CacheRows | None) -> None:
        """Run one decoding step for a group of jobs. `batch` is `None` for a group of one."""
        caches = list(group) if batch is None else batch.hold(group)
        jobs = [group[cache] for cache in caches]
        ids = torch.tensor([job.generated[-1:] for job in jobs], device=self._model.device)
        logits = self._model(ids, cache=batch or caches[0], logits_to_keep=1).logits[:, -1]
        for job, own in zip(jobs, logits, strict=True):
            with self._failing([job]):
                self._choose(job, own)

    def _take_back(self, cache: XPosCache, unless_in: CacheRows | None = None) -> None:
        for batch in self._batches.values():
            if batch is not unless_in:
                batch.give_back(cache)

    def _choose(self, job: Job, logits: Tensor) -> None:
        if job.max_tokens:
            token = job.sampler.choose(job.generated, logits)
            job.generated.append(token)
            job.deliver(Scored(token) if job.top is None else score(logits[None], torch.tensor([token]), job.top)[0])
        has_stopped = bool(job.generated) and job.generated[-1] in job.eos
        if has_stopped or len(job.generated) == job.max_tokens:
            job.is_over = True
            job.deliver("stop" if has_stopped else "length")
            if self._reuses and not job.scores_prompt and job.cache is not None:
                tokens = torch.cat([job.prompt, job.prompt.new_tensor(job.generated[:-1])])
                self._take_back(job.cache)
                self._prefixes.keep((job.scope, job.sinks), tokens, job.cache)

    @contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Catch any error, such as running out of memory, so that it ends these jobs and not the server."""
        try:
            yield
        except Exception as error:
            logger.warning("%d sequence(s) failed: %s", len(jobs), first_line(error))
            for job in jobs:
                job.is_over = True
                job.deliver(error)
