"""Streamed text as batches. They are the same on any number of processes, and a run resumes at their saved place.

The first process reads a window of text, each process tokenizes a share of it, and all get all its rows and shuffle
them alike. Meanwhile the window before is being trained on.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..data import collate_rows
from ..data.chunks import pack_chunk
from ..data.shards import row_at
from ..data.windows import Window, windows
from .mixing import Mixture, StreamedText
from .processes import gather, on_each, on_main, rank, world_size


class Stream:
    """Yields this process's passes. In a step, each takes `passes` of `size` rows. The last `filler` rows are empty."""

    def __init__(self, mixture: Mixture, seed: int, size: int, passes: int, filler: int) -> None:
        self._mixture, self._seed, self._size, self._passes, self._filler = mixture, seed, size, passes, filler
        self._thread, self._steps = ThreadPoolExecutor(1), 0
        self._sources: list[_Source] = []

    @property
    def place(self) -> dict[str, Any]:
        """After the last step that has begun."""
        return {"steps": self._steps, "sources": [source.place for source in self._sources]}

    def go_to(self, steps: int, place: dict[str, Any] | None) -> None:
        """From a saved place, or else from the start, to where so many steps have been drawn."""
        self._steps, sources = place["steps"] if place else 0, self._mixture.sources
        for index, source in enumerate(sources):
            own = place["sources"][index] if place else None
            self._sources.append(_Source(source.streamed, self._seed + index, own, self._thread))
        while self._steps < steps:
            self._draw()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        length = self._mixture.row_length
        empty = dict.fromkeys(("input_ids", "position_ids"), [0] * length)
        while True:
            drawn = [*self._draw(), *[None] * self._filler]
            for start in range(rank() * self._size, len(drawn), world_size() * self._size):
                own = drawn[start : start + self._size]
                yield collate_rows([empty if x is None else row_at(*x, length, separate_documents=True) for x in own])

    def _draw(self) -> list[tuple[pa.Table, int]]:
        count, generator = self._size * self._passes * world_size(), np.random.default_rng([self._seed, self._steps])
        turns = generator.choice(len(self._sources), count - self._filler, p=self._mixture.shares)
        self._steps += 1
        return [self._sources[turn].draw() for turn in turns]


class _Source:
    """All processes must draw in step, since a new window takes them all."""

    def __init__(self, text: Any, seed: int, place: dict[str, Any] | None, thread: ThreadPoolExecutor) -> None:
        assert isinstance(text, StreamedText)
        self._packer = replace(text.packer, tokenizer=copy.deepcopy(text.packer.tokenizer))  # Threads cannot share one.
        self._seed, self._thread = seed, thread
        self._windows = windows(text.documents, seed, place and place["window"])
        self._read_ahead()
        self._pack_ahead()
        self._turn()
        self._drawn = place["rows"] if place else 0

    @property
    def place(self) -> dict[str, Any]:
        return {"window": self._start, "rows": self._drawn}

    def draw(self) -> tuple[pa.Table, int]:
        while self._drawn == len(self._rows):
            self._turn()
        self._drawn += 1
        return self._rows, int(self._order[self._drawn - 1])

    def _turn(self) -> None:
        shares, self._start, count = gather(on_each(self._packing.result)), self._next.place, len(self._next.chunks)
        tables = [shares[at % len(shares)][at // len(shares)] for at in range(count)]
        self._rows, self._drawn = pa.concat_tables(tables) if tables else pa.table({}), 0
        self._order = np.random.default_rng([self._seed, self._start["window"], 1]).permutation(len(self._rows))
        self._pack_ahead()

    def _pack_ahead(self) -> None:
        self._next: Window = on_main(lambda: self._reading.result())
        own = self._next.chunks[rank() :: world_size()]
        self._packing = self._thread.submit(lambda: [pack_chunk(chunk, self._packer) for chunk in own])
        self._read_ahead()

    def _read_ahead(self) -> None:
        if rank() == 0:
            self._reading: Future[Window] = self._thread.submit(next, self._windows)
