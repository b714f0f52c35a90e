"""The `chat` command, from a pipe and at a terminal."""

import io
import os
import select
import signal
import sys
from types import SimpleNamespace

import pytest
from helpers import chat_pair, write

from xpos_hf.chat import Conversation
from xpos_hf.cli import chatting


@pytest.fixture
def pair(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = chat_pair(tokenizer)
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    return model, tokenizer


@pytest.fixture
def chat(command, monkeypatch):
    def run(text, *options, model="model"):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(text if isinstance(text, bytes) else text.encode()))
        )
        return command("chat", model, "--max-new-tokens", 12, *options)

    return run


def test_a_pipe_gets_only_the_replies(pair, chat):
    expected = Conversation(*pair, "a cat")
    replies = "".join(expected.send(message) + "\n" for message in ("the café", "/a dog"))
    for text in ("the café\n//a dog", "\ufeffthe café\r\n\r\n  \r\n//a dog\r\n/QUIT\r\nunread\r\n"):
        assert chat(text, "--system", "a cat") == (0, replies, "")


def test_slash_commands(pair, chat, tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"the mat\r\nran")
    script = 'one\n/undo\ntwo\n/retry\n/save a chat\n/reset\n/read "my notes.txt"\nthree\n/load a chat\nfour\n/help\n'
    code, output, errors = chat(script, "--system", "a cat", "--lookback", 2)
    pair[0].config.lookback_keys = 2
    first, second, third = (Conversation(*pair, "a cat") for _ in range(3))
    replies = [first.send("one"), second.send("two"), second.regenerate(), third.send("the mat\nran\n\nthree")]
    assert (code, output.splitlines()) == (0, [*replies, second.send("four")])
    assert all(remark in errors for remark in ("Took back", "Saved", "Loaded 3 messages", "Ctrl-C stops"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("/udno", "The commands are /help, /retry"),
        ("/save", "/save FILE"),
        ("/retry", "no turn yet"),
        ("/save model/config.json", "Choose another name"),
        ("/save nowhere/chat", "no folder nowhere"),
        ("/load model/config.json", "no saved cache"),
        ("/load ~nobody-at-all.chat", "no file"),
        ("/read missing.txt", "no file or folder"),
        (b"caf\xe9", "UTF-8"),
    ],
)
def test_an_error_in_a_pipe_is_one_line(pair, chat, text, message):
    code, _, errors = chat(text)
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors


def test_a_file_goes_with_one_message_even_if_the_reply_is_stopped(pair, tmp_path, monkeypatch, capsys):
    write(tmp_path, {"short": "notes", "long": "a" * 95})
    lines, interrupts = iter(["/read long", "/read short", "one", "two", "/save chat", "/quit"]), [KeyboardInterrupt]

    def print_text(text):
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, reconfigure=lambda **_: None))
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    monkeypatch.setattr(chatting, "print_text", print_text)
    monkeypatch.setattr("xpos_hf.chat.conversation.MAX_MESSAGE_CHARACTERS", 94)
    chatting.ChatLoop(*pair, None, {"reread_tokens": 0}).run()
    assert [message["content"] for message in Conversation.load("chat", *pair).messages[::2]] == ["notes\n\none", "two"]
    assert "long may hold 94 characters" in capsys.readouterr().err


def test_a_model_without_a_template_continues_the_text(chat, trained, tmp_path):
    code, output, errors = chat(f"the cat\nthe dog\n/save {tmp_path}/chat", model=trained)
    assert code == 0
    assert "no chat template" in errors
    assert len(output) > 20


def test_generate_points_a_chat_model_to_chat(pair, command, trained):
    for model, prompt, is_told in [("model", "a", True), ("model", "a<|endoftext|>", False), (trained, "a", False)]:
        assert ("xpos-hf chat" in command("generate", model, "--prompt", prompt, "--max-new-tokens", 1)[2]) == is_told


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_at_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_reply(pair):
    import pty

    process, terminal = pty.fork()
    if not process:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
        os.execv(sys.executable, [sys.executable, "-m", "xpos_hf", "chat", "model", "--max-new-tokens", "5000"])

    def type_and_wait(keys, *expected):
        os.write(terminal, keys)
        seen = b""
        while not all(text in seen for text in expected) or (not expected and len(seen) < 300):
            assert select.select([terminal], [], [], 120)[0], seen
            seen += os.read(terminal, 4096)

    try:
        type_and_wait(b"", b"/help", b"> ")
        type_and_wait(b"cat\x01the \n")  # Ctrl-A goes to the start of the line.
        type_and_wait(b"\x03", b"Stopped.", b"> ")
        type_and_wait(b"/nothing\n", b"Error", b"two.", b"> ")
        type_and_wait(b"/save chat\n/quit\n", b"Saved")
        assert os.waitpid(process, 0)[1] == 0
    finally:
        os.close(terminal)
    message, reply = Conversation.load("chat", *pair).messages
    assert message["content"] == "the cat"
    assert len(reply["content"]) > 100
