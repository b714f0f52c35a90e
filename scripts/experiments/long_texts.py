"""Long prompts of several kinds, each with its right continuation. A case's number is its seed."""

import random
import sysconfig
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

_NAMES = "Albrecht Beatrix Cosimo Delphine Evander Fenella Gideon Hesper Ignatius Juniper Leopold Marisol".split()  # noqa: SIM905
_TOWNS = "Lisbon Oslo Dublin Vienna Prague Madrid Athens Warsaw Geneva Naples Porto Bergen".split()  # noqa: SIM905
_THINGS = "lamp kettle violin saddle mirror clock basket ladder candle telescope blanket compass".split()  # noqa: SIM905
_SERVICES = ("billing", "search", "gateway", "mailer", "storage", "orders")
_FAULTS = ("the disk is full", "the certificate has expired", "the connection was refused", "memory is exhausted")


class Case(NamedTuple):
    """With `reply_start`, the text is a user's message, and the reply is begun with those words."""

    text: str
    answer: str
    reply_start: str | None = None


class Sources(NamedTuple):
    """`length` is that of a text, in characters. A continuation has a sixtieth of that."""

    books: Sequence[str]
    length: int


def prose(sources: Sources, number: int) -> Case:
    return _continued(sources.books, sources.length, number)


def code(sources: Sources, number: int) -> Case:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return _continued([file.read_text(encoding="utf-8") for file in files], sources.length, number)


def log(sources: Sources, number: int) -> Case:
    """An error stands among the last 30 lines, and earlier ones far back."""
    rng = random.Random(number)
    lines = []
    for _ in range(sources.length // 100):
        event = rng.choice([f"handled a request in {rng.randrange(900)} ms", "passed its health check", "saved a job"])
        lines.append(f"INFO {rng.choice(_SERVICES)} {event}")
    *earlier, fault = rng.sample(_FAULTS, 3)
    for old in earlier:
        lines[rng.randrange(len(lines) // 2)] = f"WARNING {rng.choice(_SERVICES)} recovered after a test: {old}"
    lines[-rng.randint(2, min(30, len(lines)))] = f"ERROR {rng.choice(_SERVICES)} stopped because {fault}"
    times = (datetime(2024, 3, 5) + timedelta(seconds=7 * at) for at in range(len(lines)))
    text = "\n".join(f"{time} {line}" for time, line in zip(times, lines, strict=True))
    return Case(f"{text}\n\nWhat went wrong?", f" {fault}", "The service stopped because")


def table(sources: Sources, number: int) -> Case:
    """The row that is asked for is anywhere in half of the cases, and among the last 30 in the others."""
    rng = random.Random(number)
    orders = rng.sample(range(10_000, 100_000), sources.length // 75)
    rows = [(str(order), *map(rng.choice, (_NAMES, _THINGS, _TOWNS))) for order in orders]
    order, *_, town = rng.choice(rows if number % 4 < 2 else rows[-30:])
    text = "\n".join(["order,customer,item,town", *map(",".join, rows)])
    return Case(f"{text}\n\nTo which town did order {order} go?", f" {town}", f"Order {order} went to the town of")


def classification(sources: Sources, number: int) -> Case:
    """One example to a line. The label is a letter that depends only on the thing that is named."""
    rng = random.Random(number)
    labels = {thing: rng.choice("ABCD") for thing in _THINGS}
    lines = []
    for thing in rng.choices(_THINGS, k=sources.length // 70):
        lines.append(f"{rng.choice(_NAMES)} went to {rng.choice(_TOWNS)}. There was a {thing}. Label: {labels[thing]}")
    text = "\n".join(lines)
    return Case(text[:-2], text[-2:])


def last_paragraph(sources: Sources, number: int) -> Case:
    """A letter follows a book, and the question shares next to no word with it."""
    rng = random.Random(number)
    reader, writer = rng.sample(_NAMES, 2)
    news = (f"We came to {rng.choice(_TOWNS)} late, and I bought a {thing} there." for thing in rng.sample(_THINGS, 9))
    letter = f"Dear {reader},\n\n{' '.join(news)} I hope that you are well.\n\nYours,\n{writer}"
    book = _continued(sources.books, sources.length, number).text.rpartition("\n")[0]
    question = "Who is that last letter addressed to?"
    return Case(f"{book}\n\n{letter}\n\n{question}", f" {reader}", "The last letter is addressed to")


KINDS: dict[str, Callable[[Sources, int], Case]] = {
    kind.__name__: kind for kind in (prose, code, log, table, classification, last_paragraph)
}


def _continued(texts: Sequence[str], length: int, number: int) -> Case:
    """A text from its start, up to a space that lies somewhere past `length`."""
    rng = random.Random(number)
    texts = [text for text in texts if len(text) > 1.2 * length]
    text = texts[number % len(texts)]
    cut = text.index(" ", rng.randrange(length, min(len(text) - length // 10, 3 * length)))
    cut = len(text[:cut].rstrip())
    return Case(text[:cut], text[cut : cut + length // 60])
