"""Batches of streamed text, which are the same on any number of processes and can be resumed from a saved state.

The first process reads a window of text. Each process tokenizes a share of it, and then all processes gather all its
sequences and shuffle them in the same way. This happens while the previous window is being trained on.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset

from ...support.processes import gather, on_each, on_main, rank, world_size
from ..packing.rows import collate_rows
from ..prepared.chunks import pack_chunk
from ..prepared.shard_format import row_at
from .order import Mixture, StreamedText
from .windows import Window, windows


class Stream(IterableDataset[dict[str, Any]]):
    """Yields this process's micro-batches. All processes must call each of its methods together."""

    def __init__(self, mixture: Mixture, seed: int) -> None:
        self._mixture = mixture
        self._seed = seed
        self._thread = ThreadPoolExecutor(1)
        self._steps = 0
        self._sources: list[_Source] = []

    def set_batch(self, size: int, micro_batches: int, padding_rows: int) -> None:
        """Set each process's step to `micro_batches` batches of `size` rows. A step's last rows are padding."""
        self._size = size
        self._padding_rows = padding_rows
        self._rows_per_step = size * micro_batches * world_size() - padding_rows

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's state after the last step that has been drawn."""
        return {"steps": self._steps, "sources": [source.state_dict() for source in self._sources]}

    def seek(self, steps: int, state: dict[str, Any] | None = None) -> None:
        """Advance until `steps` steps have been drawn, from a saved state or else from the start."""
        if state or self._steps or not self._sources:
            self._steps = state["steps"] if state else 0
            self._sources = [
                _Source(source.training, self._seed + index, state and state["sources"][index], self._thread)
                for index, source in enumerate(self._mixture.sources)
            ]
        while self._steps < steps:
            self._draw()

    def first_rows(self) -> list[dict[str, list[int]]]:
        """Return the first sequence of each source, without consuming it."""
        self.seek(0)
        return [self._row(source.peek()) for source in self._sources]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            drawn = [*self._draw(), *[None] * self._padding_rows]
            for start in range(rank() * self._size, len(drawn), world_size() * self._size):
                own = drawn[start : start + self._size]
                yield collate_rows([self._mixture.padding_row if x is None else self._row(x) for x in own])

    def _row(self, drawn: tuple[pa.Table, int]) -> dict[str, list[int]]:
        return row_at(*drawn, self._mixture.row_length, separate_documents=True)

    def _draw(self) -> list[tuple[pa.Table, int]]:
        generator = np.random.default_rng([self._seed, self._steps])
        turns = generator.choice(len(self._sources), self._rows_per_step, p=self._mixture.shares)
        self._steps += 1
        return [self._sources[turn].draw() for turn in turns]


class _Source:
    """One streamed source. All processes must draw together, since they all help to tokenize each window."""

    def __init__(self, text: Any, seed: int, state: dict[str, Any] | None, thread: ThreadPoolExecutor) -> None:
        assert isinstance(text, StreamedText)
        # Threads cannot share a tokenizer.
        self._packer = replace(text.packer, tokenizer=copy.deepcopy(text.packer.tokenizer))
        self._seed = seed
        self._thread = thread
        self._windows = windows(text.documents, seed, state and state["window"])
        self._read_ahead()
        self._pack_ahead()
        self._turn()
        self._drawn = state["rows"] if state else 0

    def state_dict(self) -> dict[str, Any]:
        return {"window": self._start, "rows": self._drawn}

    def peek(self) -> tuple[pa.Table, int]:
        while self._drawn >= len(self._rows):
            self._turn()
        return self._rows, int(self._order[self._drawn])

    def draw(self) -> tuple[pa.Table, int]:
        row = self.peek()
        self._drawn += 1
        return row

    def _turn(self) -> None:
        shares = gather(on_each(self._packing.result))
        self._start = self._next.state
        count = len(self._next.chunks)
        tables = [shares[at % len(shares)][at // len(shares)] for at in range(count)]
        self._rows = pa.concat_tables(tables) if tables else pa.table({})
        self._drawn = 0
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
