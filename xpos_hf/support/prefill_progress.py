"""Showing how far a model has come in a long prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .loading import reach
from .terminal import long_task

_LONG_PROMPT = 4096


@contextmanager
def prefill_progress(model: Any, length: int) -> Iterator[None]:
    """For `length` new tokens. It ends at the first logits, so that no bar runs into the reply."""
    total = min(length, reach(model.config) or length)
    if total <= _LONG_PROMPT:
        yield
        return
    with ExitStack() as shown:
        advance, last_chunk = shown.enter_context(long_task("Reading the prompt", total, True)), 0

        def on_chunk(_: Any, inputs: Any) -> None:
            nonlocal last_chunk
            advance(last_chunk)
            last_chunk = inputs[0].shape[1]

        shown.enter_context(model.get_input_embeddings().register_forward_pre_hook(on_chunk))
        shown.enter_context(model.get_output_embeddings().register_forward_pre_hook(lambda *_: shown.close()))
        yield
