"""A chat that holds its own cache."""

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
    """A chat of any length, in which the system prompt stays visible and only new tokens are prefilled.

    Args:
        model: An `XPosForCausalLM`.
        tokenizer: If it has no chat template, the system prompt, the messages and the replies are joined as they are.
        system: The system prompt. By default the template's own, if it has one.
        template_options: For `apply_chat_template`, such as `enable_thinking`.
        embeddings: A sentence-transformers model's folder or Hub name, with which rereading also finds by meaning.
        reranker: A cross-encoder's folder or Hub name. It orders the passages that were found.
        **options: For `generate()`, such as `temperature`. Each reply may override them, except `reread_tokens`: how
            many tokens of the far passages that match its message a reply is given. A model that would forget them
            rereads by default, and 0 turns that off.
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
            raise InputError(f"This is a {model.config.model_type} model, not an xPos one. `xpos-hf convert` it first.")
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
        """A copy of the transcript, each message with its `role` and `content`.

        Without rereading, a document is part of the message after it.
        """
        return [dict(x) for x in with_documents(self._messages, () if self._memory else self._documents)]

    @property
    def last_message(self) -> str:
        """The user's last, without any document."""
        return self._messages[_last_turn(self._messages)]["content"]

    @property
    def documents(self) -> list[str]:
        """The names of those that were read."""
        return [document.name for document in self._documents]

    @property
    def passages(self) -> list[Passage]:
        """What the last reply reread, best first. It is empty if nothing is far back yet."""
        return list(self._passages)

    @property
    def source_note(self) -> str:
        """What the last reply rests on, such as "From 4 passages, 0.4% of book.pdf"; or empty."""
        return self._source_note

    @property
    def reread_tokens(self) -> int:
        """How many tokens of far passages a reply may be given; 0 if the conversation does not reread."""
        return self._budget

    @property
    def num_sink_tokens(self) -> int:
        """How many tokens are pinned, passages aside. Without rereading, `generate()` given this replies alike."""
        return self._sinks

    def read(self, text: str, name: str | None = None) -> None:
        """Add a document, and ask for no reply. It stays when turns are taken back."""
        name = f"document {len(self._documents) + 1}" if name is None else str(name)
        self._add([(name, FileText(text))])

    def read_file(self, path: StrPath, *more_paths: StrPath, encoding: str = "utf-8") -> None:
        """As `read`, for a file or each file of a folder: text, PDF, Word, EPUB or HTML.

        If a path is refused, nothing is added. Of a folder, a file that cannot be read is left out, with a warning.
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
        """The reply to a message, which takes the place of the last turn if `replace` is set.

        If it is interrupted, the reply so far is kept. A turn with no reply yet is left out.
        """
        self._close_stream()
        with self._turn(message, replace, options) as (generate, pieces):
            generate(pieces.append)
        return "".join(pieces)

    def stream(self, message: str, *, replace: bool = False, **options: Any) -> Generator[str, None, None]:
        """As `send`, in pieces as they come. Leaving the loop ends the reply there."""
        self._close_stream()
        stream = self._stream(message, replace, options)
        self._open_stream = weakref.ref(stream)  # A loop that is left must close it at once.
        return stream

    def regenerate(self, **options: Any) -> str:
        """A new reply to the last message, in place of the old one."""
        self._close_stream()
        return self.send(self.last_message, replace=True, **options)

    def undo(self) -> str:
        """Take back the last message and its reply. Returns that message."""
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
        """Write the transcript, the documents and the cache to one file. It replaces only an earlier such file."""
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
        """A saved conversation, which rereads as it did unless `options` say otherwise.

        Another model cannot use its cache, and prefills the transcript afresh.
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
            logger.warning("%s is too old to say which adapters made it. Its text will be prefilled afresh.", path)
        elif options.get("num_sink_tokens") in (None, sinks := saved.get("sinks", cache.num_sink_tokens)):
            conversation._prefix = PrefixCache(model, cache, tokens)
            conversation._sinks = sinks
            conversation._cache_is_ahead = "reread_tokens" not in saved  # Such files kept what was taken back.
        return conversation

    def _stream(self, message: str, replace: bool, options: dict[str, Any]) -> Generator[str, None, None]:
        """`generate()` pushes its tokens, so it runs in a thread. Prefill does not, so Ctrl-C stops it at once."""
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
        """Prefill the prompt. The block runs the function that generates, and lists the pieces of the reply."""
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
        """Bring the cache to the prompt for a reply. Returns that prompt, and the chat that it spells."""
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
            raise InputError("Give reread_tokens to the Conversation, and not to one reply.")
        for name in (*_FIXED, "generation_config", "max_length", "streamer", "cache", "past_key_values"):
            if options.get(name) not in (None, _FIXED.get(name)):
                raise InputError(
                    f"A conversation streams one reply, with its own cache and length. It takes no {name}."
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
