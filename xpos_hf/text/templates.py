"""What a chat template makes of a reply: the prompt that `generate()` would be given, and the text that should follow.

Few templates mark replies, and many word a chat in one way as a prompt and in another when it is complete. So a
template is studied by rendering, with a mark in place of a text where that is needed to see where the text goes.
"""

import json
import logging
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError
from .control_tokens import ControlTokens
from .messages import Chat, JsonResult, Message, with_arguments_as_text
from .retokenizing import common_characters
from .tokenizing import encode, special_tokens

logger = logging.getLogger(__name__)

# It needs no new tokens, and so suits any tokenizer.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content or '' }}"
    "{{ message.tool_calls | tojson if message.tool_calls else '' }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)

# How a template refuses a chat.
REFUSALS = (TemplateError, TypeError, ValueError)

_OPEN_TAG = re.compile(r"<[^>\s]*\Z")

MARK = "XPOSMARK"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_MARKED_REPLY: Message = {"role": "assistant", "content": MARK}
_EMPTY_REPLY: Message = {"role": "assistant", "content": ""}
_CALL = {"id": "123456789", "type": "function", "function": {"name": MARK, "arguments": {"a": 1}}}
_MARKED_CALL = _EMPTY_REPLY | {"tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "tool_call_id": _CALL["id"], "name": MARK, "content": "RESULT"}


class ChatTemplate:
    """A tokenizer's chat template. `stop_tokens` are the tokens that end its replies, including EOS."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template or not tokenizer.eos_token:
            raise InputError(
                "Chats need a tokenizer with a chat_template and an eos_token. Set them, or choose another tokenizer."
            )
        self._tokenizer = tokenizer
        self._eos = tokenizer.eos_token
        self.control = ControlTokens(tokenizer)
        # Most templates want a call's arguments as a mapping. The others fail on one, or print it as Python does.
        self._wants_text = self._quotes_results = False
        if not (call := self._after_mark(_MARKED_CALL)) or "{'a': 1}" in call:
            self._wants_text = '{"a": 1}' in self._after_mark(with_arguments_as_text(_MARKED_CALL))
        self._quotes_results = '"RESULT"' in self._after_mark(_MARKED_CALL, _RESULT)
        ending = self._after_mark(_MARKED_REPLY).rstrip()
        going_on = self._after_mark(_MARKED_REPLY, _QUESTION)
        # After the last turn's own end, some templates add EOS, and some always ask for another reply.
        shared = [] if going_on.startswith(ending) else self._tags(ending[: common_characters(ending, going_on)])
        own_end = min(shared, key=lambda tag: tag not in special_tokens(tokenizer), default="")
        self._closing = ending.partition(own_end)[2] if own_end else ""
        of_call = {self._last_tag(self._after_mark(_MARKED_CALL))} & set(special_tokens(tokenizer))
        self.stop_tokens = tuple(dict.fromkeys(filter(None, [self._eos, self._last_tag(ending), *of_call])))

    def with_known_roles(self, chat: Chat) -> Chat:
        """A developer's message is a system message, unless the template knows that role. Many take only one."""
        if self.control.template_names("developer") or all(x["role"] != "developer" for x in chat.messages):
            return chat
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in chat.messages]
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        if len(leading) > 1:
            messages[: len(leading)] = [leading[0] | {"content": "\n\n".join(x["content"] for x in leading)}]
        merged = len(chat.messages) - len(messages)
        return chat._replace(messages=messages, prompt_length=max(chat.prompt_length - merged, 0))

    def escaped(self, chat: Chat) -> Chat:
        """Escape the chat's text, so that it spells no control token. Tokenize the result with `control.encode`."""
        messages = [self.control.escape_message(message) for message in chat.messages]
        return Chat(messages, self.control.escape(chat.tools), chat.prompt_length, self.control.escape(chat.options))

    def render(self, chat: Chat, messages: list[Message], as_prompt: bool = False) -> str:
        """Render messages with the chat's tools and options. Those options cannot replace the template."""
        messages = with_arguments_as_text(messages) if self._wants_text else messages
        if self._quotes_results:
            messages = [
                x | {"content": json.loads(x["content"])} if type(x["content"]) is JsonResult else x for x in messages
            ]
        fixed = {"tokenize": False, "add_generation_prompt": as_prompt, "chat_template": None}
        return self._tokenizer.apply_chat_template(messages, **{"tools": chat.tools} | (chat.options or {}) | fixed)

    def turn(self, chat: Chat, index: int) -> tuple[str, str] | None:
        """The prompt for a reply, and that reply with its end. `None` if the template shows nothing of the reply."""
        before = chat.messages[:index]
        reply = chat.messages[index]
        prompt = self.render(chat, before, as_prompt=True)
        text = self.render(chat, [*before, reply])
        content = reply["content"]
        start = common_characters(prompt, text)
        is_cut = not shows(squeezed(text[max(start - len(content), 0) :]), content)
        is_ignored = is_cut and MARK not in self.render(chat, [*before, reply | {"content": MARK}])
        with suppress(*REFUSALS):  # Some templates take no empty reply.
            if (is_ignored or not content.strip()) and text == self.render(chat, [*before, _EMPTY_REPLY]):
                return None
        written = self._reply_apart(chat, index, is_cut) if is_cut or start < len(prompt) else text[start:]
        written = self._trimmed(written)
        return prompt, written if written.endswith(self.stop_tokens) else written + self._eos

    def _reply_apart(self, chat: Chat, index: int, is_cut: bool) -> str:
        """Return a reply's text where the rendered chat does not extend its own prompt.

        Only the text that follows the previous message is compared.
        """
        *earlier, last, reply = chat.messages[: index + 1]
        before = [*earlier, last | {"content": f"{last['content']}{MARK}0"}]

        def rest(*more: Message) -> str:
            return self.render(chat, before + list(more), as_prompt=not more).rpartition(f"{MARK}0")[2]

        def whole(content: str, fields: Message) -> str:
            """A template that cuts a reply, as some cut its reasoning, still shows where the whole belongs."""
            return rest(fields | {"content": content and MARK}).replace(MARK, content)

        # The first wording that goes on from the prompt. The last is for a prompt that has closed the reasoning.
        prompt = rest()
        content = reply["content"]
        bare = {field: value for field, value in reply.items() if field in ("role", "tool_calls")}
        text = whole(content, reply)
        for wording in (text if is_cut else rest(reply), text, whole(content.lstrip(), reply), whole(content, bare)):
            if wording.startswith(prompt.rstrip()):
                return wording[common_characters(prompt, wording) :]
        header = text[: common_characters(rest(_MARKED_REPLY).partition(MARK)[0], text)]
        return text.removeprefix(_OPEN_TAG.sub("", header))

    def _trimmed(self, text: str) -> str:
        return text.rstrip().removesuffix(self._closing)

    def _after_mark(self, *messages: Message) -> str:
        with suppress(*REFUSALS):
            text = self.render(Chat([], None, 0), [_QUESTION, *messages], as_prompt=len(messages) > 1)
            return text.partition(MARK)[2]
        return ""

    def _tags(self, text: str) -> list[str]:
        """Return the tokens of `text` that are tags, and do not occur in ordinary words."""
        tokens = self._tokenizer.convert_ids_to_tokens(encode(self._tokenizer, [text], special=True)[0])
        added = self._tokenizer.get_added_vocab()
        return [x for x in tokens if x.strip() and x in text and (x in added or re.fullmatch(r"<\D.*>|\[.+\]", x))]

    def _last_tag(self, ending: str) -> str | None:
        return next(filter(self._trimmed(ending).endswith, reversed(self._tags(ending))), None)


def ensure_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        logger.warning("The tokenizer has no chat template, so it gets a plain one, with User: and Assistant:.")
        tokenizer.chat_template = PLAIN_TEMPLATE


def squeezed(text: str) -> str:
    return "".join(text.split())


def shows(squeezed_text: str, part: str) -> bool:
    """Whether `part` appears in the rendered text, allowing for changed whitespace and for JSON escapes."""
    spellings = part, *(json.dumps(part, ensure_ascii=escapes)[1:-1] for escapes in (False, True))
    return any(squeezed(spelling) in squeezed_text for spelling in spellings)
