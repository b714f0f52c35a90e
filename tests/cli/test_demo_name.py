"""Wherever a command takes a model, `demo` means `xpos_hf.DEMO_MODEL`, unless a file or folder has that name."""

import io
import json
import shutil
from pathlib import Path

import pytest

from xpos_hf import DEMO_MODEL

PROMPT = ["--prompt", "It was late in the", "--max-new-tokens", 5]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_generate_takes_the_demo_model(command):
    code, output, _ = command("generate", "demo", *PROMPT)
    assert output.strip()
    assert (code, output) == (0, command("generate", DEMO_MODEL, *PROMPT)[1])


def test_a_folder_named_demo_wins(command, trained):
    bundled = command("generate", "demo", *PROMPT)[1]
    shutil.copytree(trained, "demo")
    assert command("generate", "demo", *PROMPT)[1] == command("generate", trained, *PROMPT)[1] != bundled


def test_a_file_named_demo_wins(command):
    Path("demo").touch()
    code, _, errors = command("generate", "demo", *PROMPT)
    assert (code, "demo is a file" in errors) == (1, True)


def test_chat_takes_the_demo_model(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"It was late in the\n")))
    code, output, _ = command("chat", "demo", "--max-new-tokens", 5)
    assert (code, bool(output.strip())) == (0, True)


def test_eval_takes_the_demo_model_and_leaves_its_folder_alone(command, corpus):
    options = ["--data", corpus, "--lengths", 16, "--measures", "perplexity", "--max-documents", 2, "-o", "report"]
    code, _, errors = command("eval", "demo", *options, "--update-card")
    assert (code, "cannot change the demo model" in errors) == (1, True)
    assert command("eval", "demo", *options)[0] == 0
    assert json.loads(Path("report/results.json").read_text())["models"][0]["model"] == DEMO_MODEL


def test_check_takes_the_demo_model_or_none(command, monkeypatch):
    names = []
    monkeypatch.setattr("xpos_hf.check.checking.check", lambda name, *_: not names.append(name))
    assert command("check", "demo")[0] == command("check")[0] == 0
    assert names == [DEMO_MODEL, None]


def test_serve_offers_the_demo_model_by_the_name_that_was_typed(command, monkeypatch):
    pytest.importorskip("uvicorn")
    from xpos_hf.serve import server

    names = []
    monkeypatch.setattr(server, "routes", lambda service: names.append(service.name))
    monkeypatch.setattr(server.Server, "run", lambda *_, **__: None)
    monkeypatch.setattr("gc.freeze", lambda: None)  # These two would outlast the test.
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    assert command("serve", "demo", "--port", 0)[0] == 0
    assert names == ["demo"]
