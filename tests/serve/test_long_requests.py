"""With no options, the server reads a long request for its question."""

import pytest
from helpers import chat_pair, sentences
from serving import ask, complete, refusal, serving

from xpos_hf.chat import index
from xpos_hf.chat.sentences import chunks_of
from xpos_hf.serve.engine import Engine

FACT, QUESTION, ORDER = "Zebedee hid the quince jelly.", "Who hid my quince?", "Sit on the mat and reply."
FILLER = [text.partition(" ")[2].capitalize() for text in sentences(400, words=9)]
BOOK = " ".join([*FILLER[:200], FACT, *FILLER[200:]])


@pytest.fixture
def pair(tokenizer):
    return chat_pair(tokenizer, training_length=512)


@pytest.mark.parametrize(
    "parts", [(BOOK, QUESTION), (QUESTION, BOOK), (BOOK, QUESTION, ORDER)], ids=lambda x: x[-1][:9]
)
@pytest.mark.parametrize("form", ["parts", "messages"])
def test_the_question_may_be_any_part(pair, monkeypatch, parts, form):
    jobs, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda engine, job: jobs.append(job) or submit(engine, job))
    contents = [[{"type": "text", "text": part} for part in parts]] if form == "parts" else parts
    with serving(*pair) as client:
        answer = ask(client, None, messages=[{"role": "user", "content": content} for content in contents])
    read = pair[1].decode(jobs[0].prompt)
    assert read.index(FACT) < read.rindex(QUESTION)
    assert answer.usage.prompt_tokens == len(jobs[0].prompt) <= 512


def test_every_endpoint_returns_its_passages_and_a_follow_up_keeps_them(pair):
    text = f"{BOOK}\n{QUESTION}"
    turns = [{"role": role, "content": x} for role, x in (("user", text), ("assistant", "A cat."), ("user", "Why?"))]
    with serving(*pair) as client:
        first, *later = ask(client, text, stream=True)
        response = client.responses.create(input=text, max_output_tokens=2)
        for answer in (ask(client, text), first, response, ask(client, None, messages=turns)):
            best = answer.passages[0]
            assert (FACT in best["text"], best["source"], best["line"]) == (True, "message 1 (user)", 1)
            assert text[best["start"] :].startswith(best["text"])
            assert answer.source_note.endswith("% of message 1 (user)")
        assert not any(hasattr(answer, "passages") for answer in (*later, ask(client, QUESTION)))
        best = complete(client, ["a cat", f"{BOOK} Zebedee hid the"]).passages[0]
        assert (best["prompt"], "quince" in best["text"]) == (1, True)


def test_no_index_is_shared_between_users(pair, monkeypatch):
    indexed = []
    monkeypatch.setattr(index, "chunks_of", lambda text, *more: indexed.append(text) or chunks_of(text, *more))
    with serving(*pair) as client:
        for user in ("Ada", "Ada", "Bo"):
            ask(client, f"{BOOK}\n{QUESTION}", user=user)
    assert len(indexed) == 2


def test_most_turns_of_a_long_chat_reuse_the_cache_of_the_last_block(tokenizer):
    messages, cached = [{"role": "user", "content": BOOK}, {"role": "assistant", "content": "A cat."}], []
    with serving(*chat_pair(tokenizer, attention_block_size=1024)) as client:
        for line in FILLER[-9:]:
            messages.append({"role": "user", "content": line})
            usage = ask(client, None, messages=messages, max_tokens=1).usage
            messages.append({"role": "assistant", "content": "A cat."})
            assert 1024 < usage.prompt_tokens <= 2048
            cached.append(usage.prompt_tokens_details.cached_tokens)
    assert sorted(cached)[4] > 1024


def test_without_rereading_a_system_prompt_that_cannot_be_pinned_is_refused(pair):
    pair[0].config.reread_tokens = 0
    with serving(*pair) as client:
        assert "only one block of 256" in refusal(lambda: ask(client, QUESTION, BOOK))
