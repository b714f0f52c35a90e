"""Rereading against what a user would do without it: give the original model a truncated prompt.

    python -m scripts.experiments.truncation --data BOOKS --output DIR [KIND ...]

Each figure is the loss on the right continuation or answer. Cases with even numbers are for tuning (`--tune`), and the
others are reported.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
from torch import Tensor

from xpos_hf.evaluation.scoring import cross_entropy, last_logits, reread_logits
from xpos_hf.hub.cards import markdown_table
from xpos_hf.serve.request_prompts import RequestPrompts
from xpos_hf.text.tokenizing import encode

from .long_texts import KINDS, Case, Sources
from .rereading import with_error
from .study import DEFAULT_BLOCK_SIZE, Study, parser_for, run_parts

# Even a table's text, with its many short tokens, then has more than two blocks.
_CHARACTERS_FOR_A_BLOCK_TOKEN = 13
_BOOKS = 48


def tokens_of(study: Study, text: str) -> Tensor:
    return torch.tensor(encode(study.tokenizer, [text])[0], dtype=torch.long)


def prompt_of(study: Study, case: Case) -> Tensor:
    if case.reply_start is None:
        return tokens_of(study, case.text)
    chat = [{"role": "user", "content": case.text}]
    ids = study.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids[0]
    return torch.cat([ids, tokens_of(study, case.reply_start)])


def truncated(study: Study, case: Case, answer: Tensor, keeps_first: bool) -> Tensor:
    """A chat keeps its template. With both ends, the first gives way to what the model's context cannot hold."""
    size = study.args.block_size
    ids = tokens_of(study, case.text)
    added = len(prompt_of(study, case._replace(text=""))) + len(answer)
    ids = torch.cat([ids[: max(size - added, 0) * keeps_first], ids[-size:]])
    prompt = ids if case.reply_start is None else prompt_of(study, case._replace(text=study.tokenizer.decode(ids)))
    return last_logits(study.original, torch.cat([prompt, answer[:-1]])[None].to(study.original.device), len(answer))


def by_generate(study: Study, case: Case, answer: Tensor) -> Tensor:
    return reread_logits(study.rereading, prompt_of(study, case), answer)


def by_chat(study: Study, case: Case, answer: Tensor) -> Tensor:
    """The server's prompt, which is also that of a `Conversation`."""
    model = study.rereading
    prompts = RequestPrompts(model.config, study.tokenizer, 2**20, 1)
    prompt = prompts.of_chat([{"role": "user", "content": case.text}], [], {}, "messages", None)
    ids = torch.cat([prompt.tokens, tokens_of(study, case.reply_start or ""), answer[:-1]])[None].to(model.device)
    return model(ids, use_cache=False, logits_to_keep=len(answer), num_sink_tokens=prompt.sinks).logits


BASELINE = "last"
METHODS: dict[str, Callable[[Study, Case, Tensor], Tensor]] = {
    BASELINE: partial(truncated, keeps_first=False),
    "both-ends": partial(truncated, keeps_first=True),
    "generate": by_generate,
    "chat": by_chat,
}


@cache
def books_of(data: str, count: int) -> list[str]:
    return [row["text"] for row in islice(datasets.load_dataset(data, split="train", streaming=True), count)]


def compare(kind: str, study: Study) -> str:
    args = study.args
    sources = Sources(books_of(args.data, _BOOKS), _CHARACTERS_FOR_A_BLOCK_TOKEN * args.block_size)
    results: dict[str, list[dict[str, Any]]] = {}
    for number in range(not args.tune, 2 * args.cases, 2):
        case = KINDS[kind](sources, number)
        answer = tokens_of(study, case.answer)

        def measure(method: str, case: Case = case, answer: Tensor = answer) -> dict[str, Any]:
            logits = METHODS[method](study, case, answer)
            loss = cross_entropy(logits, answer[None].to(logits.device)).mean()
            return {"loss": float(loss), "right": logits[0].argmax(-1).cpu().equal(answer)}

        for method in dict.fromkeys([BASELINE, *args.methods]):
            if method != "chat" or case.reply_start is not None:
                name = f"truncation-{Path(args.model).name}-{kind}-{number}-{method}"
                results.setdefault(method, []).append(study.once(name, partial(measure, method)))
    rows = []
    for method, own in results.items():
        changes = [ours["loss"] - theirs["loss"] for ours, theirs in zip(own, results[BASELINE], strict=True)]
        right = f"{sum(x['right'] for x in own)} of {len(own)}"
        rows.append([method, f"{fmean(x['loss'] for x in own):.3f}", with_error(changes, "+.3f"), right])
    return markdown_table(["", "Loss", "Above the last block's", "Exactly right"], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", DEFAULT_BLOCK_SIZE)
    parser.add_argument("--data", required=True, help="books, with a train split")
    parser.add_argument("--cases", type=int, default=12, help="of each kind")
    parser.add_argument("--methods", type=lambda text: text.split(","), default=list(METHODS), help=", ".join(METHODS))
    parser.add_argument("--tune", action="store_true")
    run_parts(parser, {kind: partial(compare, kind) for kind in KINDS})
