"""Counting the text that is skipped while a source is read. A small share gets a warning, and more is an error."""

import json
import logging
import math
from collections import Counter
from dataclasses import dataclass, field

from ..errors import InputError

logger = logging.getLogger(__name__)

MAX_LEFT_OUT = 0.01

_KINDS_SHOWN = 8


@dataclass
class LeftOut:
    """Counts and sizes of skipped text, by kind.

    Sizes are in characters, or in bytes for whole files. A kind is worded to follow a count in a message, as in "row(s)
    that lack the text column".
    """

    total: int = 0  # The size of all the text, including what was skipped.
    counts: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_json(cls, text: str | bytes) -> "LeftOut":
        total, counts, sizes = json.loads(text)
        return cls(total, Counter(counts), Counter(sizes))

    def to_json(self) -> str:
        return json.dumps([self.total, self.counts, self.sizes])

    def add(self, kind: str, size: int, count: int = 1) -> None:
        self.counts[kind] += count
        self.sizes[kind] += size

    def merge(self, other: "LeftOut") -> None:
        self.total += other.total
        self.counts.update(other.counts)
        self.sizes.update(other.sizes)

    def check(self, limit: float, source: str) -> None:
        share = min(self.sizes.total() / max(self.total, 1), 1)
        if share <= limit:
            return
        kinds = "; ".join(f"{self.counts[kind]:,} {kind}" for kind, size in self.sizes.most_common(3) if size)
        allowing = math.ceil(100 * share) / 100
        raise InputError(
            f"{share:.1%} of {source} would be left out: {kinds}. To continue without that text, pass "
            f"--max-left-out {allowing:g} (max_left_out in Python)."
        )

    def warn(self) -> None:
        kinds = self.counts.most_common()
        for kind, count in kinds[:_KINDS_SHOWN]:
            logger.warning("Skipped %s %s.", f"{count:,}", kind)
        if others := sum(count for _, count in kinds[_KINDS_SHOWN:]):
            logger.warning("Skipped %s more, for other reasons.", f"{others:,}")

    def report(self, limit: float, source: str) -> None:
        self.check(limit, source)
        self.warn()


def require_share(limit: float) -> None:
    if not 0 <= limit <= 1:
        raise InputError(f"max_left_out must be a share of the text, from 0 to 1, such as 0.05; got {limit}.")
