"""Without rereading, a conversation replies as `generate()` does on the whole history, and reads only what is new."""

import copy
import logging
import threading
import time

import helpers
import pytest
import torch
from helpers import CHAT_TEMPLATE, llama_twin, python, sentences, spaced_tokenizer, stored_bytes, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

from xpos_hf import XPosCache
from xpos_hf.chat import Conversation, conversation
from xpos_hf.chat.prompts import Prompts
from xpos_hf.errors import InputError

MESSAGES = sentences(8, words=9)
TEMPLATES = {
    "appending": CHAT_TEMPLATE,
    "plain": None,
    # As Qwen3's, which drops earlier reasoning, and may close it in the prompt.
    "shortens earlier replies": CHAT_TEMPLATE.replace(
        "message.content", "message.content[5:] if message.role == 'assistant' else message.content"
    ).replace("<a>", "<a>no thought "),
    # As Mistral's, which moves the system prompt to the last message.
    "moves the system prompt": "{% for m in messages[1:] %}[{{ messages[0].content * loop.last }}{{ m.content }}]"
    "{% endfor %}",
    "counts the turns at the top": "{{ messages | length }}" + CHAT_TEMPLATE,
}


def chat_pair(*args, **fields):
    model, tokenizer = helpers.chat_pair(*args, **fields)
    model.config.reread_tokens = 0
    return model, tokenizer


def expected_reply(model, tokenizer, chat, **options):
    """To the last message of the user."""
    messages, decode = chat.messages[:-1], lambda ids: tokenizer.decode(ids, skip_special_tokens=True)
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    else:
        ids = tokenizer("".join(message["content"] for message in messages), return_tensors="pt").input_ids
    options |= {"attention_mask": torch.ones_like(ids), "num_sink_tokens": chat.num_sink_tokens}
    whole = model.generate(ids, **options)[0]
    return decode(whole[ids.shape[1] :]) if tokenizer.chat_template else decode(whole).removeprefix(decode(ids[0]))


def count_reading(model):
    counts = []
    model.model.register_forward_pre_hook(lambda *x: counts.append(x[2]["input_ids"].shape[1]), with_kwargs=True)
    return counts


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["bytes", "spaced", "retention"])
def test_replies_are_those_of_generate_on_the_whole_history(tokenizer, template, kind):
    tokenizer, fields = spaced_tokenizer() if kind == "spaced" else tokenizer, {"retention_layers": [0]}
    model, tokenizer = chat_pair(tokenizer, TEMPLATES[template], **fields if kind == "retention" else {})
    chat = Conversation(model, tokenizer, "the cat sat")
    for turn, message in enumerate(MESSAGES):
        options = {"repetition_penalty": 3.0} if turn == 6 else {}
        reply = "".join(chat.stream(message)) if turn % 2 else chat.send(message, **options)
        assert reply == chat.messages[-1]["content"] == expected_reply(model, tokenizer, chat, **options)
        if turn == 3:
            assert chat.regenerate() == reply
        if turn == 4:
            assert [chat.undo() for _ in range(3)] == MESSAGES[4:1:-1]
    assert [message["content"] for message in chat.messages[1::2]] == MESSAGES[:2] + MESSAGES[5:]


@pytest.mark.parametrize("template", ["appending", "plain", "shortens earlier replies"])
@pytest.mark.parametrize("fields", [{}, {"retention_layers": [1]}, {"lookback_keys": 2}, {"global_layers": [0]}])
def test_a_late_turn_reads_only_its_own_tokens(tokenizer, template, fields):
    model, tokenizer = chat_pair(tokenizer, TEMPLATES[template], **fields)
    chat, counts, sizes = Conversation(model, tokenizer, "a dog"), count_reading(model), []
    for turn in range(20):
        counts.clear()
        chat.regenerate() if turn == 15 else chat.send(MESSAGES[0], replace=turn == 17)
        assert sum(counts) < (110 if turn == 17 else 80)
        sizes.append(stored_bytes(chat._prefix.cache))
    assert chat._prefix.cache.get_seq_length() > 350
    assert (len(set(sizes[8:])) == 1) == ("global_layers" not in fields)


def test_with_lookback_an_early_message_counts(tokenizer):
    def last_logits(first, **fields):
        (model, chat_tokenizer), logits = chat_pair(tokenizer, **fields), []
        chat = Conversation(model, chat_tokenizer, max_new_tokens=1, suppress_tokens=list(range(299)))
        model.lm_head.register_forward_hook(lambda *x: logits.append(x[2]))
        for message in (first, *MESSAGES):
            chat.send(message)
        return logits[-1]

    assert last_logits("xyzxyz").equal(last_logits("zzyyxx"))
    assert not last_logits("xyzxyz", lookback_keys=32).allclose(last_logits("zzyyxx", lookback_keys=32))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["a", " ", "the", "\n", "猫", "<s>", "café "]), st.integers(1, 400))))
def test_tokenizing_only_the_end_gives_the_whole_texts_tokens(tokenizer, runs):
    for each in (tokenizer, spaced_tokenizer()):
        prompts, messages = Prompts(each, {}), [{"content": "a cat " * 60}]
        for text, count in runs:
            messages = [*messages[: -1 if count % 3 == 0 and len(messages) > 1 else None], {"content": text * count}]
            whole = "".join(x["content"] for x in messages)
            tokens = prompts.tokens_of(messages).tolist()
            assert tokens == Prompts(each, {}).tokens_of(messages).tolist()
            assert each.decode(tokens, skip_special_tokens=True) == whole
            assert "<s>" in whole or tokens == each(whole).input_ids


def test_the_system_prompt_is_pinned_and_a_long_one_gets_a_warning(tokenizer, caplog):
    model, tokenizer = chat_pair(tokenizer, num_sink_tokens=4)
    pinned = len(tokenizer("<s>the cat sat<|endoftext|>\n<u>").input_ids)
    assert Conversation(model, tokenizer, "the cat sat").num_sink_tokens == pinned > 4
    assert Conversation(model, tokenizer).num_sink_tokens == 4
    with_default = {"chat_template": "<s>the cat sat<|endoftext|>\n\n" + CHAT_TEMPLATE}
    assert Conversation(model, tokenizer, template_options=with_default).num_sink_tokens >= pinned
    assert not caplog.records
    with caplog.at_level(logging.WARNING):
        assert Conversation(model, tokenizer, "the cat sat " * 20, reread_tokens=8).num_sink_tokens == 32
    assert "the rest is searched" in caplog.text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("call", [1, 2, 7])
def test_an_interrupt_leaves_it_usable(tokenizer, call, streams):
    model, tokenizer = chat_pair(tokenizer)
    chat, calls = Conversation(model, tokenizer, "a mat"), []
    chat.send(MESSAGES[0])

    def interrupt(*_):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        list(chat.stream(MESSAGES[1] * 3)) if streams else chat.send(MESSAGES[1] * 3)
    assert len(chat.messages) == (5 if call == 7 else 3)
    assert chat.send(MESSAGES[2]) == expected_reply(model, tokenizer, chat)


@pytest.mark.parametrize("is_kept", [False, True])
def test_leaving_a_stream_ends_the_reply_there(tokenizer, is_kept):
    model, tokenizer = chat_pair(tokenizer)
    chat, threads = Conversation(model, tokenizer), threading.active_count()
    stream = chat.stream(MESSAGES[0], max_new_tokens=10**6)
    start = next(stream) + next(stream)
    if not is_kept:
        del stream
        assert threading.active_count() == threads
    assert chat.send(MESSAGES[1]) == expected_reply(model, tokenizer, chat)
    assert chat.messages[1]["content"] == start


@pytest.mark.parametrize("fields", [{}, {"lookback_keys": 2}, {"retention_layers": [0]}, {"global_layers": [0]}])
def test_a_loaded_conversation_goes_on_without_reading_again(tokenizer, tmp_path, fields):
    model, tokenizer = chat_pair(tokenizer, **fields)
    chat = Conversation(model, tokenizer, "a café", template_options={"unused": [1]})
    for message in MESSAGES:
        chat.send(message)
    chat.save(tmp_path / "chat")
    counts, loaded = count_reading(model), Conversation.load(tmp_path / "chat", model, tokenizer)
    assert (loaded.messages, loaded.num_sink_tokens) == (chat.messages, chat.num_sink_tokens)
    reply, read = loaded.send("a dog"), sum(counts)
    assert reply == chat.send("a dog")
    assert read < 70


def test_another_model_reads_the_transcript_afresh(tokenizer, tmp_path, caplog):
    (model, tokenizer), (other, _) = chat_pair(tokenizer), chat_pair(tokenizer, seed=1)
    chat = Conversation(model, tokenizer, "a cat")
    chat.send(MESSAGES[0] * 5)
    chat.save(tmp_path / "chat")
    loaded = Conversation.load(tmp_path / "chat", other, tokenizer)
    assert "another model" in caplog.text
    assert loaded.send("a dog") == expected_reply(other, tokenizer, loaded)


@pytest.mark.slow
def test_it_loads_in_another_process(tokenizer, tmp_path):
    model, tokenizer = chat_pair(tokenizer)
    chat = Conversation(model, tokenizer, "a cat")
    chat.send(MESSAGES[0] * 9)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path), chat.save(tmp_path / "chat")
    script = """
from transformers import AutoModelForCausalLM as Model, AutoTokenizer as Tokenizer
from xpos_hf.chat import Conversation
print(Conversation.load("chat", Model.from_pretrained("."), Tokenizer.from_pretrained(".")).send("a dog"), end="")
"""
    assert python("-c", script, cwd=tmp_path).stdout == chat.send("a dog")


OF_THE_LAST = {"chat_template": "{{ messages[-1].content }}"}


def test_refusals_change_nothing(tokenizer, tmp_path, monkeypatch):
    model, tokenizer = chat_pair(
        tokenizer, "{{ raise_exception('No.') if 'bad' in messages[-1].content }}{{ messages[0].content }}"
    )
    chat = Conversation(model, tokenizer, "a cat")
    XPosCache(model.config).save(tmp_path / "cache")
    monkeypatch.setattr(conversation, "MAX_MESSAGE_CHARACTERS", 10)
    calls = {
        "no turn yet": chat.undo,
        "has no turn": chat.regenerate,
        "takes no num_beams": lambda: chat.send("a", num_beams=2),
        "takes no generation_config": lambda: chat.send("a", generation_config=model.generation_config),
        "must be a string": lambda: chat.send([{"role": "user"}]),
        "not valid UTF-8": lambda: chat.send("\udcff"),
        "may hold 10 characters": lambda: chat.send("a" * 11),
        "template refuses these messages: No": lambda: chat.send("bad"),
        "leaves a system prompt out": lambda: Conversation(model, tokenizer, "a", template_options=OF_THE_LAST),
        "only a cache": lambda: Conversation.load(tmp_path / "cache", model, tokenizer),
        "llama model": lambda: Conversation(llama_twin(tiny_model()), tokenizer),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
    assert chat.messages == [{"role": "system", "content": "a cat"}]


@pytest.mark.download
def test_a_real_model_keeps_its_system_prompt_in_blocks_of_64(tmp_path):
    from xpos_hf.convert import convert
    from xpos_hf.support.loading import load_for_inference, load_tokenizer

    convert("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model", block_size=64)
    model, tokenizer = load_for_inference(tmp_path / "model"), load_tokenizer(tmp_path / "model")
    answers = []
    for sinks in (None, 4):
        chat = Conversation(
            model,
            tokenizer,
            "You are a helpful assistant. Your name is Bartholomew.",
            num_sink_tokens=sinks,
            reread_tokens=0,
        )
        for topic in ("rivers", "bread", "the moon", "chess", "bees", "trains", "rain", "music"):
            chat.send(f"Tell me something about {topic}.", max_new_tokens=24)
        answers.append(chat.send("What is your name?", max_new_tokens=20))
    assert ["Bartholomew" in answer for answer in answers] == [True, False]


def test_a_second_interrupt_leaves_no_step_running_into_the_next_turn(tokenizer, monkeypatch):
    model, tokenizer = chat_pair(tokenizer)
    chat, is_slow, steps = Conversation(model, tokenizer), threading.Event(), []

    def step(*_):
        if threading.current_thread() is not threading.main_thread():
            if len(steps) == 3:
                is_slow.set()
                time.sleep(0.3)
            steps.append("stream")
        elif steps:
            steps.append("send")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model.model.layers[1].register_forward_hook(step)
    stream = chat.stream(MESSAGES[0])
    next(stream), is_slow.wait()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conversation.ThreadPoolExecutor, "shutdown", interrupt)
        stream.throw(KeyboardInterrupt)
    for message in MESSAGES[1:3]:
        assert chat.send(message) == expected_reply(model, tokenizer, chat)
    assert steps[:5] == ["stream"] * 4 + ["send"]


@pytest.mark.parametrize("budget", [0, 16])
def test_a_copy_goes_on_alike(tokenizer, budget):
    chat = Conversation(*chat_pair(tokenizer), reread_tokens=budget)
    list(chat.stream(MESSAGES[0]))
    assert copy.deepcopy(chat).send(MESSAGES[1]) == chat.send(MESSAGES[1])
