"""Who may use the server. Only loopback is ever bound."""

import socket
from types import SimpleNamespace

import pytest
from helpers import chat_pair
from serving import ask, refusal, serving

from xpos_hf.serve import server
from xpos_hf.serve.access import check_access
from xpos_hf.serve.refusals import Refusal


def test_no_web_page_is_answered(tokenizer):
    with serving(*chat_pair(tokenizer)) as client:
        own = f"localhost:{client.base_url.port}"
        for headers in ({"Origin": "https://site.example"}, {"Origin": "null"}, {"Host": "site.example"}):
            assert "--api-key" in refusal(lambda headers=headers: ask(client, "a", extra_headers=headers), 403)
        for headers in ({"Host": own, "Origin": f"http://{own}"}, {"Host": "[::1]:80", "Origin": "app://editor"}):
            assert ask(client, "a", extra_headers=headers).choices


def test_with_the_key_any_name_will_do():
    check_access({"host": "proxy.example", "authorization": "Bearer key"}, "/v1/models", "key", "localhost")
    with pytest.raises(Refusal, match="API key"):
        check_access({"host": "localhost"}, "/v1/models", "key", "localhost")


@pytest.mark.parametrize(("address", "has_key"), [("0.0.0.0", True), ("192.0.2.1", True), ("127.0.0.1", False)])
def test_a_server_that_others_can_reach_makes_a_key_and_prints_it(trained, monkeypatch, caplog, address, has_key):
    class Unbound(socket.socket):
        def getsockname(self):
            return address, 8000

    keys = []
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: Unbound())
    monkeypatch.setattr(server, "Server", lambda _, __, key, ___: keys.append(key) or SimpleNamespace(run=dict))
    monkeypatch.setattr(server.sys, "setswitchinterval", id)
    monkeypatch.setattr(server.gc, "freeze", dict)
    server.serve(str(trained), address, 8000, None, 1)
    assert (len(keys[0]) >= 32 and keys[0] in caplog.text) if has_key else keys == [None]
