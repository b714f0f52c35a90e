"""`/v1/responses`, without stored state: a client sends the whole history each time."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count

from ..text.messages import Message
from .deltas import Call
from .refusals import Refusal
from .request_prompts import Checkpoint
from .requests import Object, ResponseRequest
from .service import Service

# For each kind of item with text: the start of its id, and the type of its text.
_TEXT_ITEMS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}


class Response:
    """One request to `/v1/responses`, used like `ChatCompletion`. The complete response is in its last event."""

    def __init__(self, service: Service, body: bytes, checkpoint: Checkpoint) -> None:
        self.request = request = ResponseRequest.parse(body)
        service.check_name(request.model)
        try:
            messages = _messages(request)
        except (KeyError, TypeError) as error:
            raise Refusal(f"An item of the field input is malformed: it needs {error}.", "input") from None
        prompt = service.prompts.of_chat(messages, service.tools_of(request), {}, "input", request.scope, checkpoint)
        self.answer = service.answer(request, [prompt], ("max_output_tokens", request.max_output_tokens))
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
        self._items: list[Object] = []
        self._fields = request.model_dump(include=echoed | {"temperature", "top_p"}) | {"output": self._items}
        self._fields |= {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "model": service.name}
        self._fields |= {"created_at": int(time.time()), "status": "in_progress", **prompt.sources}

    async def whole(self) -> bytes:
        async for _ in self._events():
            pass
        return json.dumps(self._fields).encode()

    async def events(self) -> AsyncIterator[str]:
        numbers = count()
        async for kind, fields in self._events():
            event = {"type": f"response.{kind}", "sequence_number": next(numbers)} | fields
            yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"
        yield "data: [DONE]\n\n"

    async def _events(self) -> AsyncIterator[tuple[str, Object]]:
        for kind in ("created", "in_progress"):
            yield kind, {"response": self._fields}
        status = "completed"
        async for delta in self.answer.deltas():
            status = "incomplete" if delta.finish == "length" else status
            sources = [self._write(*x) for x in (("reasoning", delta.reasoning), ("message", delta.text)) if x[1]]
            sources += map(self._call, delta.calls)
            if delta.finish is not None:
                sources += [self._write("message", "")] * (not self._items and not sources) + [self._close(status)]
            for source in sources:
                for event in source:
                    yield event
        prompt, cached, new = self.answer.counts
        usage: Object = {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        self._fields |= {"status": status, "usage": usage | {"output_tokens_details": self.answer.reply_details}}
        self._fields["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield status, {"response": self._fields}

    @property
    def _indices(self) -> Object:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "content_index": 0}

    def _open(self, prefix: str, item: Object) -> Iterator[tuple[str, Object]]:
        yield from self._close("completed")
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | item)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _write(self, kind: str, text: str) -> Iterator[tuple[str, Object]]:
        prefix, text_type = _TEXT_ITEMS[kind]
        if not self._items or self._items[-1]["type"] != kind:
            own: Object = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(prefix, {"type": kind, "content": []} | own)
            self._items[-1]["content"].append({"type": text_type, "text": "", "annotations": []})
            if kind == "message":
                yield "content_part.added", self._indices | {"part": self._items[-1]["content"][0]}
        self._items[-1]["content"][0]["text"] += text
        yield f"{text_type}.delta", self._indices | {"delta": text, "logprobs": []}

    def _call(self, call: Call) -> Iterator[tuple[str, Object]]:
        yield from self._open("fc", {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        self._items[-1]["arguments"] = call.arguments
        yield "function_call_arguments.delta", self._indices | {"delta": call.arguments}
        yield "function_call_arguments.done", self._indices | {"name": call.name, "arguments": call.arguments}

    def _close(self, status: str) -> Iterator[tuple[str, Object]]:
        for item in self._items[-1:]:
            for part in item.get("content", ()):
                yield f"{part['type']}.done", self._indices | {"text": part["text"], "logprobs": []}
                if item["type"] == "message":
                    yield "content_part.done", self._indices | {"part": part}
            item["status"] = status
            yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}


def _messages(request: ResponseRequest) -> list[Message]:
    items = request.input
    if isinstance(items, str) or str(items[0].get("type")).startswith("input_"):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = [{"role": "system", "content": request.instructions}] * bool(request.instructions)
    reasoning: Message = {}
    for item in items:
        if (kind := item.get("type", "message")) == "reasoning":
            reasoning = {"reasoning_content": "".join(part["text"] for part in item.get("content") or ())}
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""} | reasoning)
            function = {"name": item["name"], "arguments": item["arguments"]}
            reasoning = {}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "message":
            messages.append({"role": item["role"], "content": item["content"]} | reasoning)
            reasoning = {}
        else:
            raise Refusal(f"The field input takes no item of the type {str(kind)[:200]!r}.", "input")
    return messages
