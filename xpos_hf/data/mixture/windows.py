"""Reading a corpus endlessly, in windows of text. Reading can resume from the start of any window.

The order of the data depends on the constants in this module, so changing them would alter unfinished runs.
"""

import random
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import datasets

from ..parts import Part
from ..prepared.chunks import TextChunk, take_chunk

# A window has about 4 million tokens. One file may be far larger, so it draws on several.
_CHUNKS_PER_WINDOW = 16
_CHUNK_CHARACTERS = 1_000_000
_FILES_AT_ONCE = 8


class Window(NamedTuple):
    state: dict[str, Any]  # The state from which `windows` starts at this window. It can be saved as JSON.
    chunks: list[TextChunk]


def windows(documents: Any, seed: int, state: dict[str, Any] | None = None) -> Iterator[Window]:
    """Yield windows of text without end.

    Each epoch shuffles the files and divides them among *lanes*, which take turns to supply a chunk. A window never
    spans two epochs.
    """
    epoch, number, saved = (state["epoch"], state["window"], state["lanes"]) if state else (0, 0, None)
    count = len(documents.files)
    while True:
        order = random.Random(f"{seed} {epoch}").sample(range(count), count)
        width = min(count, _FILES_AT_ONCE)
        lanes = [_Lane(documents, order[at::width], saved[at] if saved else {}) for at in range(width)]
        while not all(lane.has_ended for lane in lanes):
            window = Window({"epoch": epoch, "window": number, "lanes": [lane.state for lane in lanes]}, [])
            while going := [lane for lane in lanes if not lane.has_ended][: _CHUNKS_PER_WINDOW - len(window.chunks)]:
                window.chunks.extend(chunk for lane in going if (chunk := lane.take()).parts)
            number += 1
            yield window
        epoch += 1
        saved = None


class _Lane:
    """Files that are read one after another.

    `datasets` keeps the state: on resuming, it skips whole files, and then reads up to the saved place.
    """

    def __init__(self, documents: Any, indices: list[int], state: dict[str, Any]) -> None:
        self.state = state
        read = partial(_parts_in, documents)
        self._dataset = datasets.IterableDataset.from_generator(read, gen_kwargs={"indices": indices})
        if "state" in state:
            self._dataset.load_state_dict(state["state"])
        self._parts = map(itemgetter("part"), self._dataset)

    @property
    def has_ended(self) -> bool:
        return "ended" in self.state

    def take(self) -> TextChunk:
        chunk = take_chunk(self._parts, _CHUNK_CHARACTERS, self.state.get("inside", False))
        self.state = (
            {"state": self._dataset.state_dict(), "inside": chunk.ends_inside} if chunk.parts else {"ended": True}
        )
        return chunk


def _parts_in(documents: Any, indices: list[int]) -> Iterator[dict[str, Part]]:
    return ({"part": part} for _, part in documents.parts_in(indices))
