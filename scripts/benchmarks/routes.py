"""The benchmark's sections on a CPU's speed by each route: the commands, the server and Python.

These take real weights, since the gain from drafting depends on what a model writes.
"""

import copy
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from xpos_hf import DEMO_MODEL
from xpos_hf.convert import convert
from xpos_hf.cpu import optimize
from xpos_hf.support.loading import load_for_inference, load_tokenizer

from ..measuring import each_in_turn, first_token, now, seconds, step_seconds
from . import llama_cpp
from .racing import Bench, Rows, speed
from .serving import served

Timers = dict[str, Callable[[], float]]

# The reference of Python's language, which every installation has.
_TEXT = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
_STEPS = 48
_ROUNDS = 3
_USERS = 8
_EAGER = "Python, not compiled and with prompts in fp32"

_REQUESTS = {
    "Quoting": "Repeat the following text word for word.\n\n{}",
    "Summarising": "Summarise the following text.\n\n{}",
}
_PASSAGE = """
The river rose in the night, and by morning the lower town was under a foot of water. Nobody was hurt. The
baker, whose ovens stand in his cellar, lost a week's flour, and the school stayed closed until Thursday. At a meeting
that evening the mayor promised that the embankment, which the council had put off for eleven years, would be begun in
the spring. Several farmers objected that a wall would only send the water on to their fields. The engineer answered
that the old meadow above the mill could be opened to the river, and would hold more than any flood on record. The
council will vote on both plans in March."""


class _Routes:
    """One model, ready by each route. Every timer gives the seconds for a token."""

    def __init__(self, bench: Bench, name: str, scratch: Path, exits: ExitStack) -> None:
        self.bench = bench
        self.scratch = scratch
        self.folder = Path(name) if name == DEMO_MODEL else scratch / "model"
        self.llama = None
        if name != DEMO_MODEL:
            convert(name, self.folder)
            self.llama = AutoModelForCausalLM.from_pretrained(name) if bench.llama_bench else None
        self.tokenizer = load_tokenizer(self.folder)
        self.ids = torch.tensor(self.tokenizer(_TEXT).input_ids)
        load = partial(load_for_inference, self.folder, device="cpu")
        # This waits for the compiler, so that the commands find its files.
        self.models = {"Python": optimize(load(), bf16_prompts=True, compile=bench.shrink == 1), _EAGER: load()}
        self.client = exits.enter_context(served(self.folder, "--device", "cpu"))
        self._starts = count(0, 1000)

    def prompt(self, length: int) -> torch.Tensor:
        """Another one each time, so that the server has not cached it."""
        return self.ids[None, next(self._starts) :][:, :length]

    def race(self, title: str, timers: Timers, **work: int) -> Rows:
        """Against llama.cpp, doing this `work`; or else against the last of the timers."""
        if self.llama is not None and self.bench.llama_bench and work:
            name, timer = llama_cpp.best_in_16_bits(self.bench.llama_bench, self.llama, self.scratch, **work)
            timers = timers | {name: timer}
        *ours, (rival, theirs) = each_in_turn(timers, _ROUNDS if self.bench.shrink == 1 else 1, warm_up=False).items()
        for name, own in ours:
            rates = [f"{1 / median(times):,.0f} tokens/s" for times in (own, theirs)]
            yield f"{title}: {name} ({rival})", rates[0], rates[1], speed(own, theirs)

    def command(self, *arguments: object, text: str) -> float:
        """From the first piece of its output to the last."""
        command = [sys.executable, "-m", "xpos_hf", *map(str, arguments), "--device", "cpu"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdin is not None and run.stdout is not None
            run.stdin.write(text.encode())
            run.stdin.close()
            pieces = [(piece, now()) for piece in iter(partial(os.read, run.stdout.fileno(), 4096), b"")]
        later = b"".join(piece for piece, _ in pieces[1:]).decode(errors="replace").removesuffix("\n")
        return (pieces[-1][1] - pieces[0][1]) / len(self.tokenizer(later, add_special_tokens=False).input_ids)

    def python(self, model: Any, ids: torch.Tensor) -> Callable[[], float]:
        """The prompt is prefilled only once. A copy of its cache has no text to draft from, but for the reply's."""
        with torch.inference_mode():
            cache = model(ids[:, :-1], logits_to_keep=1).cache.trust_weights()
        return torch.inference_mode()(lambda: step_seconds(model, ids, _STEPS, cache=copy.deepcopy(cache)))


def _streamed(create: Callable[..., Any], **request: Any) -> float:
    chunks = [(x, now()) for x in create(model=None, stream=True, stream_options={"include_usage": True}, **request)]
    return (chunks[-1][1] - chunks[0][1]) / (chunks[-1][0].usage.completion_tokens - 1)


@contextmanager
def _routes(bench: Bench) -> Iterator[_Routes]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as exits:
        yield _Routes(bench, DEMO_MODEL if bench.checkpoint == "demo" else bench.checkpoint, Path(scratch), exits)


def route_decoding(bench: Bench) -> Rows:
    """Continuing a text by each route, against llama.cpp's best in 16 bits"""
    with _routes(bench) as routes:
        for length in (256, 2048, 6000) if bench.shrink == 1 else (64,):
            ids = routes.prompt(length)
            text = routes.tokenizer.decode(ids[0])
            arguments = "generate", routes.folder, "--prompt-file", "-", "--max-new-tokens", _STEPS
            request = {"prompt": text, "max_tokens": _STEPS, "temperature": 0}
            timers: Timers = {
                "generate": partial(routes.command, *arguments, text=text),
                "serve": partial(_streamed, routes.client.completions.create, **request),
                "serve, sampling": partial(_streamed, routes.client.completions.create, **request | {"temperature": 1}),
            }
            timers |= {name: routes.python(model, ids) for name, model in routes.models.items()}
            yield from routes.race(f"After {length:,}", timers, depth=length, steps=_STEPS)


def route_replies(bench: Bench) -> Rows:
    """A chat's reply about a passage of 130 words, against llama.cpp without drafts"""
    with _routes(bench) as routes:
        for title, request in _REQUESTS.items():
            text = " ".join(request.format(_PASSAGE).split())
            arguments = "chat", routes.folder, "--max-new-tokens", 128
            timers: Timers = {"chat": partial(routes.command, *arguments, text=text + "\n")}
            ids = torch.tensor([routes.tokenizer(text).input_ids])
            if routes.tokenizer.chat_template:
                messages = [{"role": "user", "content": text}]
                options = {"messages": messages, "max_tokens": 128, "temperature": 0}
                timers["serve"] = partial(_streamed, routes.client.chat.completions.create, **options)
                ids = torch.tensor(
                    [routes.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids]
                )
            timers[_EAGER] = routes.python(routes.models[_EAGER], ids)
            yield from routes.race(title, timers, depth=ids.shape[1], steps=_STEPS)


def route_prefill(bench: Bench) -> Rows:
    """Prefilling 2,048 tokens, against llama.cpp's best in 16 bits"""
    length = 2048 // bench.shrink
    with _routes(bench) as routes:

        def by_the_server() -> float:
            text = routes.tokenizer.decode(routes.prompt(length)[0])
            return seconds(partial(routes.client.completions.create, model=None, prompt=text, max_tokens=1)) / length

        @torch.inference_mode()
        def in_python(model: Any) -> float:
            return seconds(first_token(model, routes.prompt(length))) / length

        timers: Timers = {"serve": by_the_server} | {name: partial(in_python, x) for name, x in routes.models.items()}
        yield from routes.race(f"{length:,} tokens", timers, prompt=length)


def route_users(bench: Bench) -> Rows:
    """The server with eight users who each sample 64 tokens after 30, against itself without compiled steps"""
    with _routes(bench) as routes, served(routes.folder, "--device", "cpu", XPOS_COMPILE="0") as eager:

        def together(client: Any) -> float:
            ask = partial(client.completions.create, model=None, max_tokens=64, temperature=1)
            prompts = [routes.tokenizer.decode(routes.prompt(30)[0]) for _ in range(_USERS)]
            with ThreadPoolExecutor(_USERS) as users:
                start = now()
                tokens = sum(users.map(lambda prompt: ask(prompt=prompt).usage.completion_tokens, prompts))
                return (now() - start) / tokens

        timers: Timers = {"serve": partial(together, routes.client), "not compiled": partial(together, eager)}
        yield from routes.race("Eight users", timers)
