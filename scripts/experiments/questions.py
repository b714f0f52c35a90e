"""Questions about whole novels, through `Conversation`: is the answer among the passages, and is the reply right?

    python -m scripts.experiments.questions --data BOOKS --output DIR [PART ...]

`answers` reads each book as a document, and `controls` gives the right passage or none. `places` pastes the book into
the message, and moves the question about.
The books need a `title` column.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import pipeline

from xpos_hf.chat import Conversation
from xpos_hf.chat.passages import quote
from xpos_hf.hub.cards import markdown_table
from xpos_hf.serve.request_prompts import RequestPrompts

from .study import DEFAULT_BLOCK_SIZE, Study, parser_for, run_parts

Question = dict[str, Any]

KINDS = ("plain", "casual", "reworded")
REPLY: dict[str, Any] = {"max_new_tokens": 48, "do_sample": False}

# The right passage has so many characters on each side of the evidence, and then goes on to the sentences' ends.
_CONTEXT = 150

# The parts of one message.
PLACES = {
    "After the book": ("{book}", "{question}"),
    "Before the book": ("{question}", "{book}"),
    "Before an instruction": ("{book}", "{question}", "Answer in one short sentence."),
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


def ask_all(study: Study, options: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Each question is independent of the others."""
    results: dict[str, list[dict[str, Any]]] = {kind: [] for kind in KINDS}
    for book, questions in books_with_questions(study, "validation"):
        chat = Conversation(study.rereading, study.tokenizer, **options | REPLY)
        chat.read(book, "book.txt")
        for question, kind in product(questions, KINDS):
            reply = chat.send(question[kind])
            is_found = any(evidence_in(passage.text, question) for passage in chat.passages)
            results[kind].append({"found": is_found, "right": is_right(reply, question), "reply": reply})
            chat.undo()
    return results


def ask_with(study: Study, has_passage: bool, kind: str) -> list[dict[str, Any]]:
    """With the right passage alone, worded as rereading words it; or with no text at all."""
    results = []
    for book, questions in books_with_questions(study, "validation"):
        for question in questions:
            match = evidence_in(book, question)
            assert match, question
            start = book.rfind(". ", 0, match.start() - _CONTEXT) + 2
            stop = book.find(". ", match.end() + _CONTEXT) + 1
            quoted = quote([("", book[start:stop])]) if has_passage else ""
            reply = Conversation(study.blocks, study.tokenizer, **REPLY).send(quoted + question[kind])
            results.append({"found": has_passage, "right": is_right(reply, question), "reply": reply})
    return results


def by_pipeline(study: Study, parts: list[str]) -> tuple[str, str]:
    """Each route returns what the model read of the message, and its reply."""
    model = study.rereading
    read = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0])):
        chat = [{"role": "user", "content": "\n\n".join(parts)}]
        [result] = pipeline("text-generation", model, tokenizer=study.tokenizer)(chat, **REPLY)
    prompt = [token for chunk in read if len(chunk) > 1 for token in chunk.tolist()]
    return study.tokenizer.decode(prompt), result["generated_text"][-1]["content"]


def by_conversation(study: Study, parts: list[str]) -> tuple[str, str]:
    chat = Conversation(study.rereading, study.tokenizer, **REPLY)
    reply = chat.send("\n\n".join(parts))
    return "\n".join(passage.text for passage in chat.passages), reply


def by_server(study: Study, parts: list[str]) -> tuple[str, str]:
    """The server's own prompt for a message of several parts, without the HTTP around it."""
    model = study.rereading
    content = [{"type": "text", "text": part} for part in parts]
    prompts = RequestPrompts(model.config, study.tokenizer, 2**20, 1)
    prompt = prompts.of_chat([{"role": "user", "content": content}], [], {}, "messages", None)
    ids = prompt.tokens[None].to(model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), num_sink_tokens=prompt.sinks, **REPLY)
    return study.tokenizer.decode(prompt.tokens), study.tokenizer.decode(output[0, ids.shape[1] :])


ROUTES = {"pipeline": by_pipeline, "Conversation": by_conversation, "server": by_server}


def ask_in_place(study: Study, route: str, place: str) -> list[dict[str, Any]]:
    results = []
    for book, questions in books_with_questions(study, "validation"):
        for question in questions:
            parts = [part.format(book=book, question=question["plain"]) for part in PLACES[place]]
            read, reply = ROUTES[route](study, parts)
            is_found = bool(evidence_in(read.replace(question["plain"], ""), question))
            results.append({"found": is_found, "right": is_right(reply, question), "reply": reply})
    return results


def count(results: list[dict[str, Any]], field: str) -> str:
    return f"{sum(result[field] for result in results)} of {len(results)}"


def answer_table(study: Study, ways: dict[str, Callable[[], Any]]) -> str:
    columns = [(field, kind) for field in ("found", "right") for kind in KINDS]
    rows = []
    for title, ask in ways.items():
        results = study.once(f"answers-{title.lower().replace(' ', '-')}", ask)
        rows.append([title, *(count(results[kind], field) for field, kind in columns)])
    return markdown_table(["", *(f"{field.capitalize()}, {kind}" for field, kind in columns)], rows)


def answers(study: Study) -> str:
    recommended = {"embeddings": study.args.embeddings, "reranker": study.args.reranker}
    ways = {"Rereading": {}, "Recommended": recommended}
    return answer_table(study, {title: partial(ask_all, study, options) for title, options in ways.items()})


def controls(study: Study) -> str:
    def ask(has_passage: bool) -> dict[str, Any]:
        return {kind: ask_with(study, has_passage, kind) for kind in KINDS}

    return answer_table(study, {"No text": partial(ask, False), "The right passage alone": partial(ask, True)})


def places(study: Study) -> str:
    columns = [(field, route) for field in ("found", "right") for route in ROUTES]
    rows = []
    for at, place in enumerate(PLACES):
        results = {x: study.once(f"place-{at}-{x}", partial(ask_in_place, study, x, place)) for x in ROUTES}
        rows.append([place, *(count(results[route], field) for field, route in columns)])
    return markdown_table(["The question", *(f"{field.capitalize()}, {route}" for field, route in columns)], rows)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="books, with train and validation splits")
    parser.add_argument("--embeddings", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_suffix(".json"))


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", DEFAULT_BLOCK_SIZE)
    add_options(parser)
    run_parts(parser, {"answers": answers, "controls": controls, "places": places})
