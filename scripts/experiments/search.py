"""What a chat's search finds, without the model's replies.

    python -m scripts.experiments.search --data BOOKS --output DIR [PART ...]

`questions` asks about novels, and then follows each plain question up. `formats` asks the same novels as PDF, Word and
EPUB. `code` asks for functions in Python's own library. Tune with `--split train`, which has other books.
"""

import ast
import random
import sysconfig
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

from xpos_hf.chat.documents import Document, headings_in
from xpos_hf.chat.embeddings import embedder_for
from xpos_hf.chat.files import text_of_file
from xpos_hf.chat.index import Index
from xpos_hf.chat.memory import Memory
from xpos_hf.chat.prompts import Prompts
from xpos_hf.chat.reranking import reranker_for
from xpos_hf.hub.cards import markdown_table
from xpos_hf.support.loading import best_device, load_config

from ..measuring import now
from .book_formats import as_epub, as_pdf, as_word
from .questions import KINDS, add_options, books_with_questions, count, evidence_in
from .study import DEFAULT_BLOCK_SIZE, Study, parser_for, run_parts

FOLLOW_UPS = ("Why?", "Are you sure?", "What happened after that?", "Who else knew about it?", "Was that a surprise?")
WRITERS = {".pdf": as_pdf, ".docx": as_word, ".epub": as_epub}
MODULES = {
    "validation": "argparse base64 bisect calendar csv difflib fnmatch ftplib gettext glob heapq random shlex shutil "
    "statistics tempfile textwrap",
    "train": "ast cmd codecs configparser dis fractions gzip inspect ipaddress locale mimetypes pickle platform pprint "
    "smtplib tokenize uuid",
}


class Reader:
    """A chat's memory, with no model behind it."""

    def __init__(self, study: Study, documents: list[Document], embeds: bool = False, reranks: bool = False) -> None:
        config = load_config(study.folder)
        budget = config.usual_reread_tokens
        embedder = embedder_for(study.args.embeddings if embeds else None, budget, best_device())
        reranker = reranker_for(study.args.reranker if reranks else None, budget, best_device())
        self._memory = Memory(
            config, study.tokenizer, budget, Index(study.tokenizer, budget, embedder, reranker), False
        )
        self._prompts = Prompts(study.tokenizer, {})
        self._documents = documents
        start = now()
        self.passages("Summarise this")
        self.indexing = now() - start

    def passages(self, *asked: str) -> list[str]:
        """Those for the last of some messages. Each earlier one got an empty reply."""
        messages = [{"role": role, "content": x * (role == "user")} for x in asked for role in ("user", "assistant")]
        short = self._memory.shorten(messages[:-1], self._documents, self._prompts.afresh)
        return [passage.text for passage in short.passages]

    def finds(self, question: dict[str, Any], *asked: str) -> dict[str, Any]:
        start = now()
        is_found = any(evidence_in(text, question) for text in self.passages(*asked))
        return {"found": is_found, "seconds": now() - start, "indexing": self.indexing}


def ask(study: Study, embeds: bool, reranks: bool) -> dict[str, list[dict[str, Any]]]:
    results: dict[str, list[dict[str, Any]]] = {kind: [] for kind in (*KINDS, "after a follow-up", "after another")}
    for book, questions in books_with_questions(study, study.args.split):
        reader = Reader(study, [Document(book, "book.txt", 0)], embeds, reranks)
        for question, other, follow_up in zip(questions, [questions[-1], *questions], cycle(FOLLOW_UPS), strict=False):
            for kind in KINDS:
                results[kind].append(reader.finds(question, question[kind]))
            results["after a follow-up"].append(reader.finds(question, question["plain"], follow_up))
            results["after another"].append(reader.finds(question, other["plain"], follow_up, question["plain"]))
    return results


def questions(study: Study) -> str:
    ways = {"Words": (False, False), "Reranked": (False, True), "Embeddings": (True, False), "Both": (True, True)}
    rows = []
    for title, way in ways.items():
        results = study.once(f"search-{study.args.split}-{title.lower()}", partial(ask, study, *way))
        seconds = [result["seconds"] for kind in KINDS for result in results[kind]]
        times = median(seconds), max(seconds), max(result["indexing"] for result in results["plain"])
        rows.append([title, *(count(each, "found") for each in results.values()), *(f"{x:.2f} s" for x in times)])
    return markdown_table(["Found", *results, "A question: median", "Slowest", "Indexing"], rows)


def formats(study: Study) -> str:
    results: dict[str, dict[str, list[Any]]] = {}
    for book, questions in books_with_questions(study, study.args.split):
        for suffix, write in {".txt": str.encode, **WRITERS}.items():
            (path := study.args.output / f"book{suffix}").write_bytes(write(book))  # type: ignore[operator]
            text, pages, headings, _ = text_of_file(path, "utf-8")
            reader = Reader(study, [Document(text, path.name, 0, pages, headings)])
            for kind in KINDS[:2]:
                found = [reader.finds(question, question[kind]) for question in questions]
                results.setdefault(suffix, {}).setdefault(kind, []).extend(found)
    rows = [[suffix[1:], *(count(each, "found") for each in by_kind.values())] for suffix, by_kind in results.items()]
    return markdown_table(["Found", *KINDS[:2]], rows)


def code(study: Study) -> str:
    """Functions are drawn at random from those whose name only one of the files defines."""
    paths = [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in MODULES[study.args.split].split()]
    texts = {path.name: path.read_text(encoding="utf-8") for path in paths}
    documents = [Document(text, name, 0, (), headings_in(text, name)) for name, text in texts.items()]
    names = [x.name for text in texts.values() for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef)]
    chosen = random.Random(0).sample([name for name in names if names.count(name) == 1], 30)
    rows = []
    for title, reranks in (("Words", False), ("Reranked", True)):
        reader = Reader(study, documents, reranks=reranks)
        asked = {name: f"What does the function {name} do?" for name in chosen}
        found = [reader.finds({"evidence": f"def {name}("}, question) for name, question in asked.items()]
        rows.append([title, count(found, "found")])
    return markdown_table(["", "The definition is found"], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", DEFAULT_BLOCK_SIZE)
    add_options(parser)
    parser.add_argument("--split", default="validation", choices=list(MODULES))
    run_parts(parser, {"questions": questions, "formats": formats, "code": code})
