"""A server in this process, on loopback, and ways to ask it through the real `openai` client."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import openai
import pytest

from xpos_hf.serve.engine import Engine
from xpos_hf.serve.request_prompts import RequestPrompts
from xpos_hf.serve.server import Server
from xpos_hf.serve.service import Service

JSON = {"headers": {"Content-Type": "application/json"}}


@contextmanager
def serving(model, tokenizer, users=4, cache_bytes=2**30):
    with Engine(model, users, cache_bytes) as engine, socket.create_server(("127.0.0.1", 0)) as listener:
        prompts = RequestPrompts(model.config, tokenizer, 99_999, users, None)
        server = Server(Service("a/model", model, tokenizer, prompts, engine, 99_999), 99_999, None)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        url, http = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=120, http_client=http) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def running(folder, *arguments):
    """A server's process, and a client of it."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home"), "PYTHONUNBUFFERED": "1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, stdout=log, stderr=log)
    try:
        while not (address := re.search(r"http://(127\.0\.0\.1:\d+)", (folder / "log").read_text())):
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        http = openai.DefaultHttpxClient(trust_env=False)
        yield (
            process,
            openai.OpenAI(base_url=f"{address[0]}/v1", api_key="-", max_retries=0, timeout=120, http_client=http),
        )
    finally:
        process.terminate()
        process.wait(30)


def ask(client, text, system=None, **options):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return client.chat.completions.create(**{"model": None, "messages": messages, "max_tokens": 12} | options)


def reply(client, text, system=None, **options):
    answer = ask(client, text, system, **options)
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def complete(client, prompt, **options):
    return client.completions.create(**{"model": None, "prompt": prompt, "max_tokens": 12} | options)


def refusal(call, status=400):
    with pytest.raises(openai.APIStatusError) as refused:
        call()
    assert refused.value.status_code == status
    return refused.value.body["message"]
