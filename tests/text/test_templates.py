"""For each reply, the model is trained on the prompt that `generate()` would get, then that reply and its end."""

import copy
import json
from typing import NamedTuple

import pytest
from helpers import spaced_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from xpos_hf.data import pack_documents
from xpos_hf.data.chat_cells import chat_of
from xpos_hf.data.left_out import LeftOut
from xpos_hf.data.packing.chat_targets import tokenize_chats
from xpos_hf.errors import InputError
from xpos_hf.text.templates import PLAIN_TEMPLATE, ChatTemplate

EOS = "<|endoftext|>"
OPEN = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}ARGUMENTS{% endfor %}"
TOOLS = "{% if tools %}<s>tools\n{{ tools | tojson }}<end>\n{% endif %}"


def loop(body, messages="messages"):
    return "{% for m in " + messages + " %}<s>{{ m.role }}\n" + body + "{{ '\\n' }}{% endfor %}"


def with_calls(arguments="{{ c.function.arguments | tojson }}", content="{{ m.content }}"):
    return content + CALLS.replace("ARGUMENTS", arguments) + "<end>"


class Kind(NamedTuple):
    template: str
    end: str = "<end>"
    before: str = ""  # What the reply starts with, after the prompt.
    has_tools: bool = True


THINKS = "<think>\n"
CUT = "{{ m.content.split('</think>')[-1] }}"
KINDS = {
    "an end that is not EOS": Kind(TOOLS + loop(with_calls()) + OPEN),
    "joins the arguments": Kind(TOOLS + loop(with_calls("{{ '' + c.function.arguments + '' }}")) + OPEN),
    "prints the arguments": Kind(TOOLS + loop(with_calls("{{ c.function.arguments }}")) + OPEN),
    "closes the chat": Kind(loop(with_calls()) + OPEN.replace("{% endif", "{% else %}{{ eos_token }}{% endif")),
    "always asks for a reply": Kind(loop(with_calls()) + "<s>assistant{{ '\\n' }}"),
    "closes the reasoning": Kind(
        loop(
            with_calls(
                content="{{ '</think>' if m.role == 'assistant' and '<think>' not in m.content }}{{ m.content }}"
            )
        )
        + OPEN.replace("\n", "\n</think>")
    ),
    "takes no empty reply": Kind(
        loop("{{ raise_exception('Empty') if not (m.content or m.tool_calls) }}" + with_calls()) + OPEN
    ),
    "no end": Kind(loop(with_calls().replace("<end>", "")) + OPEN, EOS),
    "ignores roles": Kind(loop(with_calls(), "messages if m.role in ['user', 'assistant']") + OPEN),
    "drops earlier reasoning": Kind(
        loop(with_calls(content="{{ m.content if loop.last else m.content.split('</think>')[-1] }}")) + OPEN
    ),
    "drops all reasoning": Kind(loop(with_calls(content=CUT)) + OPEN),
    "opens the reasoning": Kind(loop(with_calls(content=CUT)) + OPEN.replace("\n", f"\n{THINKS}")),
    "another header in prompts": Kind(loop(with_calls()) + OPEN.replace("assistant\n", "answer now\n")),
    "a space ends the prompt": Kind((loop(with_calls()) + OPEN).replace("}}\n", "}}: ").replace("t\n", "t: ")),
    "a moving system prompt": Kind(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}[Q]{{ messages[0].content + '|' if loop.last and messages[0].role == 'system' else '' }}"
        "{{ m.content }}[/Q]{% endif %}{% endfor %}",
        EOS,
        " ",
        has_tools=False,
    ),
    "a system prompt after the question": Kind(
        loop(with_calls(), "messages if m.role != 'system'")
        + OPEN.replace("<s>", "{{ messages[0].content if messages[0].role == 'system' else '' }}<s>")
    ),
    "moving tools": Kind(loop("{{ tools | tojson if loop.last and m.role == 'user' else '' }}" + with_calls()) + OPEN),
    "plain": Kind(PLAIN_TEMPLATE, EOS, has_tools=False),
}


def templated(tokenizer, template):
    result = copy.deepcopy(tokenizer)
    result.add_special_tokens({"extra_special_tokens": ["<s>", "<end>", "<more>"], "eos_token": EOS})
    result.chat_template = template
    return result


def replies_in(row, tokenizer, left_out=None):
    """The tokens before each run of targets, and the run."""
    for tokens, is_target in tokenize_chats([chat_of(row, "messages")], tokenizer, left_out or LeftOut()):
        borders = [at for at, pair in enumerate(zip([False, *is_target], [*is_target, False])) if pair[0] != pair[1]]  # noqa: B905
        yield from (
            (tokens[:start], tokens[start:stop]) for start, stop in zip(borders[::2], borders[1::2], strict=True)
        )


WORDS = st.lists(st.sampled_from(["the", "cat", "café", "<table>", "12", "\n\nand"]), max_size=70).map(" ".join)
TEXTS = st.builds("{} {} mat".format, st.sampled_from(["the", "<table>", "Twelve."]), WORDS)
REPLIES = st.one_of(TEXTS, st.builds((THINKS + "{}</think>{}").format, TEXTS, TEXTS))
TURNS = st.lists(
    st.tuples(TEXTS, REPLIES, st.sampled_from([None, {}, {"port": "Brést", "n": None}])), min_size=1, max_size=3
)


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_the_rule(tokenizer, name, spaced):
    kind = KINDS[name]
    tokenizer = templated(spaced_tokenizer() if spaced else tokenizer, kind.template)

    @settings(max_examples=8)
    @given(st.booleans(), TURNS)
    def check(has_system, turns):
        messages, expected = [{"role": "system", "content": "a dog"}] * has_system, []
        saved, tools = list(messages), [{"type": "function", "function": {"name": "tide"}}]

        def add(role, content, arguments=None):
            message, written = {"role": role, "content": content}, content
            if role == "assistant":
                if arguments is not None:
                    written += f"<call>tide{json.dumps(arguments, ensure_ascii=False)}"
                written = written.removeprefix(THINKS * (name == "opens the reasoning"))
                prompt = saved if "the arguments" in name else chat_of({"messages": saved}, "messages").messages
                ids = tokenizer.apply_chat_template(prompt, tools=tools, add_generation_prompt=True).input_ids
                expected.append((ids, kind.before + written + kind.end))
            call = {
                "type": "function",
                "function": {"name": "tide", "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            saved.append(message | ({} if arguments is None else {"tool_calls": [call]}))

        for question, reply, arguments in turns:
            add("user", question)
            if arguments is not None and kind.has_tools:
                add("assistant", "", arguments)
                add("tool", "high")
            add("assistant", reply)

        found = list(replies_in({"messages": saved, "tools": tools}, tokenizer))
        assert [prompt for prompt, _ in found] == [prompt for prompt, _ in expected]
        for (prompt, reply), (_, text) in zip(found, expected, strict=True):
            written = tokenizer.decode(prompt + reply).removeprefix(tokenizer.decode(prompt))
            assert written.replace(" <end>", "<end>").lstrip(" " * spaced) == text.lstrip(" " * spaced)
            assert tokenizer.convert_ids_to_tokens(reply[-1]) in ChatTemplate(tokenizer).stop_tokens

    check()


def chat(*texts, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | fields]


@pytest.mark.parametrize("space", ["", " ", "\n"])
def test_reasoning_is_learnt_once_after_a_prompt_that_opens_it(tokenizer, space):
    tokenizer = templated(tokenizer, KINDS["opens the reasoning"].template)
    [(prompt, reply)] = replies_in({"messages": chat("who", f"{space}<think>3 × 4</think>Twelve.")}, tokenizer)
    assert tokenizer.decode(prompt).endswith(f"assistant\n{THINKS}")
    assert tokenizer.decode(reply) == "3 × 4</think>Twelve.<end>"


@pytest.mark.parametrize(("name", "count"), [("an end that is not EOS", 1), ("closes the chat", 1), ("no end", 3)])
def test_replies_share_an_example_where_they_can(tokenizer, name, count):
    row = {"messages": chat("who", "a cat", "and", "a dog", "and", "a mat")}
    assert (
        len(list(tokenize_chats([chat_of(row, "messages")], templated(tokenizer, KINDS[name].template), LeftOut())))
        == count
    )


@pytest.mark.parametrize(
    ("ending", "stops"),
    [
        ("<end>", [EOS, "<end>"]),
        ("{{ eos_token }}", [EOS]),
        ("<more>{{ eos_token }}", [EOS]),
        (" [the end].", [EOS]),
        ("{{ m.tool_calls[0].function.name + '<more>' if m.tool_calls else '<end>' }}", [EOS, "<end>", "<more>"]),
    ],
)
def test_the_tokens_that_end_a_reply(tokenizer, ending, stops):
    assert list(ChatTemplate(templated(tokenizer, loop("{{ m.content }}" + ending) + OPEN)).stop_tokens) == stops


CALL = {"type": "function", "id": "call_1", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "tide"}}],
    "messages": [
        {"role": "system", "content": "the"},
        *chat("the tide in Brest", "", tool_calls=[CALL, CALL]),
        {"role": "tool", "content": "12", "name": "tide", "tool_call_id": "call_1"},
        {"role": "assistant", "content": "At 12.", "weight": 1},
    ],
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("template", "row", "parts"),
    [
        (TOOLS + loop(with_calls()), WITH_TOOLS, None),
        (PLAIN_TEMPLATE, WITH_TOOLS, None),
        (loop(with_calls()), WITH_TOOLS, "40 tool definition(s)."),
        (TOOLS + loop("{{ m.content }}<end>"), WITH_TOOLS, "80 tool call(s)."),
        (TOOLS + loop(with_calls()).replace("or []", "and m.tool_calls[:1] or []"), WITH_TOOLS, "40 tool call(s)."),
        (TOOLS + KINDS["ignores roles"].template, WITH_TOOLS, "40 system message(s), 40 tool message(s)."),
        (loop(with_calls()), {"messages": chat("a", "b", reasoning_content="b")}, "40 'reasoning_content' field(s)."),
        (
            loop(with_calls(content="{{ m.content.replace('the', '') }}")),
            {"messages": chat("the cat", "a")},
            "40 user message(s).",
        ),
        (KINDS["opens the reasoning"].template, {"messages": chat("a", "<think>b</think>c", "d", "e")}, None),
        (KINDS["a moving system prompt"].template, {"system": "a mat", "messages": chat("a", "b", "c", "d")}, None),
        (loop("{{ m.content | tojson }}<end>"), {"messages": chat('"a"\nb', 'c"')}, None),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_a_template_leaves_out_is_counted_before_any_row_is_used(
    tokenizer, caplog, template, row, parts, streaming
):
    tokenizer = templated(tokenizer, template if "add_generation_prompt" in template else template + OPEN)
    pack_documents([row] * 40, tokenizer, 1024, streaming=streaming, max_left_out=1 if parts else 0)
    warnings = {record.message for record in caplog.records if record.levelname == "WARNING"}
    kinds = parts.rstrip(".").split(", ") if parts else []
    assert warnings == {f"Skipped {kind} that the template leaves out or cuts." for kind in kinds}
    if parts:
        with pytest.raises(InputError, match=r"would be left out.*--max-left-out"):
            pack_documents([row] * 40, tokenizer, 1024, streaming=streaming)


def test_a_call_that_the_template_ignores_does_not_teach_an_empty_reply(tokenizer):
    tokenizer = templated(tokenizer, loop("{{ m.content }}<end>") + OPEN)
    assert [tokenizer.decode(reply) for _, reply in replies_in(WITH_TOOLS, tokenizer)] == ["At 12.<end>"]


def test_a_row_may_set_the_templates_variables_but_bring_no_template(tokenizer):
    tokenizer = templated(tokenizer, "{{ mood }}" + loop(with_calls()) + OPEN)
    row = {"messages": chat("a", "b"), "chat_template_kwargs": {"mood": "glad", "chat_template": "{{ 1 }}"}}
    [(prompt, _)] = replies_in(row, tokenizer)
    assert tokenizer.decode(prompt).startswith("glad<s>user")


def test_reasoning_is_counted_and_no_answer_after_a_prompt_that_closes_it(tokenizer):
    body = "{{ '<think>' + (m.reasoning_content or '') + '</think>' if m.role == 'assistant' }}{{ m.content }}<end>"
    tokenizer = templated(tokenizer, loop(body) + OPEN.replace("\n", "\n<think></think>"))
    [(_, reply)] = replies_in(
        {"messages": chat("who", "Twelve.", reasoning_content="Add.")}, tokenizer, lost := LeftOut()
    )
    assert tokenizer.decode(reply) == "Twelve.<end>"
    assert lost.counts == {"'reasoning_content' field(s) that the template leaves out or cuts": 1}


@pytest.mark.parametrize("result", ["m.content", "m.content | tojson"])
def test_a_result_that_is_an_object_is_written_as_json_once(tokenizer, caplog, result):
    content = "{{ RESULT if m.role == 'tool' else m.content }}".replace("RESULT", result)
    tokenizer = templated(tokenizer, loop(with_calls(content=content)) + OPEN)
    messages = [*chat("who", "", tool_calls=[CALL]), {"role": "tool", "content": {"at": [4]}}, *chat("a", "b")]
    *_, (prompt, _) = replies_in({"messages": messages}, tokenizer)
    assert 'tool\n{"at": [4]}<end>' in tokenizer.decode(prompt)
    assert not caplog.text
