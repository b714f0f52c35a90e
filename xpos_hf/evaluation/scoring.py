"""Scoring sequences of tokens with a causal language model, in bounded memory where the model allows it."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.rereading_passages import shorten
from ..support.terminal import console, progress_bar

TOKENS_AT_ONCE = 4096


def batches(rows: Tensor, description: str, progress: bool) -> Iterator[Tensor]:
    return tracked(rows.split(max(1, TOKENS_AT_ONCE // rows.shape[1])), description, progress)


def tracked(parts: Sequence[Tensor], description: str, progress: bool) -> Iterator[Tensor]:
    if progress and not console.is_terminal:  # A log file gets a line in place of a bar.
        console.print(description)
    with progress_bar(progress and console.is_terminal, transient=True) as bar:
        yield from bar.track(parts, description=description)


def in_pieces(ids: Tensor, tokens: int | None = None) -> tuple[Tensor, ...]:
    """Split sequences into chunks of about equal length, so that no chunk is a single token."""
    return ids.tensor_split(-(-ids.shape[1] // (tokens or TOKENS_AT_ONCE)), dim=1)


def last_logits(model: Any, ids: Tensor, count: int) -> Tensor:
    return _forward(model, ids, count, use_cache=False).logits[:, -count:]


def rereads(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "reread_tokens", 0))


def reread_logits(model: Any, prompt: Tensor, answer: Tensor) -> Tensor:
    """Return the logits that `generate()` would see with rereading if it wrote `answer`, `[1, answer, vocab]`."""
    short = shorten(prompt, model.config, model.config.reread_tokens)
    ids = torch.cat([short.ids, answer[:-1]])[None].to(model.device)
    return model(ids, use_cache=False, logits_to_keep=len(answer), num_sink_tokens=short.pinned).logits


def answer_logits(model: Any, text: Tensor, last: int, questions: Sequence[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """Yield the logits for a text's `last` tokens, then for each answer, as if only its question followed the text."""
    if rereads(model):
        yield reread_logits(model, text[:-last], text[-last:])
        yield from (reread_logits(model, torch.cat([text, question]), answer) for question, answer in questions)
        return
    output = _forward(model, text[None].to(model.device), last + 1, use_cache=True)
    yield output.logits[:, -last - 1 : -1]
    caches = {name: output[name] for name in ("cache", "past_key_values") if name in output}
    for question, answer in questions:
        ids = torch.cat([text[:0] if caches else text, question, answer[:-1]])[None].to(model.device)
        yield _forward(model, ids, len(answer), use_cache=True, **copy.deepcopy(caches)).logits[:, -len(answer) :]


def _forward(model: Any, ids: Tensor, count: int, **options: Any) -> Any:
    options |= {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model(ids, **options)


def token_losses(model: Any, ids: Tensor, last: int | None = None) -> Tensor:
    """Return the loss of each of `ids[:, 1:]` in nats, `[batch, seq - 1]`, or of only the `last` ones, on the CPU."""
    ids = ids.to(model.device)
    inputs = ids[:, :-1]
    targets = ids[:, 1:]
    if last is not None:
        return cross_entropy(last_logits(model, inputs, last), targets[:, -last:])
    if model.config.model_type != "xpos":
        return cross_entropy(model(inputs, use_cache=False).logits, targets)

    cache = None
    losses = []
    options = {"chunked_loss": True, "reduction": "none"}
    for piece, wanted in zip(in_pieces(inputs), in_pieces(targets), strict=True):
        use_cache = piece.shape != inputs.shape
        output = model(piece, labels=piece, shift_labels=wanted, cache=cache, use_cache=use_cache, **options)
        cache = output.cache
        losses.append(output.loss)
    return torch.cat(losses, dim=1).cpu().double()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's loss. It is computed in slices, since the log-probabilities are as large as the logits."""
    slices = zip(logits.flatten(0, 1).split(512), targets.flatten().split(512), strict=True)
    losses = [torch.nn.functional.cross_entropy(part.float(), wanted, reduction="none") for part, wanted in slices]
    return torch.cat(losses).view_as(targets).cpu().double()
