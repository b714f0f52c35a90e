"""A converted model finds a long prompt's question wherever it stands, with any template, and keeps the opening."""

import json
import re

import pytest
import torch
from helpers import (
    CHAT_TEMPLATE,
    SHAPE,
    WITHOUT_PACKAGE,
    enlarge,
    left_padded,
    python,
    sentences,
    spaced_tokenizer,
)
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosConfig
from xpos_hf.convert import convert
from xpos_hf.data import train_tokenizer
from xpos_hf.model import rereading_outline
from xpos_hf.model.rereading_passages import shorten
from xpos_hf.model.rereading_questions import PromptFormat
from xpos_hf.text.prompt_format import prompt_format_of

FACT, QUESTION, ORDER = "Zebedee hid the quince jelly.", "Who hid the quince jelly?", "Reply in one word."
SYSTEM = "You are Ada.\nBe kind to the cat."
FILLER = [text.partition(" ")[2].capitalize() for text in sentences(400, words=9)]
# The template's own words stand in the book too, and must not be what is found.
BOOK = "\n".join([*FILLER[:100], "The assistant user\nassistant", *FILLER[100:200], FACT, *FILLER[200:]])

TEMPLATES = {
    "ChatML": "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|endoftext|>assistant\n{{ '<think></think>' if brief }}{% endif %}",
    "short": CHAT_TEMPLATE,
    "system inside": "{% for m in messages %}{% if m.role == 'system' %}[INST] <<SYS>>\n{{ m.content }}\n<</SYS>>\n\n"
    "{% elif m.role == 'user' %}{{ '' if loop.index == 2 and messages[0].role == 'system' else '[INST] ' }}"
    "{{ m.content }} [/INST]{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}",
}
PLACES = {
    "last": f"{BOOK}\n\n{QUESTION}",
    "first": f"{QUESTION}\n\n{BOOK}",
    "before an instruction": f"{BOOK}\n\n{QUESTION}\n{ORDER}",
    "on the book's line": f"{BOOK.replace(chr(10), ' ')} {QUESTION} {ORDER}",
    "before long options": f"{BOOK}\n\n{QUESTION}\n" + "\n".join(" ".join(FILLER[at : at + 4]) for at in range(4)),
    "first, with an instruction": f"{QUESTION} {ORDER}\n\n{BOOK}",
    "first, and the book has one": f"{QUESTION}\n\n{BOOK}\nIs the cat on the mat?\nNo.\nThe end.",
    "without a question mark": f"Say who hid the quince jelly\n\n{BOOK}\n\n{ORDER}",
}
every_place = pytest.mark.parametrize("message", PLACES.values(), ids=PLACES)


@pytest.fixture(scope="module", params=TEMPLATES)
def words(request):
    """A tokenizer that knows most words whole."""
    tokenizer = train_tokenizer([*FILLER, *[f"{FACT} {QUESTION} {SYSTEM}"] * 9], vocab_size=380)
    tokenizer.chat_template = TEMPLATES[request.param]
    return tokenizer


def config_for(tokenizer, block=512):
    return XPosConfig(training_length=2 * block, reread_tokens=None, prompt_format=prompt_format_of(tokenizer))


def shortened(tokenizer, *contents, system=SYSTEM, roles=("user", "assistant"), **options):
    """The pinned text, the recent text, the passages and the whole prompt."""
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": roles[at % len(roles)], "content": text} for at, text in enumerate(contents)]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options).input_ids[
        0
    ]
    short = shorten(ids, config := config_for(tokenizer), config.reread_tokens)
    pinned, recent = (tokenizer.decode(part) for part in short.ids.tensor_split([short.pinned]))
    return pinned, recent, [tokenizer.decode(ids[slice(*span)]) for span in short.passages], tokenizer.decode(ids)


@every_place
@pytest.mark.parametrize("system", [SYSTEM, None], ids=["system", "none"])
def test_the_passage_is_found_and_the_opening_is_pinned(words, message, system):
    pinned, recent, passages, whole = shortened(words, message, system=system, brief=True)
    assert any(FACT in passage for passage in passages)
    assert not any("assistant" in passage for passage in passages[:1])
    assert pinned.startswith(whole[: whole.index(message[:20]) + 20])
    assert recent.endswith(whole[whole.rindex(message[-9:]) + 9 :].lstrip())
    assert QUESTION in recent or "?" not in message


@every_place
def test_in_a_later_turn(words, message):
    pinned, recent, passages, _ = shortened(words, "Is the dog on the mat?", "No.", message)
    assert any(FACT in passage for passage in passages)
    assert SYSTEM in pinned
    assert message[:20] in pinned
    assert QUESTION in recent or "?" not in message


def test_a_later_question_finds_the_book_and_keeps_the_recent_turns(words):
    pinned, recent, passages, _ = shortened(words, BOOK, "Yes.", "A dog ran.", "No.", QUESTION)
    assert FACT in passages[0]
    assert re.search(f"A dog ran.*No.*{FACT}.*{QUESTION}", pinned + recent, re.DOTALL)


@pytest.mark.parametrize("parts", [(BOOK, QUESTION, ORDER), (QUESTION, BOOK)], ids=["between", "first"])
@pytest.mark.parametrize("words", ["ChatML", "short"], indirect=True)  # The third asks for a reply after each.
def test_in_several_messages(words, parts):
    assert any(FACT in passage for passage in shortened(words, *parts, roles=["user"])[2])


def test_a_system_prompt_that_fills_most_of_a_block_is_kept_whole(words):
    system = "\n".join([*FILLER[:38], ORDER])
    assert 400 < len(words(system).input_ids) < 500
    pinned, recent, _, _ = shortened(words, PLACES["last"], system=system)
    assert (system in pinned, "\n".join(FILLER[370:]) in pinned + recent) == (True, True)


def test_a_book_in_the_system_prompt_is_searched(words):
    pinned, recent, passages, _ = shortened(words, QUESTION, system=f"{SYSTEM}\n{BOOK}")
    assert (SYSTEM in pinned, FACT in passages[0], QUESTION in recent) == (True, True, True)


@pytest.mark.parametrize("place", [place for place in PLACES if "options" not in place])  # Too many such tokens.
@pytest.mark.parametrize("spaced", [False, True])
def test_without_a_template(tokenizer, place, spaced):
    message = PLACES[place]
    tokenizer = spaced_tokenizer([BOOK, QUESTION, ORDER, "Answer:"]) if spaced else tokenizer
    ids = tokenizer(f"{message}\nAnswer:", return_tensors="pt", verbose=False).input_ids[0]
    short = shorten(ids, config_for(tokenizer, 1024), 512)
    assert any("Zebedee hid" in tokenizer.decode(ids[slice(*span)]) for span in short.passages)
    assert tokenizer.decode(short.ids, skip_special_tokens=True).startswith(message[:25])


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 300), st.sampled_from([4, 8, 30]))
def test_any_prompt_is_shortened_to_two_blocks_with_its_sinks_and_its_last_block(seed, block, extra, vocabulary):
    known = {"line_ends": "0 1", "sentence_ends": "2", "question_marks": "2", "gap": "0 0", "after_user": "1 2"}
    known |= {"before_user": "1 3"} | ({"after_system": "3 3 3"} if seed % 2 else {})
    sinks, budget = seed % block, 1 + seed // 7 % block
    config = XPosConfig(attention_block_size=block, num_sink_tokens=sinks, prompt_format=known)
    ids = torch.randint(vocabulary, (2 * block + extra,), generator=torch.Generator().manual_seed(seed))
    short = shorten(ids, config, budget)
    assert sinks <= short.pinned <= block
    assert short.pinned < len(short.columns) <= 2 * block
    assert short.columns[:sinks].tolist() == list(range(sinks))
    assert short.columns[-1] == len(ids) - 1
    assert set(short.columns.tolist()) >= set(range(len(ids) - block, len(ids)))
    assert sum(stop - start for start, stop in short.passages) <= budget


@pytest.fixture
def converted(words, tmp_path):
    config = LlamaConfig(**SHAPE | {"vocab_size": len(words)}, max_position_embeddings=1024)
    enlarge(LlamaForCausalLM(config)).save_pretrained(tmp_path / "source")
    words.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "model")
    return tmp_path / "model"


def chat_ids(tokenizer, message):
    chat = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids


def test_generate_with_no_options_reads_each_rows_short_prompt(words, converted):
    model = AutoModelForCausalLM.from_pretrained(converted)
    rows = [chat_ids(words, PLACES[place])[0] for place in ("first", "before an instruction")]
    ids, mask = left_padded(rows)[0], left_padded([torch.ones_like(row) for row in rows])[0]
    output = model.generate(ids, attention_mask=mask, max_new_tokens=8, return_dict_in_generate=True)
    for at, row in enumerate(rows):
        assert FACT in words.decode(ids[at, slice(*output.passages[at][0])])
        short = shorten(row, model.config, 256)
        alone = model.generate(short.ids[None], max_new_tokens=8, num_sink_tokens=short.pinned)
        assert output.sequences[at, -8:].equal(alone[0, -8:])


@pytest.mark.slow
@pytest.mark.parametrize("words", ["ChatML"], indirect=True)
def test_a_pipeline_does_so_without_the_package(words, converted, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": PLACES["first"]}]))
    code = f"""{WITHOUT_PACKAGE}import json, transformers
write, read = transformers.pipeline("text-generation", "model", trust_remote_code=True), []
write.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.extend(inputs[0][0].tolist()))
write(json.load(open("chat.json")), max_new_tokens=1)
print(write.tokenizer.decode(read))"""
    read = python("-c", code, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")}).stdout
    assert FACT in read
    assert len(read) < len(BOOK) / 4


def test_a_last_turn_within_a_block_is_all_read_around_its_passages(words):
    message = "\n".join([*FILLER[:25], QUESTION])
    pinned, recent, passages, _ = shortened(words, BOOK, "Yes.", message)
    turn = (pinned + recent).partition("Yes.")[2]
    without_quotations = re.sub('Here are some quotations.*"\n\n', "", turn, flags=re.DOTALL)
    assert (message in without_quotations, FACT in passages[0], FACT in turn) == (True, True, True)


def test_a_checkpoint_without_a_format_keeps_its_sinks_and_a_whole_block():
    short = shorten(torch.arange(9000), XPosConfig(training_length=8192, num_sink_tokens=4), 512)
    assert short.columns.tolist() == [*range(4), *range(9000 - 4096, 9000)]


def test_beside_a_question_a_plain_texts_own_lines_fetch_nothing(tokenizer):
    config = config_for(tokenizer)
    for ending, has_others in ((QUESTION, False), (ORDER, True)):
        ids = torch.tensor(tokenizer(f"{BOOK}\n{ending}").input_ids)
        found = rereading_outline.outline_of(ids, PromptFormat.parse(config.prompt_format), 512, 0)
        assert (bool(found.questions), bool(found.other_lines)) == (not has_others, has_others)
