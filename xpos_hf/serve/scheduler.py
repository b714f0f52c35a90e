"""Deciding which jobs run. Each takes a slot, and a client with more than its share of slots can be preempted."""

from collections import Counter, deque
from collections.abc import Hashable

from .jobs import Job

# The number of cached tokens that a slot is meant for. Larger caches, which wide blocks allow, share a further budget
# of this many tokens for each slot.
SLOT_TOKENS = 4096


class Scheduler:
    def __init__(self, max_num_seqs: int, window: int, may_preempt: bool) -> None:
        """A cache holds its sinks and a `window` of tokens. A preempted job is later prefilled again."""
        self._max_num_seqs = max_num_seqs
        self._window = window
        self._may_preempt = may_preempt
        self._waiting: dict[Hashable, deque[Job]] = {}  # The client that was served last comes last.
        self.running: list[Job] = []

    @property
    def is_idle(self) -> bool:
        return not self.running and not self._waiting

    def add(self, job: Job) -> None:
        self._waiting.setdefault(job.client, deque()).append(job)

    def schedule(self) -> None:
        """Admit one job, from the client with the fewest slots. While a large job waits, only small ones pass it."""
        self._drop_finished()
        slots = Counter(job.client for job in self.running)
        is_blocked = False
        for client in sorted(self._waiting, key=slots.__getitem__):
            job = self._waiting[client][0]
            is_large = self._large_size(job) > 0
            if not (is_large and is_blocked) and self._make_room(job):
                self._waiting[client] = self._waiting.pop(client)
                self.running.append(self._waiting[client].popleft())
                return
            is_blocked |= is_large

    def _drop_finished(self) -> None:
        for job in self.running:
            if job.is_over:
                job.prefill = job.cache = None
        self.running = [job for job in self.running if not job.is_over]
        for client, queue in list(self._waiting.items()):
            while queue and queue[0].is_over:
                queue.popleft()
            if not queue:
                del self._waiting[client]

    def _make_room(self, job: Job) -> bool:
        staying = self.running.copy()
        while rivals := self._rivals(job, staying):
            slots = Counter(rival.client for rival in rivals)
            [(richest, count)] = slots.most_common(1)
            if not self._may_preempt or count < slots[job.client] + 2:
                return False
            staying.remove(next(rival for rival in reversed(rivals) if rival.client == richest))
        for preempted in reversed([other for other in self.running if other not in staying]):
            preempted.prefill = preempted.cache = None
            self._waiting.setdefault(preempted.client, deque()).appendleft(preempted)
        self.running = staying
        return True

    def _rivals(self, job: Job, running: list[Job]) -> list[Job]:
        """Return the running jobs that hold the slots or the memory that `job` needs; none if there is room for it."""
        if len(running) >= self._max_num_seqs:
            return running
        large = list(filter(self._large_size, running))
        fits = sum(map(self._large_size, [job, *large])) <= self._max_num_seqs * SLOT_TOKENS
        return [] if fits or not self._large_size(job) else large

    def _large_size(self, job: Job) -> int:
        """Return the most tokens that the job's cache can come to hold, or 0 if that fits in an ordinary slot."""
        size = min(len(job.prompt) + job.max_tokens, job.sinks + self._window)
        return size if size > SLOT_TOKENS else 0
