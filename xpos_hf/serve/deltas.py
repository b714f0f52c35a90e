"""Decoding one choice's tokens into text, reasoning and tool calls, as soon as each part is certain."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..text.streamer import TextStreamer
from .jobs import Event, Job
from .sampling import Scored

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Call(NamedTuple):
    index: int  # type: ignore[assignment]
    id: str
    name: str
    arguments: str


@dataclass
class Delta:
    """The newly decoded part of one choice. A choice's deltas add up to the whole choice."""

    choice: int
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    prompt: list[Scored] = field(default_factory=list)
    tokens: list[Scored] = field(default_factory=list)
    finish: str | None = None

    def add(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.finish = later.finish
        self.calls += later.calls
        self.prompt += later.prompt
        self.tokens += later.tokens


class Style(NamedTuple):
    """How a request's generated tokens are to be decoded and parsed."""

    is_chat: bool
    stops: Sequence[str]
    tools: list[Any] | None = None
    one_call: bool = False


class Reply:
    def __init__(self, choice: int, job: Job, context: list[int], tokenizer: Any, style: Style) -> None:
        """A completion is spelled as it follows the `context` of its prompt, and a chat's reply by itself."""
        self.job = job
        self.count = 0
        self.reasoning_count = 0
        self._parsed_count = 0
        self.is_finished = False
        self._style = style
        self._delta = Delta(choice)
        self._held = ""
        self._calls = 0
        spelled_after = [] if style.is_chat else context[-TextStreamer.CONTEXT_NEEDED :]
        self._streamer = TextStreamer(tokenizer, spelled_after, self._add_text, list(job.eos))
        self._streamer.put(torch.tensor([[]]))  # It takes the first call for the prompt.
        self._parser = None
        self._unparsed = ""
        if style.is_chat and getattr(tokenizer, "response_template", None):
            self._parser = tokenizer.get_response_parser(prefix=context, tools=style.tools, token_ids=True)

    def take(self, event: Event) -> Delta:
        if isinstance(event, Exception):
            raise event
        self._delta = delta = Delta(self._delta.choice)
        if isinstance(event, list):
            delta.prompt = event
        elif isinstance(event, Scored):
            self.count += 1
            delta.tokens = [event] if self.job.top is not None else []
            if self._parser is None:
                self._streamer.put(torch.tensor([[event.token]]))
            elif event.token not in self.job.eos:
                self._parse(lambda parser: parser.feed([event.token]))
        else:
            self._parse(lambda parser: parser.finalize()[1]) if self._parser else self._streamer.end()
            if not self.is_finished:
                delta.text += self._held
                self._finish(event)
        return delta

    def _finish(self, reason: str) -> None:
        self._delta.finish = "tool_calls" if self._calls and reason == "stop" else reason
        self.is_finished = self.job.is_over = True

    def _add_text(self, new: str) -> None:
        """Add decoded text, but hold back an ending that may yet become a stop string."""
        if self.is_finished:
            return
        text = self._held + new
        stops = self._style.stops
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self._delta.text += text[: min(found)]
            return self._finish("stop")
        certain = next(
            at for at in range(len(text) + 1) if at == len(text) or any(x.startswith(text[at:]) for x in stops)
        )
        self._delta.text = self._delta.text + text[:certain]
        self._held = text[certain:]

    def _parse(self, read: Any) -> None:
        try:
            for event in read(self._parser):
                self._note(event)
        except (ValueError, KeyError, TypeError):  # A call that is cut short or malformed, and all after it, is text.
            self._parser = None
            self._add_text(self._unparsed)

    def _note(self, event: dict[str, Any]) -> None:
        # The parser may hold tokens back, so an event stands for all tokens since the last one.
        self.reasoning_count += (self.count - self._parsed_count) * (event["field"] in _REASONING_FIELDS)
        self._parsed_count = self.count
        if event["type"] == "region_chunk" and event["dirty"]:
            self._unparsed += event["text"]
        elif event["type"] == "region_chunk" and event["field"] == "content":
            self._add_text(event["text"])
        elif event["type"] == "region_chunk" and event["field"] in _REASONING_FIELDS:
            self._delta.reasoning += event["text"]
        elif event["type"] == "region_close" and event["field"] == "tool_calls" and not self.is_finished:
            name, arguments = (event["value"]["function"][key] for key in ("name", "arguments"))
            if not self._style.tools:
                raise ValueError("No tool was offered.")
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self._delta.calls.append(Call(self._calls, f"call_{uuid.uuid4().hex}", name, arguments))
            self._calls += 1
            self._unparsed = ""
            if self._style.one_call:
                self._finish("stop")
