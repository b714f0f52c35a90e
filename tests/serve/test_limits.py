"""Each field at its limit and past it, in a real server under a cap on its memory."""

import gc
import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import chat_pair, sentences
from serving import running

from xpos_hf.serve import limits

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Reads the process's memory.")]

# Beside the model and its caches, as docs/serving.md states it.
MOST_MIB = 2048

USER = {"role": "user", "content": "a"}
TEXT = " ".join(sentences(24_000))[: limits.MAX_REQUEST_BYTES * 9 // 10]
TEMPLATE = "{{ tools | tojson(indent=4) if tools }}{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}"


def nested(depth, value):
    return value if not depth else [nested(depth - 1, value)]


def tool(parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


def completions():
    """Each request's fields, and its status."""
    scored = {"echo": True, "logprobs": 20}
    yield {"prompt": [0.5] * 900_000}, 400
    yield {"prompt": [[]] * 900_000}, 400
    yield {"prompt": [7] * 2**20}, 200
    yield {"prompt": [7] * (2**20 + 1)}, 400
    yield {"prompt": TEXT}, 200
    yield {"prompt": "a" * limits.MAX_REQUEST_BYTES}, 413
    yield {"prompt": [[7]] * limits.MAX_CHOICES}, 200
    yield {"prompt": [[7]] * limits.MAX_CHOICES, "n": 2}, 400
    yield {"prompt": [7] * (limits.MAX_SCORES // 21 - 1)} | scored, 200
    yield {"prompt": [7] * 1000, "n": 128} | scored, 400
    yield {"prompt": TEXT, "n": 128, "echo": True}, 400
    yield {"n": 128, "max_tokens": 2**14}, 400
    yield {"stop": ["b" * 1000] * 64, "n": 128}, 200
    yield {"stop": [1] * 900_000}, 400
    yield {"logit_bias": dict.fromkeys(map(str, range(300_000)), "")}, 400
    yield dict.fromkeys(map(str, range(300_000)), 0), 400
    yield {"generation_config": json.dumps({"eos_token_id": [""] * 500_000})}, 400
    yield from (({"user": f"{number}{TEXT}"}, 200) for number in range(12))


def chats():
    yield {"messages": [USER | {"content": TEXT + "<|endoftext|>" * 9000}]}, 200
    yield {"messages": [USER, {"role": "assistant", "content": "b"}] * (limits.MAX_MESSAGES // 2)}, 200
    yield {"messages": [USER] * 100_000}, 400
    yield {"messages": [1] * 190_000}, 400
    yield tool(nested(55, [0] * 190_000)), 400
    yield tool(nested(99, 0)), 400
    yield {"metadata": dict.fromkeys(map(str, range(limits.MAX_KEYS)), 0)}, 400
    yield {"chat_template_kwargs": {"a": [{}] * 900_000}}, 400


def send(port, path, fields=None, wait=True):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    body = fields and json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    try:
        connection.request("POST" if body else "GET", path, body)
    except ConnectionError:  # It was refused before it had all been sent.
        return 413
    if not wait:
        return connection
    response = connection.getresponse()
    response.read()
    return response.status


@pytest.fixture
def no_collections():
    """Encoding a large request would start one, and this process's pause of a second would count as the server's."""
    gc.disable()
    yield
    gc.enable()


def mib(process, field):
    return int(Path(f"/proc/{process.pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def test_no_request_exhausts_the_server_or_keeps_it_from_answering(tokenizer, tmp_path, no_collections):
    import resource

    model, tokenizer = chat_pair(tokenizer, TEMPLATE, training_length=512)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    requests = [("/v1/completions", {"prompt": "a", "max_tokens": 1} | x, status) for x, status in completions()]
    requests += [("/v1/chat/completions", {"messages": [USER], "max_tokens": 1} | x, status) for x, status in chats()]
    command = "-m", "xpos_hf", "serve", "model", "--port", "0", "--cache-mib", "16"
    with running(tmp_path, *command) as (process, client), ThreadPoolExecutor(1) as thread:
        port = client.base_url.port
        assert send(port, *requests[0][:2]) == 400
        start = mib(process, "VmRSS")
        cap = int(mib(process, "VmData") + 2 * MOST_MIB) << 20
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        slowest = 0
        for path, fields, status in requests:
            answer = thread.submit(send, port, path, fields)
            while not answer.done():
                before = time.monotonic()
                assert send(port, "/health") == 200
                slowest = max(slowest, time.monotonic() - before)
                assert slowest < 1, str(fields)[:200]
                time.sleep(0.02)
            assert answer.result() == status, str(fields)[:200]
        with ThreadPoolExecutor(9) as many:
            long = {"prompt": TEXT, "max_tokens": 1}
            assert set(many.map(lambda _: send(port, "/v1/completions", long), range(9))) - {413} == {200, 429}
        print(f"Peak: {mib(process, 'VmHWM') - start:.0f} MiB. Slowest /health: {slowest:.2f} s")
        assert mib(process, "VmHWM") - start < MOST_MIB

        turns = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(sentences(19_999, 30))]
        abandoned = send(port, "/v1/chat/completions", {"messages": turns}, wait=False)
        time.sleep(2)
        abandoned.close()
        process.terminate()
        process.wait(15)
