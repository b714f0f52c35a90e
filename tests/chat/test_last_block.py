"""Rereading only adds: by every route the last block is read, and passages are whole lines or sentences."""

import random
import re
import textwrap

import pytest
import torch
from helpers import CHAT_TEMPLATE, chat_pair, sentences
from hypothesis import given, settings
from hypothesis import strategies as st

from xpos_hf.chat import Conversation
from xpos_hf.chat.borders import borders_around
from xpos_hf.data import train_tokenizer
from xpos_hf.model.rereading_layout import STRONG_MATCH, Search, lay_out, match_of
from xpos_hf.model.rereading_passages import shorten
from xpos_hf.serve.request_prompts import RequestPrompts
from xpos_hf.text.prompt_format import prompt_format_of

BLOCK = 512
FACT, QUESTION = "Zebedee hid the yellow quince jelly jar.", "Who hid the yellow quince jelly jar?"
FILLER = [text.partition(" ")[2].capitalize() for text in sentences(600, words=9)]
BOOK = "\n".join([*FILLER[:100], FACT, *FILLER[100:400]])
EXAMPLES = [f"{line} Was it {at}? Label: {'AB'[at % 2]}" for at, line in enumerate(FILLER[:300])]
LOG = [f"12:{at // 60:02}:{at % 60:02} INFO job {at} done. Took {at % 7} ms" for at in range(420)]


@pytest.fixture(scope="module")
def words():
    """A tokenizer that knows most words whole."""
    known = f"{FACT} {QUESTION} Label: INFO job done Took ms my zebra is called quux. what"
    return train_tokenizer([*FILLER, *[known] * 9], vocab_size=420)


def pair_of(words, block=BLOCK, **fields):
    model, tokenizer = chat_pair(words, attention_block_size=block, **{"reread_tokens": block // 2} | fields)
    model.config.prompt_format = prompt_format_of(tokenizer)
    return model, tokenizer


def chat_of(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def whole_prompt(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids[0]


def by_generate(model, tokenizer, messages):
    """Each route gives the tokens that the model reads, and the passages."""
    ids = whole_prompt(tokenizer, messages)
    short = shorten(ids, model.config, model.config.reread_tokens)
    return short.ids, [tokenizer.decode(ids[slice(*span)]) for span in short.passages]


def by_conversation(model, tokenizer, messages):
    chat = Conversation(model, tokenizer)
    prompt, short = chat._prefill(messages, [])
    return prompt, [passage.text for passage in short.passages]


def by_server(model, tokenizer, messages):
    prompt = RequestPrompts(model.config, tokenizer, 2**20, 1).of_chat(messages, [], {}, "messages", None)
    return prompt.tokens, [passage["text"] for passage in prompt.sources.get("passages", ())]


every_route = pytest.mark.parametrize("route", [by_generate, by_conversation, by_server])


def is_within(part, whole):
    """Whether its words all come in that order."""
    remaining = iter(re.findall(r"\w+", whole))
    return all(word in remaining for word in re.findall(r"\w+", part))


@every_route
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([64, 200, BLOCK]))
def test_the_last_block_is_read_and_at_most_two(words, route, seed, block):
    rng, (model, tokenizer) = random.Random(seed), pair_of(words, block)
    lengths = [rng.choice([1, 2, 9, 150]) for _ in range(rng.choice([1, 3, 9]))] + [150, 1]
    texts = [rng.choice(" \n").join(rng.sample(FILLER, count)) for count in rng.sample(lengths, len(lengths))]
    texts[0] += f"\n{FACT}"
    texts[-1] += rng.choice(["", f"\n\n{QUESTION}"])
    messages = chat_of(*texts, system=rng.choice([None, "You are Ada."]))
    ids, _ = route(model, tokenizer, messages)
    last_block = tokenizer.decode(whole_prompt(tokenizer, messages)[-block:])
    assert is_within(last_block.split(maxsplit=1)[1], tokenizer.decode(ids))
    assert len(ids) <= 2 * block


@every_route
def test_a_good_passage_stands_right_before_the_question(words, route):
    ids, passages = route(*(pair := pair_of(words)), chat_of(f"{BOOK}\n\n{QUESTION}"))
    text = pair[1].decode(ids)
    assert FACT in passages[0]
    assert text.index(FILLER[399]) < text.index(FACT) < text.index(QUESTION)


@every_route
@pytest.mark.parametrize(
    ("text", "question"),
    [("\n".join(LOG), "What went wrong?"), (f"{BOOK}\n{FACT.replace('Zebedee', 'Ottilie')}", QUESTION)],
    ids=["nothing matches", "the recent text matches as well"],
)
def test_otherwise_the_recent_text_stays_in_one_piece(words, route, text, question):
    model, tokenizer = pair_of(words)
    messages = chat_of(f"{text}\n\n{question}")
    assert route(model, tokenizer, messages)[0][-BLOCK:].tolist() == whole_prompt(tokenizer, messages)[-BLOCK:].tolist()


@every_route
def test_after_a_weak_match_the_last_paragraph_stays_beside_the_question(words, route):
    ending = "The cat sat on the mat.\n\nWas that last yellow quince mine, or your zebra's?"
    ids, passages = route(*(pair := pair_of(words)), chat_of(f"{BOOK}\n\n{ending}"))
    text = pair[1].decode(ids)
    assert FACT in passages[0]
    assert text.index(FILLER[380]) < text.index(FACT) < text.index(f"{FILLER[399]}\n\n{ending}")


@every_route
@pytest.mark.parametrize(("lines", "question"), [(EXAMPLES, "Was it 77?"), (LOG, "How long did job 77 take?")])
def test_passages_of_records_are_whole_lines(words, route, lines, question):
    _, passages = route(*pair_of(words), chat_of("\n".join([*lines, "", question])))
    assert passages
    assert {line for passage in passages for line in passage.strip().splitlines()} <= set(lines)


@every_route
def test_a_small_budget_does_not_cut_the_sentence_that_matters(words, route):
    chatter = [line.lower() for line in FILLER[:60]]
    first = " ".join([*chatter[:2], "my zebra is called quux.", *chatter[2:4]])
    messages = chat_of(first, *chatter[5:], "what is my zebra called?")
    ids, _ = route(*(pair := pair_of(words, 256, reread_tokens=64)), messages)
    assert "my zebra is called quux." in pair[1].decode(ids)


def test_wrapped_prose_is_cut_between_sentences_and_records_between_lines():
    prose = textwrap.fill(" ".join(FILLER[:60]), 70)
    assert all(prose[:at].rstrip().endswith(".") for at in borders_around(prose, 900, 1100))
    records = "\n".join(EXAMPLES)
    assert {records[at - 1] for at in borders_around(records, 900, 1100)} == {"\n"}


@pytest.mark.parametrize(
    ("fact", "question", "footer"),
    [
        ("Invoices are due within 45 days.", "When are invoices due?", "Page {}: send invoices when they are due."),
        ("The report number is 9912.", "What is the report number?", "The report number is printed on page {}."),
        ("Pets are kept in room 8.", "Where does my pet go at Acme?", "Acme handbook, page {}"),
    ],
)
@pytest.mark.parametrize("between", [" ", "\n"])
def test_a_unique_sentence_is_found_among_boilerplate_and_footers(words, fact, question, footer, between):
    pages = [[*FILLER[:3], *[fact] * (page == 11), *FILLER[3:5]] for page in range(30)]
    chat = Conversation(*pair_of(words), max_new_tokens=1)
    chat.read("\n\n".join(f"{between.join(page)}\n{footer.format(at)}" for at, page in enumerate(pages)))
    chat.send(question)
    assert any(fact in passage.text for passage in chat.passages)


def prefilled_in_each_turn(chat, model, messages):
    counts = []
    model.model.register_forward_pre_hook(lambda *x: counts.append(x[2]["input_ids"].shape[1]), with_kwargs=True)
    for message in messages:
        counts.clear()
        chat.send(message)
        yield sum(counts)


def test_a_document_is_not_recent_text(words):
    chat = Conversation(*(pair := pair_of(words, reread_tokens=128)), max_new_tokens=1)
    chat.read(BOOK)
    assert max(prefilled_in_each_turn(chat, pair[0], [QUESTION, "Why?", *FILLER[:6]])) < BLOCK // 2


def test_most_turns_of_a_long_chat_prefill_only_what_is_new(words):
    chat = Conversation(*(pair := pair_of(words, 1024, reread_tokens=128)), max_new_tokens=1)
    chat.send(BOOK)
    counts = sorted(prefilled_in_each_turn(chat, pair[0], FILLER[400:430]))
    assert counts[20] < 512
    assert counts[-1] > 1024


def test_a_tools_long_result_keeps_its_call_and_the_question(words):
    model, tokenizer = pair_of(words)
    tokenizer.chat_template = CHAT_TEMPLATE
    messages = [*chat_of(FILLER[500], "No.", QUESTION, "I will look."), {"role": "tool", "content": BOOK}]
    text = tokenizer.decode(by_server(model, tokenizer, messages)[0])
    assert is_within(f"{FACT} {QUESTION}", text)
    assert text.index("I will look.") < text.index("\n".join(FILLER[370:400]))


@pytest.mark.parametrize(
    ("length", "match", "end", "pins"),
    [(0, 1, 1000, False), (90, 0, 1000, True), (90, 0.1, 250, False), (90, 0.9, 7, False), (600, 0.9, 7, True)],
)
def test_the_arrangement(length, match, end, pins):
    assert lay_out(1000, 100, 1000, 7, lambda room: Search(room, length, match)) == (900, end, pins)


def test_a_match_counts_rare_terms_and_tells_numbers_apart():
    recent = "the cat sat on the mat and it was 1 2 3 or 5 4".split() * 30  # noqa: SIM905
    question = "the quince jelly of zebedee".split()  # noqa: SIM905
    assert match_of(question, [["the", "mat"]], recent) == 0
    assert 0 < match_of(question, [["quince"]], recent) < STRONG_MATCH < match_of(question, [question[1:]], recent)
    assert match_of(question, [question], recent + question) == 0
    assert match_of(list("345"), [list("345")], recent) > 0 == match_of(list("123"), [list("123")], recent)


def test_a_text_to_be_continued_is_broken_up_only_for_a_question_at_its_end(words):
    model, tokenizer = pair_of(words)
    for ending, is_near in ((f"{QUESTION} It was hidden by", True), (FILLER[555], False)):
        ids = torch.tensor(tokenizer(f"{BOOK}\n{ending}").input_ids)
        short = shorten(ids, model.config, 256)
        assert short.ids[-BLOCK:].equal(ids[-BLOCK:]) != is_near
        assert (FACT in tokenizer.decode(short.ids[-BLOCK // 2 :])) == is_near


@pytest.mark.parametrize(("before", "is_broken_up"), [("", True), (f"{' '.join(FILLER[550:558])} ", False)])
def test_a_weak_match_breaks_a_story_up_only_for_a_question_that_begins_its_line(words, before, is_broken_up):
    model, tokenizer = pair_of(words)
    ids = torch.tensor(tokenizer(f"{BOOK}\n{before}Was that last yellow quince mine, or your zebra's?").input_ids)
    short = shorten(ids, model.config, 256)
    assert FACT in tokenizer.decode(short.ids)
    assert short.ids[-BLOCK:].equal(ids[-BLOCK:]) != is_broken_up
