"""What rereading in `generate()` recalls and costs on a converted model, beside blocks alone and the original.

    python -m scripts.experiments.rereading --data SOURCE --output DIR [PART ...]

`tune` compares constants on the validation split. All other parts use the training split, which is large enough for
texts of a million tokens. Run `speed` on an idle machine.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from itertools import chain, islice
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xpos_hf.data import Corpus
from xpos_hf.evaluation import retrieval_by_length
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.retrieval import SHORTEST, Retrieval, mean_and_error
from xpos_hf.evaluation.scoring import cross_entropy, reread_logits, token_losses
from xpos_hf.hub.cards import markdown_table
from xpos_hf.model import rereading_outline, rereading_passages
from xpos_hf.text.tokenizing import encode

from ..measuring import first_token, peak_mib, seconds, step_seconds, take_turns
from .study import DEFAULT_BLOCK_SIZE, Study, parser_for, run_parts

# The tokens that follow a quoted passage, in the study's units; and the threshold.
SETTINGS = [(1 / 32, 0.8), (1 / 128, 0.8), (1 / 4, 0.8), (1 / 32, 0.5)]


def texts_of(study: Study, split: str, length: int, count: int) -> Tensor:
    """`[count, length + 1]`. Each row starts with a new book, and goes on with as many as it needs."""

    def rows() -> Iterator[Tensor]:
        tokens: list[int] = []
        for part in Corpus.open(study.args.data, split=split):
            if len(tokens) <= length:
                tokens += encode(study.tokenizer, [part["text"]])[0]
            if len(tokens) > length and not part["continues"]:
                yield torch.tensor(tokens[: length + 1])
                tokens = []

    if len(texts := list(islice(rows(), count))) < count:
        raise SystemExit(f"The {split} split is too small for {count} texts of {length:,} tokens.")
    return torch.stack(texts)


def with_error(values: Sequence[float], style: str = ".2f") -> str:
    mean, error = mean_and_error(values)
    return f"{mean:{style}} ± {error:{style.lstrip('+')}}"


def retrieve(study: Study, name: str, model: Any, texts: Tensor, length: int) -> list[str]:
    """The cells for pass keys and for passages."""

    def measure(text: int) -> dict[str, Any]:
        options: dict[str, Any] = {"texts": [text], "separately": True}
        return asdict(retrieval_by_length(model, study.tokenizer, Sample(texts, 0, 0), [length], **options)[length])

    found = [Retrieval(**study.once(f"{name}-{length}-text{at}", partial(measure, at))) for at in range(len(texts))]
    keys = [key for result in found for key in result.pass_key_right[0]]
    return [f"{sum(keys)} of {len(keys)}", with_error([loss for result in found for loss in result.passage_loss[0]])]


def forced_losses(model: Any, prompt: Tensor, reply: Tensor) -> Tensor:
    return cross_entropy(reread_logits(model, prompt, reply), reply[None].to(model.device))[0]


def text_losses(study: Study, name: str, split: str, texts: Tensor, count: int) -> list[tuple[float, float]]:
    """With blocks alone and with rereading, on `count` quarters of a unit of each text. They start all over a unit."""
    size = study.unit
    pairs: list[tuple[float, float]] = []
    starts = [texts.shape[1] - size // 4 - index * (size + size // count) for index in range(count)]

    def of_blocks(text: Tensor) -> list[float]:
        losses = token_losses(study.blocks, text[None])[0]
        return [float(losses[start - 1 :][: size // 4].mean()) for start in starts]

    def of_rereading(text: Tensor) -> list[float]:
        return [float(forced_losses(study.rereading, text[:at], text[at:][: size // 4]).mean()) for at in starts]

    for index, text in enumerate(texts):
        alone = study.once(f"text-{split}-blocks-{index}", partial(of_blocks, text))
        pairs += zip(alone, study.once(f"text-{split}-{name}-{index}", partial(of_rereading, text)), strict=True)
    return pairs


def tune(study: Study) -> str:
    length = max(12 * study.unit, SHORTEST)
    rows = []
    texts = texts_of(study, "validation", length, max(study.args.texts * 2 // 3, 2))
    for share, threshold in SETTINGS:
        after = max(int(share * study.unit), 1)
        name = f"after{after}-threshold{threshold}"
        with (
            mock.patch.object(rereading_outline, "AFTER_A_QUOTATION", after),
            mock.patch.object(rereading_passages, "THRESHOLD", threshold),
        ):
            cells = retrieve(study, f"tune-{name}", study.rereading, texts, length)
            changes = [ours - alone for alone, ours in text_losses(study, name, "validation", texts[:4], 4)]
        rows.append([str(after), str(threshold), *cells, with_error(changes, "+.3f")])
    header = ["After a quotation", "Threshold", "Pass keys", "Loss on passages", "Added loss on text"]
    return markdown_table(header, rows)


def retrieval(study: Study) -> str:
    size = study.unit
    texts = texts_of(study, "train", 1024 * size, study.args.texts)
    short = max(2 * size, SHORTEST)
    rows = [[f"The original, at {short:,}", *retrieve(study, "original", study.original, texts, short)]]
    for length in (max(32 * size, SHORTEST), 128 * size, 1024 * size):
        rows.append([f"Rereading, at {length:,}", *retrieve(study, "rereading", study.rereading, texts, length)])
    return markdown_table(["", "Pass keys right", "Loss on passages"], rows)


def text(study: Study) -> str:
    texts = texts_of(study, "train", 32 * study.unit, max(study.args.texts // 3, 2))
    alone, ours = zip(*(pairs := text_losses(study, "rereading", "train", texts, 12)), strict=True)
    row = [f"{len(pairs)} stretches", f"{fmean(alone):.3f}", f"{fmean(ours):.3f}"]
    change = with_error([after - before for before, after in pairs], "+.3f")
    return markdown_table(["Loss on ordinary text", "Blocks alone", "Rereading", "Difference"], [[*row, change]])


def long_replies(study: Study) -> str:
    """The model is made to copy a long far passage: in one `generate()` call, or in several that each search again."""
    size = study.unit
    model = study.rereading
    texts = texts_of(study, "train", 32 * size, max(study.args.texts // 3, 2))
    given = 16
    step = max(size // 16, 1)

    def measure(index: int) -> dict[str, float]:
        own = texts[index]
        passage = texts[index - 1, 8 * size :][: given + 5 * step]
        prompt = torch.cat([own[: 16 * size], passage, own[16 * size : 32 * size], passage[:given]])
        rest = passage[given:]
        pieces = rest.split(step)
        again = [forced_losses(model, torch.cat([prompt, *pieces[:at]]), piece) for at, piece in enumerate(pieces)]
        losses = {"Copying, found once": forced_losses(model, prompt, rest), "Copying, found again": torch.cat(again)}
        return {name: float(values.mean()) for name, values in losses.items()}

    results = [study.once(f"long-reply-{index}", partial(measure, index)) for index in range(len(texts))]
    return markdown_table(["", "Loss"], [[name, with_error([x[name] for x in results])] for name in sorted(results[0])])


def speed(study: Study) -> str:
    size = study.unit
    ids = cache(lambda: texts_of(study, "train", 1024 * size, 1)[:, :-1].to(study.blocks.device))

    def measure() -> dict[str, list[float]]:
        runs = {
            "The original": (study.original, ids()[:, -2 * study.args.block_size :]),
            "One block": (study.rereading, ids()[:, -study.args.block_size :]),
            "Rereading": (study.rereading, ids()),
        }
        times = take_turns({name: partial(seconds, first_token(*run)) for name, run in runs.items()}, 3)
        steps = take_turns(
            {name: partial(step_seconds, *run, 16, min_new_tokens=18) for name, run in runs.items()}, 1, False
        )
        peaks = {name: peak_mib(first_token(*run), ids().device) for name, run in runs.items()}
        finding = min(
            seconds(partial(rereading_passages.shorten, ids()[0].cpu(), study.blocks.config, size // 2)) for _ in "abc"
        )
        figures = {name: [run[1].shape[1], times[name], peaks[name], steps[name]] for name, run in runs.items()}
        return figures | {"Finding alone": [ids().shape[1], finding]}

    def cells(figures: list[float]) -> list[str]:
        styles = "{:,}", "{:.3g} s", "{:.0f} MiB", "{:.3g} s"
        return list(islice(chain(map(str.format, styles, figures), ["", ""]), 4))

    rows = [[name, *cells(figures)] for name, figures in study.once("speed", measure).items()]
    return markdown_table(["", "Tokens", "First token", "Memory", "A decoding step"], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M", DEFAULT_BLOCK_SIZE)
    parser.add_argument("--data", required=True, help="books, with train and validation splits")
    parser.add_argument("--texts", type=int, default=12, help="each has four pass keys; some parts use fewer")
    run_parts(parser, {part.__name__: part for part in (tune, retrieval, text, long_replies, speed)})
