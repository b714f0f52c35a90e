"""From chats to tokens and targets, by one rule.

For each reply, the model is trained on the prompt that `generate()` would be given at that point, followed by that
reply and its end. Replies share an example only where the earlier one's tokens are the start of the next one's prompt.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import NothingToLearn, first_line
from .chats import Chat
from .messages import Message
from .omissions import omissions
from .parts import Part
from .retokenizing import Retokenizer
from .templates import REFUSALS, ChatTemplate
from .tokenizing import tokenize

logger = logging.getLogger(__name__)


class _Text(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # Where each starts and stops.


def tokenize_chats(chats: Iterable[Chat], tokenizer: Any) -> Iterator[tuple[list[int], list[bool]]]:
    """The tokens of each example that the chats give, and which of them are learnt."""
    template, count, found = ChatTemplate(tokenizer), 0, False
    skipped, left_out = Counter[str](), Counter[str]()
    for count, chat in enumerate(chats, 1):  # noqa: B007
        replies = [at for at, x in enumerate(chat.messages) if at >= max(1, chat.prompt_length) and _is_learnt(x)]
        if not replies:
            is_bad_example = chat.prompt_length == len(chat.messages)
            skipped["have a label of false" if is_bad_example else "have no reply of the assistant to learn"] += 1
            continue
        try:
            texts = _texts(template, chat, replies)
        except REFUSALS as error:
            skipped[f"the template refuses ({first_line(error)})"] += 1
            continue
        skipped.update([] if texts else ["have only replies that the template leaves out"])
        if texts:
            used = chat._replace(messages=chat.messages[: replies[-1] + 1])
            left_out.update(omissions(template, used, {index: text for index, (text, _) in texts.items()}))
        for text in texts.values():
            found = True
            yield from _examples(text, tokenizer)
    if not found:
        raise NothingToLearn(f"There is nothing to learn from chats that {' or '.join(list(skipped)[:3])}.")
    for reason, number in skipped.most_common(3):
        logger.warning("Skipped %d chat(s) that %s.", number, reason)
    if others := sum(number for _, number in skipped.most_common()[3:]):
        logger.warning("Skipped %d more chat(s), for other reasons.", others)
    if left_out:
        parts = ", ".join(f"{number:,} {kind}(s)" for kind, number in left_out.most_common(20))
        logger.warning("Of %s chat(s), the template leaves out or cuts %s.", f"{count:,}", parts)


def _is_learnt(message: Message) -> bool:
    """A weight of 0 is OpenAI's mark for a turn that is only context."""
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight", 1) != 0


def _texts(template: ChatTemplate, chat: Chat, replies: list[int]) -> dict[int, _Text]:
    """By the index of each one's last reply. There is one, unless the template rewrites earlier turns."""
    texts: dict[int, _Text] = {}
    for index in replies:
        if turn := template.turn(chat, index):
            prompt, reply = turn
            goes_on = texts and prompt.startswith(texts[next(reversed(texts))].text)
            earlier = texts.popitem()[1].replies if goes_on else []
            texts[index] = _Text(prompt + reply, [*earlier, (len(prompt), len(prompt) + len(reply))])
    return texts


def _examples(whole: _Text, tokenizer: Any) -> Iterator[tuple[list[int], list[bool]]]:
    retokenizer = Retokenizer(tokenizer)
    tokens: list[int] = []
    is_target: list[bool] = []
    for start, stop in whole.replies:
        prompt = retokenizer.tokens_of(whole.text[:start]).tolist()
        if prompt[: len(tokens)] != tokens:
            yield tokens, is_target
            is_target = []
        tokens = retokenizer.tokens_of(whole.text[:stop]).tolist()
        if tokens[: len(prompt)] != prompt:  # A token lies across the prompt's end, where the model can write none.
            _, *parts = tokenize([Part(text="", continues=True), whole.text[start:stop]], tokenizer, special=True)
            tokens = prompt + [token for part, _ in parts for token in part]
        is_target += [False] * (len(prompt) - len(is_target)) + [True] * (len(tokens) - len(prompt))
    yield tokens, is_target
