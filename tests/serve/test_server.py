"""The server, on loopback, through the real `openai` client."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
import torch
from helpers import WITHOUT_PACKAGE, chat_pair, python, sentences
from serving import JSON, ask, refusal, reply, running

from xpos_hf.chat import Conversation

pytestmark = pytest.mark.slow


def saved_pair(tokenizer, folder, **fields):
    model, tokenizer = chat_pair(tokenizer, **fields)
    model.config.reread_tokens = 0  # So that long prompts go through the model.
    tokenizer.add_tokens(["<no embedding>"])
    model.save_pretrained(folder / "model"), tokenizer.save_pretrained(folder / "model")
    return model, tokenizer


def test_one_server_for_many_users(tokenizer, tmp_path, subtests):
    """One test, since a server takes long to start."""
    pair, text = saved_pair(tokenizer, tmp_path), sentences(1, words=150)[0]
    model, tokenizer = pair
    with running(
        tmp_path, "-m", "xpos_hf", "serve", "model", "--port", "0", "--users", "3", "--max-tokens", "99999"
    ) as (
        process,
        client,
    ):
        with subtests.test("the system prompt is pinned, in every endpoint"):
            expected = Conversation(*pair, "the cat sat").send(text)
            assert expected != Conversation(*pair, "the cat sat", num_sink_tokens=0).send(text)
            assert reply(client, text, "the cat sat") == reply(client, text, "the cat sat", stream=True) == expected
            options = {"model": "model", "instructions": "the cat sat", "input": text, "max_output_tokens": 12}
            assert client.responses.create(**options).output_text == expected
            ids = tokenizer(text, return_tensors="pt").input_ids
            continued = tokenizer.decode(model.generate(ids)[0, ids.shape[1] :])
            assert client.completions.create(model="model", prompt=text, max_tokens=12).choices[0].text == continued

        with subtests.test("more users than places"), ThreadPoolExecutor(8) as users:
            requests = [(text[: 90 * user + 1], "a dog " * user, 60 - 5 * user) for user in range(8)]
            replies = users.map(lambda x: reply(client, *x[:2], max_tokens=x[2], stream=x[2] % 2 == 0), requests)
            assert list(replies) == [Conversation(*pair, s or None).send(t, max_new_tokens=n) for t, s, n in requests]

        with subtests.test("each request has its own settings"):
            torch.manual_seed(7)
            sampled = Conversation(*pair).send(text, do_sample=True, temperature=1.5, top_p=0.9)
            assert reply(client, text, temperature=1.5, top_p=0.9, seed=7) == sampled != reply(client, text)
            penalized = reply(client, text, extra_body={"generation_config": '{"repetition_penalty": 3}'})
            assert penalized == Conversation(*pair).send(text, repetition_penalty=3.0)
            assert reply(client, text, logit_bias={str(tokenizer("a").input_ids[0]): 100}) == "a" * 12
            stop = expected[4:7]
            assert reply(client, text, "the cat sat", stop=[stop]) == expected[: expected.index(stop)]

        with subtests.test("clients that hang up free their places"):
            for stop in (None, None, None, ["never!"]):
                with ask(client, text, max_tokens=99_999, stream=True, stop=stop) as stream:
                    next(stream), next(stream)
                with suppress(openai.APITimeoutError):
                    ask(client, text, max_tokens=99_999, stop=stop, timeout=0.3)
            quick = client.with_options(timeout=20)
            assert reply(quick, text, "the cat sat") == reply(quick, text, "the cat sat", stop=["never!"]) == expected

        with subtests.test("a prompt of 50,000 tokens"):
            book = sentences(1, words=50_000)[0]
            answer = ask(client, book, "a mat")
            assert answer.usage.prompt_tokens > 50_000
            assert answer.choices[0].message.content == Conversation(*pair, "a mat").send(book)

        with subtests.test("limits"):
            assert "1,299,988 bytes" in refusal(lambda: ask(quick, "a" * 8_000_000), 413)
            unannounced = {"content": (b" " * 10**6 for _ in range(9)), "cast_to": str}
            assert "1,299,988 bytes" in refusal(lambda: quick.post("/chat/completions", **unannounced), 413)
            assert "--max-tokens is 99,999" in refusal(lambda: ask(client, book * 2))
            assert "at most 99,999" in refusal(lambda: ask(client, "a", max_tokens=10**9))

        with subtests.test("no other model, code or template"):
            assert "pinned" in refusal(lambda: ask(client, "a", model="model/../model"))
            assert [listed.id for listed in client.models.list()] == ["model"]
            assert "pinned" in client.post(f"{client.base_url}../load_model", body={"model": "."}, cast_to=str)
            refusal(lambda: client.post(f"{client.base_url}../reset", cast_to=str), 404)
            for name in ("custom_generate", "assistant_model", "num_return_sequences", "cache_implementation"):
                body = {"generation_config": json.dumps({name: "model"})}
                assert name in refusal(lambda body=body: ask(client, "a", extra_body=body))
            body = {"chat_template_kwargs": {"chat_template": "a"}}
            assert "cannot set chat_template" in refusal(lambda: ask(client, "a", extra_body=body))

        with subtests.test("a bad request fails alone"):
            bad = [{"messages": []}, {"messages": [{}]}, {"messages": "a"}, {"max_tokens": 0}, {"temperature": -1}]
            bad += [{"logit_bias": {"999": 1}}, {"logit_bias": {"a": 1}}, {"top_p": 2}, {"stop": 5}, {"seed": 2**70}]
            bad += [{"messages": [{"role": "user", "content": "<no embedding>"}]}]
            for options in bad:
                refusal(lambda options=options: ask(client, "a", **options))
            half_a_character = {"content": b'{"prompt": "\\ud800"}', "options": JSON, "cast_to": str}
            assert "malformed" in refusal(lambda: client.post("/completions", **half_a_character))
            assert reply(client, text, "the cat sat", temperature=1e-45, logit_bias={}) == expected

        process.send_signal(signal.SIGINT)
        process.wait(30)
    assert (tmp_path / "log").read_text().count("\n") == 2  # That it serves, and that it stops.


def test_a_key_guards_it_and_sigterm_ends_open_requests_in_one_line(tokenizer, tmp_path, monkeypatch):
    saved_pair(tokenizer, tmp_path)
    monkeypatch.setenv("XPOS_API_KEY", "-")
    with running(tmp_path, "-m", "xpos_hf", "serve", "model", "--port", "0") as (process, client):
        assert "API key" in refusal(lambda: ask(client.with_options(api_key="other"), "a"), 401)
        assert "ok" in client.with_options(api_key="other").get(f"{client.base_url}../health", cast_to=str)
        with ThreadPoolExecutor(32) as users:
            streams = [ask(client, "a", max_tokens=999_999, stream=True) for _ in range(8)]
            open_ones = [users.submit(ask, client, "a", max_tokens=999_999) for _ in range(24)]
            open_ones += [users.submit(list, stream) for stream in streams]
            time.sleep(3)
            process.terminate()
            errors = [request.exception(60) for request in open_ones]
        assert process.wait(30) == 128 + signal.SIGTERM
    assert [getattr(error, "status_code", None) for error in errors] == [503] * 24 + [None] * 8
    assert all("The server is stopping" in str(error) for error in errors)
    assert (tmp_path / "log").read_text().splitlines()[1:] == ["Stopping, with 32 request(s) open."]


def test_lookback_is_queued(tokenizer, tmp_path):
    (model, tokenizer), texts = saved_pair(tokenizer, tmp_path), sentences(3, words=150)
    model.config.lookback_keys = 2

    def expected(text):
        messages = [{"role": "system", "content": "a cat"}, {"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        sinks = Conversation(model, tokenizer, "a cat").num_sink_tokens
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), num_sink_tokens=sinks)
        return tokenizer.decode(whole[0, ids.shape[1] :])

    arguments = "-m", "xpos_hf", "serve", "model", "--port", "0", "--lookback", "2"
    with running(tmp_path, *arguments) as (_, client), ThreadPoolExecutor(3) as users:
        assert list(users.map(lambda x: reply(client, x, "a cat", stream=True), texts)) == list(map(expected, texts))
        assert reply(client, texts[0], "a cat", stop=[]) == expected(texts[0])
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) == 3
    assert "one by one" in lines[0]


def test_with_rereading_each_user_gets_the_replies_of_a_conversation_of_their_own(tokenizer, tmp_path):
    model, tokenizer = saved_pair(tokenizer, tmp_path, training_length=256)
    model.config.reread_tokens, filler = 64, " ".join(sentences(60, words=9))

    def talk(place, **options):
        """The users begin alike, and so share an index."""
        chat = Conversation(model, tokenizer, "a cat")
        for text in ("a dog", f"{filler}\n\nZeb hid the quince in {place}.\n\n{filler}", "Where is the quince?"):
            messages = [*chat.messages, {"role": "user", "content": text}]
            assert reply(client, None, messages=messages, **options) == chat.send(text)
        assert place in chat.passages[0].text

    arguments = "-m", "xpos_hf", "serve", "model", "--port", "0", "--reread", "64"
    with running(tmp_path, *arguments) as (_, client):
        talk("Quito"), talk("Kyiv", stream=True), talk("Fiji", stop="!")
        ids = tokenizer(prompt := f"Zeb hid it. {filler} Zeb hid", return_tensors="pt").input_ids
        completion = client.completions.create(model="model", prompt=prompt, max_tokens=12)
    assert completion.choices[0].text == tokenizer.decode(model.generate(ids)[0, -12:])
    assert completion.usage.prompt_tokens == ids.shape[1]


def test_the_stock_server_runs_a_checkpoint_without_the_package(tokenizer, tmp_path):
    pair, text = saved_pair(tokenizer, tmp_path), sentences(1, words=150)[0]
    pair[0].generation_config.suppress_tokens = None
    pair[0].generation_config.save_pretrained(tmp_path / "model")
    (tmp_path / "start.py").write_text(
        f"{WITHOUT_PACKAGE}from transformers.cli.transformers import main\nif __name__ == '__main__':\n    main()"
    )
    options = ["--trust-remote-code", "--host", "127.0.0.1", "--port", "0"]
    with running(tmp_path, "start.py", "serve", "model", *options) as (_, client):
        assert reply(client, text) == Conversation(*pair, num_sink_tokens=0).send(text)
    assert json.loads((tmp_path / "model/config.json").read_text())["architectures"] == ["XPosForCausalLM"]


def test_a_server_that_cannot_start_says_why_in_one_line(tokenizer, tmp_path, command):
    saved_pair(tokenizer, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, errors = command("serve", tmp_path / "model", "--port", taken.getsockname()[1])
    assert (code, errors.count("\n")) == (1, 1)
    assert "already in use" in errors
    (tmp_path / "model/model.safetensors").write_text("damaged")
    errors = python("-m", "xpos_hf", "serve", tmp_path / "model", "--port", 0, check=False).stderr
    assert (errors.startswith("Error: Cannot load a model"), errors.count("\n")) == (True, 1)
    script = "import sys; sys.modules['uvicorn'] = None; from xpos_hf.cli import main; main()"
    assert ".[serve]" in python("-c", script, "serve", "model", check=False).stderr.splitlines()[0]
