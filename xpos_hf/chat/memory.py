"""Rereading (retrieval) in a chat: shortening a long transcript to a prompt that the model can attend to.

The prompt holds the transcript's opening, its recent text, and quotations of the earlier passages that match the last
message. `model/rereading_layout.py` decides their order, as it does for `generate()`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..model.rereading_layout import Search, lay_out, match_of
from ..model.rereading_outline import end_tokens
from ..model.rereading_questions import Span
from ..text.tokenizing import encode
from .documents import Document
from .finding import Finder, Subject, subject_of
from .index import Found, Index
from .passages import Passage, label_of, quote, readable, source_note
from .prompts import Message, count_system_messages, length_up_to
from .queries import queries_of
from .recent import CHARACTERS_IN_A_TOKEN, Keeper, Kept, Place
from .word_search import terms_in

_SPEAKERS = {"user": "I wrote earlier: ", "assistant": "You wrote earlier: "}

# A message of more characters was pasted.
_LONGEST_TYPED = 4000

TokensOf = Callable[[list[Message]], list[int]]


class ShortChat(NamedTuple):
    messages: list[Message]
    passages: list[Passage]
    sinks: int  # How many tokens are pinned, if that is more than the system prompt's.
    source_note: str


class _Reread(NamedTuple):
    passages: list[Passage]
    quotations: str
    source_note: str


_NOTHING = Search(_Reread([], "", ""), 0, 0.0)


class Memory:
    """Shortens the transcript of one conversation. Each text is indexed once, however the transcript changes."""

    def __init__(self, config: Any, tokenizer: Any, budget: int, index: Index, is_plain: bool) -> None:
        """With `is_plain`, for a model without a chat template, passages are inserted without labels or quotes."""
        self._tokenizer = tokenizer
        self._size = config.attention_block_size
        self._budget = budget
        self.index = index
        self._is_plain = is_plain

    def shorten(self, messages: list[Message], documents: Sequence[Document], tokens_of: TokensOf) -> ShortChat:
        """Return the shortened chat for the next reply. `tokens_of` renders and tokenizes any list of messages."""
        messages = _as_one_turn(messages)
        system = count_system_messages(messages)
        asked = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), None)
        keeper = Keeper(messages, self._tokenizer, self._size, _overhead(tokens_of))
        kept = keeper.kept()
        if asked is None:  # There is nothing to search for, and no turn for a passage.
            return ShortChat(_spelled(messages, kept, []), [], 0, "")
        first = kept.indices[system]
        front = Place(first, kept.gaps[first][0] if first in kept.gaps else 0)
        question, repeated = self._question(messages[asked]["content"], asked, kept)

        def up_to(place: Place, *added: tuple[Place, str]) -> int:
            part = messages[place.message] | {"content": messages[place.message]["content"][: place.character]}
            return length_up_to(tokens_of, _spelled([*messages[: place.message], part], kept, added))

        length = len(tokens_of(_spelled(messages, kept, repeated)))
        opening = up_to(front)
        recent = length - opening
        from_question = length - up_to(question)
        search = partial(self._search, messages, documents, kept, asked)
        (passages, quotations, note), end, pins_passages = lay_out(self._size, opening, recent, from_question, search)
        place = front if end == recent else question
        if from_question < end < recent:
            place = max(min(keeper.before_the_last(end), question), Place(asked, 0), front)
        sinks = up_to(place, (place, quotations)) if pins_passages else opening * (first in kept.gaps)
        short = _spelled(messages, kept, [(place, quotations), *repeated])
        return ShortChat(short, passages, min(sinks, self._size), note)

    def _question(self, text: str, asked: int, kept: Kept) -> tuple[Place, list[tuple[Place, str]]]:
        """Return where the question begins in the user's last message, and any text to insert.

        A question that stands before a long pasted text is repeated at the end of the message.
        """
        if asked not in kept.gaps and self._length(text) <= 2 * end_tokens(self._size):
            return Place(asked, 0), []
        questions, others = queries_of(text, is_cut=True)
        start = kept.gaps.get(asked, (0, 0))[1]
        if self._is_plain:
            questions = [line for line in questions if text.rindex(line) >= start]
        elif questions and text.rindex(questions[0]) < max(start, len(text) // 2):
            end = Place(asked, len(text))  # A small model heeds what it read last.
            return end, [(end, questions[0])]
        starts = [text.rindex(line) for line in questions or others[:1]]
        return Place(asked, min((at for at in starts if at >= max(start, len(text) // 2)), default=start)), []

    def _search(
        self, messages: list[Message], documents: Sequence[Document], kept: Kept, asked: int, room: int
    ) -> Search[_Reread]:
        files = {document.text for document in documents}
        gaps = {messages[at]["content"]: gap for at, gap in kept.gaps.items() if messages[at]["content"] not in files}
        sources, speakers = _far_messages(messages, kept, self._size)
        sources |= {document.text: document for document in documents}
        self.index.hold(sources.values(), gaps)
        wholes = [document.text for document in documents] or [text for text in speakers if not speakers[text]]

        def label(found: Found) -> str:
            return label_of(sources[found.text], found.start) if found.text in files else speakers[found.text]

        def size_of(found: Found) -> int:
            words = readable(found.words)
            return self._length(words if self._is_plain else label(found) + words)

        def quotations_of(found: list[Found], in_order: bool) -> str:
            quoted = [(label(x), Passage.of(sources[x.text], x.start, x.stop).text) for x in found]
            return quote(quoted if in_order else quoted[::-1], self._is_plain)

        since = max((document.before for document in documents), default=0)
        subject = subject_of(messages[: asked + 1], min(since, asked), asked in kept.gaps)
        room -= self._length("\n\n") + 1  # For the empty line before the quotations, and for tokens that merge.
        budget = min(self._budget, room - self._length(quote([("", "")], self._is_plain)))
        if budget <= 0:
            return _NOTHING
        finder = Finder(self.index, {text: sources[text] for text in sources if text in files}, budget, size_of)
        found, is_overview = finder.passages(subject, list(dict.fromkeys(wholes)))
        found = [each for each in (_within(x, gaps.get(x.text)) for x in found) if each.words.strip()]
        while found and self._length(quotations_of(found, is_overview)) > room:  # The budget leaves out the wording.
            found.pop()
        used = {each.text for each in found}
        # A document is not recent text, and a match by meaning cannot be judged by its words.
        is_sure = bool(files & used) or (self.index.knows_meaning and not is_overview)
        match = 1.0 if is_sure else 0.0 if is_overview else _match(subject, found, messages, kept)
        if not match and not is_overview and asked != kept.indices[count_system_messages(messages)]:
            return _NOTHING  # So far from the question they would not help, and every turn would be prefilled afresh.
        passages = [Passage.of(sources[text], start, stop) for text, start, stop, _ in found]
        quotations = quotations_of(found, is_overview)
        counted = files | used if files & used else used
        note = source_note(passages, [sources[text] for text in sources if text in counted], is_overview)
        return Search(_Reread(passages, quotations, note), self._length(quotations), match)

    def _length(self, text: str) -> int:
        return len(encode(self._tokenizer, [text])[0])


def fits(
    config: Any, messages: list[Message], documents: Sequence[Document], length_of: Callable[[list[Message]], int]
) -> bool:
    """Whether a chat lies within two blocks, and so stays as it is. `length_of` counts with the documents."""
    window = 2 * config.attention_block_size
    characters = sum(len(x["content"]) for x in messages) + sum(len(document.text) for document in documents)
    is_small = characters <= window * CHARACTERS_IN_A_TOKEN and len(messages) <= window
    return is_small and length_of(messages) <= window


def _as_one_turn(messages: list[Message]) -> list[Message]:
    """Merge the user's consecutive last messages, such as a document, a question and an instruction, into one."""
    first = next((at + 1 for at in reversed(range(len(messages))) if messages[at]["role"] != "user"), 0)
    if len(messages) - first < 2:
        return messages
    return [*messages[:first], messages[first] | {"content": "\n\n".join(x["content"] for x in messages[first:])}]


def _overhead(tokens_of: TokensOf) -> int:
    """Return the number of tokens that the chat template adds to each message."""
    chat: list[Message] = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    return max((len(tokens_of(chat)) - len(tokens_of(chat[:1]))) // 2 - 1, 0)


def _far_messages(messages: list[Message], kept: Kept, size: int) -> tuple[dict[str, Document], dict[str, str]]:
    """Return the messages that are not kept whole, and the label for each one's passages, both keyed by text.

    A long, pasted message has an empty label.
    """
    sources = {}
    speakers = {}
    for at in sorted({*range(len(messages))} - {*kept.indices} | kept.gaps.keys()):
        text = messages[at]["content"]
        role = messages[at]["role"]
        sources[text] = Document(text, f"message {at + 1} ({role})", at)
        speakers[text] = "" if len(text) > min(4 * size, _LONGEST_TYPED) else _SPEAKERS.get(role, "")
    return sources, speakers


def _within(found: Found, gap: Span | None) -> Found:
    """Clip a passage to the `gap` that is left out of its message, since the model reads the rest anyway."""
    return found._replace(start=max(found.start, gap[0]), stop=min(found.stop, gap[1])) if gap else found


def _match(subject: Subject, found: list[Found], messages: list[Message], kept: Kept) -> float:
    """Score how well the passages match the question, compared with the recent text.

    The turns about the current subject echo the question, so only the recent text before them is compared.
    """
    earlier = range(count_system_messages(messages), len(messages) - subject.later_messages)
    recent = "\n".join(messages[at]["content"][kept.gaps.get(at, (0, 0))[1] :] for at in kept.indices if at in earlier)
    passages = [terms_in(each.words) for each in found]
    lines = subject.queries.questions or subject.queries.other_lines
    return max((match_of(terms_in(x), passages, terms_in("".join(recent.rsplit(x, 1)))) for x in lines), default=0.0)


def _spelled(messages: list[Message], kept: Kept, added: Sequence[tuple[Place, str]]) -> list[Message]:
    """The kept messages, without their gaps, and with some texts `added`. An empty line stands before each."""
    short = []
    for at in (at for at in kept.indices if at < len(messages)):
        text = messages[at]["content"]
        changes = [(x.character, x.character, words) for x, words in added if x.message == at and words]
        changes += [(*kept.gaps[at], "")] if at in kept.gaps else []
        content = ""
        done = 0
        for start, stop, words in sorted(changes, key=lambda change: change[:2]):
            content = _paragraph(content + text[done:start]) + words
            done = max(stop, done)
        short.append(messages[at] | {"content": content + text[done:]})
    return short


def _paragraph(text: str) -> str:
    return f"{text.rstrip()}\n\n" if text.strip() else text
