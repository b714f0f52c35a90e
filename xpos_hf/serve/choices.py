"""`/v1/chat/completions` and `/v1/completions`, which both answer with a list of choices."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from statistics import fmean
from typing import Any

from ..text.detokenizer import characters_in
from .deltas import Delta
from .limits import MAX_ECHOED_CHARACTERS
from .refusals import Refusal
from .request_prompts import Checkpoint
from .requests import ChatRequest, CompletionRequest, Object
from .sampling import Scored
from .service import Answer, Service


def as_json(value: Any) -> str:
    """Encode JSON piece by piece, since one call on a large answer would keep every other thread waiting."""
    return "".join(json.JSONEncoder(separators=(",", ":")).iterencode(value))


class _Choices:
    """One request, and its response. Parsing the body in the constructor can be slow.

    Once `answer` has been started, `whole` returns the complete response, or `events` streams it.
    """

    request: Any
    answer: Answer
    kinds: tuple[str, str, str]  # The start of its id, and what the whole and a chunk are called.

    def __init__(self, service: Service, request: Any) -> None:
        service.check_name(request.model)
        self.service = service
        self.request = request
        self._head = {"id": f"{self.kinds[0]}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}

    async def whole(self) -> bytes:
        deltas = await self.answer.whole()
        return await asyncio.to_thread(lambda: as_json(self._whole(deltas)).encode())

    async def events(self) -> AsyncIterator[str]:
        head = self._head | {"object": self.kinds[2]}
        wants_usage = self.request.stream_options.include_usage
        sources = self._sources()
        async for delta in self.answer.deltas():
            event = partial(self._event, head | sources | ({"usage": None} if wants_usage else {}), delta)
            sources = {}
            yield await asyncio.to_thread(event) if delta.prompt else event()
        if wants_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': self._usage()})}\n\n"
        yield "data: [DONE]\n\n"

    def choice(self, delta: Delta, is_whole: bool) -> Object:
        raise NotImplementedError

    def best(self, choices: list[Delta]) -> list[Delta]:
        return choices

    def _whole(self, deltas: list[Delta]) -> Object:
        choices = [self.choice(delta, is_whole=True) for delta in self.best(deltas)]
        return self._head | {"object": self.kinds[1], "choices": choices, "usage": self._usage()} | self._sources()

    def _sources(self) -> Object:
        """Return the response's fields about retrieved passages. A stream has them in its first chunk.

        With several prompts, each passage has the index of its prompt.
        """
        prompts = self.answer.prompts
        if len(prompts) == 1:
            return dict(prompts[0].sources)
        listed = [x | {"prompt": at} for at, prompt in enumerate(prompts) for x in prompt.sources.get("passages", ())]
        return {"passages": listed} if listed else {}

    def _event(self, head: Object, delta: Delta) -> str:
        return f"data: {as_json(head | {'choices': [self.choice(delta, is_whole=False)]})}\n\n"

    def _usage(self) -> Object:
        prompt, cached, new = self.answer.counts
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        details = {"completion_tokens_details": self.answer.reply_details}
        return counts | details | {"prompt_tokens_details": {"cached_tokens": cached}}


class ChatCompletion(_Choices):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytes, checkpoint: Checkpoint) -> None:
        super().__init__(service, request := ChatRequest.parse(body))
        if request.top_logprobs and not request.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = request.chat_template_kwargs
        if request.reasoning_effort is not None:
            if "reasoning_effort" not in str(service.tokenizer.chat_template):
                raise Refusal("This model's chat template has no reasoning_effort.", "reasoning_effort")
            options = options | {"reasoning_effort": request.reasoning_effort}
        tools = service.tools_of(request)
        prompt = service.prompts.of_chat(request.messages, tools, options, "messages", request.scope, checkpoint)
        field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        top = request.top_logprobs if request.logprobs else None
        self.answer = service.answer(request, [prompt], (field, getattr(request, field)), request.n, top=top)
        self._begun: set[int] = set()

    def _whole(self, deltas: list[Delta]) -> Object:
        return super()._whole(deltas) | self.request.model_dump(include={"metadata"}, exclude_none=True)

    def choice(self, delta: Delta, is_whole: bool) -> Object:
        message: Object = {} if delta.choice in self._begun else {"role": "assistant"}
        self._begun.add(delta.choice)
        message["content"] = delta.text if delta.text or not delta.calls else None
        message |= {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        for index, call_id, name, arguments in delta.calls:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call if is_whole else call | {"index": index})
        logprobs = None
        if self.request.logprobs:
            tokens = [scored for scored in delta.tokens if scored.token not in self.answer.replies[0].job.eos]
            content = [self._entry(*x[:2]) | {"top_logprobs": [self._entry(*y) for y in x.top]} for x in tokens]
            logprobs = {"content": content, "refusal": None}
        fields = {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish}
        return fields | {"message" if is_whole else "delta": message}

    def _entry(self, token: int, logprob: float | None) -> Object:
        detokenizer = self.service.detokenizer
        return {"token": detokenizer.text_of(token), "logprob": logprob, "bytes": list(detokenizer.bytes_of(token))}


class Completion(_Choices):
    kinds = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: bytes, checkpoint: Checkpoint) -> None:
        super().__init__(service, request := CompletionRequest.parse(body))
        each = request.best_of or request.n
        given = request.prompt
        if each < request.n or (each > request.n and request.stream):
            raise Refusal("best_of must be at least n. With stream, it must equal n.", "best_of")
        texts: Any = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        scores_prompt = request.echo and request.logprobs is not None
        prompts = []
        for text in texts:
            checkpoint()
            prompts.append(service.prompts.of_text(text, may_reread=not scores_prompt))
        self._texts = self._texts_of(texts) if request.echo or request.logprobs is not None else [""] * len(texts)
        top = 0 if request.logprobs is None and each > request.n else request.logprobs
        limit = "max_tokens", request.max_tokens
        self.answer = service.answer(request, prompts, limit, each, top=top, scores_prompt=scores_prompt)
        self._offsets: dict[int, int] = {}

    def best(self, choices: list[Delta]) -> list[Delta]:
        """Keep the `n` choices of each prompt that have the highest mean log-probability per token."""
        if (each := self.answer.each) > self.request.n:
            groups = (choices[start : start + each] for start in range(0, len(choices), each))
            ranked = (sorted(x, key=lambda y: -fmean([z.logprob or 0 for z in y.tokens] or [0])) for x in groups)
            choices = [choice for group in ranked for choice in group[: self.request.n]]
            for index, choice in enumerate(choices):
                choice.choice = index
        return choices

    def choice(self, delta: Delta, is_whole: bool) -> Object:
        prompt = self._texts[delta.choice // self.request.n]
        is_first = delta.choice not in self._offsets
        self._offsets.setdefault(delta.choice, len(prompt))
        text = prompt * (is_first and self.request.echo) + delta.text
        logprobs = None if self.request.logprobs is None else self._logprobs(delta, prompt)
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _texts_of(self, prompts: list[Any]) -> list[str]:
        """Return the prompts as text. Their size is limited, since token ids can decode to very long text."""
        lengths = (
            len(x) if isinstance(x, str) else sum(map(len, map(self.service.detokenizer.bytes_of, x))) for x in prompts
        )
        if sum(lengths) * (self.request.n if self.request.echo else 1) > MAX_ECHOED_CHARACTERS:
            raise Refusal(
                f"With echo or logprobs, the prompts may hold at most {MAX_ECHOED_CHARACTERS:,} characters.", "echo"
            )
        return [x if isinstance(x, str) else self.service.tokenizer.decode(x) for x in prompts]

    def _logprobs(self, delta: Delta, prompt: str) -> Object:
        detokenizer = self.service.detokenizer
        offsets = self._offsets_in(prompt, delta.prompt)
        for scored in delta.tokens:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += characters_in(detokenizer.bytes_of(scored.token))
        tokens = delta.prompt + delta.tokens
        top = [None if x.logprob is None else self._by_spelling([*x.top, (x.token, x.logprob)]) for x in tokens]
        names = [detokenizer.text_of(x.token) for x in tokens]
        values = [x.logprob for x in tokens]
        return {"tokens": names, "token_logprobs": values, "top_logprobs": top, "text_offset": offsets}

    def _by_spelling(self, scores: list[tuple[int, float]]) -> dict[str, float]:
        """Key log-probabilities by their tokens' text. Of tokens with the same text, the likeliest counts."""
        spelled: dict[str, float] = {}
        for token, logprob in sorted(scores, key=lambda score: -score[1]):
            spelled.setdefault(self.service.detokenizer.text_of(token), logprob)
        return spelled

    def _offsets_in(self, text: str, tokens: list[Scored]) -> list[int]:
        """Return each token's character offset in `text`, allowing for a BOS or a space that the tokenizer added."""
        data = text.encode() if tokens else b""
        at = 0
        offsets = [0]
        for piece in (self.service.detokenizer.bytes_of(scored.token) for scored in tokens):
            piece = next((form for form in (piece, piece.lstrip()) if data.startswith(form, at)), b"")
            at += len(piece)
            offsets.append(offsets[-1] + characters_in(piece))
        return offsets[:-1]
