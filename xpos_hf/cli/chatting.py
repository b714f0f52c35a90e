"""The input loop of `xpos-hf chat`, which reads one message per line from a terminal or a pipe."""

import importlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from ..chat import Conversation
from ..chat.conversation import system_prompt_of
from ..errors import InputError, first_line
from ..support.terminal import console, print_text, printable
from .citing import print_passages

HELP = """\
/retry       Generate a new reply to your last message
/undo        Remove your last message and its reply
/reset       Start a new chat, with the same system prompt and --file documents
/read FILE   Add files or folders to ask about
/sources     Show the passages that were retrieved for the last reply
/save FILE   Save the conversation
/load FILE   Continue a saved conversation
/quit        Leave the chat (or press Ctrl-D)
Ctrl-C stops a reply. To start a message with a slash, type two."""


class ChatLoop:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None,
        options: dict[str, Any],
        files: Sequence[Path] = (),
        encoding: str = "utf-8",
    ) -> None:
        """`files` are added as documents at the start, and again after `/reset`."""
        self._model = model
        self._tokenizer = tokenizer
        self._options = options
        self._files = files
        self._encoding = encoding
        # Plain text has no template to keep one message from running into the text before it.
        self._separator = "" if tokenizer.chat_template else "\n"
        self._conversation = self._start(system)
        self._is_terminal = sys.stdin.isatty()

    @torch.inference_mode()
    def run(self) -> None:
        """Answer each line of input until it ends.

        At a terminal, an error or Ctrl-C ends only the current turn. With piped input it ends the chat, since later
        lines may depend on the turn that failed.
        """
        if self._separator:
            console.print("This model has no chat template, so it continues your text.", style="yellow")
        if self._is_terminal:
            console.print("Type a message, or /help.")
        for line in self._lines():
            if line.strip().lower() in ("/quit", "/exit", "/bye"):
                return
            try:
                self._answer(line)
            except (KeyboardInterrupt, ValueError, OSError) as error:
                if not self._is_terminal:
                    raise InputError(first_line(error)) if isinstance(error, ValueError) else error from None
                is_stop = isinstance(error, KeyboardInterrupt)
                console.print("Stopped." if is_stop else printable(f"Error: {first_line(error)}"), style="yellow")

    def _start(self, system: str | None) -> Conversation:
        conversation = Conversation(self._model, self._tokenizer, system, **self._options)
        if self._files:
            conversation.read_file(*self._files, encoding=self._encoding)
        return conversation

    def _lines(self) -> Iterator[str]:
        stdin: Any = sys.stdin
        stdin.reconfigure(errors="surrogateescape")  # So that a bad byte refuses only its own message.
        if not self._is_terminal:
            yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in stdin)
            return
        with suppress(ImportError):  # It gives `input` line editing, which Windows has without it.
            importlib.import_module("readline")
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt:
                console.print("\nTo leave, type /quit or Ctrl-D.")
            except EOFError:
                return console.print()

    def _answer(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            name, _, argument = line.strip().partition(" ")
            self._command(name.lower(), argument.strip())
        elif line.strip():
            self._reply(self._separator * bool(self._conversation.messages) + line.removeprefix("/"))

    def _command(self, name: str, argument: str) -> None:
        conversation = self._conversation
        path = Path(os.path.expanduser(argument.strip("\"'")))
        if (name in ("/read", "/save", "/load")) != bool(argument):
            name = "/unknown"
        match name:
            case "/help" | "/?":
                console.print(HELP)
            case "/retry":
                self._reply(conversation.last_message, replace=True)
            case "/undo":
                conversation.undo()
                console.print("Took back the last turn.")
            case "/reset":
                self._conversation = self._start(system_prompt_of(conversation.messages))
                console.print("Started again.")
            case "/read":
                paths = [path] if path.exists() else [Path(word) for word in shlex.split(argument)]
                conversation.read_file(*paths, encoding=self._encoding)
                console.print(printable(f"Added {', '.join(map(str, paths))}."))
            case "/sources":
                if not conversation.reread_tokens:
                    raise InputError("Only rereading has sources. Start the chat with --reread.")
                print_passages(conversation.passages, "No passage was reread: nothing far back matched.")
            case "/save":
                conversation.save(path)
                console.print(printable(f"Saved the conversation in {path}."))
            case "/load":
                self._conversation = Conversation.load(path, self._model, self._tokenizer, **self._options)
                console.print(printable(f"Loaded {len(self._conversation.messages):,} messages from {path}."))
            case _:
                commands = ", ".join(line[:12].strip() for line in HELP.splitlines()[:-1])
                raise InputError(f"The commands are /help, {commands}. To start a message with a slash, type two.")

    def _reply(self, message: str, replace: bool = False) -> None:
        try:
            with closing(self._conversation.stream(message, replace=replace)) as pieces:
                for piece in pieces:
                    print_text(piece)
        finally:
            print_text("\n")
        if note := self._conversation.source_note:
            console.print(printable(note), style="dim")
