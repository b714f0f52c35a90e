"""Questions about whole novels, through `Conversation`: is the answer among the passages, and is the reply right?

    python -m scripts.experiments.questions --data BOOKS --output DIR [PART ...]

`wording` compares ways to introduce the passages, on the questions for the training split. `answers` uses those for
the validation split. The books need a `title` column.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import datasets

from xpos_hf.chat import Conversation, memory
from xpos_hf.hub.cards import markdown_table

from ..measuring import now
from .study import Study, parser_for, run_parts

Question = dict[str, Any]

KINDS = ("plain", "casual", "reworded")
REPLY: dict[str, Any] = {"max_new_tokens": 48, "do_sample": False}

# The right passage has so many characters on each side of the evidence, and then goes on to the sentences' ends.
_CONTEXT = 150

# The introduction to all passages, and the form of each.
WORDINGS = {
    "Bare passages": ("{quotations}", "{speaker}{text}\n\n"),
    "Quotations": ("Here are some quotations from the text:\n\n{quotations}", '{speaker}"{text}"\n\n'),
    "Quotations, then Question:": (
        "Here are some quotations from the text:\n\n{quotations}Question: ",
        '{speaker}"{text}"\n\n',
    ),
    "Quotations, then an order": (
        "Here are some quotations from the text:\n\n{quotations}Answer this from the quotations: ",
        '{speaker}"{text}"\n\n',
    ),
    "The text says": ("{quotations}According to the text: ", '{speaker}The text says: "{text}"\n\n'),
}


def books_with_questions(study: Study, split: str) -> Iterator[tuple[str, list[Question]]]:
    questions = json.loads(study.args.questions.read_text(encoding="utf-8"))[split]
    for row in datasets.load_dataset(study.args.data, split=split, streaming=True):
        if own := [question for question in questions if question["book"] == row["title"]]:
            yield row["text"], own


def evidence_in(text: str, question: Question) -> re.Match[str] | None:
    return re.search(r"\s+".join(map(re.escape, question["evidence"].split())), text)


def is_right(reply: str, question: Question) -> bool:
    """An answer may be the start of a word, but not of a longer number."""
    starts = (rf"(?<![^\W_]){re.escape(answer)}(?!(?<=\d),?\d)" for answer in question["answers"])
    return any(re.search(start, reply.lower()) for start in starts)


def ask_all(study: Study, split: str, embeddings: str | None, kind: str) -> list[dict[str, Any]]:
    """Each question is independent of the others."""
    results = []
    for book, questions in books_with_questions(study, split):
        start, chat = now(), Conversation(study.rereading, study.tokenizer, embeddings=embeddings, **REPLY)
        chat.read(book)
        reading = now() - start
        for question in questions:
            start, reply = now(), chat.send(question[kind])
            is_found = any(evidence_in(passage.text, question) for passage in chat.passages)
            result = {"found": is_found, "right": is_right(reply, question), "reply": reply}
            results.append(result | {"reading": reading, "seconds": now() - start})
            chat.undo()
    return results


def ask_with(study: Study, has_passage: bool, kind: str) -> list[dict[str, Any]]:
    """With the right passage alone, worded as rereading words it; or with no text at all."""
    results = []
    for book, questions in books_with_questions(study, "validation"):
        for question in questions:
            match = evidence_in(book, question)
            assert match, question
            start, stop = book.rfind(". ", 0, match.start() - _CONTEXT) + 2, book.find(". ", match.end() + _CONTEXT) + 1
            quoted = memory.quote([("", book[start:stop])]) if has_passage else ""
            reply = Conversation(study.blocks, study.tokenizer, **REPLY).send(quoted + question[kind])
            results.append({"found": has_passage, "right": is_right(reply, question), "reply": reply})
    return results


def count(results: list[dict[str, Any]], field: str) -> str:
    return f"{sum(result[field] for result in results)} of {len(results)}"


def wording(study: Study) -> str:
    rows = []
    for index, (title, (introduction, form)) in enumerate(WORDINGS.items()):
        with mock.patch.multiple(memory, QUOTATIONS=introduction, QUOTATION=form):
            results = study.once(f"wording-{index}", partial(ask_all, study, "train", None, "plain"))
        rows.append([title, count(results, "found"), count(results, "right")])
    return markdown_table(["", "Among the passages", "Right"], rows)


def answers(study: Study) -> str:
    ways = {
        "No text": partial(ask_with, study, False),
        "The right passage alone": partial(ask_with, study, True),
        "Rereading": partial(ask_all, study, "validation", None),
        "With embeddings": partial(ask_all, study, "validation", study.args.embeddings),
    }
    columns = [(field, kind) for field in ("found", "right") for kind in KINDS]
    rows = []
    for title, ask in ways.items():
        name = f"answers-{title.lower().replace(' ', '-')}"
        results = {kind: study.once(f"{name}-{kind}", partial(ask, kind)) for kind in KINDS}
        rows.append([title, *(count(results[kind], field) for field, kind in columns)])
    return markdown_table(["", *(f"{field.capitalize()}, {kind}" for field, kind in columns)], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, help="books, with train and validation splits")
    parser.add_argument("--embeddings", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_suffix(".json"))
    run_parts(parser, {"wording": wording, "answers": answers})
