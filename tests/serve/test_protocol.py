"""The server is true to OpenAI's protocol."""

import json
from collections import Counter
from functools import partial

import openai
import pytest
import torch
import transformers
from helpers import CHAT_TEMPLATE, chat_pair, sentences, spaced_tokenizer, tiny_model
from openai.types import completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pydantic import TypeAdapter
from serving import JSON, ask, complete, refusal, reply, serving

from xpos_hf.serve.sampling import Sampler

TEXT = sentences(1, words=90)[0]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
WITH_TOOLS = "{{ tools | tojson if tools else '' }}{{ reasoning_effort }}" + CHAT_TEMPLATE.replace(
    "{{ message.content }}", "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}"
)


@pytest.fixture(scope="module")
def pair(tokenizer):
    return chat_pair(tokenizer)


@pytest.fixture(scope="module")
def client(pair):
    with serving(*pair) as client:
        yield client


def post(client, path, body):
    """The status, and the text or the error."""
    try:
        text = client.post(path, content=json.dumps(body).encode(), options=JSON, cast_to=str)
    except openai.APIStatusError as error:
        return error.status_code, error.body
    return 200, text


def essence(text):
    """Without what differs in every response."""
    events = [line.removeprefix("data: ") for line in text.splitlines() if line.endswith("}")]
    varying = ("id", "item_id", "created", "created_at")
    return [json.loads(x, object_hook=lambda y: {k: v for k, v in y.items() if k not in varying}) for x in events]


SHARED = {
    "model": "other",
    "temperature": 5,
    "top_p": 0.01,
    "seed": 2,
    "stream": False,
    "stream_options": {"include_usage": False},
    "user": "a",
    "n": 2,
    "stop": " ",
    "frequency_penalty": -1,
    "presence_penalty": 2,
    "logit_bias": {"65": 100},
    "max_tokens": 3,
}
OF_CHATS = {
    "messages": [{"role": "user", "content": "a"}],
    "max_completion_tokens": 3,
    "logprobs": True,
    "top_logprobs": 2,
    "tools": [TOOL],
    "tool_choice": "required",
    "functions": [TOOL["function"]],
    "function_call": "auto",
    "response_format": {"type": "json_object"},
    "reasoning_effort": "low",
    "modalities": ["audio"],
    "service_tier": "flex",
    "store": True,
    "prompt_cache_retention": "24h",
    "prompt_cache_key": "a",
    "safety_identifier": "a",
}
OF_RESPONSES = {
    "input": "a",
    "instructions": "a",
    "max_output_tokens": 3,
    "previous_response_id": "a",
    "background": True,
    "include": ["message.output_text.logprobs"],
    "text": {"format": {"type": "json_object"}},
    "truncation": "auto",
    "metadata": {"a": "b"},
    "parallel_tool_calls": False,
} | dict.fromkeys(("user", "prompt_cache_key", "safety_identifier"), "b")  # The chats have filled the cache of "a".
ENDPOINTS = {
    "/completions": (
        completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": TEXT, "max_tokens": 30},
        SHARED | {"prompt": "a", "best_of": 3, "echo": True, "logprobs": 0, "suffix": "a"},
    ),
    "/chat/completions": (
        chat_create_params.CompletionCreateParamsStreaming,
        {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 30},
        SHARED | OF_CHATS,
    ),
    "/responses": (
        response_create_params.ResponseCreateParamsStreaming,
        {"input": TEXT, "max_output_tokens": 30},
        SHARED | OF_CHATS | OF_RESPONSES | {"stream_options": {"include_obfuscation": True}},
    ),
}
FIELDS_OF_REQUESTS = [(path, field) for path, (kind, *_) in ENDPOINTS.items() for field in kind.__annotations__]
TESTED_BELOW = [("/chat/completions", "metadata"), ("/chat/completions", "parallel_tool_calls")]
TESTED_BELOW += [("/chat/completions", "tools")]


@pytest.mark.parametrize(("path", "field"), [case for case in FIELDS_OF_REQUESTS if case not in TESTED_BELOW])
def test_each_field_of_the_openai_packages_requests_changes_the_answer_or_is_refused_by_name(client, path, field):
    """A field that the package gains later is sent with a made-up value, and must be refused."""
    _, base, values = ENDPOINTS[path]
    base = base | {"temperature": 1.5, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    *_, usual, again = (essence(post(client, path, base)[1]) for _ in range(3))
    assert usual == again
    status, result = post(client, path, base | {field: values.get(field, {"made": "up"})})
    if status == 200:
        assert field in values
        assert essence(result) != usual
    else:
        assert (status, result["param"]) == (400, field)
        assert field in result["message"]
    assert post(client, path, {field: None} | base)[0] == 200


@pytest.mark.parametrize(
    "body",
    [
        '{"max_tokens": Infinity}',
        '{"stream_options": 5}',
        '{"temperature": NaN}',
        '{"prompt": [1, 9999]}',
        '{"prompt": []}',
        '{"prompt": [[]]}',
        '{"prompt": [1, "a"]}',
        '{"n": 0}',
        '{"stop": [""]}',
        '{"logit_bias": {"-1": 1}}',
        '{"generation_config": "{"}',
        '{"best_of": 2, "n": 3}',
        '{"no_such_field": 1}',
    ],
)
def test_a_wrong_value_is_named(client, body):
    status, error = post(client, "/completions", json.loads(body))
    assert (status, error["param"]) == (400, next(iter(json.loads(body))))


def test_other_mistakes_have_openais_form(client):
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 99_999):
        assert "malformed" in refusal(lambda body=body: client.post("/completions", content=body, cast_to=str))
    assert "no GET /v1/completions" in refusal(lambda: client.get("/completions", cast_to=str), 404)
    assert "pinned" in refusal(lambda: client.models.retrieve("other"), 404)
    assert client.models.retrieve("a/model").id == "a/model"
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "no image_url" in refusal(lambda: ask(client, picture))


def test_lists_of_texts_or_ids_give_n_choices_for_each_in_order(client, pair):
    texts = [TEXT, "the cat"]
    alone = [complete(client, text).choices[0].text for text in texts]
    ids = pair[1](texts).input_ids
    for prompt in (texts, ids):
        answer = complete(client, prompt, n=2)
        assert [(x.index, x.text) for x in answer.choices] == list(enumerate(text for text in alone for _ in "12"))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 48)
    assert complete(client, ids[1], echo=True).choices[0].text == "the cat" + alone[1]
    streamed = ["", ""]
    for chunk in complete(client, texts, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [text + new for text, new in zip(texts, alone, strict=True)]


def test_choices_are_sampled_apart_and_best_of_keeps_the_likeliest(client):
    options = {"temperature": 2, "seed": 3, "logprobs": 0}
    four = complete(client, "the", n=4, **options).choices
    ranked = [x.text for x in sorted(four, key=lambda x: -sum(x.logprobs.token_logprobs))]
    assert len(set(ranked)) == 4
    assert [x.text for x in complete(client, "the", n=2, best_of=4, **options).choices] == ranked[:2]


@torch.no_grad()
def test_logprobs_are_the_models_own_for_a_prompt_and_its_reply(client, pair):
    (model, tokenizer), text = pair, "€ " + sentences(1, words=400)[0]
    answer = complete(client, text, echo=True, logprobs=3)
    choice = answer.choices[0]
    ids = model.generate(tokenizer(text, return_tensors="pt").input_ids)
    expected, got = model(ids).logits[0, :-1].log_softmax(-1), choice.logprobs
    assert answer.usage.total_tokens == ids.shape[1] > 300
    assert got.token_logprobs[0] is got.top_logprobs[0] is None
    assert got.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-4)
    tops = torch.tensor([sorted(top.values(), reverse=True)[:3] for top in got.top_logprobs[1:]])
    torch.testing.assert_close(tops, expected.topk(3).values, atol=1e-4, rtol=0)
    assert got.tokens[:3] == [r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac"]
    whole = [(token, at) for token, at in zip(got.tokens, got.text_offset, strict=True) if "bytes" not in token]
    assert all(choice.text.startswith(token, at) for token, at in whole)
    scored = complete(client, text, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == (text, got.token_logprobs[:-12])

    chat = ChatCompletion.model_validate(
        ask(client, TEXT, logprobs=True, top_logprobs=2, metadata={"a": "b"}).to_dict()
    )
    [choice], entries = chat.choices, chat.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(entry.logprob <= entry.top_logprobs[0].logprob >= entry.top_logprobs[1].logprob for entry in entries)
    assert chat.metadata == {"a": "b"}


@torch.no_grad()
def test_penalties_count_the_replys_tokens_as_openai_does(client, pair):
    (model, tokenizer), counts = pair, Counter()
    ids = tokenizer("the cat").input_ids
    for _ in range(40):
        scores = model(torch.tensor([ids])).logits[0, -1]
        scores[model.generation_config.suppress_tokens] = -torch.inf
        for token, count in counts.items():
            scores[token] -= 0.7 * count - 1.5
        counts[token := int(scores.argmax())] += 1
        ids.append(token)
    answer = complete(client, "the cat", max_tokens=40, frequency_penalty=0.7, presence_penalty=-1.5, echo=True)
    assert answer.choices[0].text == tokenizer.decode(ids)


def test_sampling_has_no_top_k_but_the_models_own(tokenizer):
    model, tokenizer = chat_pair(tokenizer)
    model.generation_config.suppress_tokens, seen = None, []
    with serving(model, tokenizer) as client:
        for model.generation_config.top_k in (None, 5):
            choices = complete(client, "a", n=128, max_tokens=1, temperature=99, logprobs=0, seed=0).choices
            seen.append(len({choice.logprobs.tokens[0] for choice in choices}))
    assert seen[0] > 50
    assert seen[1] == 5


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model write a text."""

    def script(tokenizer, text):
        ids = text if isinstance(text, list) else tokenizer(text, add_special_tokens=False).input_ids
        monkeypatch.setattr(Sampler, "choose", lambda _, generated, __: [*ids, *ids[-1:] * 999][len(generated)])

    return script


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["."], " mat and a café", "stop"),
        (["cat m"], " mat and a café. the", "stop"),  # The prompt's end is no part of a match.
        (["a café!", "and a cat", "é"], " mat and a caf", "stop"),
        ("the dog", " mat and a café. the", "stop"),
        ([], " mat and a café. the", "stop"),
    ],
)
def test_a_stop_string_ends_the_text_and_is_left_out(client, pair, scripted, stream, stop, text, reason):
    scripted(pair[1], " mat and a café. the<|endoftext|>")
    stop = [stop, "<|endoftext|>"] if isinstance(stop, str) else [*stop, "<|endoftext|>"]
    answer = complete(client, "the cat", stop=stop, stream=stream, max_tokens=99)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)


def test_a_completion_keeps_its_first_space_and_an_end_that_is_no_special_token_goes(scripted):
    tokenizer = spaced_tokenizer()
    tokenizer.add_tokens(["<end>"])
    tokenizer.chat_template, end = CHAT_TEMPLATE, tokenizer.convert_tokens_to_ids("<end>")
    model = tiny_model(vocab_size=len(tokenizer), eos_token_id=end)
    scripted(tokenizer, [*tokenizer("sat on", add_special_tokens=False).input_ids, end])
    with serving(model, tokenizer) as client:
        choice = complete(client, "the cat", logprobs=0, echo=True).choices[0]
        assert (choice.text, choice.finish_reason) == ("the cat sat on", "stop")
        assert choice.logprobs.text_offset[choice.logprobs.tokens.index(" s")] == len("the cat")
        assert reply(client, "a") == reply(client, "a", stream=True) == "sat on"


def test_streams_are_framed_as_openais(client):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "stream": True}
    *events, done, end = post(client, "/chat/completions", body | {"stream_options": {"include_usage": True}})[1].split(
        "\n\n"
    )
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert (done, end) == ("data: [DONE]", "")
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "length")
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 3)
    cut = Response.model_validate(client.responses.create(model=None, input="a", max_output_tokens=3).to_dict())
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output_text == "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])


def test_a_failure_in_the_model_reaches_the_client(client, monkeypatch):
    monkeypatch.setattr(Sampler, "choose", lambda *_: 1 // 0)
    assert "by zero" in refusal(lambda: ask(client, "a"), 500)
    with pytest.raises(openai.APIError, match="by zero"):
        reply(client, "a", stream=True)


def test_usage_reports_the_cached_tokens_of_a_second_turn(tokenizer):
    with serving(*chat_pair(tokenizer, training_length=512)) as client:
        first = ask(client, TEXT, "a mat", user="two turns")
        messages = [{"role": "system", "content": "a mat"}, {"role": "user", "content": TEXT}]
        messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "a dog"}]
        second, afresh = (ask(client, None, messages=messages, user=user) for user in ("two turns", "another"))
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in (first, second, afresh)]
    assert cached[0] == cached[2] == 0
    assert first.usage.prompt_tokens - 16 <= cached[1] < first.usage.total_tokens
    assert second.choices[0].message == afresh.choices[0].message


CALL = '<call>{"name": "add", "arguments": {"a": 1}}</call>'
FIELDS = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
    "content": {"content": "text"},
    "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
}
FIELDS["tool_calls"]["transform"] = {"type": "function", "function": "{content}"}


def test_reasoning_and_tool_calls_are_told_apart_from_the_text(tokenizer, scripted):
    model, tokenizer = chat_pair(tokenizer, WITH_TOOLS)
    if transformers.__version__.startswith("5.24."):
        pytest.skip("The server needs a later Transformers for this.")
    tokenizer.response_template = {"start_anchor": "<a>", "fields": FIELDS}
    model.generation_config.eos_token_id, options = 0, {"tools": [TOOL], "max_tokens": 200}
    scripted(tokenizer, f"<think>a cat</think>the dog{CALL}{CALL}<|endoftext|>")
    with serving(model, tokenizer) as client:
        [choice] = ChatCompletion.model_validate(ask(client, "a", **options).to_dict()).choices
        assert (choice.message.reasoning_content, choice.message.content) == ("a cat", "the dog")
        assert [x.function.to_dict() for x in choice.message.tool_calls] == [
            {"name": "add", "arguments": '{"a": 1}'}
        ] * 2
        assert choice.finish_reason == "tool_calls"
        with client.chat.completions.with_streaming_response.create(
            model=None, messages=[{"role": "user", "content": "a"}], stream=True, **options
        ) as stream:
            calls = [x for chunk in stream.parse() for x in chunk.choices[0].delta.tool_calls or ()]
        assert [(call.index, call.function.name) for call in calls] == [(0, "add"), (1, "add")]
        assert len(ask(client, "a", parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1
        assert ask(client, "a", tool_choice="none", **options).choices[0].message.tool_calls is None
        assert ask(client, "a", reasoning_effort="low").usage.prompt_tokens > ask(client, "a").usage.prompt_tokens
        cut = ask(
            client, "a", tools=[TOOL], max_tokens=len(tokenizer(f"<think>a cat</think>the dog{CALL[:15]}").input_ids)
        )
        assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ('the dog{"name": ', "length")

        flat = [{"type": "function", **TOOL["function"], "strict": False}]
        with client.responses.stream(model="a/model", input="a", tools=flat) as stream:
            kinds, response = [event.type for event in stream], stream.get_final_response()
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        thought = len(tokenizer("<think>a cat</think>").input_ids)
        assert response.usage.output_tokens_details.reasoning_tokens == thought
        assert ask(client, "a", n=2, **options).usage.completion_tokens_details.reasoning_tokens == 2 * thought
        assert (response.output_text, kinds[-1]) == ("the dog", "response.completed")
        text = post(client, "/responses", {"input": "a", "tools": flat, "stream": True})[1]
        for line in (line for line in text.splitlines() if line.endswith("}")):
            TypeAdapter(ResponseStreamEvent).validate_json(line.removeprefix("data: "))
        result = {"type": "function_call_output", "call_id": response.output[2].call_id, "output": "2"}
        history = [{"role": "user", "content": "a"}, *(item.to_dict() for item in response.output), result]
        assert client.responses.create(model=None, input=history).usage.input_tokens > len("the dog2")


def test_tools_that_the_template_cannot_show_get_a_reply_without_a_call(client):
    [choice] = ask(client, "a cat", tools=[TOOL], tool_choice="auto").choices
    assert (choice.message.content, choice.message.tool_calls) == (reply(client, "a cat"), None)


def test_a_developer_speaks_as_the_system_and_what_a_template_drops_is_refused(tokenizer):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if message.role in ['system', 'user', 'assistant']")
    user = {"role": "user", "content": "who"}
    with serving(*chat_pair(tokenizer, template)) as client:
        expected = ask(client, "who", "the cat\n\nsat")
        given = [{"role": "system", "content": "the cat"}, {"role": "developer", "content": "sat"}, user]
        answer = ask(client, None, messages=given)
        assert (answer.choices, answer.usage.prompt_tokens) == (expected.choices, expected.usage.prompt_tokens)
        ask(client, None, messages=[user, {"role": "assistant", "content": "a", "reasoning_content": "b"}, user])
        call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "add"}}]}
        dropped = {
            "tool message": {"role": "tool", "content": "2"},
            "'name'": user | {"name": "Ada"},
            "tool call": call,
        }
        for kind, message in dropped.items():
            assert kind in refusal(partial(ask, client, None, messages=[user, message, user]))
        options = {"extra_body": {"chat_template_kwargs": {"documents": [{"text": "a mat"}]}}}
        assert "documents" in refusal(lambda: ask(client, "who", **options))


def test_of_tokens_that_are_spelled_alike_the_likelier_is_listed():
    tokenizer = spaced_tokenizer(["B"])
    model = tiny_model(vocab_size=len(tokenizer))
    letter, byte = tokenizer.convert_tokens_to_ids(["B", "<0x42>"])
    bias = torch.zeros(len(tokenizer)).index_put((torch.tensor([letter, byte]),), torch.tensor([30.0, 25.0]))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0 + bias)
    with serving(model, tokenizer) as client:
        logprobs = complete(client, "B", max_tokens=1, logprobs=2).choices[0].logprobs
    assert logprobs.top_logprobs == [{"B": pytest.approx(float(bias.log_softmax(0)[letter]), abs=1e-5)}]
