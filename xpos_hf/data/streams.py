"""Rows without end, in an order that follows from a seed, so that a resumed run can count its way back."""

import random
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

from .parts import files_of
from .rows import ChatRows, Row, TextRows

_SHUFFLED_TOKENS = 1 << 22

# One file may be far larger than the buffer, so shuffling their order is not enough.
_FILES_AT_ONCE = 8


def endless_rows(packer: TextRows | ChatRows, documents: Any, seed: int, shuffle_files: bool) -> Iterator[Row]:
    if isinstance(packer, ChatRows):  # A run that is under way does not stop for what a sample of its chats missed.
        packer = replace(packer, max_left_out=1)
    generator, capacity = random.Random(seed), max(1, _SHUFFLED_TOKENS // packer.row_length)
    count = len(files_of(documents)) if shuffle_files else 0
    while True:
        lanes = [documents]
        if count > 1:
            order, width = generator.sample(range(count), count), min(count, _FILES_AT_ONCE)
            lanes = [map(itemgetter(1), documents.parts_in(order[lane::width])) for lane in range(width)]
        waiting: list[Row] = []
        for row in packer.rows(lanes, generator):
            waiting.append(row)
            if len(waiting) > capacity:
                yield waiting.pop(generator.randrange(len(waiting)))
        generator.shuffle(waiting)
        yield from waiting
