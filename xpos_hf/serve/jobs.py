"""A job: one sequence to generate, which the service submits to the engine."""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from ..model.cache import XPosCache
from .sampling import Sampler, Scored

Finish = Literal["stop", "length"]

# A job's prompt with its scores, if they were asked for; then its tokens; and last how it ended.
Event = list[Scored] | Scored | Finish | Exception


@dataclass(eq=False)
class Job:
    """One sequence to generate. Any thread may set `is_over` to free its slot; later fields belong to the engine."""

    prompt: Tensor
    sinks: int
    scope: Hashable  # Jobs share prefixes only within one.
    client: Hashable  # Slots are shared out fairly among these.
    sampler: Sampler
    max_tokens: int
    eos: Collection[int]
    top: int | None  # How many of the likeliest tokens are wanted; with `None`, no scores at all.
    scores_prompt: bool
    deliver: Callable[[Event], None] = lambda _: None
    is_over: bool = False
    cached_tokens: int = 0
    generated: list[int] = field(default_factory=list)
    prefill: Iterator[None] | None = None  # While its prompt is being prefilled.
    cache: XPosCache | None = None  # While it is decoding.
