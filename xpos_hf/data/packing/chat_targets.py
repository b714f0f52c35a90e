"""Turning chats into tokens and labels.

For each reply, the model is trained on the prompt that `generate()` would be given at that point, followed by the reply
and its end-of-turn tokens. Two replies share one example only if the earlier one's tokens are a prefix of the later
one's prompt.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import NothingToLearn, first_line
from ...text.control_tokens import without_marks
from ...text.messages import Chat, Message
from ...text.omissions import omissions
from ...text.retokenizing import Retokenizer
from ...text.templates import REFUSALS, ChatTemplate
from ..chat_cells import size_of
from ..left_out import LeftOut

logger = logging.getLogger(__name__)

# A text's token ids, and whether each one counts in the loss.
Example = tuple[list[int], list[bool]]


class _Rendered(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # Where each starts and stops.


def safely_adapted(template: ChatTemplate, chat: Chat) -> Chat:
    return template.escaped(template.with_known_roles(chat))


def tokenize_chats(
    chats: Iterable[Chat], tokenizer: Any, left_out: LeftOut, keep_special_tokens: bool = False
) -> Iterator[Example]:
    """Yield the training examples of the chats. A chat may give none, one or several."""
    template = ChatTemplate(tokenizer)
    found = has_warned = False
    for chat in chats:
        size = size_of(chat)
        left_out.total += size
        adapted = template.with_known_roles(chat) if keep_special_tokens else safely_adapted(template, chat)
        if not has_warned and adapted != chat and (token := template.control.first_escaped(repr(adapted))):
            warn_of_spelling(token)
            has_warned = True
        for text in _usable_texts(template, adapted, size, left_out):
            found = True
            yield from _examples(text, template)
    if not found:
        reasons = " or ".join(kind.removeprefix("chat(s) that ") for kind in list(left_out.counts)[:3])
        raise NothingToLearn(f"There is nothing to learn from chats that {reasons}.")


def warn_of_spelling(token: str) -> None:
    logger.warning(
        "The text spells the special token %s, which is encoded as ordinary text. To encode it as the special token, "
        "as chats that are already rendered need, pass --keep-special-tokens.",
        token,
    )


def _usable_texts(template: ChatTemplate, chat: Chat, size: int, left_out: LeftOut) -> Iterable[_Rendered]:
    if chat.prompt_length == len(chat.messages):
        left_out.add("chat(s) that have a label of false", 0)  # Intended, so it has no size.
        return []
    replies = [at for at, x in enumerate(chat.messages) if at >= max(1, chat.prompt_length) and _is_learnt(x)]
    if not replies:
        is_meant = any(message.get("weight") == 0 for message in chat.messages if message["role"] == "assistant")
        left_out.add("chat(s) that have no reply of the assistant to learn", 0 if is_meant else size)
        return []
    try:
        texts = _texts(template, chat, replies)
    except REFUSALS as error:
        left_out.add(f"chat(s) that the template refuses ({without_marks(first_line(error))})", size)
        return []
    if not texts:
        left_out.add("chat(s) that have only replies that the template leaves out", size)
        return []
    used = chat._replace(messages=chat.messages[: replies[-1] + 1])
    for part in omissions(template, used, {index: text for index, (text, _) in texts.items()}):
        lost = min(size, sum(map(len, part.words))) if part.is_field else size
        left_out.add(f"{part.kind}(s) that the template leaves out or cuts", lost)
        size -= lost
    return texts.values()


def _is_learnt(message: Message) -> bool:
    """A weight of 0 is OpenAI's mark for a turn that is only context."""
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight", 1) != 0


def _texts(template: ChatTemplate, chat: Chat, replies: list[int]) -> dict[int, _Rendered]:
    """Render a chat as texts, keyed by the index of each text's last reply.

    There is only one text, unless the template rewrites earlier turns.
    """
    texts: dict[int, _Rendered] = {}
    for index in replies:
        if turn := template.turn(chat, index):
            prompt, reply = turn
            goes_on = texts and prompt.startswith(texts[next(reversed(texts))].text)
            earlier = texts.popitem()[1].replies if goes_on else []
            texts[index] = _Rendered(prompt + reply, [*earlier, (len(prompt), len(prompt) + len(reply))])
    return texts


def _examples(whole: _Rendered, template: ChatTemplate) -> Iterator[Example]:
    retokenizer = Retokenizer(template.control.encode)
    tokens: list[int] = []
    is_target: list[bool] = []
    for start, stop in whole.replies:
        prompt = retokenizer.tokens_of(whole.text[:start]).tolist()
        if prompt[: len(tokens)] != tokens:
            yield tokens, is_target
            is_target = []
        tokens = retokenizer.tokens_of(whole.text[:stop]).tolist()
        if tokens[: len(prompt)] != prompt:  # A token spans the prompt's end, which cannot happen in generation.
            tokens = prompt + template.control.encode(whole.text[start:stop], continues=True)
        is_target += [False] * (len(prompt) - len(is_target)) + [True] * (len(tokens) - len(prompt))
    yield tokens, is_target
