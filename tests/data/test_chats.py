"""Chats are read from every format, rendered by the template, and learnt only where the assistant speaks."""

import copy
import json
import random

import datasets
import pandas
import pytest
import torch
from helpers import sentences, write
from transformers import AutoTokenizer

from xpos_hf.data import Corpus, collate_rows, hold_out, load_documents, pack_documents
from xpos_hf.data.parts import parts_of
from xpos_hf.errors import InputError
from xpos_hf.evaluation import leading_tokens
from xpos_hf.text.templates import PLAIN_TEMPLATE


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CHAT = [{"role": "system", "content": "a mat"}, *turns("the cat", "the cat", "who ran", "a dog ran")]
LOOP = "{% for m in messages %}<|start|>{{ m.role }}\nBODY\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHATML = LOOP.replace("BODY", "{{ m.content }}<|end|>") + PROMPT
TAGGED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}"
TAGGED = LOOP.replace("BODY", TAGGED + "{{ m.content }}<|end|>{% endif %}") + PROMPT


@pytest.fixture
def templated(tokenizer):
    def make(template=CHATML):
        result = copy.deepcopy(tokenizer)
        result.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
        result.chat_template = template
        return result

    return make


def texts_and_targets(rows, tokenizer, length=400, **options):
    """Of each document, with a bar after each run of targets."""
    packed, found = pack_documents(rows, tokenizer, length, **options), []
    batch = collate_rows(list(packed)) | {"position_ids": torch.tensor(packed[:]["position_ids"])}  # 0 in all filler.
    for token, position, label in zip(*(batch[name].flatten().tolist() for name in batch), strict=True):
        found += [([], [])] * (position == 0)
        found[-1][0].append(token)
        found[-1][1].append(tokenizer.decode([label]) if label >= 0 else "\0")
    runs = ([run for run in "".join(labels).split("\0") if run] for _, labels in found)
    return [(tokenizer.decode(ids), run) for (ids, _), run in zip(found, runs, strict=True) if len(ids) > 1]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (CHATML, "<|end|>"),
        (TAGGED, "<|end|>"),
        (PLAIN_TEMPLATE, "<|endoftext|>"),
        (
            "{% for m in messages %}{{ m.content + eos_token if m.role == 'assistant' else '[INST] ' + m.content + "
            "'[/INST]' }}{% endfor %}",
            "<|endoftext|>",
        ),
    ],
)
def test_only_the_assistants_turns_and_their_endings_are_targets(templated, template, ending):
    tokenizer = templated(template)
    [(text, targets)] = texts_and_targets([{"messages": CHAT}], tokenizer)
    assert text == tokenizer.apply_chat_template(CHAT, tokenize=False).rstrip()
    assert targets == [f"the cat{ending}", f"a dog ran{ending}"]


def test_the_targets_are_those_of_generation_tags(templated):
    stock = templated(TAGGED).apply_chat_template(CHAT, return_dict=True, return_assistant_tokens_mask=True)
    [row] = pack_documents([{"messages": CHAT}], templated(TAGGED), len(stock["input_ids"]))
    assert row["input_ids"] == stock["input_ids"]
    assert [int(label >= 0) for label in row["labels"]] == stock["assistant_masks"]


def test_a_template_that_adds_eos_only_at_the_end(templated):
    tokenizer = templated(CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"))
    [(_, targets)] = texts_and_targets([{"messages": CHAT}], tokenizer)
    assert targets == ["the cat<|end|>", "a dog ran<|end|>"]


def test_a_template_without_an_ending_still_teaches_to_stop(templated):
    tokenizer = templated(CHATML.replace("<|end|>", ""))
    learnt = [targets for _, targets in texts_and_targets([{"messages": CHAT}], tokenizer)]
    assert learnt == [["the cat<|endoftext|>"], ["a dog ran<|endoftext|>"]]


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_own_prompt(templated):
    tokenizer = templated(CHATML.replace("m.content", "m.content if loop.last else m.content.split('~')[-1]"))
    first, second = texts_and_targets([{"messages": turns("who", "hm~a cat", "and", "so~a dog")}], tokenizer)
    assert (first[1], second[1]) == (["hm~a cat<|end|>"], ["so~a dog<|end|>"])
    assert "hm~" not in second[0]


def test_the_assistants_turns_in_a_prompt_are_not_learnt(templated):
    [(_, targets)] = texts_and_targets([{"prompt": CHAT[:-1], "completion": CHAT[-1:]}], templated())
    assert targets == ["a dog ran<|end|>"]


@pytest.mark.download
def test_a_real_template_without_tags():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "{% generation" not in tokenizer.chat_template
    [(text, targets)] = texts_and_targets([{"messages": CHAT[1:]}], tokenizer)
    assert text + "\n" == tokenizer.apply_chat_template(CHAT[1:], tokenize=False)
    assert targets == ["the cat<|im_end|>", "a dog ran<|im_end|>"]


def test_chats_that_fit_stay_whole(templated, caplog):
    chats = [turns("who", text) for words in range(1, 30) for text in sentences(4, words, seed=words)]
    random.Random(0).shuffle(chats)
    tokenizer, rows = templated(), [{"messages": chat} for chat in chats]
    expected = [tokenizer.apply_chat_template(chat, tokenize=False).rstrip() for chat in chats]
    assert sorted(text for text, _ in texts_and_targets(rows, tokenizer, 128)) == sorted(expected)
    assert (torch.tensor(pack_documents(rows, tokenizer, 128)[:]["position_ids"]) > 0).float().mean() > 0.85
    assert "WARNING" not in caplog.text


def test_a_reply_whose_prompt_was_cut_is_not_learnt(templated, caplog):
    long, tokenizer = sentences(1, 60)[0], templated()
    rows = [{"messages": turns(long, "a dog")}, {"messages": turns("who", "the cat", long, "a mat")}]
    with pytest.raises(InputError, match=r"2 chat\(s\), or their ends, that do not fit a row of 48"):
        pack_documents(rows, tokenizer, 48)
    assert [targets for _, targets in texts_and_targets(rows, tokenizer, 48, max_left_out=1)] == [["the cat<|end|>"]]
    with pytest.raises(InputError, match="No chat has a reply within a row"):
        pack_documents(rows[:1], tokenizer, 48, max_left_out=1)


def test_chats_that_teach_nothing_are_skipped_and_counted(templated, caplog):
    tokenizer = templated("{{ raise_exception('No system role') if messages[0].role == 'system' else '' }}" + CHATML)
    rows = [{"messages": chat} for chat in (CHAT, turns("who"), turns("who", "a cat"))]
    with pytest.raises(InputError, match="of the chats would be left out"):
        pack_documents(rows, tokenizer, 64)
    assert len(texts_and_targets(rows + rows[2:] * 999, tokenizer)) == 1000
    assert "1 chat(s) that the template refuses (No system role" in caplog.text
    assert "1 chat(s) that have no reply" in caplog.text
    with pytest.raises(InputError, match="nothing to learn"):
        pack_documents(rows[:2], tokenizer, 64)


PAIRS = [("Who, pray,\nwas } { it, then, my dear, or not?", "The cat"), ("2 + 2", "4")]
SHAPES = {
    "messages": [{"id": "a", "prompt": pair[0], "messages": turns(*pair)} for pair in PAIRS],
    "no text": [{"text": None, "messages": turns(*pair)} for pair in PAIRS],
    "only messages": [{"Messages": turns(*pair)} for pair in PAIRS],
    "pairs": [{"Prompt": prompt, "Completion": completion} for prompt, completion in PAIRS],
    "pairs of messages": [{"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]} for pair in PAIRS],
    "sharegpt": [{"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]} for q, a in PAIRS],
    "pieces": [{"messages": turns(*([{"type": "text", "text": text}] for text in pair))} for pair in PAIRS],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.csv", "semicolons.csv", "by-column.json"])
def test_every_shape_in_every_format(tmp_path, shape, name):
    frame, file = pandas.DataFrame(SHAPES[shape]), tmp_path / name
    if name.endswith("csv"):
        file.write_text("My chats\n\n" + frame.to_csv(index=False, sep="," if name == "a.csv" else ";"))
    elif name == "by-column.json":
        frame.to_json(file)
    elif name.endswith("parquet"):
        frame.to_parquet(file)
    else:
        frame.to_json(file, orient="records", lines=name == "a.jsonl")
    assert [part["chat"].messages for part in Corpus.open(file)] == [turns(*pair) for pair in PAIRS]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("column", [None, "messages"])
def test_tools_and_their_calls_reach_the_template_as_written(tmp_path, name, column):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    row = {"messages": [*turns("who"), call], "tools": [{"name": "add", "most": 2}]}
    table = datasets.Dataset.from_list([row])
    table.to_parquet(tmp_path / name) if name == "a.parquet" else write(tmp_path, {name: json.dumps(row)})
    [part] = Corpus.open(tmp_path / name, text_column=column)
    assert (part["chat"].messages, part["chat"].tools) == (row["messages"], row["tools"])


def test_a_column_of_text_comes_first_unless_the_chats_are_named(tmp_path):
    write(tmp_path, {"a.jsonl": json.dumps({"text": "rendered", "messages": CHAT, "chosen": CHAT[:3]})})
    assert list(Corpus.open(tmp_path)) == [{"text": "rendered", "continues": False}]
    assert [part["chat"].messages for part in Corpus.open(tmp_path, text_column="chosen")] == [CHAT[:3]]
    write(tmp_path, {"sms.csv": "messages\n[urgent] call me\nSee you\n"})
    assert [part["text"] for part in Corpus.open(tmp_path / "sms.csv")] == ["[urgent] call me", "See you"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ("hello", "must be a list of messages"),
        ([{"role": "user"}], 'a "role" and a "content"'),
        (turns([{"type": "image"}]), "must be text"),
        (turns("\ud800"), "surrogate"),
        (turns(*"a" * 2001), "more than 2,000 messages"),
    ],
)
def test_a_broken_chat_is_refused_with_its_line(tmp_path, messages, complaint):
    write(tmp_path, {"a.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in (CHAT, messages))})
    with pytest.raises(InputError, match=f"a.jsonl: line 2: .*{complaint}"):
        list(Corpus.open(tmp_path))


def test_chats_are_held_out_whole():
    chats = [turns("who", "a" * 999), turns("who", "b")]
    for fraction in (0.01, 0.5):
        sides = hold_out([{"messages": chat} for chat in chats], fraction)
        assert [[part["chat"].messages for part in side] for side in sides] == [chats[:1], chats[1:]]


def test_chats_never_pass_for_plain_text(tmp_path, templated):
    write(tmp_path, {"a.jsonl": json.dumps({"messages": CHAT})})
    with pytest.raises(InputError, match=r"Corpus\.open"):
        load_documents(tmp_path)
    with pytest.raises(InputError, match="need plain text"):
        leading_tokens(Corpus.open(tmp_path), templated(), 4)
    for rows in (["a cat", {"messages": CHAT}], [{"messages": CHAT}, "a cat"]):
        with pytest.raises(InputError, match="both chats and plain text"):
            pack_documents(rows, templated(), 16)


def test_a_csv_file_that_datasets_wrote(tmp_path):
    chats = [turns("it's } {", "a"), CHAT]
    datasets.Dataset.from_dict({"messages": chats}).to_csv(tmp_path / "a.csv")
    assert [part["chat"].messages for part in Corpus.open(tmp_path)] == chats
    with pytest.raises(InputError, match="cannot read the messages"):
        list(Corpus.open(write(tmp_path, {"a.csv": "id,messages\n1,\"[{'role': 'user', 'con\""})))


def test_a_number_is_a_completion(tmp_path):
    pandas.DataFrame({"prompt": ["1 - 1"], "completion": [0]}).to_parquet(tmp_path / "a.parquet")
    assert [part["chat"].messages for part in Corpus.open(tmp_path)] == [turns("1 - 1", "0")]


def test_a_list_of_posts_under_messages_is_text(tmp_path):
    write(
        tmp_path, {"a.json": json.dumps({"messages": [{"from": "Ann", "text": "one"}, {"from": "Bo", "text": "two"}]})}
    )
    assert [part["text"] for part in Corpus.open(tmp_path)] == ["one", "two"]


def test_a_system_column_weights_empty_replies_and_tool_calls(templated):
    chat = turns("a", "wrong", "b", "", "c", None)
    chat[1]["weight"], chat[5]["tool_calls"] = 0, [{"name": "add"}]
    [(text, targets)] = texts_and_targets(
        [{"system": "a mat", "messages": chat, "tools": [{"a": 1}]}], templated(PLAIN_TEMPLATE)
    )
    assert text.startswith('Tools:\n[{"a": 1}]\n\nSystem:\na mat\n\nUser:\na\n\nAssistant:\nwrong')
    assert targets == ['[{"name": "add"}]<|endoftext|>']


ARGUMENTS = {"port": "Brést", "day": None, "height": 1.5}
FUNCTION = {"name": "tide", "parameters": {"properties": {"day": {"type": "string", "default": None}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALLED = {"name": "tide", "arguments": json.dumps(ARGUMENTS)}


def with_call(call, result):
    return [*turns("who"), {"role": "assistant", "content": None} | call, result]


WITH_TOOLS = {
    "openai": {
        "tools": json.dumps([TOOL]),
        "messages": with_call(
            {"tool_calls": [{"type": "function", "function": CALLED}]}, {"role": "tool", "content": "[4]"}
        ),
    },
    "openai's functions": {
        "functions": json.dumps([FUNCTION]),
        "messages": with_call({"function_call": CALLED}, {"role": "function", "content": "[4]"}),
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "who"},
            {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": ARGUMENTS})},
            {"from": "observation", "value": "[4]"},
        ],
    },
    "trl": {
        "tools": [TOOL],
        "messages": with_call(
            {"tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}]},
            {"role": "tool", "content": [4]},
        ),
    },
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("shape", WITH_TOOLS)
def test_calls_and_results_from_each_format(tmp_path, shape, name):
    row = WITH_TOOLS[shape]
    if name == "a.parquet":
        features = datasets.Features(dict.fromkeys(row, datasets.List(datasets.Json()))) if shape == "trl" else None
        datasets.Dataset.from_list([row], features).to_parquet(tmp_path / name)
    else:
        write(tmp_path, {name: json.dumps(row) if name == "a.jsonl" else pandas.DataFrame([row]).to_csv()})
    [part] = Corpus.open(tmp_path / name)
    call = {"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
    assert part["chat"].tools == [TOOL]
    assert part["chat"].messages == with_call({"content": "", "tool_calls": [call]}, {"role": "tool", "content": "[4]"})


def test_the_nulls_that_arrow_adds_are_no_arguments(tmp_path):
    calls = [{"function": {"name": "add", "arguments": {name: 1}}} for name in "ab"]
    table = datasets.Dataset.from_list([{"messages": with_call({"tool_calls": [x]}, CHAT[1])} for x in calls])
    table.to_parquet(tmp_path / "a.parquet")
    for documents in (table, Corpus.open(tmp_path)):
        assert [part["chat"].messages[1]["tool_calls"] for part in parts_of(documents)] == [[x] for x in calls]


def test_trls_preferences(tmp_path, templated, caplog):
    write(tmp_path, {"a.jsonl": json.dumps({"prompt": CHAT[:-1], "chosen": CHAT[-1:], "rejected": CHAT[2:3]})})
    [(_, targets)] = texts_and_targets(Corpus.open(tmp_path, text_column="chosen"), templated())
    assert targets == ["a dog ran<|end|>"]
    rows = [{"prompt": "who", "completion": text, "label": text == "good"} for text in ("good", "bad")]
    assert [targets for _, targets in texts_and_targets(rows, templated())] == [["good<|end|>"]]
    assert "Skipped 1 chat(s) that have a label of false" in caplog.text


def test_columns_that_only_share_a_name_with_a_chats_change_nothing():
    row = {"prompt": "who", "completion": "a cat"}
    assert list(parts_of([row | {"tools": "none", "functions": ["main"], "label": "poetry"}])) == list(parts_of([row]))


def test_a_sharegpt_call_may_follow_its_reasoning():
    row = {"conversations": [{"from": "function_call", "value": '<think>hm</think>\n{"name": "tide"}'}]}
    [[message]] = (part["chat"].messages for part in parts_of([row]))
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == ("<think>hm</think>", "tide")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize(
    "text", ['[{"from": "Alice", "to": "Bob", "value": 30}]', json.dumps(turns("a", "b")), '[{"role": "cook"}] and so']
)
def test_a_string_is_text_however_it_looks(tmp_path, name, text):
    def read(row, **options):
        frame, file = pandas.DataFrame([row]), tmp_path / name
        writers = {"a.csv": frame.to_csv, "a.parquet": frame.to_parquet}
        writers.get(name, lambda file: frame.to_json(file, orient="records", lines=True))(file)
        [part] = Corpus.open(file, **options)
        return part["chat"].messages if "chat" in part else part["text"]

    assert read({"text": text}) == read({"text": text}, text_column="Text") == text
    assert read({"prompt": "who", "completion": text}) == turns("who", text)
    assert read({"prompt": "who", "completion": "b", "system": text})[0] == {"role": "system", "content": text}
    if name != "a.csv" or "user" not in text:  # A CSV file has no other way to hold a list.
        assert read({"prompt": text, "completion": text}) == turns(text, text)
        assert read({"id": "a", "body": text}, text_column="body") == text


@pytest.mark.parametrize(("name", "no"), [("label", "false"), ("Label", "FALSE"), ("LABEL", " False")])
def test_a_label_of_false_counts_in_any_letter_case(templated, tmp_path, name, no):
    write(tmp_path, {"a.csv": f"prompt,completion,{name}\nwho,a dog,{no}\nwho,the cat,TRUE\n"})
    assert [targets for _, targets in texts_and_targets(Corpus.open(tmp_path), templated())] == [["the cat<|end|>"]]
