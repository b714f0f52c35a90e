"""`Conversation`: a chat that keeps its key-value cache between turns."""

import json
import logging
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from ..cpu.threads import release_cpu_threads
from ..errors import InputError
from ..model.cache import XPosCache
from ..model.cache_file import read_file, write_file
from ..model.positions import BlockRule
from ..support.folders import writing_to
from ..support.loading import StrPath
from ..text.extraction import FileText
from ..text.streamer import TextStreamer
from ..text.tokenizing import encode, has_surrogates
from .documents import Document, headings_in, no_later_than, with_documents
from .embeddings import embedder_for
from .files import read_files
from .index import Index
from .memory import Memory, ShortChat, fits
from .passages import Passage, source_note
from .prefix_cache import PrefixCache
from .prompts import Message, Prompts, reread_budget, sinks_to_pin, system_prompt_length
from .reranking import reranker_for

logger = logging.getLogger(__name__)

# About three times the length of War and Peace. A tokenizer takes a hundred times a text's size in memory.
MAX_MESSAGE_CHARACTERS = 10_000_000

_DEFAULT_NEW_TOKENS = 512
_MANY_FILES = 100

# One reply comes from the conversation's own cache.
_FIXED: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_FIXED |= {"return_dict_in_generate": False, "cache_implementation": None, "token_healing": None}


class Conversation:
    """A multi-turn chat with an xPos model, with no limit on its length.

    The conversation keeps the model's key-value cache between turns, so that only new tokens are prefilled. With
    blockwise attention a token sees only its own block and the previous one, so two things keep earlier text available:

    - The system prompt is *pinned*: its tokens become attention sinks, which every later token attends to.
    - Once the chat and its documents are longer than two blocks, the conversation *rereads*: it retrieves the earlier
      passages that match each message, and puts them into the prompt. This is on by default, except for a model that
      keeps every key anyway (one with global layers, look-back or full attention).

    Args:
        model: An `XPosForCausalLM`.
        tokenizer: The model's tokenizer. If it has no chat template, the system prompt, the messages and the replies
            are concatenated as plain text.
        system: The system prompt. By default the chat template's own, if it has one.
        template_options: Keyword arguments for `apply_chat_template`, such as `enable_thinking`.
        embeddings: The folder or Hub name of a sentence-transformers model. Rereading then finds passages by meaning
            as well as by their words.
        reranker: The folder or Hub name of a cross-encoder, which reranks the passages that rereading finds.
        **options: Keyword arguments for `generate()`, such as `temperature` or `max_new_tokens`, which each reply may
            override. Beam search and `generation_config` are not supported. Two more options apply to the whole
            conversation: `reread_tokens` is the maximum number of retrieved tokens for a reply (0 turns rereading
            off), and `num_sink_tokens` is the number of tokens to pin (by default enough for the system prompt).

    Example:
        The demo model has no chat template, so it continues each message instead of answering it.

        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.chat import Conversation
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> chat = Conversation(model, tokenizer, max_new_tokens=8)
        >>> chat.read("The code of the garden gate is 70413.", name="note")
        >>> reply = chat.send("The code of the garden gate is")
        >>> [message["role"] for message in chat.messages]
        ['user', 'assistant']
        >>> chat.save("chat.safetensors")
        >>> chat = Conversation.load("chat.safetensors", model, tokenizer, max_new_tokens=8)
        >>> chat.documents
        ['note']
        >>> chat.undo()
        'The code of the garden gate is'
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None = None,
        *,
        template_options: Mapping[str, Any] | None = None,
        embeddings: StrPath | None = None,
        reranker: StrPath | None = None,
        **options: Any,
    ) -> None:
        if model.config.model_type != "xpos":
            raise InputError(
                f"This is a {model.config.model_type} model, not an xPos one. Convert it first with `xpos-hf convert`."
            )
        self._tokenizer = tokenizer
        self._options = options
        self._template_options = dict(template_options or {})
        self._messages: list[Message] = [] if system is None else [_message("system", system)]
        self._prompts = Prompts(tokenizer, self._template_options)
        self._prompts.require_shown(self._messages)
        self._documents: list[Document] = []
        self._passages: list[Passage] = []
        self._source_note = ""
        config = model.config
        asked = options.pop("reread_tokens", None)
        model.get_decoder().follow_config()
        asked = vars(model.generation_config).get("reread_tokens") if asked is None else asked
        budget = self._budget = reread_budget(config, asked)
        self._embedder = embedder_for(embeddings, budget, model.device)
        self._reranker = reranker_for(reranker, budget, model.device)
        index = Index(tokenizer, budget, self._embedder, self._reranker)
        self._memory = Memory(config, tokenizer, budget, index, self._prompts.is_plain) if budget else None
        self._names_documents = bool(budget) and not self._prompts.is_plain
        self._chosen_sinks = options.pop("num_sink_tokens", None)
        if (sinks := self._chosen_sinks) is None:
            sinks = sinks_to_pin(config, system_prompt_length(self._prompts.afresh, self._messages), bool(budget))
        self._prefix = PrefixCache.empty(model, sinks)
        self._sinks = self._prefix.cache.num_sink_tokens
        self._cache_is_ahead = False  # Whether it may hold a turn that the transcript does not.
        self._open_stream: Callable[[], Generator[str, None, None] | None] = lambda: None
        self._wait_for_thread: Callable[[], None] = lambda: None

    @property
    def messages(self) -> list[Message]:
        """A copy of the transcript: a list of dictionaries, each with a `role` and a `content`.

        If the conversation does not reread, each document's text is included at the start of the message after it.
        """
        return [dict(x) for x in with_documents(self._messages, () if self._memory else self._documents)]

    @property
    def last_message(self) -> str:
        """The text of the user's last message, without any document. Raises `InputError` if there is none yet."""
        return self._messages[_last_turn(self._messages)]["content"]

    @property
    def documents(self) -> list[str]:
        """The names of the documents that were added with `read` or `read_file`."""
        return [document.name for document in self._documents]

    @property
    def passages(self) -> list[Passage]:
        """The passages that were retrieved for the last reply, best match first.

        While the whole chat fits in two attention blocks, nothing needs to be retrieved, and each document counts as
        one passage. The list is empty if the conversation does not reread.
        """
        return list(self._passages)

    @property
    def source_note(self) -> str:
        """A one-line summary of `passages`, such as "From 4 passages, 0.4% of book.pdf", or "" if there are none."""
        return self._source_note

    @property
    def reread_tokens(self) -> int:
        """The maximum number of retrieved tokens for a reply, or 0 if the conversation does not reread."""
        return self._budget

    @property
    def num_sink_tokens(self) -> int:
        """The number of tokens at the start of the chat that are pinned as attention sinks, not counting passages.

        If the conversation does not reread, `generate()` on the whole history with this `num_sink_tokens` gives the
        same replies.
        """
        return self._sinks

    def read(self, text: str, name: str | None = None) -> None:
        """Add a document that later messages can ask about. No reply is generated, and `undo` does not remove it.

        Args:
            text: The document's text, of up to 10 million characters.
            name: The name by which `passages` and `source_note` refer to it. By default "document 1", and so on.
        """
        name = f"document {len(self._documents) + 1}" if name is None else str(name)
        self._add([(name, FileText(text))])

    def read_file(self, path: StrPath, *more_paths: StrPath, encoding: str = "utf-8") -> None:
        """Add files as documents, as `read` does for a string. They may be text, PDF, Word, EPUB or HTML.

        If one of the paths cannot be read, `InputError` is raised and nothing is added. An unreadable file inside a
        folder is only skipped, with a warning.

        Args:
            path: A file, or a folder whose files are all added.
            *more_paths: Further files or folders.
            encoding: The encoding of text and HTML files.
        """
        self._add(read_files([path, *more_paths], encoding, MAX_MESSAGE_CHARACTERS))

    def _add(self, files: list[tuple[str, FileText]]) -> None:
        self._close_stream()
        documents = []
        for name, (text, pages, headings, _) in files:
            if not _checked(text, name).strip():
                raise InputError(f"There is no text in {name}.")
            name = name.encode(errors="replace").decode()  # A file's name need not be UTF-8.
            documents.append(_with_headings(Document(text, name, len(self._messages), pages, headings)))
        if self._memory:
            if len(documents) > _MANY_FILES:
                logger.info("Indexing %s files ...", f"{len(documents):,}")
            for document in documents:
                self._memory.index.chunks(document)
        else:
            waiting = (x for x in (*self._documents, *documents) if x.before == len(self._messages))
            if sum(len(document.text) for document in waiting) > MAX_MESSAGE_CHARACTERS:
                limit = f"the documents before a message may hold {MAX_MESSAGE_CHARACTERS:,} characters"
                raise InputError(f"{documents[-1].name} is too long: {limit}.")
        self._documents += documents
        for document in documents:
            self._warn_if_forgotten(document)

    def send(self, message: str, *, replace: bool = False, **options: Any) -> str:
        """Send a user message, and return the model's reply.

        If generation is interrupted, the partial reply stays in the transcript. If no text had been generated yet, the
        transcript is left unchanged.

        Args:
            message: The user's message.
            replace: Replace the last message and its reply, instead of adding a new turn.
            **options: Keyword arguments for `generate()`, which override the conversation's for this reply.

        Returns:
            The text of the reply.
        """
        self._close_stream()
        with self._turn(message, replace, options) as (generate, pieces):
            generate(pieces.append)
        return "".join(pieces)

    def stream(self, message: str, *, replace: bool = False, **options: Any) -> Generator[str, None, None]:
        """Send a user message, and stream the model's reply as it is generated.

        If you stop iterating, generation ends, and the text that you have received is kept as the reply.

        Args:
            message: The user's message.
            replace: Replace the last message and its reply, instead of adding a new turn.
            **options: Keyword arguments for `generate()`, which override the conversation's for this reply.

        Returns:
            A generator of strings, which together make up the reply.
        """
        self._close_stream()
        stream = self._stream(message, replace, options)
        self._open_stream = weakref.ref(stream)  # A loop that is left must close it at once.
        return stream

    def regenerate(self, **options: Any) -> str:
        """Generate a new reply to the last message, which replaces the previous reply.

        Args:
            **options: Keyword arguments for `generate()`, which override the conversation's for this reply.

        Returns:
            The text of the new reply.
        """
        self._close_stream()
        return self.send(self.last_message, replace=True, **options)

    def undo(self) -> str:
        """Remove the last user message and its reply. Documents are kept.

        Returns:
            The text of the message that was removed.
        """
        self._close_stream()
        start = _last_turn(self._messages)
        message = self._messages[start]
        self._messages = self._messages[:start]
        self._documents = no_later_than(self._documents, start)
        self._passages = []
        self._source_note = ""
        self._cache_is_ahead = True
        return message["content"]

    def save(self, path: StrPath) -> None:
        """Save the transcript, the documents, the rereading settings and the cache in one file, for `load`.

        Args:
            path: The file to write. An existing file is replaced only if it is a saved conversation or cache.
        """
        self._close_stream()
        self._forget_what_was_taken_back()
        cache = self._prefix.cache
        saved = {"messages": self._messages, "template_options": self._template_options, "sinks": self._sinks}
        saved |= {"reread_tokens": self._budget, "num_sink_tokens": self._chosen_sinks}
        saved |= {"documents": self._documents, "passages": [vars(passage) for passage in self._passages]}
        saved |= {"embedder": self._embedder and self._embedder.name, "source_note": self._source_note}
        try:
            transcript = json.dumps(saved | {"reranker": self._reranker and self._reranker.name})
        except TypeError as error:
            raise InputError(f"To be saved, template_options must be JSON: {error}.") from None
        tensors, fields = cache.file_contents()
        if self._memory and self._embedder:
            for document in self._documents:  # Those of a loaded conversation may not have been searched yet.
                self._memory.index.chunks(document)
            texts = [document.text for document in self._documents] + [x["content"] for x in self._messages]
            tensors |= self._memory.index.embeddings(texts)
        tensors["tokens"] = self._prefix.tokens[: cache.get_seq_length()]
        tensors["transcript"] = torch.frombuffer(bytearray(transcript, "ascii"), dtype=torch.uint8)
        with writing_to(Path(path), "Make room, or save it elsewhere."):
            write_file(path, tensors, fields)

    @classmethod
    def load(cls, path: StrPath, model: Any, tokenizer: Any, **options: Any) -> "Conversation":
        """Load a conversation that `save` wrote.

        Args:
            path: The saved file.
            model: An `XPosForCausalLM`. If it is not the model that the conversation was saved with, the saved cache
                cannot be used: a warning is logged, and the transcript is prefilled again.
            tokenizer: The model's tokenizer.
            **options: Keyword arguments for `Conversation`, other than `system` and `template_options`. Options for
                `generate()` are not saved, so give them again. The rereading settings default to the saved ones.

        Returns:
            The conversation, ready for its next message.
        """
        tensors, fields = read_file(path)
        if "transcript" not in tensors:
            raise InputError(f"{path} holds only a cache. Open it with XPosCache.load.")
        saved = json.loads(tensors.pop("transcript").numpy().tobytes())
        tokens = tensors.pop("tokens")
        system = system_prompt_of(saved["messages"])
        settings = _saved_settings(saved, fields["sinks"], model, options)
        conversation = cls(model, tokenizer, system, template_options=saved["template_options"], **settings)
        conversation._messages = saved["messages"]
        conversation._documents = [_with_headings(Document(*fields)) for fields in saved.get("documents", ())]
        conversation._source_note = saved.get("source_note", "")
        conversation._passages = [Passage(**fields) for fields in saved.get("passages", ())]
        if "embedded" in tensors:
            keys = tensors.pop("embedded")
            vectors = tensors.pop("embeddings")
            if (embedder := conversation._embedder) and embedder.name == saved["embedder"]:
                embedder.remember(keys.tolist(), vectors)
        for document in conversation._documents:
            conversation._warn_if_forgotten(document)
        try:
            cache = XPosCache.from_file_contents((tensors, fields), model.config, model.device)
            cache.check_model(model.get_decoder())
        except ValueError:
            logger.warning(
                "%s was saved with another model, or other settings. Its text will be prefilled afresh.", path
            )
            return conversation
        if "made_by" not in fields and hasattr(model, "peft_config"):
            logger.warning("%s does not record which adapters made its cache. Its text will be prefilled afresh.", path)
        elif options.get("num_sink_tokens") in (None, sinks := saved.get("sinks", cache.num_sink_tokens)):
            conversation._prefix = PrefixCache(model, cache, tokens)
            conversation._sinks = sinks
            conversation._cache_is_ahead = "reread_tokens" not in saved  # Such files kept what was taken back.
        return conversation

    def _stream(self, message: str, replace: bool, options: dict[str, Any]) -> Generator[str, None, None]:
        """Yield a reply's text. `generate()` reports tokens through a callback, so it runs in a second thread.

        Prefill stays in the caller's thread, so that Ctrl-C stops it at once.
        """
        waiting: SimpleQueue[str | None] = SimpleQueue()
        is_wanted = True
        generating = threading.Lock()

        def on_text(text: str) -> None:
            if not is_wanted:
                raise GeneratorExit
            waiting.put(text)

        def work() -> None:
            with generating:
                if is_wanted:
                    generate(on_text)

        def wait_for_thread() -> None:
            with generating:
                pass

        self._wait_for_thread = wait_for_thread  # A conversation that held the lock itself could not be copied.
        with self._turn(message, replace, options) as (generate, pieces), ThreadPoolExecutor(1) as thread:
            try:
                release_cpu_threads()
                job = thread.submit(torch.inference_mode(torch.is_inference_mode_enabled())(work))
                job.add_done_callback(lambda _: waiting.put(None))
                for piece in filter(None, iter(waiting.get, None)):
                    pieces.append(piece)
                    yield piece
                job.result()
            finally:
                is_wanted = False

    @contextmanager
    def _turn(
        self, message: str, replace: bool, options: dict[str, Any]
    ) -> Iterator[tuple[Callable[[Callable[[str], None]], None], list[str]]]:
        """Prefill a turn's prompt, and record the turn on exit.

        Yields a function that generates the reply, and a list to which the caller appends the reply's pieces.
        """
        options = self._settings(options)
        messages = [*self._messages[: _last_turn(self._messages) if replace else None], _message("user", message)]
        documents = no_later_than(self._documents, len(messages) - 1)
        self._cache_is_ahead = True
        prompt, chat = self._prefill(messages, documents)
        context = prompt[-TextStreamer.CONTEXT_NEEDED :].tolist() if self._prompts.is_plain else []
        # The template adds a reply's end itself. A caller's own eos_token_id stays, as in generate().
        eos = None if self._prompts.is_plain else self._prefix.model.generation_config.eos_token_id

        def generate(on_text: Callable[[str], None]) -> None:
            self._prefix.generate(TextStreamer(self._tokenizer, context, on_text, eos), options)

        pieces: list[str] = []
        is_whole = False
        try:
            yield generate, pieces
            is_whole = True
        finally:
            if is_whole or any(pieces):
                self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
                self._documents = documents
                self._passages = chat.passages
                self._source_note = chat.source_note
                self._cache_is_ahead = False

    def _prefill(self, messages: list[Message], documents: list[Document]) -> tuple[torch.Tensor, ShortChat]:
        """Prefill the cache for the next reply. Returns the prompt's tokens, and the chat they were rendered from."""
        prompts = self._prompts
        model = self._prefix.model
        is_whole = self._is_whole(messages, documents)
        if self._memory and not is_whole:
            chat = self._memory.shorten(messages, documents, prompts.afresh)
        else:
            whole = [Passage(x.text, x.name, 0, *((None, 1) if x.pages else (1,))) for x in documents if self._memory]
            chat = ShortChat(self._with(messages, documents), whole, 0, source_note(whole, documents, False))
        sinks = max(self._sinks, chat.sinks)
        is_current = self._prefix.suits_model()
        if BlockRule.from_config(model.config, sinks).sinks != self._prefix.cache.num_sink_tokens or not is_current:
            self._prefix = PrefixCache.empty(model, sinks)
        if is_whole and any(document.before == len(messages) - 1 for document in documents):
            # This leaves a copy of the cache at the documents' end, from which another question can start.
            self._prefix.prefill(prompts.tokens_of(self._with([*messages[:-1], _message("user", "")], documents)))
        if not len(prompt := prompts.tokens_of(chat.messages)):
            raise InputError("The first message is empty.")
        self._prefix.prefill(prompt)
        return prompt, chat

    def _forget_what_was_taken_back(self) -> None:
        if not self._prefix.cache.is_consistent:
            self._prefix.cache.clear()
        if self._cache_is_ahead:
            messages = [*self._messages, _message("user", "")]
            is_whole = self._is_whole(messages, self._documents)
            kept = self._prompts.tokens_of(self._with(messages, self._documents)) if is_whole else None
            self._prefix.keep_only(kept)

    def _is_whole(self, messages: list[Message], documents: list[Document]) -> bool:
        config = self._prefix.model.config
        tokens_of = self._prompts.tokens_of
        return not self._memory or fits(config, messages, documents, lambda x: len(tokens_of(self._with(x, documents))))

    def _with(self, messages: list[Message], documents: list[Document]) -> list[Message]:
        return with_documents(messages, documents, self._names_documents)

    def _warn_if_forgotten(self, document: Document) -> None:
        config = self._prefix.model.config
        if self._memory or config.keeps_every_key:
            return
        window = 2 * config.attention_block_size
        if len(encode(self._tokenizer, [document.text[: 16 * window]])[0]) > window:
            logger.warning(
                "Without rereading, the model will recall little but the last %s tokens of %s.",
                *(f"{window:,}", document.name),
            )

    def _settings(self, options: dict[str, Any]) -> dict[str, Any]:
        options = self._options | options
        if "reread_tokens" in options:
            raise InputError("Give reread_tokens to the Conversation when you create it. One reply cannot change it.")
        for name in (*_FIXED, "generation_config", "max_length", "streamer", "cache", "past_key_values"):
            if options.get(name) not in (None, _FIXED.get(name)):
                raise InputError(
                    f"A conversation takes no {name}: it generates one reply at a time, and manages the cache and the "
                    "length itself. Leave that option out."
                )
        length = self._prefix.model.generation_config.max_new_tokens or _DEFAULT_NEW_TOKENS
        return {"max_new_tokens": length, "tokenizer": self._tokenizer} | options | _FIXED

    def _close_stream(self) -> None:
        if stream := self._open_stream():
            stream.close()
        self._wait_for_thread()  # A second Ctrl-C may have left a stream's thread in its last step.


def _saved_settings(saved: dict[str, Any], sinks: int, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, and the saved settings that they leave open, as far as this model can have them."""
    config = model.config
    size = config.attention_block_size
    settings = dict(options)
    if "reread_tokens" not in saved:  # Then its passages tell whether it reread, and its sinks may have been chosen.
        has_reread = bool(saved.get("passages") or saved.get("embedder"))
        saved = saved | {"reread_tokens": config.reread_tokens or config.usual_reread_tokens * has_reread}
        saved["num_sink_tokens"] = saved.get("sinks", sinks)
    if options.get("reread_tokens") is None and not config.lookback_keys:
        budget = saved["reread_tokens"]
        settings["reread_tokens"] = budget if budget <= size else config.usual_reread_tokens
    if saved["num_sink_tokens"] is not None:
        settings.setdefault("num_sink_tokens", min(saved["num_sink_tokens"], size))
    for option, field, load in (("embeddings", "embedder", embedder_for), ("reranker", "reranker", reranker_for)):
        if settings.get("reread_tokens") and option not in options:
            try:
                load(saved.get(field), settings["reread_tokens"], model.device)
                settings[option] = saved.get(field)
            except InputError as error:
                logger.warning("The conversation goes on without its %s. %s", option, error)
    return settings


def _with_headings(document: Document) -> Document:
    return document if document.headings else document._replace(headings=headings_in(document.text, document.name))


def _last_turn(messages: list[Message]) -> int:
    """The index of the user's last message."""
    if len(messages) < 2:
        raise InputError("The conversation has no turn yet.")
    return len(messages) - 2


def system_prompt_of(messages: list[Message]) -> str | None:
    return messages[0]["content"] if messages and messages[0]["role"] == "system" else None


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": _checked(text, "A message")}


def _checked(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string; got a {type(text).__name__}.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise InputError(f"{name} may hold {MAX_MESSAGE_CHARACTERS:,} characters; this one has {len(text):,}.")
    if has_surrogates(text):
        raise InputError(f"{name} is not valid UTF-8.")
    return text
